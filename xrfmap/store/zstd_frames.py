"""The layout of a zstd frame (RFC 8878) that holds an array's bytes as they are."""

import functools
import itertools
import math
import struct
from typing import NamedTuple

import numpy as np

# The magic number; a size of four bytes and a checksum; a window of 512 KiB.
_FRAME_START = b"\x28\xb5\x2f\xfd\x84\x48"
_BLOCK_BYTES = 2**17


class Frame(NamedTuple):
    """All but the checksum, which follows.

    `parts` has the (address, size) of each run of bytes, in the array or else in `headers`.
    """

    parts: np.ndarray
    in_array: np.ndarray
    headers: np.ndarray


def frame(values: np.ndarray) -> Frame:
    """For less than 4 GiB. Nothing is copied, so it holds for as long as `values` lives."""
    parts, in_array, headers = _from_address_0(values.shape, values.strides, values.itemsize)
    parts = parts.copy()
    parts[:, 0] += in_array * values.ctypes.data
    return Frame(parts, in_array, headers)


@functools.lru_cache(maxsize=16)
def _from_address_0(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Frame:
    size, done = math.prod(shape) * itemsize, 0
    headers = bytearray(_FRAME_START + struct.pack("<I", size))
    parts = [(0, len(headers), False)]
    starts, run_bytes = _runs(shape, strides, itemsize)
    for start in starts:
        stop = start + run_bytes
        while start < stop:
            if done % _BLOCK_BYTES == 0:
                parts.append((len(headers), 3, False))
                is_last = size - done <= _BLOCK_BYTES
                headers += (min(size - done, _BLOCK_BYTES) << 3 | is_last).to_bytes(3, "little")
            length = min(stop - start, _BLOCK_BYTES - done % _BLOCK_BYTES)
            parts.append((start, length, True))
            start, done = start + length, done + length
    table, stored = np.array(parts, np.int64), np.frombuffer(bytes(headers), np.uint8)
    in_array = table[:, 2] == 1
    table[~in_array, 0] += stored.ctypes.data
    return Frame(table[:, :2], in_array, stored)


def _runs(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[list[int], int]:
    """The offsets and the size of the longest runs of bytes that make up an array."""
    outer, run_bytes = len(shape), itemsize
    while outer and (strides[outer - 1] == run_bytes or shape[outer - 1] == 1):
        outer -= 1
        run_bytes *= shape[outer]
    steps = ([i * strides[axis] for i in range(shape[axis])] for axis in range(outer))
    return [sum(offsets) for offsets in itertools.product(*steps)], run_bytes
