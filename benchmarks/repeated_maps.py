"""Maps of any size and storage in seconds: one small patch of the standard map, repeated."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import deflate
import h5py
import numpy as np
from workload import CHANNELS, COLUMNS, COUNTS

from xrfmap.boxes import chunks_in, whole
from xrfmap.grid import Window
from xrfmap.physics.phantom import Phantom

PATCH = (16, 64)


@functools.cache
def patch_counts() -> np.ndarray:
    phantom = Phantom(PATCH, CHANNELS, COUNTS, 0)
    expected = phantom.abundance(Window.covering(PATCH)) @ phantom.spectra
    return np.random.default_rng(0).poisson(expected).astype(np.uint32)


@dataclass(frozen=True)
class Storage:
    """`chunks` must divide the patch. Chunks are gzipped; without them the map is contiguous."""

    name: str
    chunks: tuple[int, int, int] | None = None
    shuffle: bool = False
    dtype: str = "uint32"
    detectors: int = 1

    @property
    def axes(self) -> str:
        return "detector," * (self.detectors > 1) + "y,x,channel"

    def write(self, folder: Path, rows: int) -> Path:
        path = folder / f"{self.name}, {rows} rows.h5"
        if path.exists():
            return path
        lead = (self.detectors,) * (self.detectors > 1)
        keys = {"chunks": (1,) * len(lead) + self.chunks, "compression": 4} if self.chunks else {}
        with h5py.File(path, "w") as file:
            shape = (*lead, rows, COLUMNS, CHANNELS)
            dataset = file.create_dataset("counts", shape, self.dtype, shuffle=self.shuffle, **keys)
            for detector in np.ndindex(lead):
                (self._write_chunks if self.chunks else self._write_rows)(dataset, detector, rows)
        return path

    def _write_rows(self, dataset: h5py.Dataset, detector: tuple, rows: int) -> None:
        band = np.tile(patch_counts().astype(self.dtype), (1, COLUMNS // PATCH[1], 1))
        for y in range(0, rows, len(band)):
            dataset[*detector, y : y + len(band)] = band[: rows - y]

    def _write_chunks(self, dataset: h5py.Dataset, detector: tuple, rows: int) -> None:
        packed = self._packed()
        for box in chunks_in(whole((rows, COLUMNS, CHANNELS)), self.chunks):
            y, x, channel = (part.start for part in box)
            chunk = packed[y % PATCH[0], x % PATCH[1], channel]
            dataset.id.write_direct_chunk((*detector, y, x, channel), chunk)

    def _packed(self) -> dict[tuple[int, ...], bytes]:
        patch = patch_counts().astype(self.dtype)

        def pack(box: tuple[slice, ...]) -> bytes:
            values = patch[box].copy().view(np.uint8).reshape(math.prod(self.chunks), -1)
            return deflate.zlib_compress((values.T if self.shuffle else values).tobytes(), 4)

        boxes = list(chunks_in(whole(patch.shape), self.chunks))
        with ThreadPoolExecutor() as pool:
            corners = [tuple(part.start for part in box) for box in boxes]
            return dict(zip(corners, pool.map(pack, boxes), strict=True))


@dataclass(frozen=True)
class DetectorArray:
    """As many detectors as a Maia has, along an axis or `apart` in a dataset each, gzipped."""

    apart: bool
    live_times: bool
    detectors: int = 384

    @property
    def name(self) -> str:
        how = "a dataset each" if self.apart else "in one dataset"
        return f"{self.detectors} detectors, {how}" + ", live times" * self.live_times

    @property
    def axes(self) -> str:
        return "y,x," + "detector," * (not self.apart) + "channel"

    def write(self, folder: Path, rows: int) -> Path:
        path = folder / f"{self.name}, {rows} rows.h5"
        if path.exists():
            return path
        random, shape = np.random.default_rng(0), (rows, PATCH[1])
        # Each detector has the same row of the patch, with a share of its counts.
        counts = random.binomial(patch_counts()[0], 0.1, (8, PATCH[1], CHANNELS)).astype(np.uint16)
        times = random.uniform(0.008, 0.01, (*shape, self.detectors))
        with h5py.File(path, "w") as file:
            if self.apart:
                for number in range(self.detectors):
                    group = file.create_group(f"det{number}")
                    _repeat(group, (*shape, CHANNELS), counts[None, number % 8])
                    if self.live_times:
                        group["live_time"] = times[..., number]
            else:
                frame = counts[np.arange(self.detectors) % 8, 0]
                _repeat(file, (*shape, *frame.shape), frame[None, None])
                if self.live_times:
                    file["live_time"] = times
        return path


def _repeat(group: h5py.Group, shape: tuple[int, ...], chunk: np.ndarray) -> None:
    dataset = group.create_dataset("counts", shape, chunk.dtype, chunks=chunk.shape, compression=4)
    packed = deflate.zlib_compress(chunk.tobytes(), 4)
    for box in chunks_in(whole(shape), chunk.shape):
        dataset.id.write_direct_chunk(tuple(part.start for part in box), packed)


CONTIGUOUS = Storage("contiguous")
GZIP = Storage("gzip", (1, 64, CHANNELS))
# What h5py chooses for the standard map.
AUTOMATIC = Storage("gzip, automatic chunks", (16, 32, 128))
PER_PIXEL = Storage("gzip, a chunk a pixel", (1, 1, CHANNELS))
SHUFFLED_FLOATS = Storage("float32, shuffle and gzip", (1, 64, CHANNELS), True, "float32")
FOUR_DETECTORS = Storage("4 detectors, uint16, gzip", (1, 64, CHANNELS), False, "uint16", 4)
DETECTOR_ARRAYS = [
    DetectorArray(apart, timed) for apart in (False, True) for timed in (False, True)
]
