"""The threads that read a file into pinned buffers and send those to the GPU.

They never take the GIL, which a worker's other threads would make them wait for. So they call the
C library and the CUDA driver themselves. A request is cut into shares, and the address of each
share's description, a `_SHARE`, goes to them through a pipe.

Bytes that were read lie in the core's cache, from where some hosts send them faster. Copying them
from a mapping takes less of the core. So a reader copies unless the bus is behind.
"""

import functools
import io
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

import numba
import numpy as np

from xrfmap.kernels.caching import cached_with
from xrfmap.readers.native import calls, page_copy
from xrfmap.readers.native.calls import c_function, call, pointer, read_whole
from xrfmap.readers.native.page_copy import copy_if_cached, release

UNREADABLE = -1
_SHARE = np.dtype(
    [
        (name, np.int64)
        # `runs` is the address of the first (offset, size) to read, less `skip` bytes of it.
        # `mapped` is from `page_copy.mapped_start`.
        for name in ("file", "mapped", "runs", "skip", "size", "target", "done", "status")
    ]
)
# `first` and `last` span the addresses that the present share has used of its mapping.
_READER = np.dtype([(name, np.int64) for name in ("first", "last", "bus_is_behind")])
_SHARE_BYTES, _WORD = _SHARE.itemsize, 8
compiled = cached_with([Path(calls.__file__), Path(page_copy.__file__)])


class Functions(NamedTuple):
    pread: int
    read: int
    write: int
    pipe: int
    close: int
    set_context: int
    await_stream: int
    await_event: int
    is_pending: int
    record: int
    send: int
    paging: page_copy.Paging


def _driver() -> tuple[int, ...]:
    names = ("CtxSetCurrent", "StreamSynchronize", "EventSynchronize", "EventQuery", "EventRecord")
    return tuple(c_function(f"cu{n}", "libcuda.so.1") for n in (*names, "MemcpyHtoDAsync_v2"))


@functools.cache
def _functions() -> Functions:
    system = (c_function(name) for name in Functions._fields[:5])
    return Functions._make([*system, *_driver(), page_copy.paging()])


def request(
    queue: int,
    stream: int,
    file: io.FileIO,
    mapped: int,
    offsets: np.ndarray,
    sizes: np.ndarray,
    share_bytes: int,
    target: int,
) -> int:
    """Have the runs sent to `target`, and wait. Returns 0, UNREADABLE or a CUDA error code."""
    runs = np.column_stack([offsets, sizes]).astype(np.int64, copy=False)
    ends = np.cumsum(sizes)
    starts = np.arange(0, ends[-1], share_bytes)
    first = np.searchsorted(ends, starts, side="right")
    shares = np.zeros(len(starts), _SHARE)
    shares["file"], shares["mapped"] = file.fileno(), mapped
    shares["runs"] = runs.ctypes.data + first * runs.strides[0]
    shares["skip"] = starts - (ends - sizes)[first]
    shares["size"] = np.minimum(ends[-1] - starts, share_bytes)
    shares["target"] = target + starts
    return _request(_functions(), queue, stream, shares)


def reader(waiting: int, context: int, stream: int, ring: np.ndarray, slot_bytes: int) -> Thread:
    """Start a thread that serves until the queue is closed. `ring` lists (address, event)."""
    arguments = (_functions(), waiting, context, stream, ring, slot_bytes)
    # A thread that failed to compile would leave every request waiting.
    _serve.compile(tuple(map(numba.typeof, arguments)))
    thread = Thread(target=_serve, args=arguments, name="xrfmap-reader", daemon=True)
    thread.start()
    return thread


@compiled
def _request(c: Any, queue: int, stream: int, shares: Any) -> int:
    status = call(c.await_stream, (stream,))
    if status:
        return status
    ends, word = np.empty(2, np.int32), np.empty(1, np.int64)
    if call(c.pipe, (_at(ends),)):
        return UNREADABLE
    for number in range(len(shares)):
        shares[number].done = ends[1]
        word[0] = _at(shares) + number * shares.itemsize
        _pass(c.write, queue, word)
    for _ in range(len(shares)):
        _pass(c.read, ends[0], word)
    for end in ends:
        call(c.close, (np.int64(end),))
    for share in shares:
        status = status or share.status
    return status


@compiled
def _serve(c: Any, waiting: int, context: int, stream: int, ring: Any, slot_bytes: int) -> None:
    call(c.set_context, (context,))
    word, own = np.empty(1, np.int64), np.zeros(1, _READER)
    while _pass(c.read, waiting, word):
        share = numba.carray(pointer(word[0]), _SHARE_BYTES).view(_SHARE)[0]
        own[0].first = own[0].last = 0
        status = _send(c, share, stream, ring, slot_bytes, own[0])
        # Once a share, since it interrupts every core of the process.
        if own[0].last:
            release(c.paging, own[0].first, own[0].last)
        for slot in range(len(ring)):
            failure = call(c.await_event, (ring[slot, 1],))
            status = status or failure
        share.status = status
        _pass(c.write, share.done, word)


@numba.njit(nogil=True)
def _send(c: Any, share: Any, stream: int, ring: Any, slot_bytes: int, own: Any) -> int:
    run, skip, sent, turn = share.runs, share.skip, 0, 0
    while sent < share.size:
        address, event = ring[turn % len(ring), 0], ring[turn % len(ring), 1]
        if turn >= len(ring):
            own.bus_is_behind = call(c.is_pending, (event,))
            status = call(c.await_event, (event,)) if own.bus_is_behind else 0
            if status:
                return status
        filled, wanted = 0, min(slot_bytes, share.size - sent)
        while filled < wanted:
            offset, length = numba.carray(pointer(run), 2 * _WORD).view(np.int64)
            size = min(length - skip, wanted - filled)
            if not _fetch(c, share, offset + skip, size, address + filled, own):
                return UNREADABLE
            filled, skip = filled + size, skip + size
            if skip == length:
                run, skip = run + 2 * _WORD, 0
        status = call(c.send, (share.target + sent, address, filled, stream))
        status = max(status, call(c.record, (event, stream)))
        if status:
            return status
        sent, turn = sent + filled, turn + 1
    return 0


@numba.njit(nogil=True)
def _fetch(c: Any, share: Any, offset: int, size: int, address: int, own: Any) -> bool:
    source = share.mapped + offset
    if own.bus_is_behind or not (share.mapped and copy_if_cached(c.paging, address, source, size)):
        return read_whole(c.pread, share.file, offset, size, address)
    own.first, own.last = min(own.first or source, source), max(own.last, source + size)
    return True


@numba.njit(nogil=True)
def _pass(function: int, pipe: int, word: Any) -> bool:
    """Read or write one word, which a pipe never splits. False at the pipe's end."""
    while True:
        count = call(function, (np.int64(pipe), _at(word), _WORD))
        # Nothing but a signal makes it fail.
        if count >= 0:
            return count > 0


@numba.njit(nogil=True)
def _at(array: Any) -> Any:
    return np.int64(array.ctypes.data)
