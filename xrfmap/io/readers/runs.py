"""Reading many runs of a file's bytes in one call without the GIL. It needs POSIX."""

import ctypes
import io
from typing import Any

import numba
import numpy as np

from xrfmap.io.native import address_of, call

_PREAD = address_of(ctypes.CDLL(None).pread)


def scatter(file: io.RawIOBase, offsets: np.ndarray, size: int, addresses: np.ndarray) -> bool:
    """Read `size` bytes from each offset to its address. False if any read failed or fell short."""
    return _scatter(_PREAD, file.fileno(), offsets, size, addresses)


@numba.njit(nogil=True, cache=True)
def _scatter(pread: int, descriptor: int, offsets: Any, size: int, addresses: Any) -> bool:
    for run in range(len(offsets)):
        if not read_whole(pread, descriptor, offsets[run], size, addresses[run]):
            return False
    return True


@numba.njit(nogil=True)
def read_whole(pread: int, descriptor: int, offset: int, size: int, address: int) -> bool:
    while size > 0:
        count = call(pread, (descriptor, address, min(size, 2**30), offset))
        if count <= 0:
            return False
        offset, size, address = offset + count, size - count, address + count
    return True
