"""Decoding very large chunks once, however many windows are cut from them."""

import io
import itertools
import math
import tempfile
import threading
import weakref
from collections import OrderedDict

import numpy as np

from xrfmap.io.readers.base import (
    Array,
    Box,
    DamagedChunks,
    PerProcess,
    chunks_in,
    extent,
    overlap,
    within,
)
from xrfmap.io.readers.raw import read_box
from xrfmap.io.readers.views import View

# A tile is all the chunks over the same pixels. Windows hold smaller tiles whole.
LARGE_TILE_BYTES = 2**25
# Tiles are kept in memory up to this size in all; a larger one goes to a temporary file.
MEMORY_BYTES = 2**28


def unpacked_if_large(array: Array, spatial: tuple[int, ...], share: int = 1) -> Array:
    """`share` is the number of arrays that are read side by side and divide the memory."""
    if array.chunks is None or not array.decodes_whole_chunks:
        return array
    tile = tuple(
        min(array.chunks[axis], size) if axis in spatial else size
        for axis, size in enumerate(array.shape)
    )
    if math.prod(tile) * array.dtype.itemsize <= LARGE_TILE_BYTES // share:
        return array
    return Unpacked(array, tile, spatial, MEMORY_BYTES // share)


class Unpacked(View):
    """Keeps the latest tiles. They go when this object does, at the end of the job."""

    def __init__(
        self, base: Array, tile: tuple[int, ...], spatial: tuple[int, ...], memory: int
    ) -> None:
        super().__init__(base)
        self._tile, self._spatial = tile, spatial
        tile_bytes = math.prod(tile) * base.dtype.itemsize
        # Windows come in row order, so a row of tiles is in use at a time, and then the next.
        across = -(-base.shape[spatial[-1]] // tile[spatial[-1]]) if len(spatial) > 1 else 1
        self._capacity = min(2 * across, math.prod(-(-base.shape[a] // tile[a]) for a in spatial))
        self._on_disk = min(self._capacity, across + 1) * tile_bytes > memory
        if not self._on_disk:
            self._capacity = memory // tile_bytes
        self._kept: PerProcess[tuple[threading.Lock, OrderedDict]] = PerProcess()

    def read(self, box: Box, out: np.ndarray) -> None:
        damaged: list[Box] = []
        cause = ""
        for piece in chunks_in(box, self._tile):
            area = tuple(
                slice(start := part.start - part.start % size, min(start + size, limit))
                for part, size, limit in zip(piece, self._tile, self.shape, strict=True)
            )
            target = out[within(piece, box)]
            try:
                if all(piece[axis] == area[axis] for axis in self._spatial):
                    self.base.read(piece, target)
                else:
                    self._tile_of(area).read(piece, target)
            except DamagedChunks as error:
                damaged += error.boxes
                cause = str(error)
        if damaged:
            raise DamagedChunks(damaged, cause)

    def _tile_of(self, area: Box) -> "_Tile":
        lock, tiles = self._kept.get(lambda: (threading.Lock(), OrderedDict()))
        key = tuple(part.start for part in area)
        with lock:
            slot = tiles.setdefault(key, PerProcess())
            tiles.move_to_end(key)
            while len(tiles) > min(self._capacity, 64):
                tiles.popitem(last=False)
        return slot.get(lambda: _Tile(self.base, area, self._on_disk))


class _Tile:
    def __init__(self, base: Array, area: Box, on_disk: bool) -> None:
        self._area, self._dtype = area, base.dtype
        self._damage = DamagedChunks([], "")
        self._values = None if on_disk else np.empty(extent(area), base.dtype)
        self._lock = threading.Lock()
        # In the file, each piece lies in one run: (its box, its offset).
        self._pieces: list[tuple[Box, int]] = []
        if self._values is not None:
            try:
                base.read(area, self._values)
            except DamagedChunks as error:
                self._damage = DamagedChunks(error.boxes, str(error))
            return
        self._file: io.RawIOBase = tempfile.TemporaryFile(buffering=0, prefix="xrfmap-")  # type: ignore[assignment]  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for chunk in chunks_in(area, base.chunks or base.shape):
            try:
                for piece, values in base.pieces(chunk):
                    self._append(piece, values)
            except DamagedChunks as error:
                self._damage = DamagedChunks([*self._damage.boxes, chunk], str(error))
        self._bounds = np.array(
            [[(part.start, part.stop) for part in piece] for piece, _ in self._pieces], np.int64
        ).reshape(-1, len(area), 2)

    def _append(self, piece: Box, values: np.ndarray) -> None:
        self._pieces.append((piece, self._file.tell()))
        rest = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise OSError(
                f"its chunks are too large for memory, and unpacking them in "
                f"{tempfile.gettempdir()} failed ({error.strerror}); set TMPDIR to a larger disk"
            ) from None

    def read(self, box: Box, out: np.ndarray) -> None:
        if self._values is not None:
            out[...] = self._values[within(box, self._area)]
        else:
            starts, stops = np.array([(part.start, part.stop) for part in box]).T
            touched = ((self._bounds[..., 0] < stops) & (self._bounds[..., 1] > starts)).all(axis=1)
            for piece, offset in itertools.compress(self._pieces, touched):
                shared = overlap(piece, box)
                assert shared is not None
                wanted, target = within(shared, piece), out[within(shared, box)]
                with self._lock:
                    read_box(self._file, offset, extent(piece), self._dtype, wanted, target)
        if damaged := [shared for bad in self._damage.boxes if (shared := overlap(bad, box))]:
            raise DamagedChunks(damaged, str(self._damage))
