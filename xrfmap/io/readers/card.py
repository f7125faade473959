"""Moving a file's bytes to the GPU while they are being read.

Each thread reads into a ring of small pinned buffers, and the card fetches one while the next is
filled. The bytes are still in the processor's cache by then, and host memory does not grow with
the piece. The loop calls the CUDA driver itself: from Python it would take the GIL three times a
buffer.
"""

import ctypes
import functools
import io
import threading
from typing import Any

import numba
import numpy as np

from xrfmap.io.native import address_of, call
from xrfmap.io.readers.runs import pread_address, read_whole
from xrfmap.kernels.device import GPU, Array

SLOTS, SLOT_BYTES = 4, 2**20
BLOCKING = True
_UNREADABLE = -1
_of_this_thread = threading.local()


class _Ring:
    def __init__(self) -> None:
        cuda = GPU.xp.cuda
        self._memory = cuda.alloc_pinned_memory(SLOTS * SLOT_BYTES)
        # A thread that sleeps while it waits leaves its core to the threads that read.
        self._events = [cuda.Event(block=BLOCKING, disable_timing=True) for _ in range(SLOTS)]
        self.slot_bytes = SLOT_BYTES
        self.slots = np.array(
            [(self._memory.ptr + i * SLOT_BYTES, e.ptr) for i, e in enumerate(self._events)]
        )


@functools.cache
def _driver() -> tuple[int, ...]:
    library = ctypes.CDLL("libcuda.so.1")
    names = ("cuEventSynchronize", "cuMemcpyHtoDAsync_v2", "cuEventRecord")
    return tuple(address_of(getattr(library, name)) for name in names)


def gather(file: io.RawIOBase, offsets: np.ndarray, sizes: np.ndarray, target: Array) -> bool:
    """Put these runs of a file one after another into `target`, on the current stream.

    False if any read failed or fell short.
    """
    assert target.flags.c_contiguous
    assert sizes.sum() <= target.nbytes
    if not hasattr(_of_this_thread, "ring"):
        _of_this_thread.ring = _Ring()
    ring, stream = _of_this_thread.ring, GPU.xp.cuda.get_current_stream().ptr
    source = (pread_address(), file.fileno())
    runs = np.column_stack([offsets, sizes]).astype(np.int64, copy=False)
    status = _gather(source, runs, ring.slots, ring.slot_bytes, _driver(), stream, target.data.ptr)
    if status > 0:
        raise RuntimeError(f"CUDA error {status} while copying to the card")
    return status != _UNREADABLE


@numba.njit(nogil=True, cache=True)
def _gather(
    source: Any, runs: Any, slots: Any, slot_bytes: int, driver: Any, stream: int, target: int
) -> int:
    pread, descriptor = source
    wait, send, record = driver
    run = done = turn = 0
    while run < len(runs):
        address, event = slots[turn % len(slots), 0], slots[turn % len(slots), 1]
        status = call(wait, (event,))
        if status:
            return status
        filled = 0
        while run < len(runs) and filled < slot_bytes:
            size = min(runs[run, 1] - done, slot_bytes - filled)
            if not read_whole(pread, descriptor, runs[run, 0] + done, size, address + filled):
                return _UNREADABLE
            filled, done = filled + size, done + size
            if done == runs[run, 1]:
                run, done = run + 1, 0
        status = max(call(send, (target, address, filled, stream)), call(record, (event, stream)))
        if status:
            return status
        target, turn = target + filled, turn + 1
    return 0
