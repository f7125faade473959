"""Writing uncompressed chunks from where their values lie, each on a thread without the GIL.

Python's threads would queue for it at every system call.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
import xxhash
from numba import types

from xrfmap.io.native import address_of, call, compiled, pointer
from xrfmap.io.progress import partial_path
from xrfmap.io.zstd_frames import frame

_SYSTEM = ("creat", "writev", "close", "rename", "pthread_join")
_HASHING = ("XXH64_reset", "XXH64_update", "XXH64_digest")
# `parts` and `in_array` are those of a Frame, with the checksum as one more part. A thread ends by
# waiting for the one `before`, so that Python has only the last to wait for.
_OWN = ("partial", "path", "parts", "in_array", "state", "count", "before", "checksum", "written")
_FIELDS = (*_SYSTEM, *_HASHING, *_OWN)
_JOB = np.dtype([(name, np.int64) for name in _FIELDS])
_JOB_BYTES, _CHECKSUM_AT = _JOB.itemsize, 8 * _FIELDS.index("checksum")
_PART_BYTES, _MOST_PARTS_A_CALL = 16, 1024
# XXH64's state takes 11.
_STATE_WORDS = 16


@contextmanager
def being_written(chunks: Mapping[str, np.ndarray]) -> Iterator[list[str]]:
    """Write each array to its path meanwhile, as a zstd frame.

    Afterwards the list has the paths that were not written, for the caller to try and learn why.
    """
    if (functions := _functions()) is None:
        yield list(chunks)
        return
    jobs, held, last = np.zeros(len(chunks), _JOB), [], 0
    unwritten: list[str] = []
    try:
        for number, (path, values) in enumerate(chunks.items()):
            job, framed = jobs.ctypes.data + number * _JOB_BYTES, frame(values)
            names = [np.frombuffer(os.fsencode(f"{n}\0"), "B") for n in (partial_path(path), path)]
            parts = np.vstack([framed.parts, (job + _CHECKSUM_AT, 4)])
            arrays = (*names, parts, framed.in_array, np.empty(_STATE_WORDS, np.int64))
            held.append((arrays, framed))
            jobs[number] = (*functions, *(a.ctypes.data for a in arrays), len(parts), last, 0, 0)
            last = _started(job) or last
        yield unwritten
    finally:
        if last:
            _system(ctypes.CDLL).pthread_join(ctypes.c_void_p(last), None)
    unwritten += [path for path, done in zip(chunks, jobs["written"], strict=True) if not done]


@functools.cache
def _system(kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    return kind(None)


@functools.cache
def _functions() -> tuple[int, ...] | None:
    """None where they cannot be called, as when a build of xxhash keeps its own to itself."""
    if (sys.platform, sys.byteorder) != ("linux", "little"):
        return None
    try:
        hashing = ctypes.CDLL(xxhash._xxhash.__file__)  # type: ignore[attr-defined]
        found = [getattr(_system(ctypes.CDLL), name) for name in _SYSTEM]
        return tuple(map(address_of, [*found, *(getattr(hashing, name) for name in _HASHING)]))
    except (AttributeError, OSError):
        return None


def _started(job: int) -> int | None:
    """The thread, unless the system has none to give. PyDLL keeps the GIL."""
    thread, arguments = ctypes.c_void_p(), map(ctypes.c_void_p, (_thread.address, job))
    failed = _system(ctypes.PyDLL).pthread_create(ctypes.byref(thread), None, *arguments)
    return None if failed else thread.value


@numba.njit(nogil=True)
def _wrote_frame(job: Any, file: int) -> bool:
    parts = numba.carray(pointer(job.parts), (job.count, _PART_BYTES)).view(np.int64)
    call(job.XXH64_reset, (job.state, 0))
    for part in range(job.count - 1):
        if pointer(job.in_array)[part]:
            call(job.XXH64_update, (job.state, parts[part, 0], parts[part, 1]))
    job.checksum = call(job.XXH64_digest, (job.state,))
    for first in range(0, job.count, _MOST_PARTS_A_CALL):
        count = min(job.count - first, _MOST_PARTS_A_CALL)
        surplus = call(job.writev, (file, job.parts + first * _PART_BYTES, count))
        for part in range(first, first + count):
            surplus -= parts[part, 1]
        if surplus:
            return False
    return True


@compiled
def _write(address: int) -> None:
    job = numba.carray(pointer(address), _JOB_BYTES).view(_JOB)[0]
    file = np.int64(call(job.creat, (job.partial, 0o666)))
    if file >= 0:
        whole = _wrote_frame(job, file)
        if call(job.close, (file,)) == 0 and whole:
            job.written = call(job.rename, (job.partial, job.path)) == 0
    if job.before:
        call(job.pthread_join, (job.before, 0))


@numba.cfunc(types.int64(types.int64), cache=True)
def _thread(job: int) -> int:
    _write(job)
    return 0
