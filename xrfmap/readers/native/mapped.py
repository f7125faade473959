"""Use a file's bytes where they lie in the page cache, by mapping it into memory.

A job on an uncompressed file takes 15 % longer without this, on two cores.

Mapping needs a handler for SIGBUS, which a library must not set in its caller's process. So files
are mapped only where XRFMAP_MAP_FILES is 1. The command line and the local GPU cluster set that.
"""

import ctypes
import io
import mmap
import os
import platform
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from xrfmap.errors import RunError
from xrfmap.grid import ceil_div

VARIABLE = "XRFMAP_MAP_FILES"
# Below this, a copy takes less time than the system calls.
LEAST_BYTES = 2**20
POSSIBLE = (
    sys.platform == "linux" and sys.maxsize > 2**32 and platform.machine() in ("x86_64", "aarch64")
)
# ext4, XFS, Btrfs, tmpfs and overlayfs. Over a network, each page fault may ask a server.
_LOCAL_FILE_SYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630}

if POSSIBLE:
    _LIBRARY = ctypes.CDLL(None)


def is_allowed() -> bool:
    return POSSIBLE and os.environ.get(VARIABLE) == "1"


def mapped(path: Path, offset: int, size: int, held: ExitStack) -> np.ndarray | None:
    """Map these bytes if all are cached. From the disk, page faults have half a read's speed."""
    if not is_allowed() or size < LEAST_BYTES:
        return None
    with ExitStack() as trial:
        stored = mapping(trial.enter_context(io.FileIO(path)), offset, size, trial)
        if stored is None or not is_cached(stored):
            return None
        held.push(trial.pop_all())
    return stored


def mapping(file: io.FileIO, offset: int, size: int, held: ExitStack) -> np.ndarray | None:
    """Return bytes that are safe to read until `held` closes, or None if they cannot be mapped.

    Closing raises RunError if they were lost meanwhile, in which case some read as zeros.
    """
    if not (
        is_allowed() and size >= LEAST_BYTES and _tells_what_is_cached(file) and _is_local(file)
    ):
        return None
    from xrfmap.readers.native.bus_errors import watched

    lead = offset % mmap.PAGESIZE
    try:
        memory = mmap.mmap(file.fileno(), lead + size, prot=mmap.PROT_READ, offset=offset - lead)
    except (ValueError, OSError):  # the file is too short, or the address space
        return None
    pages = np.frombuffer(memory, np.uint8)
    if (was_lost := held.enter_context(watched(pages))) is None:
        return None

    @held.callback
    def refuse_if_lost() -> None:
        # The rest of the page in which a file ends reads as zeros, without a fault.
        if was_lost() or os.fstat(file.fileno()).st_size < offset + size:
            raise RunError(f"{file.name} was truncated while it was read, or its disk failed")

    return pages[lead:]


def is_cached(stored: np.ndarray) -> bool:
    lead = stored.ctypes.data % mmap.PAGESIZE
    start, size = ctypes.c_void_p(stored.ctypes.data - lead), ctypes.c_size_t(lead + stored.size)
    states = np.zeros(ceil_div(size.value, mmap.PAGESIZE), np.uint8)
    return not _LIBRARY.mincore(start, size, states.ctypes) and bool((states & 1).all())


def _tells_what_is_cached(file: io.FileIO) -> bool:
    """Return False where Linux calls every page cached: in others' read-only files."""
    return os.fstat(file.fileno()).st_uid == os.geteuid() or os.access(file.name, os.W_OK)


def _is_local(file: io.FileIO) -> bool:
    # More room than `struct statfs` takes. Its first member is the kind of file system.
    described = (ctypes.c_ulong * 64)()
    return not _LIBRARY.fstatfs(file.fileno(), described) and described[0] in _LOCAL_FILE_SYSTEMS
