"""Writing uncompressed chunks from where their values lie, each on a thread without the GIL.

Python's threads would queue for it at every system call.
"""

import ctypes
import functools
import os
import sys
import threading
from pathlib import Path
from typing import Any

import numba
import numpy as np
import xxhash
from numba import types

from xrfmap.errors import InputError
from xrfmap.kernels.caching import callback_cached_with
from xrfmap.readers.native import calls
from xrfmap.readers.native.calls import address_of, call, pointer
from xrfmap.store.checkpoint import partial_path
from xrfmap.store.zstd_frames import frame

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
_compiling = threading.Lock()


class FrameThreads:
    """Chunks that are being written. Their values must not change until `finish` has returned.

    It is not for the main thread, where Ctrl-C could free a chunk under the thread that writes it.
    """

    def __init__(self) -> None:
        self._jobs: dict[str, np.ndarray] = {}
        # The threads know these only by their addresses.
        self._kept_alive: list[Any] = []
        self._last = 0

    def start(self, path: str, values: np.ndarray) -> None:
        """Write `values` to `path`, as a zstd frame."""
        job = self._jobs[path] = np.zeros(1, _JOB)
        with _compiling:
            if (functions := _functions()) is None:
                return
        framed = frame(values)
        parts = np.vstack([framed.parts, (job.ctypes.data + _CHECKSUM_AT, 4)])
        arrays = {
            "partial": _as_c_text(partial_path(path)),
            "path": _as_c_text(path),
            "parts": parts,
            "in_array": framed.in_array,
            "state": np.empty(_STATE_WORDS, np.int64),
        }
        self._kept_alive += [job, values, framed, arrays]
        own = {name: array.ctypes.data for name, array in arrays.items()}
        fields = functions | own | {"count": len(parts), "before": self._last}
        job[0] = tuple(fields.get(name, 0) for name in _FIELDS)
        self._last = _started(functions["routine"], job.ctypes.data) or self._last

    def finish(self) -> set[str]:
        """Wait. Returns the paths that were not written, for the caller to try and learn why."""
        if self._last:
            _system(ctypes.CDLL).pthread_join(ctypes.c_void_p(self._last), None)
            self._last = 0
        return {path for path, job in self._jobs.items() if not job["written"][0]}


def _as_c_text(path: str) -> np.ndarray:
    return np.frombuffer(os.fsencode(path) + b"\0", np.uint8)


@functools.cache
def _system(kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    return kind(None)


@functools.cache
def _routine() -> Any:
    return callback_cached_with([Path(calls.__file__)], types.int64(types.int64))(_write)


@functools.cache
def _functions() -> dict[str, int] | None:
    """Their addresses. None if xxhash keeps its own to itself, or numba has no cache."""
    if (sys.platform, sys.byteorder) != ("linux", "little"):
        return None
    try:
        hashing = ctypes.CDLL(xxhash._xxhash.__file__)  # type: ignore[attr-defined]
        libraries = dict.fromkeys(_SYSTEM, _system(ctypes.CDLL)) | dict.fromkeys(_HASHING, hashing)
        found = {name: address_of(getattr(library, name)) for name, library in libraries.items()}
        return found | {"routine": _routine().address}
    except (AttributeError, OSError, InputError):
        return None


def _started(routine: int, job: int) -> int | None:
    """The thread, unless the system has none to give. PyDLL keeps the GIL."""
    thread, arguments = ctypes.c_void_p(), map(ctypes.c_void_p, (routine, job))
    failed = _system(ctypes.PyDLL).pthread_create(ctypes.byref(thread), None, *arguments)
    return None if failed else thread.value


@numba.njit(nogil=True)
def _wrote_frame(job: Any, file: int) -> bool:
    parts = numba.carray(pointer(job.parts), (job.count, _PART_BYTES)).view(np.int64)
    call(job.XXH64_reset, (job.state, 0))
    for part in range(job.count - 1):
        if pointer(job.in_array)[part]:
            call(job.XXH64_update, (job.state, parts[part, 0], parts[part, 1]))
    # `call` gives the low 32 bits, which are all that zstd keeps.
    job.checksum = call(job.XXH64_digest, (job.state,))
    for first in range(0, job.count, _MOST_PARTS_A_CALL):
        count = min(job.count - first, _MOST_PARTS_A_CALL)
        surplus = call(job.writev, (file, job.parts + first * _PART_BYTES, count))
        for part in range(first, first + count):
            surplus -= parts[part, 1]
        if surplus:
            return False
    return True


def _write(address: int) -> int:
    job = numba.carray(pointer(address), _JOB_BYTES).view(_JOB)[0]
    file = np.int64(call(job.creat, (job.partial, 0o666)))
    if file >= 0:
        whole = _wrote_frame(job, file)
        if call(job.close, (file,)) == 0 and whole:
            job.written = call(job.rename, (job.partial, job.path)) == 0
    if job.before:
        call(job.pthread_join, (job.before, 0))
    return 0
