"""Leave out the channels without counts, which add nothing to a Poisson gradient or Hessian."""

import numpy as np

from xrfmap.kernels.cpu._arrays import Matrix, aligned
from xrfmap.kernels.cpu._vectors import (
    LANES,
    if_less,
    internal,
    item,
    lane_max,
    lane_sum,
    load,
    single,
    store,
)

# What packing costs at all and for each channel kept, against 1 for a channel left unpacked.
_FIXED_COST, _COST_A_CHANNEL = 256, 3

# Buffers: a packed matrix's values and spans, the channels kept, and how many precede each vector.
Workspace = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def new_workspace(matrix: Matrix) -> Workspace:
    values, spans = matrix
    kept, before = np.zeros((2, values.shape[1] + 1), np.int64)
    return aligned(values.size), spans.copy(), kept, before


@internal
def without_empty(matrix: Matrix, counts: np.ndarray, workspace: Workspace) -> Matrix:
    """If few channels hold counts, pack `counts` in place and give the matrix for those alone.

    Only for `internal` callers: a `compiled` one would release arrays that it never acquired.
    """
    size, width = matrix[0].shape
    filled = single(0.0)
    for at in range(0, width, LANES):
        filled += if_less(0.0, load(counts, at), 1.0, 0.0)
    if _FIXED_COST + _COST_A_CHANNEL * lane_sum(filled) > width:
        return matrix
    stride = _pack_counts(counts, width, workspace)
    packed = workspace[0][: size * stride].reshape(size, stride)
    _pack_columns(matrix, packed, workspace)
    return packed, workspace[1]


@internal
def _pack_counts(counts: np.ndarray, width: int, workspace: Workspace) -> int:
    """Move the counts above 0 to the front, and return their length padded to whole vectors."""
    _, _, kept, before = workspace
    length = 0
    for vector in range(width // LANES):
        if lane_max(load(counts, vector * LANES)) > 0:
            for channel in range(vector * LANES, (vector + 1) * LANES):
                kept[np.uint64(length)] = channel
                length += item(counts, channel) > 0
        before[vector + 1] = length
    for at in range(length):
        counts[at] = item(counts, item(kept, at))
    stride = (length + LANES - 1) // LANES * LANES
    for at in range(length, stride):
        counts[at] = 0
    return stride


@internal
def _pack_columns(matrix: Matrix, packed: np.ndarray, workspace: Workspace) -> None:
    (values, spans), (_, packed_spans, kept, before) = matrix, workspace
    for column in range(len(values)):
        first = item(before, spans[column, 0] // LANES)
        last = item(before, spans[column, 1] // LANES)
        start = first // LANES * LANES
        stop = (last + LANES - 1) // LANES * LANES if last > first else start
        packed_spans[column, 0], packed_spans[column, 1] = start, stop
        for at in range(start, stop, LANES):
            store(packed, column * packed.shape[1] + at, 0.0)
        for at in range(first, last):
            packed[column, np.uint64(at)] = item(values, column * values.shape[1] + item(kept, at))
