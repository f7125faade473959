"""The threads that read a file into pinned buffers and send those to the GPU.

They never take the GIL, which a worker's other threads would make them wait for. So they call the
C library and the CUDA driver themselves. A request is cut into parts, and the address of each
part's description, a `_PART`, goes to them through a pipe.
"""

import ctypes
import functools
import io
from threading import Thread
from typing import Any, NamedTuple

import numba
import numpy as np

from xrfmap.readers.native.calls import address_of, call, compiled, pointer, read_whole

UNREADABLE = -1
_PART = np.dtype(
    [
        (name, np.int64)
        # `runs` is the address of the first (offset, size) to read, less `skip` bytes of it.
        for name in ("file", "runs", "skip", "size", "target", "done", "status")
    ]
)
_PART_BYTES, _WORD = _PART.itemsize, 8


class Functions(NamedTuple):
    pread: int
    read: int
    write: int
    pipe: int
    close: int
    set_context: int
    await_stream: int
    await_event: int
    record: int
    send: int


def _driver() -> tuple[int, ...]:
    library = ctypes.CDLL("libcuda.so.1")
    names = ("CtxSetCurrent", "StreamSynchronize", "EventSynchronize", "EventRecord")
    return tuple(address_of(getattr(library, f"cu{n}")) for n in (*names, "MemcpyHtoDAsync_v2"))


@functools.cache
def _functions() -> Functions:
    library = ctypes.CDLL(None)
    system = (address_of(getattr(library, name)) for name in Functions._fields[:5])
    return Functions._make([*system, *_driver()])


def request(
    queue: int,
    stream: int,
    file: io.FileIO,
    offsets: np.ndarray,
    sizes: np.ndarray,
    part_bytes: int,
    target: int,
) -> int:
    """Have the runs sent to `target`, and wait. Returns 0, UNREADABLE or a CUDA error code."""
    runs = np.column_stack([offsets, sizes]).astype(np.int64, copy=False)
    ends = np.cumsum(sizes)
    starts = np.arange(0, ends[-1], part_bytes)
    first = np.searchsorted(ends, starts, side="right")
    parts = np.zeros(len(starts), _PART)
    parts["file"] = file.fileno()
    parts["runs"] = runs.ctypes.data + first * runs.strides[0]
    parts["skip"] = starts - (ends - sizes)[first]
    parts["size"] = np.minimum(ends[-1] - starts, part_bytes)
    parts["target"] = target + starts
    return _request(_functions(), queue, stream, parts)


def reader(waiting: int, context: int, stream: int, ring: np.ndarray, slot_bytes: int) -> Thread:
    """Start a thread that serves until the queue is closed. `ring` lists (address, event)."""
    arguments = (_functions(), waiting, context, stream, ring, slot_bytes)
    # A thread that failed to compile would leave every request waiting.
    _serve.compile(tuple(map(numba.typeof, arguments)))
    thread = Thread(target=_serve, args=arguments, name="xrfmap-reader", daemon=True)
    thread.start()
    return thread


@compiled
def _request(c: Any, queue: int, stream: int, parts: Any) -> int:
    status = call(c.await_stream, (stream,))
    if status:
        return status
    ends, word = np.empty(2, np.int32), np.empty(1, np.int64)
    if call(c.pipe, (_at(ends),)):
        return UNREADABLE
    for number in range(len(parts)):
        parts[number].done = ends[1]
        word[0] = _at(parts) + number * parts.itemsize
        _pass(c.write, queue, word)
    for _ in range(len(parts)):
        _pass(c.read, ends[0], word)
    for end in ends:
        call(c.close, (np.int64(end),))
    for part in parts:
        status = status or part.status
    return status


@compiled
def _serve(c: Any, waiting: int, context: int, stream: int, ring: Any, slot_bytes: int) -> None:
    call(c.set_context, (context,))
    word = np.empty(1, np.int64)
    while _pass(c.read, waiting, word):
        part = numba.carray(pointer(word[0]), _PART_BYTES).view(_PART)[0]
        status = _send(c, part, stream, ring, slot_bytes)
        for slot in range(len(ring)):
            failure = call(c.await_event, (ring[slot, 1],))
            status = status or failure
        part.status = status
        _pass(c.write, part.done, word)


@numba.njit(nogil=True)
def _send(c: Any, part: Any, stream: int, ring: Any, slot_bytes: int) -> int:
    run, skip, sent, turn = part.runs, part.skip, 0, 0
    while sent < part.size:
        address, event = ring[turn % len(ring), 0], ring[turn % len(ring), 1]
        if turn >= len(ring):
            status = call(c.await_event, (event,))
            if status:
                return status
        filled, wanted = 0, min(slot_bytes, part.size - sent)
        while filled < wanted:
            offset, length = numba.carray(pointer(run), 2 * _WORD).view(np.int64)
            size = min(length - skip, wanted - filled)
            if not read_whole(c.pread, part.file, offset + skip, size, address + filled):
                return UNREADABLE
            filled, skip = filled + size, skip + size
            if skip == length:
                run, skip = run + 2 * _WORD, 0
        status = call(c.send, (part.target + sent, address, filled, stream))
        status = max(status, call(c.record, (event, stream)))
        if status:
            return status
        sent, turn = sent + filled, turn + 1
    return 0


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
