"""A file's bytes where they lie in the page cache, with no copy.

Touching a mapped byte that has been cut off, or that the disk cannot deliver, kills the process.
So bytes are mapped only if they are cached already, and only under a Linux lease, which makes any
writer wait until it is given up.
"""

import ctypes
import io
import mmap
import os
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from xrfmap.grid import ceil_div

# Below this, a copy takes less time than the system calls.
LEAST_BYTES = 2**20
# ext4, XFS, Btrfs, tmpfs and overlayfs. A lease does not hold back a writer on another machine.
_LOCAL_FILE_SYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630}

if sys.platform == "linux":
    import fcntl

    _LIBRARY = ctypes.CDLL(None)


def mapped(path: Path, offset: int, size: int, held: ExitStack) -> np.ndarray | None:
    """Read-only bytes that are safe until `held` closes; None if they have to be read.

    Linux grants the lease to a file's owner, while nobody has the file open for writing.
    """
    if sys.platform != "linux" or size < LEAST_BYTES:
        return None
    lead = offset % mmap.PAGESIZE
    with ExitStack() as lease:
        try:
            file = lease.enter_context(io.FileIO(path))
            if not _is_local(file):
                return None
            # The usual signal that a writer waits would end the process. This one is ignored.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            lease.callback(_give_up, file)
            if os.fstat(file.fileno()).st_size < offset + size:
                return None
            pages = mmap.mmap(file.fileno(), lead + size, prot=mmap.PROT_READ, offset=offset - lead)
        except OSError:
            return None
        values = np.frombuffer(pages, np.uint8)
        if not _is_cached(values):
            return None
        held.push(lease.pop_all())
    return values[lead:]


def _is_local(file: io.FileIO) -> bool:
    # More room than `struct statfs` takes. Its first member is the kind of file system.
    described = (ctypes.c_ulong * 64)()
    return not _LIBRARY.fstatfs(file.fileno(), described) and described[0] in _LOCAL_FILE_SYSTEMS


def _is_cached(values: np.ndarray) -> bool:
    states = np.zeros(ceil_div(values.size, mmap.PAGESIZE), np.uint8)
    failed = _LIBRARY.mincore(values.ctypes, ctypes.c_size_t(values.size), states.ctypes)
    return not failed and bool((states & 1).all())


def _give_up(file: io.FileIO) -> None:
    """The lease would otherwise last as long as the mapping, which a traceback may keep."""
    # A writer that has waited too long has already taken it.
    with suppress(OSError):
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
