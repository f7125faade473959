"""Undo the filters of all the chunks of a selection, in one call without the GIL.

Threads that take the GIL for each chunk queue up behind one another, and a map stored one chunk
a pixel has millions. So this module works on addresses, as the C that it stands in for would.
"""

import math
from contextlib import AbstractContextManager
from typing import Any

import numba
import numpy as np

from xrfmap.boxes import Box
from xrfmap.readers.hdf5.chunks import StoredChunks
from xrfmap.readers.hdf5.filters import MAX_DIRECT_RANK
from xrfmap.readers.native.calls import call, compiled, copy, pointer
from xrfmap.readers.native.filters import FLETCHER32, GZIP, SHUFFLE, compressors
from xrfmap.readers.native.libdeflate import inflater

# HDF5 may still read a doubtful chunk: it knows an old checksum, and edges left unfiltered.
DECODED, DOUBTFUL, DAMAGED = 0, 1, 2
_CHECKSUM_BYTES = 4


def decode(
    stored: StoredChunks,
    packed: np.ndarray,
    starts: np.ndarray,
    chunks: tuple[int, ...],
    filters: tuple[int, ...],
    box: Box,
    out: np.ndarray,
) -> np.ndarray:
    """Put the part of each chunk that lies in `box` into `out`. Returns each chunk's outcome."""
    rank = len(chunks)
    steps = [math.prod(chunks[axis + 1 :]) * out.itemsize for axis in range(rank)]
    # The innermost loop runs along the axis that is written in sequence.
    order = sorted(range(rank), key=lambda axis: (chunks[axis] > 1, -out.strides[axis]))
    geometry = np.ones((4, MAX_DIRECT_RANK), np.int64)
    geometry[:, -rank:] = np.array([chunks, steps, out.shape, out.strides])[:, order]
    corners = np.zeros((len(starts), MAX_DIRECT_RANK), np.int64)
    corners[:, -rank:] = (stored.origins - [part.start for part in box])[:, order]
    table = np.column_stack([packed.ctypes.data + starts, stored.sizes, stored.skipped])
    chunk_bytes = math.prod(chunks) * out.itemsize
    scratch = np.empty((2, max(chunk_bytes + _CHECKSUM_BYTES, stored.sizes.max())), np.uint8)
    outcomes = np.zeros(len(starts), np.int64)
    with _decompressor(filters, out.itemsize, scratch.shape[1]) as decompressor:
        _decode(
            table,
            corners,
            geometry,
            np.array(filters, np.int64),
            (out.ctypes.data, out.itemsize, chunk_bytes),
            (scratch[0].ctypes.data, scratch[1].ctypes.data, scratch.shape[1]),
            decompressor,
            outcomes,
        )
    return outcomes


def _decompressor(
    filters: tuple[int, ...], itemsize: int, room: int
) -> AbstractContextManager[tuple[int, int]]:
    (code,) = compressors(filters) or [GZIP]
    if code == GZIP:
        return inflater()
    from xrfmap.readers.native.decompress import decompressor

    return decompressor(code, itemsize, room)


@compiled
def _decode(
    table: Any,
    corners: Any,
    geometry: Any,
    filters: Any,
    output: Any,
    scratch: Any,
    decompressor: Any,
    outcomes: Any,
) -> None:
    out, itemsize, chunk_bytes = output
    spare, other_spare, room = scratch
    decompress, context = decompressor
    for chunk in range(len(table)):
        source, size, skipped = table[chunk, 0], table[chunk, 1], table[chunk, 2]
        home = _home(corners[chunk], geometry, out)
        written = outcomes[chunk:]
        outcome = DECODED
        for stage in range(len(filters) - 1, -1, -1):
            if skipped >> stage & 1:
                continue
            if filters[stage] == FLETCHER32:
                size -= _CHECKSUM_BYTES
                if size < 0 or not _checksum_holds(source, size):
                    outcome = DOUBTFUL
                    break
                continue
            target, limit = other_spare if source == spare else spare, room
            if stage == 0 and home and (filters[0] != SHUFFLE or size == chunk_bytes):
                target, limit = home, chunk_bytes
            if filters[stage] != SHUFFLE:
                size_address = np.int64(written.ctypes.data)
                if call(decompress, (context, source, size, target, limit, size_address)):
                    unfiltered = filters[stage] == GZIP and table[chunk, 1] == chunk_bytes
                    outcome = DOUBTFUL if unfiltered else DAMAGED
                    break
                size = written[0]
            else:
                _unshuffle(source, target, size, itemsize)
            source = target
        if outcome == DECODED and size != chunk_bytes:
            outcome = DAMAGED
        if outcome == DECODED and source != home:
            _place(source, corners[chunk], geometry, out, itemsize)
        outcomes[chunk] = outcome


