"""Read an array of a zarr store, v2 or v3."""

import base64
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from xrfmap.boxes import Box
from xrfmap.errors import InputError
from xrfmap.readers.base import Array, Packing, PerProcess, native_dtype, read_through_library
from xrfmap.readers.packing import cf_packing


def open_node(root: Path, name: str) -> Any:
    """Open a group or an array by its own metadata, since a consolidated copy may be stale."""
    store = LocalStore(root / name.lstrip("/"), read_only=True)
    try:
        return zarr.open_array(store, mode="r")
    except (FileNotFoundError, zarr.errors.NodeTypeValidationError, zarr.errors.ContainsGroupError):
        return zarr.open_group(store, mode="r", use_consolidated=False)


def packing_of(array: zarr.Array) -> Packing:
    """Return the packing that an array's attributes state, as xarray writes them."""
    attributes: dict[str, Any] = dict(array.attrs)
    dtype = native_dtype(array.dtype)
    if dtype.kind not in "iuf":
        return Packing()
    mark = attributes.get("_FillValue")
    if isinstance(mark, str) and len(mark) == 12 and mark.endswith("="):
        attributes["_FillValue"] = np.frombuffer(base64.b64decode(mark), "<f8")
    # In format 2, xarray keeps it as the fill value. But 0 is what zarr gives any array.
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes and array.fill_value:
        attributes.setdefault("_FillValue", array.fill_value)
    return cf_packing(attributes, dtype)


def _codec_names(value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return [name for item in value for name in _codec_names(item)]
    if not isinstance(value, dict):
        return []
    own = [str(value[key]).removeprefix("numcodecs.") for key in ("id", "name") if key in value]
    return own + _codec_names(list(value.values()))


class ZarrArray(Array):
    reader = "the zarr library"

    def __init__(self, root: Path, name: str, array: zarr.Array) -> None:
        self.name = name.rstrip("/")
        self._root, folder = root, root / name.lstrip("/")
        metadata = folder / ("zarr.json" if array.metadata.zarr_format == 3 else ".zarray")
        self.files = (root, metadata)
        self.shape, self.chunks, self.dtype = array.shape, array.chunks, native_dtype(array.dtype)
        document = json.loads(metadata.read_bytes())
        codecs = _codec_names([document.get(key) for key in ("filters", "compressor", "codecs")])
        if any("pickle" in codec.lower() for codec in codecs):
            raise InputError(f"{self.label} is pickled, and reading it could run any code")
        self.compression = "+".join(dict.fromkeys(c for c in codecs if c != "bytes")) or None
        self.units, self.address = str(array.attrs.get("units", "")), folder
        if self.dtype.kind in "iuf":
            self.fill = np.asarray(array.fill_value or 0).item()
        self._array: PerProcess[zarr.Array] = PerProcess()

    def _reopen(self) -> zarr.Array:
        array = open_node(self._root, self.name)
        if ZarrArray(self._root, self.name, array).shape != self.shape:
            raise OSError("the array has changed since the job began")
        return array

    def files_in(self, box: Box) -> Iterable[Path]:
        yield self.files[1]
        array = self._array.get(self._reopen)
        sides = zip(box, array.shards or array.chunks, strict=True)
        along = (range(part.start // size, (part.stop - 1) // size + 1) for part, size in sides)
        folder = self.files[1].parent
        yield from (folder / array.metadata.encode_chunk_key(i) for i in itertools.product(*along))

    def read(self, box: Box, out: np.ndarray) -> None:
        array = self._array.get(self._reopen)
        # zarr takes any chunk that it does not find for one that holds the fill value.
        if not self.files[1].exists():
            raise OSError("the array is gone")

        def read(part: Box, target: np.ndarray) -> None:
            target[...] = array[part]

        # Each codec has an error class of its own.
        read_through_library(box, out, array.chunks, read, Exception)
