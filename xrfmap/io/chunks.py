"""Writing whole chunks of a store's array from many threads."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import Zstd

from xrfmap.io.progress import write_atomically


def zstd_settings(dtype: np.dtype) -> dict[str, Any]:
    """Entropy coding would save a tenth of a noisy float map, and take five times as long."""
    return {"level": -1 if dtype.kind == "f" else 1, "checksum": True}


@dataclass(frozen=True)
class ChunkWriter:
    """Stores what zarr itself would, for arrays that StoreWriter has made.

    Zarr passes every write through one event loop. With 16 threads contending for the GIL, that
    took longer than reading and fitting the block.
    """

    folder: Path
    chunks: tuple[int, ...]

    def write(self, index: tuple[slice, ...], values: np.ndarray) -> None:
        """`index` starts on a chunk's corner, and ends on one or at the array's edge."""
        corner = [part.start or 0 for part in index]
        if any(start % size for start, size in zip(corner, self.chunks, strict=True)):
            raise ValueError(f"{corner} is not the corner of a chunk of {self.chunks}")
        steps = (range(0, n, size) for n, size in zip(values.shape, self.chunks, strict=True))
        for offset in itertools.product(*steps):
            part = values[*(slice(o, o + n) for o, n in zip(offset, self.chunks, strict=True))]
            key = (str((c + o) // n) for c, o, n in zip(corner, offset, self.chunks, strict=True))
            self._store(self.folder.joinpath("c", *key), self._padded(part))

    def _padded(self, part: np.ndarray) -> np.ndarray:
        dtype = part.dtype.newbyteorder("<")
        if part.shape == self.chunks:
            return np.ascontiguousarray(part, dtype)
        whole = np.full(self.chunks, np.nan if dtype.kind == "f" else 0, dtype)
        whole[*map(slice, part.shape)] = part
        return whole

    def _store(self, path: Path, chunk: np.ndarray) -> None:
        packed = Zstd(**zstd_settings(chunk.dtype)).encode(chunk)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, packed)
