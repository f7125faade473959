"""Applying the options `axes`, `shape`, `snake` and `detectors` to a numpy or dask array."""

import math
from typing import Any

import numpy as np

from xrfmap.errors import InputError
from xrfmap.fields import CUBE, IMAGE, STACK
from xrfmap.io.options import ReadOptions


def arranged(
    array: Any, axes: tuple[str, ...], options: ReadOptions
) -> tuple[Any, tuple[str, ...]]:
    """The array as an image, cube or stack, and its dims. A snake or a sum makes a copy."""
    if len(axes) != array.ndim:
        raise InputError(f"axes {list(axes)} do not describe an array of shape {array.shape}")
    array, axes = _summed(array, axes, options)
    if "point" in axes:
        at = axes.index("point")
        if options.shape is None or math.prod(options.shape) != array.shape[at]:
            raise InputError(
                f"the array is a list of {array.shape[at]:,} points; set `shape` to the rows and "
                "columns that hold exactly these, or pad a stopped scan with NaN"
            )
        array = array.reshape(*array.shape[:at], *options.shape, *array.shape[at + 1 :])
        axes = (*axes[:at], *IMAGE, *axes[at + 1 :])
    dims = CUBE if "channel" in axes else STACK if "component" in axes else IMAGE
    array = array.transpose([axes.index(dim) for dim in dims])
    y = dims.index("y")
    ny, nx = array.shape[y : y + 2]
    if options.shape not in (None, (ny, nx)):
        raise InputError(f"`shape` is {options.shape}, but the array is a map of {ny}x{nx} pixels")
    if options.snake:
        is_odd = (np.arange(ny) % 2 == 1).reshape(-1, *[1] * (array.ndim - y - 1))
        array = np.where(is_odd, np.flip(array, y + 1), array)
    return array, dims


def _summed(array: Any, axes: tuple[str, ...], options: ReadOptions) -> tuple[Any, tuple[str, ...]]:
    count = array.shape[axes.index("detector")] if "detector" in axes else 1
    chosen = options.detectors if isinstance(options.detectors, tuple) else range(count)
    if max(chosen) >= count:
        raise InputError(f"there is no detector {max(chosen)}: the array has {count}")
    if "detector" not in axes:
        return array, axes
    at = axes.index("detector")
    first, *others = (array[(slice(None),) * at + (index,)] for index in chosen)
    total = first.astype(sum_dtype(array.dtype, len(chosen))) if others else first
    return sum(others, total), (*axes[:at], *axes[at + 1 :])


def sum_dtype(dtype: np.dtype, detectors: int) -> np.dtype:
    """A dtype that the kernels take, and that holds the sum over detectors."""
    if dtype.kind == "f":
        return np.result_type(dtype, np.float32)
    if detectors > 1 and dtype.itemsize < 8:
        return np.dtype(np.int32 if dtype.itemsize < 4 else np.int64)
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype
