"""Read many runs of a file's bytes in one call without the GIL. It needs POSIX.

A fit then reads only its own channels of a file that is not mapped, and takes a sixth less time.
"""

import io
import os
from typing import Any

import numpy as np

from xrfmap.readers.native.calls import c_function, call, compiled, read_whole

_PREAD = c_function("pread")
_WILL_NEED = getattr(os, "POSIX_FADV_WILLNEED", 0)
_ADVISE = c_function("posix_fadvise") if _WILL_NEED else 0
# Linux may ignore what one piece of advice says beyond this.
_ADVISED_BYTES = 2**17


def scatter(file: io.RawIOBase, offsets: np.ndarray, size: int, addresses: np.ndarray) -> bool:
    """Read `size` bytes from each offset to its address. False if any read failed or fell short.

    There are several offsets, and they ascend.
    """
    if _ADVISE:
        # Small gaps are cached too, since only a file that is cached whole can be mapped next time.
        step = int(offsets[1] - offsets[0])
        advised = step if step <= _ADVISED_BYTES else size
        _announce(_ADVISE, file.fileno(), offsets, advised, _WILL_NEED)
    return _scatter(_PREAD, file.fileno(), offsets, size, addresses)


@compiled
def _announce(advise: int, descriptor: int, offsets: Any, size: int, advice: int) -> None:
    """Ask the system to fetch the runs ahead, which it does not do across gaps by itself."""
    first = 0
    for run in range(len(offsets)):
        if run + 1 == len(offsets) or offsets[run + 1] + size - offsets[first] > _ADVISED_BYTES:
            call(advise, (descriptor, offsets[first], offsets[run] + size - offsets[first], advice))
            first = run + 1


@compiled
def _scatter(pread: int, descriptor: int, offsets: Any, size: int, addresses: Any) -> bool:
    for run in range(len(offsets)):
        if not read_whole(pread, descriptor, offsets[run], size, addresses[run]):
            return False
    return True
