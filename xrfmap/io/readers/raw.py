"""Arrays that lie uncompressed in one run of a file."""

import io
import math
from pathlib import Path

import numpy as np

from xrfmap.errors import InputError
from xrfmap.io.readers.base import Array, Box, chunks_in, delivered, slab_shape, whole, within

# Reading through a gap of this size costs about as much as one more system call.
SMALL_GAP_BYTES = 16_384
_STAGING_BYTES = 2**21


class RawArray(Array):
    def __init__(
        self,
        path: Path,
        offset: int,
        shape: tuple[int, ...],
        stored: np.dtype,
        fortran: bool = False,
    ) -> None:
        self.files = (path,)
        self.shape = shape
        self.dtype = delivered(stored)
        self.fortran = fortran
        self._offset = offset
        self._stored = stored

    def check(self) -> None:
        needed = self._offset + math.prod(self.shape) * self._stored.itemsize
        if (size := self.files[0].stat().st_size) < needed:
            raise InputError(
                f"{self.files[0]} is truncated: it has {size:,} bytes, "
                f"and its shape {self.shape} needs {needed:,}"
            )

    def read(self, box: Box, out: np.ndarray) -> None:
        # A handle for each read: threads share no file position, and none is left open.
        with io.FileIO(self.files[0]) as file:
            if self.fortran:
                read_box(file, self._offset, self.shape[::-1], self._stored, box[::-1], out.T)
            else:
                read_box(file, self._offset, self.shape, self._stored, box, out)


def read_exactly(file: io.RawIOBase, offset: int, into: memoryview) -> None:
    file.seek(offset)
    while into:
        if not (count := file.readinto(into)):
            raise OSError(f"the file is truncated: it ends before byte {offset + len(into):,}")
        offset += count
        into = into[count:]


def read_box(
    file: io.RawIOBase,
    offset: int,
    shape: tuple[int, ...],
    stored: np.dtype,
    box: Box,
    out: np.ndarray,
) -> None:
    """Read part of the C-ordered array at `offset`, straight into `out` if their orders agree."""
    wide = _without_small_gaps(box, shape, stored.itemsize)
    if wide == box and out.flags.c_contiguous and stored.itemsize == out.itemsize:
        _read_runs(file, offset, shape, box, out)
        if not stored.isnative:
            out.byteswap(inplace=True)
        return
    wide_shape = tuple(part.stop - part.start for part in wide)
    step = slab_shape(wide_shape, _STAGING_BYTES // stored.itemsize)
    staging = np.empty(math.prod(step), stored)
    for slab in chunks_in(whole(wide_shape), step):
        piece = tuple(
            slice(w.start + s.start, w.start + s.stop) for w, s in zip(wide, slab, strict=True)
        )
        wanted = tuple(p if w == b else b for p, w, b in zip(piece, wide, box, strict=True))
        piece_shape = [part.stop - part.start for part in piece]
        values = staging[: math.prod(piece_shape)].reshape(piece_shape)
        _read_runs(file, offset, shape, piece, values)
        out[within(wanted, box)] = values[within(wanted, piece)]


def _without_small_gaps(box: Box, shape: tuple[int, ...], itemsize: int) -> Box:
    """`box` with its inner axes taken whole for as long as that wastes little."""
    wide = list(box)
    for axis in range(len(shape) - 1, 0, -1):
        step = math.prod(shape[axis + 1 :]) * itemsize
        gap = (shape[axis] - (box[axis].stop - box[axis].start)) * step
        if gap > SMALL_GAP_BYTES or (gap and shape[axis] * step > 4 * SMALL_GAP_BYTES):
            break
        wide[axis] = slice(0, shape[axis])
    return tuple(wide)


def _read_runs(
    file: io.RawIOBase, offset: int, shape: tuple[int, ...], box: Box, out: np.ndarray
) -> None:
    steps = [math.prod(shape[axis + 1 :]) * out.itemsize for axis in range(len(shape))]
    cut = max((axis for axis, size in enumerate(shape) if out.shape[axis] < size), default=0)
    starts = np.array([offset + box[cut].start * steps[cut]])
    for axis in range(cut):
        starts = np.add.outer(starts, np.arange(box[axis].start, box[axis].stop) * steps[axis])
    run = out.shape[cut] * steps[cut]
    target = out.reshape(-1).view(np.uint8).data
    for number, start in enumerate(starts.ravel().tolist()):
        read_exactly(file, start, target[number * run : (number + 1) * run])
