"""Send a file's bytes to the GPU while they are being read.

A process has a pool of reader threads for each GPU, and another for mapped files. All of a pool
work on the oldest request, so pieces arrive in turn, and each is computed while the next is read.
"""

import functools
import io
import os
import threading
from contextlib import nullcontext

import numpy as np

from xrfmap.grid import ceil_div, rounded_up
from xrfmap.kernels.device import GPU, Array
from xrfmap.readers.native import upload_threads
from xrfmap.readers.native.page_copy import mapped_start

# This many saturate PCIe 5. More only take cores and memory bandwidth from the other threads.
MOST_READERS, MOST_READERS_OF_A_MAPPING = 14, 10
# A smaller request is over before the readers' rate matters.
LEAST_MAPPED_BYTES = 2**27
# Bytes that were read should still be in the core's cache when the GPU fetches them, but each copy
# has a fixed cost in the driver.
SLOTS, SLOT_BYTES = 2, 2**21
_LARGEST_SHARE_BYTES = 2**23
_starting = threading.Lock()


def gather(file: io.FileIO, offsets: np.ndarray, sizes: np.ndarray, target: Array) -> bool:
    """Put these runs of a file one after another into `target`, after the current stream's work.

    Returns once they are there; False if any read failed or fell short.
    """
    total = int(sizes.sum())
    assert target.flags.c_contiguous
    assert total <= target.nbytes
    stream, large = GPU.xp.cuda.get_current_stream().ptr, total >= LEAST_MAPPED_BYTES
    with mapped_start(file, offsets, sizes) if large else nullcontext(0) as mapped:
        count = _reader_count(MOST_READERS_OF_A_MAPPING if mapped else MOST_READERS)
        with _starting:
            readers = _readers_of(target.device.id, count)
        share = min(rounded_up(ceil_div(total, count), SLOT_BYTES), _LARGEST_SHARE_BYTES)
        status = upload_threads.request(
            readers.queue, stream, file, mapped, offsets, sizes, share, target.data.ptr
        )
    if status > 0:
        raise RuntimeError(f"CUDA error {status} while copying to the GPU")
    return status != upload_threads.UNREADABLE


def _reader_count(most: int) -> int:
    """With a reader on every core, the thread that holds the GIL would wait for one."""
    cores = len(os.sched_getaffinity(0))
    return min(cores - cores // 8, most)


class _Readers:
    """They stay for the life of the process. `queue` is the pipe that takes their requests."""

    def __init__(self, count: int) -> None:
        cuda = GPU.xp.cuda
        self._memory = cuda.alloc_pinned_memory(count * SLOTS * SLOT_BYTES)
        self._streams = [cuda.Stream(non_blocking=True) for _ in range(count)]
        # A reader that sleeps while it waits leaves its core to other threads.
        self._events = [cuda.Event(block=True, disable_timing=True) for _ in range(count * SLOTS)]
        slots = [(self._memory.ptr + i * SLOT_BYTES, e.ptr) for i, e in enumerate(self._events)]
        waiting, self.queue = os.pipe()
        for stream, ring in zip(self._streams, np.split(np.array(slots), count), strict=True):
            upload_threads.reader(
                waiting, cuda.driver.ctxGetCurrent(), stream.ptr, ring, SLOT_BYTES
            )


@functools.cache
def _readers_of(device: int, count: int) -> _Readers:
    return _Readers(count)
