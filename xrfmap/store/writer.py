"""The groups and arrays of a result store."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xrfmap.fields import IMAGE, Field
from xrfmap.grid import Shape, ceil_div
from xrfmap.store.checkpoint import write_atomically
from xrfmap.store.chunks import ChunkFiles
from xrfmap.store.ownership import write_root

_LARGEST_CHUNK_BYTES = 8_000_000
_LONGEST_CHUNK_SIDE = 1024


def as_json(value: Any) -> Any:
    """Plain JSON values. NaN and infinity, which JSON lacks, become text."""

    def plain(other: Any) -> Any:
        if isinstance(other, np.ndarray | np.generic):
            return other.tolist()
        return dict(other) if isinstance(other, Mapping) else str(other)

    return json.loads(json.dumps(value, default=plain), parse_constant=str)


def chunk_shape(field: Field, block: Shape) -> tuple[int, ...]:
    """Chunks that divide a block, so that no two tasks ever write the same one."""
    if not field.is_map:
        return tuple(max(size, 1) for size in field.shape)
    sizes = field.sizes
    for dim, side in zip(IMAGE, block, strict=True):
        alone = side >= sizes[dim]
        side = min(side, sizes[dim])
        while side > _LONGEST_CHUNK_SIDE and (alone or side % 2 == 0):
            side = ceil_div(side, 2)
        sizes[dim] = side
    # Few chunks write fastest; a very large one is split so that one component can be read alone.
    excess = math.prod(sizes.values()) * field.dtype.itemsize / _LARGEST_CHUNK_BYTES
    in_two = 1 < excess <= 2
    # Half of the components are written without a copy, but a pyramid's pass would hold them all.
    if in_two and sizes.get("component", 1) > 1 and not field.needs_lower_level:
        sizes["component"] = ceil_div(sizes["component"], 2)
    elif in_two and sizes["y"] % 2 == 0:
        sizes["y"] //= 2
    elif excess > 1 and "component" in sizes:
        sizes["component"] = 1
    return tuple(sizes.values())


def _group_metadata(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": as_json(attributes)}


class StoreWriter:
    """Creates, fills and seals a store that has been claimed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._nodes: dict[str, dict[str, Any]] = {}
        self._unwritten_coords: list[tuple[str, str, Field, np.ndarray]] = []

    def create_group(self, group: str, outputs: Mapping[str, Field], block: Shape) -> None:
        """Make the folders, which is enough for chunks. `write_layout` does the rest."""
        (self.path / group).mkdir()
        self._nodes[group] = _group_metadata({})
        coords = {name: c for field in outputs.values() for name, c in field.coords.items()}
        for name, coord in coords.items():
            units = {"units": coord.units} if coord.units else {}
            labels = Field((coord.dim,), coord.values.shape, coord.values.dtype, attrs=units)
            self._create_array(f"{group}/{name}", labels, block)
            self._unwritten_coords.append((group, name, labels, coord.values))
        for name, field in outputs.items():
            self._create_array(f"{group}/{name}", field, block)

    def write_layout(self) -> None:
        """The metadata and coordinates of the groups that were created."""
        for node in self._nodes:
            self._write_metadata(node)
        while self._unwritten_coords:
            self.write_whole(*self._unwritten_coords.pop())

    def _create_array(self, node: str, field: Field, block: Shape) -> None:
        attributes = as_json(field.attrs)
        # xarray finds coordinates that are not named after a dimension through this attribute.
        if others := [name for name, coord in field.coords.items() if name != coord.dim]:
            attributes["coordinates"] = " ".join(others)
        files = ChunkFiles(self.path / node, chunk_shape(field, block), field.dtype)
        files.folder.mkdir()
        labels = {"attributes": attributes, "dimension_names": list(field.dims)}
        self._nodes[node] = files.metadata(field.shape) | labels

    def set_attributes(self, group: str, attributes: Mapping[str, Any]) -> None:
        self._nodes[group] = _group_metadata(attributes)
        self._write_metadata(group)

    def _write_metadata(self, node: str) -> None:
        write_atomically(self.path / node / "zarr.json", json.dumps(self._nodes[node]).encode())

    def _metadata(self, node: str) -> dict[str, Any]:
        if node not in self._nodes:
            self._nodes[node] = json.loads((self.path / node / "zarr.json").read_bytes())
        return self._nodes[node]

    def chunk_files(self, group: str, name: str, field: Field) -> ChunkFiles:
        grid = self._metadata(f"{group}/{name}")["chunk_grid"]["configuration"]
        return ChunkFiles(self.path / group / name, tuple(grid["chunk_shape"]), field.dtype)

    def write_whole(self, group: str, name: str, field: Field, values: np.ndarray) -> None:
        everything = (slice(None),) * len(field.shape)
        self.chunk_files(group, name, field).write(everything, np.reshape(values, field.shape))

    def seal(self, record: dict[str, Any], groups: Mapping[str, Mapping[str, Field]]) -> None:
        """Mark the store as finished, together with the index of its arrays that xarray reads.

        zarr.consolidate_metadata would take a second write, and a kill between the two would
        leave a finished store without its index.
        """
        nodes = list(groups)
        for group, outputs in groups.items():
            names = {*outputs, *(name for field in outputs.values() for name in field.coords)}
            nodes += [f"{group}/{name}" for name in sorted(names)]
        # Zarr loses the members of a group that do not stand together in the index.
        nodes.sort(key=lambda node: node.split("/"))
        metadata = {node: self._metadata(node) for node in nodes}
        index = {"kind": "inline", "must_understand": False, "metadata": metadata}
        write_root(self.path, as_json(record | {"complete": True}), consolidated_metadata=index)
