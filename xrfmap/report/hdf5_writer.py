"""Write an HDF5 file so that a full disk is an error and not a crash."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import h5py


@contextlib.contextmanager
def hdf5_writer(path: Path) -> Iterator[h5py.File]:
    """Yield an empty HDF5 file at `path`, in which a write that fails raises OSError."""
    # With its own driver, HDF5 crashes the process once a write has failed.
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        yield file
