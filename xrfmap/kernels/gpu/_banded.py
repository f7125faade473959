"""Lay out a banded matrix as banded.cuh reads it."""

import numpy as np

from xrfmap.kernels.gpu._fitting import Constants
from xrfmap.kernels.problems import Columns

# A quad of channels for each lane of a warp.
STRETCH = 128
# Eight lanes read a cache line together, and a warp has four such teams.
_LINE_QUADS, _TEAMS = 8, 4
# A column with more than this share of the work would keep the other teams of a block waiting.
_MOST_FOR_A_TEAM = 0.045
_BANDED = np.dtype([("arrays", np.uintp, 5), ("sizes", np.int32, 5)], align=True)


def banded(constants: Constants, columns: Columns, width: int) -> np.ndarray:
    """Upload the columns, and return a kernel's `Banded` argument.

    `width` is the number of channels, padded to a multiple of STRETCH.
    """
    size, channels = columns.values.shape
    values = np.zeros((size, width), np.float32)
    values[:, :channels] = columns.values
    first, last = columns.spans[:, 0] // 4, (columns.spans[:, 1] + 3) // 4
    singles, pairs = _singles(first, last), _pairs(first, last)
    tables = (table.astype(np.int32) for table in (*_visits(first, last, width), singles, pairs))
    sizes = (len(singles), len(pairs), size, width // 4, columns.bin)
    return np.array([(constants.send(values, *tables), sizes)], _BANDED)


def _visits(first: np.ndarray, last: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    quads = np.arange(width // 4).reshape(-1, 1, STRETCH // 4)
    covered = (quads >= first[:, None]) & (quads < last[:, None])
    bits = np.packbits(covered, axis=2, bitorder="little").view(np.int32)[..., 0]
    stretch, column = np.nonzero(bits)
    starts = np.searchsorted(stretch, np.arange(len(bits) + 1))
    return starts, np.column_stack([column, bits[stretch, column]])


def _singles(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    items = _widest_first(np.arange(len(first)), 0 * first, first, last)
    lines = (items[:, 3] - items[:, 2] + _LINE_QUADS - 1) // _LINE_QUADS
    is_wide = (lines > _MOST_FOR_A_TEAM * lines.sum()) & (lines >= _TEAMS)
    parts = np.repeat(items[is_wide, None], _TEAMS, axis=1)
    cuts = parts[:, :1, 2] + lines[is_wide, None] * np.arange(_TEAMS + 1) // _TEAMS * _LINE_QUADS
    parts[..., 1], parts[..., 2], parts[..., 3] = True, cuts[:, :-1], cuts[:, 1:]
    return np.vstack([parts.reshape(-1, 4), items[~is_wide]])


def _pairs(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    a, b = np.nonzero(np.tril((first[:, None] < last) & (first < last[:, None])))
    return _widest_first(a, b, np.maximum(first[a], first[b]), np.minimum(last[a], last[b]))


def _widest_first(
    column: np.ndarray, other: np.ndarray, first: np.ndarray, last: np.ndarray
) -> np.ndarray:
    """The rows of banded.cuh's `Item`, widest first, each starting on a cache line."""
    first = first // _LINE_QUADS * _LINE_QUADS
    return np.column_stack([column, other, first, last])[np.argsort(first - last, kind="stable")]
