"""Describe what a user's function returns, from the step's keys or from a trial call."""

import contextlib
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field as Key

from xrfmap.errors import InputError, RunError
from xrfmap.fields import CUBE, STACK, Field
from xrfmap.grid import Shape
from xrfmap.kernels.device import GPU
from xrfmap.ops.user_function import UserFunction, label

MAX_COMPONENTS = 65_536

Components = Annotated[int, Key(ge=0, le=MAX_COMPONENTS)] | tuple[str, ...] | Literal["same"]


def stored_dtype(dtype: Any) -> np.dtype:
    """The dtype in which a store keeps values of `dtype`. Raises InputError if it cannot."""
    try:
        dtype = np.dtype(dtype.strip().lower() if isinstance(dtype, str) else dtype)
    except TypeError:
        raise InputError(f"{dtype!r} is not a numpy dtype") from None
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise InputError(f"a map holds integers or floats, not {dtype}")
    return np.dtype({"bool": "uint8", "float16": "float32"}.get(dtype.name, dtype.name))


def describe_output(
    function: UserFunction,
    field: Field,
    pixels: Shape,
    dtype: str | None,
    components: Components | None,
) -> Field:
    """Describe the function's result on `field`. A trial call, if needed, has the size `pixels`."""
    if dtype is not None and components is not None:
        return _declared(field, components, np.dtype(dtype))
    returned = _trial(function, field, pixels)
    shape = getattr(returned, "shape", None)
    found = _found(field, pixels, shape)
    if found is not None and components is not None:
        found = _declared(field, components, field.dtype)
    if found is None or found.shape_of(pixels) != shape:
        wanted = f"one of {found.shape_of(pixels)}" if found else "one over the same pixels"
        raise InputError(
            f"given an array of {field.shape_of(pixels)}, {label(function.target)} returned "
            f"{type(returned).__name__ if shape is None else shape}, not {wanted}"
        )
    return replace(found, dtype=stored_dtype(dtype or str(returned.dtype).rpartition(".")[2]))


def _declared(field: Field, components: Components, dtype: np.dtype) -> Field:
    if components == "same":
        return replace(field, dtype=dtype)
    if not components:
        return field.image(dtype)
    names = list(map(str, range(components))) if isinstance(components, int) else list(components)
    if len(set(names)) < len(names):
        raise InputError("components: a name is given twice")
    if field.dims == STACK and components == field.depth:
        return replace(field, dtype=dtype)
    return field.stack(names, dtype)


def _found(field: Field, pixels: Shape, shape: tuple[int, ...] | None) -> Field | None:
    """Describe the result from the shape that a trial returned; None if that is no map."""
    if shape == field.shape_of(pixels):
        return field
    if shape is None or len(shape) > 3 or 0 in shape:
        return None
    if shape[-2:] == pixels:
        return _declared(field, shape[0] if len(shape) == 3 else 0, field.dtype)
    if field.dims == CUBE and shape[:2] == pixels:
        return replace(field.image(field.dtype), dims=CUBE, shape=(*field.map_shape, shape[2]))
    return None


def _trial(function: UserFunction, field: Field, pixels: Shape) -> Any:
    values = np.random.default_rng(0).integers(1, 100, field.shape_of(pixels), np.uint8)
    where = f"a trial with made-up values of shape {values.shape}"
    try:
        with np.errstate(all="ignore"):
            return function(values.astype(field.dtype), where)
    except RunError as error:
        # It may be written for CuPy alone. The job's device is not known yet, nor need it be here.
        with contextlib.suppress(ImportError, RuntimeError):
            return function(GPU.xp.asarray(values.astype(field.dtype)), where)
        raise InputError(
            f"{error}\nIf it needs a GPU or real data, declare both 'dtype' and 'components', "
            "and no trial is made."
        ) from None
