"""Add up integers exactly, and notice when a sum overflows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xrfmap.errors import RunError
from xrfmap.kernels.device import Array

Parts = dict[str, Array]


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which values of `dtype` are added up."""
    if dtype.kind == "f":
        return np.dtype(np.float64)
    return np.dtype(np.uint64 if dtype == np.uint64 else np.int64)


def summed(add_up: Callable[[Array, Any], Array], values: Array) -> Parts:
    """Sum `values` with `add_up(values, dtype)`, for `total_as` to finish.

    Returns the `total` and, if that may have wrapped, a `rough` sum in floats. A wrapped total is
    off by a multiple of 2**64, which the rough one cannot miss.
    """
    accumulator = sum_dtype(values.dtype)
    if values.dtype.kind == "f" or values.itemsize < 8:
        return {"total": add_up(values, accumulator)}
    total = add_up(values.view(np.uint64), np.uint64).view(accumulator)
    return {"total": total, "rough": add_up(values, np.float64)}


def total_as(dtype: np.dtype, parts: Parts, xp: Any) -> Array:
    """The total in `dtype`. Raises RunError if that is an integer too small for it."""
    total = parts["total"]
    if "rough" not in parts:
        return total.astype(dtype, copy=False)
    wrapped = abs(parts["rough"] - total) > 2.0**63
    if dtype.kind == "f":
        return xp.where(wrapped, parts["rough"], total).astype(dtype, copy=False)
    if wrapped.any():
        worst = float(abs(parts["rough"]).max())
        raise RunError(f"a sum of about {worst:.3g} overflows {dtype.name}")
    return total