@numba.njit(nogil=True)
def _home(corner: Any, geometry: Any, out: int) -> int:
    """Return the address of a chunk that lies in the output whole and in one run; else 0."""
    for axis in range(MAX_DIRECT_RANK):
        size = geometry[0, axis]
        if corner[axis] < 0 or corner[axis] + size > geometry[2, axis]:
            return 0
        if size > 1 and geometry[1, axis] != geometry[3, axis]:
            return 0
        out += corner[axis] * geometry[3, axis]
    return out


@numba.njit(nogil=True)
def _place(source: int, corner: Any, geometry: Any, out: int, itemsize: int) -> None:
    n0 = n1 = n2 = n3 = 0
    for axis in range(MAX_DIRECT_RANK):
        first = max(corner[axis], 0)
        n0, n1, n2 = n1, n2, n3
        n3 = min(corner[axis] + geometry[0, axis], geometry[2, axis]) - first
        source += (first - corner[axis]) * geometry[1, axis]
        out += first * geometry[3, axis]
    from_step, to_step = geometry[1, 3], geometry[3, 3]
    for i in range(n0):
        for j in range(n1):
            for k in range(n2):
                src = source + i * geometry[1, 0] + j * geometry[1, 1] + k * geometry[1, 2]
                dst = out + i * geometry[3, 0] + j * geometry[3, 1] + k * geometry[3, 2]
                if from_step == itemsize and to_step == itemsize:
                    copy(dst, src, n3 * itemsize)
                    continue
                # A copy of constant size compiles to one move.
                for _ in range(n3):
                    if itemsize == 4:
                        copy(dst, src, 4)
                    elif itemsize == 2:
                        copy(dst, src, 2)
                    elif itemsize == 8:
                        copy(dst, src, 8)
                    else:
                        copy(dst, src, 1)
                    src += from_step
                    dst += to_step


@numba.njit(nogil=True)
def _unshuffle(source: int, target: int, size: int, itemsize: int) -> None:
    count = size // itemsize
    src, dst = pointer(source), pointer(target)
    # With a constant width the compiler turns these loops into vector shuffles.
    if itemsize == 2:
        for i in range(count):
            for byte in range(2):
                dst[2 * i + byte] = src[byte * count + i]
    elif itemsize == 4:
        for i in range(count):
            for byte in range(4):
                dst[4 * i + byte] = src[byte * count + i]
    elif itemsize == 8:
        for i in range(count):
            for byte in range(8):
                dst[8 * i + byte] = src[byte * count + i]
    else:
        count = 0
    done = count * itemsize
    copy(target + done, source + done, size - done)


@numba.njit(nogil=True)
def _checksum_holds(source: int, size: int) -> bool:
    """Verify HDF5's Fletcher-32: of big-endian words, stored little-endian after the data."""
    data = pointer(source)
    low = high = stored = np.int64(0)
    for block in range(0, size, 8192):
        for i in range(block, min(block + 8192, size), 2):
            low += np.int64(data[i]) << 8 | (np.int64(data[i + 1]) if i + 1 < size else 0)
            high += low
        for _ in range(4):
            low = (low & 0xFFFF) + (low >> 16)
            high = (high & 0xFFFF) + (high >> 16)
    for byte in range(_CHECKSUM_BYTES):
        stored |= np.int64(data[size + byte]) << 8 * byte
    return stored == high << 16 | low
