"""The zarr v3 arrays of a running job: their metadata, and whole chunks for many threads.

Zarr itself passes every chunk through one event loop. With 16 threads contending for the GIL,
that takes longer than reading and fitting the map. Tests hold these chunks to zarr's own.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import VLenUTF8, Zstd

from xrfmap.boxes import Box, chunks_in, extent, within
from xrfmap.errors import RunError
from xrfmap.store.checkpoint import write_atomically


def _zstd_level(dtype: np.dtype) -> int:
    """Entropy coding would save a tenth of a noisy float map, and take five times as long."""
    return -1 if dtype.kind == "f" else 1


def _is_text(dtype: np.dtype) -> bool:
    return dtype.kind in "UOT"


def _box(index: tuple[slice, ...], shape: tuple[int, ...]) -> Box:
    starts = (part.start or 0 for part in index)
    return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))


@dataclass(frozen=True)
class ChunkFiles:
    """The array in `folder`."""

    folder: Path
    chunks: tuple[int, ...]
    dtype: np.dtype

    def metadata(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """What zarr.json must say for these chunks to be read."""
        serializer: dict[str, Any] = {"name": "bytes"}
        if _is_text(self.dtype):
            serializer = {"name": "vlen-utf8", "configuration": {}}
        elif self.dtype.itemsize > 1:
            serializer["configuration"] = {"endian": "little"}
        zstd = {"level": _zstd_level(self.dtype), "checksum": True}
        fills = {"f": "NaN", "b": False, "i": 0, "u": 0}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [int(size) for size in shape],
            "data_type": "string" if _is_text(self.dtype) else self.dtype.name,
            "fill_value": fills.get(self.dtype.kind, ""),
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [int(size) for size in self.chunks]},
            },
            # With the usual "/", nearly every chunk would need a folder of its own.
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [serializer, {"name": "zstd", "configuration": zstd}],
            "storage_transformers": [],
        }

    def write(self, index: tuple[slice, ...], values: np.ndarray) -> None:
        for path, part in self.cut(index, values).items():
            self.write_chunk(path, part)

    def cut(self, index: tuple[slice, ...], values: np.ndarray) -> dict[str, np.ndarray]:
        """Each chunk's file and values.

        `index` starts on a chunk's corner, and ends on one or at the array's edge.
        """
        corner = [part.start or 0 for part in index]
        if any(start % size for start, size in zip(corner, self.chunks, strict=True)):
            raise ValueError(f"{corner} is not the corner of a chunk of {self.chunks}")
        box = _box(index, values.shape)
        parts = chunks_in(box, self.chunks)
        return {self._path(part): np.asarray(values[within(part, box)]) for part in parts}

    def write_chunk(self, path: str, values: np.ndarray) -> None:
        write_atomically(path, self.codec.encode(self.as_stored(values)))

    @property
    def codec(self) -> Zstd:
        return Zstd(_zstd_level(self.dtype), checksum=True)

    def read(self, index: tuple[slice, ...], out: np.ndarray) -> None:
        """Every chunk was written. Zarr would take a lost one for NaN or 0."""
        box, stored = _box(index, out.shape), self.dtype.newbyteorder("<")
        for part in chunks_in(box, self.chunks):
            target = out[within(part, box)]
            if extent(part) == self.chunks and target.flags.c_contiguous and out.dtype == stored:
                self._decode(self._path(part), target)
            else:
                self._decode(self._path(part), whole := np.empty(self.chunks, stored))
                starts = (p.start % size for p, size in zip(part, self.chunks, strict=True))
                target[...] = whole[_box(tuple(slice(s, None) for s in starts), target.shape)]

    def _path(self, part: Box) -> str:
        key = (str(p.start // size) for p, size in zip(part, self.chunks, strict=True))
        return ".".join([f"{self.folder}/c", *key])

    @staticmethod
    def _decode(path: str, out: np.ndarray) -> None:
        try:
            Zstd().decode(Path(path).read_bytes(), out)
        except (FileNotFoundError, RuntimeError, ValueError):
            raise RunError(f"{path} is missing or damaged; run again with --overwrite") from None

    def as_stored(self, part: np.ndarray) -> Any:
        """A whole chunk before it is compressed."""
        if _is_text(self.dtype):
            return VLenUTF8().encode(part.astype(str).astype(object))
        dtype = self.dtype.newbyteorder("<")
        if part.shape == self.chunks:
            return np.ascontiguousarray(part, dtype)
        whole = np.full(self.chunks, np.nan if dtype.kind == "f" else 0, dtype)
        whole[*map(slice, part.shape)] = part
        return whole
