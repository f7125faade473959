"""Writing zarr v3 arrays: their metadata, and whole chunks from many threads.

Zarr itself passes every write through one event loop. With 16 threads contending for the GIL,
that took longer than reading and fitting the map. Tests hold these bytes equal to zarr's own.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import VLenUTF8, Zstd

from xrfmap.io.progress import write_atomically

_BYTES_WORTH_A_THREAD = 2**21
_helpers = ThreadPoolExecutor(32, "xrfmap-writer")


def _zstd_settings(dtype: np.dtype) -> dict[str, Any]:
    """Entropy coding would save a tenth of a noisy float map, and take five times as long."""
    return {"level": -1 if dtype.kind == "f" else 1, "checksum": True}


def _is_text(dtype: np.dtype) -> bool:
    return dtype.kind in "UOT"


@dataclass(frozen=True)
class ChunkWriter:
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
            "codecs": [serializer, {"name": "zstd", "configuration": _zstd_settings(self.dtype)}],
            "storage_transformers": [],
        }

    def write(self, index: tuple[slice, ...], values: np.ndarray) -> None:
        """`index` starts on a chunk's corner, and ends on one or at the array's edge."""
        corner = [part.start or 0 for part in index]
        if any(start % size for start, size in zip(corner, self.chunks, strict=True)):
            raise ValueError(f"{corner} is not the corner of a chunk of {self.chunks}")
        steps = (range(0, n, size) for n, size in zip(values.shape, self.chunks, strict=True))
        for offset in itertools.product(*steps):
            inside = (slice(o, o + n) for o, n in zip(offset, self.chunks, strict=True))
            key = (str((c + o) // n) for c, o, n in zip(corner, offset, self.chunks, strict=True))
            packed = Zstd(**_zstd_settings(self.dtype)).encode(
                self._bytes(np.asarray(values[tuple(inside)]))
            )
            write_atomically(self.folder / ".".join(["c", *key]), packed)

    def _bytes(self, part: np.ndarray) -> Any:
        if _is_text(self.dtype):
            return VLenUTF8().encode(part.astype(str).astype(object))
        dtype = self.dtype.newbyteorder("<")
        if part.shape == self.chunks:
            return np.ascontiguousarray(part, dtype)
        whole = np.full(self.chunks, np.nan if dtype.kind == "f" else 0, dtype)
        whole[*map(slice, part.shape)] = part
        return whole


Write = tuple[ChunkWriter, tuple[slice, ...], np.ndarray]


def write_all(writes: list[Write]) -> None:
    """Large arrays are written side by side, since a job ends with its last block's writing."""

    def write(batch: list[Write]) -> None:
        for writer, index, values in batch:
            writer.write(index, values)

    large = [[each] for each in writes if each[2].nbytes >= _BYTES_WORTH_A_THREAD]
    small = [each for each in writes if each[2].nbytes < _BYTES_WORTH_A_THREAD]
    own, *others = [*large, small]
    helping = [_helpers.submit(write, batch) for batch in others]
    try:
        write(own)
    finally:
        # The values are the caller's buffers.
        wait(helping)
    for written in helping:
        written.result()
