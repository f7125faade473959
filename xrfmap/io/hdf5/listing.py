"""Listing a dataset's chunks without a call into Python for each.

Nothing can be read until they are listed, and at one chunk a pixel h5py's `chunk_iter` takes
about as long as sixteen cores take for the rest of the job.
"""

import ctypes

import h5py
import numba
import numpy as np
from numba import types

_WORDS = types.CPointer(types.int64)
# The record that is filled starts with the rows used, the rows allowed and the rank.
_HEADER = 3
_FEW_ROWS = 2**18


@numba.cfunc(types.int32(_WORDS, types.uint32, types.int64, types.int64, _WORDS), cache=True)
def _note(origin: np.ndarray, skipped: int, offset: int, size: int, record: np.ndarray) -> int:
    used, allowed, rank = record[0], record[1], record[2]
    if used == allowed:
        return 1
    row = _HEADER + used * (3 + rank)
    record[row], record[row + 1], record[row + 2] = skipped, offset, size
    for axis in range(rank):
        record[row + 3 + axis] = origin[axis]
    record[0] = used + 1
    return 0


def list_chunks(dataset: h5py.Dataset, possible: int) -> np.ndarray | None:
    """Rows of (skipped filters, offset, size, *origin); None if HDF5 cannot be called directly."""
    if h5py.version.hdf5_version_tuple < (1, 14):
        return None
    try:
        iterate, lock = ctypes.CDLL(h5py.h5d.__file__).H5Dchunk_iter, h5py._objects.phil
    except (OSError, AttributeError):
        return None
    iterate.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p]
    # Counting them takes as long as listing them, so it is only done to save much memory.
    count = possible if possible <= _FEW_ROWS else dataset.id.get_num_chunks()
    width = 3 + dataset.ndim
    record = np.empty(_HEADER + count * width, np.int64)
    record[:_HEADER] = (0, count, dataset.ndim)
    with lock:
        status = iterate(dataset.id.id, 0, _note.address, record.ctypes.data)
    return record[_HEADER:].reshape(count, width)[: record[0]] if status == 0 else None
