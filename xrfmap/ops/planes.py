"""Images, stacks and cubes seen alike, as planes of (y, x), and sizes given in pixels."""

import re
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from xrfmap.errors import InputError
from xrfmap.fields import CUBE, IMAGE, Field
from xrfmap.grid import Shape
from xrfmap.kernels.device import Array
from xrfmap.ops.base import Upstream


def as_planes(data: Array, field: Field) -> Array:
    """A (plane, y, x) view of an array with the dims of `field`."""
    if field.dims == CUBE:
        return data.transpose(2, 0, 1)
    return data[None] if field.dims == IMAGE else data


def from_planes(planes: Array, field: Field) -> Array:
    """A view of (plane, y, x) with the dims of `field`."""
    if field.dims == CUBE:
        return planes.transpose(1, 2, 0)
    return planes[0] if field.dims == IMAGE else planes


def for_both_axes(value: Any) -> Any:
    """Let one number stand for [y, x], and "3x5" for [3, 5]."""
    if isinstance(value, str) and len(sides := re.split(r"[x×,]", value.lower())) > 1:
        return [side.strip() for side in sides]
    return value if isinstance(value, list | tuple) else (value, value)


def _odd(size: Shape) -> Shape:
    for side in size:
        if side < 1 or side % 2 == 0:
            raise ValueError(f"a window must be odd and positive, to have a centre, not {side}")
    return size


OddSize = Annotated[Shape, BeforeValidator(for_both_axes), AfterValidator(_odd)]


def like(field: Field, **changes: Any) -> Field:
    """The output of a step that keeps its input's axes.

    Detectors are summed by then. A cube gets `energy`, which is how a store keeps a calibration.
    """
    field = replace(field, detectors=(), **changes)
    return replace(field, coords={**field.coords, **field.channel_coords()})


def sigma_of(upstream: Upstream) -> tuple[str, ...]:
    """`Stage.beside` for a step that carries the input's uncertainty along, if it has one."""
    sigma = upstream.beside.get("sigma")
    return ("sigma",) if sigma is not None and sigma.shape == upstream.field.shape else ()


def refuse_cube(field: Field, op: str) -> None:
    """Raise InputError if a step that works on maps is given spectra."""
    if field.dims == CUBE:
        raise InputError(
            f"{op} works on images and stacks, not on spectra; name a reduce, roi or fit step "
            "as its input"
        )
