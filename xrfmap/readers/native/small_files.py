"""Read many small files in one call without the GIL, as zarr may have one for each pixel."""

import os
from typing import Any

import numpy as np

from xrfmap.readers.native.calls import c_function, call, compiled

_CALLS = tuple(c_function(name) for name in ("open", "read", "close"))
_FLAGS = os.O_RDONLY | os.O_CLOEXEC


def read_files(paths: list[str], most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the files' joined bytes, and their sizes: -1 if unreadable or `most` bytes or more."""
    names = np.frombuffer(os.fsencode("\0".join([*paths, ""])), np.uint8)
    starts = names.ctypes.data + np.append(0, np.flatnonzero(names == 0)[:-1] + 1)
    packed, sizes = np.empty(len(paths) * most, np.uint8), np.empty(len(paths), np.int64)
    _read(_CALLS, _FLAGS, starts, packed.ctypes.data, most, sizes)
    return packed, sizes


@compiled
def _read(calls: Any, flags: int, names: Any, address: int, most: int, sizes: Any) -> None:
    open_, read, close = calls
    for number in range(len(names)):
        size, count = 0, -1
        file = np.int64(call(open_, (names[number], flags)))
        if file >= 0:
            count = 1
            while count > 0:
                count = call(read, (file, address + size, most - size))
                size += count
            call(close, (file,))
        sizes[number] = size if count == 0 and size < most else -1
        address += max(sizes[number], 0)
