"""Decoding gzip chunks on the card, beside libdeflate on all the host's cores.

    python benchmarks/inflate.py

The chunks are cut from a strip of the standard map and repeated. Rates count decoded bytes, from
stored bytes in the device's memory to values in their place, with the checksum verified.
"""

import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import cupy
import dask.system
import deflate
import numpy as np
from measuring import card, median_seconds, print_table, processor
from workload import CHANNELS, COLUMNS, COUNTS, ROWS

from xrfmap.grid import Window
from xrfmap.kernels.device import GPU
from xrfmap.kernels.gpu import inflate
from xrfmap.physics.phantom import Phantom
from xrfmap.readers.hdf5.decode import decode
from xrfmap.readers.native.filters import GZIP, SHUFFLE

MAP = (ROWS, COLUMNS, CHANNELS)
STRIP_ROWS, STREAMS, CORES = 16, 16, dask.system.CPU_COUNT
POOL = ThreadPoolExecutor(max(STREAMS, CORES))


class Storage(NamedTuple):
    chunks: tuple[int, int, int] = (1, 64, CHANNELS)
    dtype: str = "uint32"
    shuffle: bool = False
    packer: str = "zlib"
    noise: bool = False


STORAGES = {
    "The standard map": Storage(packer="libdeflate"),
    "Compressed by zlib": Storage(),
    "Shuffled": Storage(shuffle=True),
    "uint16": Storage(dtype="uint16"),
    "float32": Storage(dtype="float32"),
    "Split along the channels": Storage((16, 32, 128)),
    "One chunk a pixel": Storage((1, 1, CHANNELS)),
    "Small chunks": Storage((1, 8, CHANNELS)),
    "Huge chunks": Storage((1, 1024, CHANNELS)),
    "Shuffled float32 with noise in every bit": Storage(dtype="float32", shuffle=True, noise=True),
}


def standard_strip() -> np.ndarray:
    phantom = Phantom((ROWS, COLUMNS), CHANNELS, COUNTS)

    def row(y: int) -> np.ndarray:
        means = phantom.abundance(Window(y, y + 1, 0, COLUMNS)) @ phantom.spectra
        return np.random.default_rng(y).poisson(means).astype(np.uint32)

    return np.concatenate(list(POOL.map(row, range(0, ROWS, ROWS // STRIP_ROWS))))


class Chunks:
    """The whole map's chunks on the card, each with stored bytes of its own."""

    def __init__(self, strip: np.ndarray, storage: Storage) -> None:
        self.storage, self.strip = storage, strip.astype(storage.dtype)
        self.filters = (SHUFFLE, GZIP) if storage.shuffle else (GZIP,)
        if storage.noise:
            self.strip *= np.random.default_rng(0).random(strip.shape, np.float32)
        self.chunk_bytes = math.prod(storage.chunks) * self.strip.itemsize
        grid = np.indices(np.array(MAP) // storage.chunks).reshape(3, -1).T
        self.corners, repeats = grid * storage.chunks, ROWS // STRIP_ROWS
        self.streams = list(POOL.map(self._stored, self.corners[: len(grid) // repeats]))
        sizes = np.tile([len(stream) for stream in self.streams], repeats)
        self.table = np.column_stack([sizes.cumsum() - sizes, sizes, 0 * sizes])
        once = cupy.asarray(np.frombuffer(b"".join(self.streams), np.uint8))
        self.packed = cupy.concatenate([once] * repeats + [once[: inflate.PADDING]])
        self.out = cupy.full(MAP, 255, storage.dtype)

    def _stored(self, corner: np.ndarray) -> bytes:
        values = self.strip[tuple(map(slice, corner, corner + self.storage.chunks))].ravel()
        data = values.view(np.uint8).reshape(len(values), -1)
        data = (data.T if self.storage.shuffle else data).tobytes()
        compress = zlib.compress if self.storage.packer == "zlib" else deflate.zlib_compress
        return bytes(compress(data, 4))

    def decode(self, first: int, stop: int) -> None:
        table, corners = self.table[first:stop], self.corners[first:stop]
        outcomes = inflate.decode(
            self.packed, table, corners, self.storage.chunks, self.filters, self.out
        )
        assert not GPU.to_host(outcomes).any()

    def seconds(self, count: int) -> float:
        self.decode(0, count)
        return median_seconds(lambda: self.decode(0, count))

    def seconds_in_streams(self) -> float:
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
        share = len(self.table) // STREAMS

        def part(number: int) -> None:
            with streams[number]:
                self.decode(number * share, (number + 1) * share)

        list(POOL.map(part, range(STREAMS)))
        return median_seconds(lambda: list(POOL.map(part, range(STREAMS))))

    def host_rate(self) -> float:
        """Through the CPU path of the reader, a quarter of the strip for each core."""
        sample = slice(0, len(self.streams), 4)
        packed = np.frombuffer(b"".join(self.streams), np.uint8)
        starts, sizes, skipped = self.table[sample].T.copy()
        stored = SimpleNamespace(origins=self.corners[sample], sizes=sizes, skipped=skipped)
        box = tuple(slice(0, size) for size in self.strip.shape)
        outs = [np.empty_like(self.strip) for _ in range(CORES)]

        def part(out: np.ndarray) -> None:
            chunks = self.storage.chunks
            assert not decode(stored, packed, starts, chunks, self.filters, box, out).any()

        list(POOL.map(part, outs))
        seconds = median_seconds(lambda: list(POOL.map(part, outs)), repeats=1)
        return CORES * len(starts) * self.chunk_bytes / seconds

    def check(self) -> None:
        assert (self.out.reshape(-1, *self.strip.shape) == cupy.asarray(self.strip)).all()


def measure(strip: np.ndarray, storage: Storage) -> list[str]:
    chunks = Chunks(strip, storage)
    count, size = len(chunks.table), chunks.out.nbytes
    in_streams = size / chunks.seconds_in_streams()
    chunks.check()
    rates = [size / STREAMS / chunks.seconds(count // STREAMS), size / chunks.seconds(count)]
    return [
        f"{chunks.chunk_bytes / 1024:,.0f} / {chunks.table[:, 1].mean() / 1024:,.1f}",
        f"{chunks.seconds(1) * 1e3:.2f}",
        *(f"{rate / 1e9:,.1f}" for rate in (*rates, in_streams, chunks.host_rate())),
    ]


def main() -> None:
    print(f"{card()}; {processor()}")
    strip, rows = standard_strip(), []
    for name, storage in STORAGES.items():
        rows.append([name, *measure(strip, storage)])
        cupy.get_default_memory_pool().free_all_blocks()
    rates = (f"1/{STREAMS} of the map", "all in one call", f"from {STREAMS} streams", "libdeflate")
    header = ("Chunks", "KiB decoded / stored", "One alone, ms", *(f"GB/s, {r}" for r in rates))
    print_table(header, rows)


if __name__ == "__main__":
    main()
