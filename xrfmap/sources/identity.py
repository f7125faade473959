"""Describe an input for a store's record, so that a later job can tell whether it is the same."""

import hashlib
from typing import Any

import deflate
import numpy as np

from xrfmap.boxes import chunks_in, slab_shape, whole
from xrfmap.fields import Field
from xrfmap.readers.fingerprints import Snapshot
from xrfmap.sources.geometry.placement import Placement

_BYTES_A_CHECKSUM = 2**22


def placed_identity(
    placement: Placement, snapshot: Snapshot, choices: dict[str, Any]
) -> dict[str, Any]:
    """Return the identity of stored arrays. `choices` has whatever else decides their values."""
    return {
        "files": snapshot.fingerprints(),
        "datasets": [array.name for array in placement.arrays],
        "shape": list(placement.raster.shape),
        "snake": placement.raster.snake,
        **choices,
    }


def array_identity(array: Any, field: Field) -> dict[str, Any]:
    """Return the identity of a numpy or dask array."""
    return {"array": _digest(array), "shape": field.shape, "dtype": field.dtype.name}


def _digest(array: Any) -> str:
    if not isinstance(array, np.ndarray):
        # Dask names an array after its inputs and the operations on them.
        return str(array.name)
    # SHA-256 of the values themselves would take longer than fitting them.
    slabs = chunks_in(
        whole(array.shape), slab_shape(array.shape, _BYTES_A_CHECKSUM // array.itemsize)
    )
    checksums = [deflate.crc32(np.ascontiguousarray(array[s]).view(np.uint8).data) for s in slabs]
    return hashlib.sha256(np.array(checksums, "<u4").data).hexdigest()
