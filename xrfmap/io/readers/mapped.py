"""A file's bytes where they lie in the page cache, with no copy."""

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

# Below this, a copy takes less time than the system calls.
LEAST_BYTES = 2**20
POSSIBLE = (
    sys.platform == "linux" and sys.maxsize > 2**32 and platform.machine() in ("x86_64", "aarch64")
)
# ext4, XFS, Btrfs, tmpfs and overlayfs. Over a network, each page fault may ask a server.
_LOCAL_FILE_SYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630}

if POSSIBLE:
    _LIBRARY = ctypes.CDLL(None)


def mapped(path: Path, offset: int, size: int, held: ExitStack) -> np.ndarray | None:
    """Read-only bytes that are safe to touch until `held` closes; None if they are better read.

    Closing raises RunError if they were lost meanwhile, in which case some read as zeros.
    """
    if not POSSIBLE or size < LEAST_BYTES:
        return None
    from xrfmap.io.readers.bus_errors import watched

    with ExitStack() as mapping:
        file = mapping.enter_context(io.FileIO(path))
        if (pages := _cached_pages(file, offset, size)) is None:
            return None
        if (was_lost := mapping.enter_context(watched(pages))) is None:
            return None

        @mapping.callback
        def refuse_if_lost() -> None:
            # The rest of the page in which a file ends reads as zeros, without a fault.
            if was_lost() or os.fstat(file.fileno()).st_size < offset + size:
                raise RunError(f"{path} was truncated while it was read, or its disk failed")

        held.push(mapping.pop_all())
    return pages[-size:]


def _cached_pages(file: io.FileIO, offset: int, size: int) -> np.ndarray | None:
    """From the disk, page faults would bring them at half the speed of a read."""
    # Linux tells others that every page is cached.
    is_told = os.fstat(file.fileno()).st_uid == os.geteuid() or os.access(file.name, os.W_OK)
    if not (is_told and _is_local(file)):
        return None
    lead = offset % mmap.PAGESIZE
    try:
        mapping = mmap.mmap(file.fileno(), lead + size, prot=mmap.PROT_READ, offset=offset - lead)
    except ValueError:  # the file is too short
        return None
    pages = np.frombuffer(mapping, np.uint8)
    states = np.zeros(ceil_div(pages.size, mmap.PAGESIZE), np.uint8)
    failed = _LIBRARY.mincore(pages.ctypes, ctypes.c_size_t(pages.size), states.ctypes)
    return None if failed or not (states & 1).all() else pages


def _is_local(file: io.FileIO) -> bool:
    # More room than `struct statfs` takes. Its first member is the kind of file system.
    described = (ctypes.c_ulong * 64)()
    return not _LIBRARY.fstatfs(file.fileno(), described) and described[0] in _LOCAL_FILE_SYSTEMS
