"""Count values into evenly spaced bins."""

from typing import Any

import numpy as np

from xrfmap.kernels.caching import cached_with


def histogram(values: np.ndarray, valid: np.ndarray | None, edges: np.ndarray) -> np.ndarray:
    """Count the (line, pixel, value) `values` of the valid pixels into (line, bin).

    `edges` is a float64 host array, (line, bin + 1). As in numpy, the last bin is closed.
    """
    counts = np.zeros((len(edges), edges.shape[1] - 1), np.int64)
    _count(values, valid, edges, counts)
    return counts


@cached_with([])
def _count(values: Any, valid: Any, edges: Any, counts: Any) -> None:
    last = counts.shape[1] - 1
    for line in range(len(values)):
        own_edges, own_counts = edges[line], counts[line]
        low, high = own_edges[0], own_edges[-1]
        scale = (last + 1) / (high - low)
        for pixel in range(values.shape[1]):
            if valid is not None and not valid[pixel]:
                continue
            for at in range(values.shape[2]):
                value = np.float64(values[line, pixel, at])
                if low <= value <= high:
                    # The estimate can round into a neighbour; the edges decide.
                    index = min(int((value - low) * scale), last)
                    while value < own_edges[index]:
                        index -= 1
                    while index < last and value >= own_edges[index + 1]:
                        index += 1
                    own_counts[index] += 1
