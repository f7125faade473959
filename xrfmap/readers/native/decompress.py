"""Decompress a chunk of LZF, Blosc, LZ4, Zstd or bitshuffle in a loop without the GIL.

Each size in a chunk's headers is checked here, before a library is given it.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types

from xrfmap.kernels.caching import callback_cached_with
from xrfmap.readers.native import calls, filters
from xrfmap.readers.native.calls import address_of, call, copy, pointer
from xrfmap.readers.native.filters import (
    BITSHUFFLE,
    BITSHUFFLE_LZ4,
    BITSHUFFLE_ZSTD,
    BLOSC,
    LZ4,
    LZF,
    ZARR_LZ4,
    ZSTD,
)

# The members of a context. `_SPARE` is memory as large as the output's room.
_CODE, _ITEMSIZE, _SPARE, _STATE, _DECOMPRESS, _TRANSPOSE = range(6)
_WORDS = types.CPointer(types.int64)
_BAD = -1
_BLOSC_HEADER_BYTES = 16
# Of LZ4 and bitshuffle: the decoded size in 8 bytes, and that of a block in 4.
_HEADER_BYTES = 12
_DEFAULT_BITSHUFFLE_BYTES = 8192


@contextlib.contextmanager
def decompressor(code: int, itemsize: int, room: int) -> Iterator[tuple[int, int]]:
    """Yield what `libdeflate.inflater` does, for another filter and outputs of up to `room`."""
    found = ([], []) if code == LZF else filters.functions(code)
    assert found is not None
    functions, make_and_free = found
    with contextlib.ExitStack() as held:
        state = 0
        if make_and_free:
            if not (state := make_and_free[0]()):
                raise MemoryError
            held.callback(make_and_free[1], state)
        if code == filters.ZARR_GZIP:
            yield address_of(functions[0]), state
            return
        spare = np.empty(room if len(functions) > 1 else 0, np.uint8)
        members = [code, itemsize, spare.ctypes.data, state, *map(address_of, functions)]
        context = np.array([*members, 0], np.int64)
        yield _decompress.address, context.ctypes.data


@numba.njit(nogil=True)
def _number(address: int, size: int, big_endian: bool) -> int:
    data, value = pointer(address), np.int64(0)
    for i in range(size):
        value = value << 8 | np.int64(data[i if big_endian else size - 1 - i])
    return int(value)


@numba.njit(nogil=True)
def _in_blocks(context: Any, source: int, size: int, target: int, room: int) -> int:
    """Decode the blocks of LZ4 or bitshuffle, each of which follows its stored size."""
    if size < _HEADER_BYTES:
        return _BAD
    code, itemsize = context[_CODE], context[_ITEMSIZE]
    total, block = _number(source, 8, True), _number(source + 8, 4, True)
    # Bitshuffle takes values by eights, and stores the rest as they are.
    unit = 1 if code == LZ4 else 8 * itemsize
    if code != LZ4 and not block:
        block = _DEFAULT_BITSHUFFLE_BYTES
    if not 0 < total <= room or not block or block % unit:
        return _BAD
    end, source, in_blocks = source + size, source + _HEADER_BYTES, total - total % unit
    for done in range(0, in_blocks, block):
        wanted = min(block, in_blocks - done)
        if end - source < 4:
            return _BAD
        stored, source = _number(source, 4, True), source + 4
        if stored > end - source:
            return _BAD
        into = target + done if code == LZ4 else context[_SPARE]
        if code == LZ4 and stored == wanted:
            copy(into, source, wanted)
        elif code == BITSHUFFLE_ZSTD:
            if (
                call(context[_DECOMPRESS], (context[_STATE], into, wanted, source, stored))
                != wanted
            ):
                return _BAD
        elif call(context[_DECOMPRESS], (source, into, stored, wanted)) != wanted:
            return _BAD
        if code != LZ4:
            values = wanted // itemsize
            if call(context[_TRANSPOSE], (into, target + done, values, itemsize)) < 0:
                return _BAD
        source += stored
    if end - source < total - in_blocks:
        return _BAD
    copy(target + in_blocks, source, total - in_blocks)
    return total


@numba.njit(nogil=True)
def _lzf(source: int, size: int, target: int, room: int) -> int:
    """Decode LZF by words. liblzf copies by bytes, and takes several times as long on spectra."""
    at = done = 0
    while at < size:
        control = _number(source + at, 1, True)
        at += 1
        if control < 32:
            length = control + 1
            if length > min(size - at, room - done):
                return _BAD
            if min(size - at, room - done) >= 32:
                copy(target + done, source + at, 32)
            else:
                copy(target + done, source + at, length)
            at, done = at + length, done + length
            continue
        length = (control >> 5) + 2
        if length == 9 and at < size:
            length += _number(source + at, 1, True)
            at += 1
        if at == size:
            return _BAD
        distance = ((control & 31) << 8) + _number(source + at, 1, True) + 1
        if distance > done or length > room - done:
            return _BAD
        # A short pattern is repeated until a word can be copied from a whole number of them.
        singly = 0 if distance >= 8 else min(length, 8)
        if room - done < length + 8:
            singly = length
        for i in range(done, done + singly):
            copy(target + i, target + i - distance, 1)
        if distance < 8:
            distance *= 7 // distance + 1
        for i in range(done + singly, done + length, 8):
            copy(target + i, target + i - distance, 8)
        at, done = at + 1, done + length
    return done


@callback_cached_with(
    [Path(calls.__file__), Path(filters.__file__)], types.int32(_WORDS, *[types.int64] * 4, _WORDS)
)
def _decompress(context: Any, source: int, size: int, target: int, room: int, written: Any) -> int:
    code, itemsize, function = context[_CODE], context[_ITEMSIZE], context[_DECOMPRESS]
    count = _BAD
    # The libraries take sizes as ints.
    if not 0 < size < 2**31:
        return 1
    if code in (LZ4, BITSHUFFLE_LZ4, BITSHUFFLE_ZSTD):
        count = _in_blocks(context, source, size, target, room)
    elif code == ZSTD:
        count = call(function, (context[_STATE], target, room, source, size))
    elif code == LZF:
        count = _lzf(source, size, target, room)
    elif code == BLOSC:
        # Blosc is not told the chunk's size, and believes its header.
        declared = _number(source + 12, 4, False) if size >= _BLOSC_HEADER_BYTES else 0
        if _BLOSC_HEADER_BYTES <= declared <= size:
            count = call(function, (source, target, room, 1))
    elif code == ZARR_LZ4 and size > 4:
        total = _number(source, 4, False)
        if total <= room and call(function, (source + 4, target, size - 4, total)) == total:
            count = total
    elif code == BITSHUFFLE and size <= room and not size % itemsize:
        count = call(function, (source, target, size // itemsize, itemsize, 0))
    written[0] = count
    return count <= 0
