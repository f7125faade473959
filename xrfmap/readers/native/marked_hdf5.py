"""Open an HDF5 file that h5py refuses because its writer has not closed it."""

import ctypes
import os
from pathlib import Path

import h5py


def open_marked_file(path: Path) -> h5py.File:
    """Open a file that a running or crashed writer has marked as open.

    The property is the one that h5clear uses; read-only, it clears the mark in memory alone.
    """
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_file_locking(False, False)
    with h5py._objects.phil:
        ctypes.CDLL(h5py.h5p.__file__).H5Pset(
            ctypes.c_int64(access.id), b"clear_status_flags", ctypes.byref(ctypes.c_bool(True))
        )
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, access))
