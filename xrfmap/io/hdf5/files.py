"""Opening HDF5 files without disturbing whoever else has them open."""

from pathlib import Path

import h5py


def open_file(path: Path) -> h5py.File:
    """Open for reading, also while a scan is being written. Raises OSError."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        # HDF5 insists on the settings with which this process, or a live writer, opened it.
        if "locking" not in str(error) and "already open" not in str(error):
            raise
        first_error = error
    for settings in ({}, {"locking": True}, {"swmr": True, "locking": False}, {"swmr": True}):
        try:
            file = h5py.File(path, "r", **settings)
        except OSError:
            continue
        if file.mode != "r":
            # What the caller has written so far may still be in HDF5's buffers only.
            file.flush()
        return file
    raise first_error
