"""Reduce a C-contiguous matrix along one axis, as `kernels.cpu.reduce` documents."""

from typing import Any

import cupy
import numpy as np

from xrfmap.grid import ceil_div
from xrfmap.kernels.device import Array
from xrfmap.kernels.gpu import cuda

_WARP = 32
_ROWS_PER_BLOCK = 8
_MIN, _MAX, _ABSMAX = range(3)


def finite_spectra(cube: Array) -> Array:
    finite = cupy.empty(cube.shape[:2], bool)
    _launch("all_finite", cube.reshape(-1, cube.shape[2]), 1, None, finite)
    return finite


def sums(matrix: Array, axis: int, keep: Array | None, dtype: Any) -> Array:
    total = cupy.empty(matrix.shape[1 - axis], dtype)
    _launch("sums", matrix, axis, keep, total, accumulator=total.dtype)
    return total


def squared_deviations(matrix: Array, axis: int, keep: Array | None, centres: Array) -> Array:
    total = cupy.empty(matrix.shape[1 - axis], np.float64)
    _launch("squared_deviations", matrix, axis, keep, centres, total)
    return total


def extremes(matrix: Array, axis: int, keep: Array | None, kind: str) -> tuple[Array, Array]:
    best = cupy.empty(matrix.shape[1 - axis], matrix.dtype)
    index = cupy.empty(len(best), np.int64)
    code = {"min": _MIN, "max": _MAX, "absmax": _MAX if matrix.dtype.kind == "u" else _ABSMAX}[kind]
    _launch("extremes", matrix, axis, keep, code, best, index)
    return best, index


def window_sums(matrix: Array, windows: np.ndarray, dtype: Any) -> Array:
    total = cupy.empty((len(windows), len(matrix)), dtype)
    arguments = (cupy.asarray(windows), len(windows), total)
    _launch("window_sums", matrix, 1, None, *arguments, accumulator=total.dtype)
    return total


def _launch(
    name: str,
    matrix: Array,
    axis: int,
    keep: Array | None,
    *arguments: Any,
    accumulator: Any = np.float64,
) -> None:
    rows, columns = matrix.shape
    if axis:
        blocks, height = ceil_div(rows, _ROWS_PER_BLOCK), _ROWS_PER_BLOCK
    else:
        blocks, height = ceil_div(columns, _WARP), min(_WARP, 1 << (rows // 8).bit_length())
    mask = (0, 0) if keep is None else (cupy.ascontiguousarray(keep), keep.ndim)
    kernel = cuda.kernel("reduce", name, T=matrix.dtype, SUM=np.dtype(accumulator), AXIS=axis)
    kernel(
        (blocks,),
        (_WARP, height),
        (cupy.ascontiguousarray(matrix), rows, columns, *mask, *arguments),
    )
