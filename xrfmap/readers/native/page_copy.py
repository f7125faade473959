"""Copy from a mapped file to memory that only the GPU will read, without the GIL.

A read fetches every line of its target into the core's cache before it overwrites it. Stores that
go around the cache spare that traffic, which is what limits the readers. With plain reads, the
standard job on a contiguous file took a quarter longer on one H100 host, and as long on another.
"""

import functools
import io
import mmap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from xrfmap.readers.native.calls import c_function, call, copy
from xrfmap.readers.native.mapped import POSSIBLE, is_cached, mapping

# Below this, one read costs less than the system calls here.
_LEAST_BYTES = 2**18
_MADV_DONTNEED, _MADV_POPULATE_READ = 4, 22
# A core prefetches within 4 kB, so it has more lines under way if it takes several such in turn.
_LINE, _STRETCH, _STRETCHES = 64, 4096, 4


class Paging(NamedTuple):
    mincore: int
    madvise: int
    page_bytes: int


def paging() -> Paging:
    return Paging(c_function("mincore"), c_function("madvise"), mmap.PAGESIZE)


@contextmanager
def mapped_start(file: io.FileIO, offsets: np.ndarray, sizes: np.ndarray) -> Iterator[int]:
    """The address that the file's first byte would have in a mapping of these runs, or 0."""
    first, stop = int(offsets.min()), int((offsets + sizes).max())
    worth_it = sizes.max() >= _LEAST_BYTES and _maps_ahead()
    with ExitStack() as held:
        stored = mapping(file, first, stop - first, held) if worth_it else None
        # The last page speaks for the rest. The first may have been read ahead for another piece.
        start = stored.ctypes.data - first if stored is not None and is_cached(stored[-1:]) else 0
        # An error's traceback would keep the file mapped and open.
        del stored
        yield start


@functools.cache
def _maps_ahead() -> bool:
    """Linux does since 5.14. Page faults would be slower than a read."""
    if not POSSIBLE:
        return False
    with suppress(OSError), mmap.mmap(-1, mmap.PAGESIZE) as page:
        page.madvise(_MADV_POPULATE_READ)
        return True
    return False


@numba.njit(nogil=True)
def copy_if_cached(c: Any, target: int, source: int, size: int) -> bool:
    """False, with nothing copied, if the bytes are better read."""
    if size < _LEAST_BYTES:
        return False
    lead = source % c.page_bytes
    states = np.empty(-(-(lead + size) // c.page_bytes), np.uint8)
    if call(c.mincore, (source - lead, lead + size, np.int64(states.ctypes.data))):
        return False
    if not (states & 1).all() or call(c.madvise, (source - lead, lead + size, _MADV_POPULATE_READ)):
        return False
    _copy_around_the_cache(target, source, size)
    return True


@numba.njit(nogil=True)
def release(c: Any, start: int, stop: int) -> None:
    """The pages stay in the page cache, but no longer count as this process's memory."""
    start -= start % c.page_bytes
    call(c.madvise, (start, stop - start, _MADV_DONTNEED))


@numba.njit(nogil=True)
def _copy_around_the_cache(target: int, source: int, size: int) -> None:
    done = min(-target % _LINE, size)
    copy(target, source, done)
    while size - done >= _STRETCHES * _STRETCH:
        for line in range(done, done + _STRETCH, _LINE):
            for stretch in range(_STRETCHES):
                at = line + stretch * _STRETCH
                _stream_line(target + at, source + at)
        done += _STRETCHES * _STRETCH
    copy(target + done, source + done, size - done)
    _fence()


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Any:
    """`target` is on a line's edge."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        line = ir.VectorType(ir.IntType(64), _LINE // 8).as_pointer()
        target, source = (builder.inttoptr(value, line) for value in values)
        store = builder.store(builder.load(source, align=1), target, align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def _fence(_: Any) -> Any:
    """Without it, such stores may still be in the core when the GPU fetches their target."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit
