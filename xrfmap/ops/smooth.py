"""Boxcar and Gaussian smoothing."""

from typing import Annotated, Self

import numpy as np
from pydantic import BeforeValidator, model_validator
from pydantic import Field as Key

from xrfmap.errors import InputError
from xrfmap.fields import IMAGE, Field
from xrfmap.kernels.device import Array
from xrfmap.kernels.edges import Mode
from xrfmap.ops.base import Block, Op, Stage, Upstream
from xrfmap.ops.gaps import blanked, core_valid, float_dtype, per_pixel, usable
from xrfmap.ops.planes import OddSize, for_both_axes, like

MAX_RADIUS = 500
# As in scipy.ndimage.gaussian_filter.
_RADIUS_IN_SIGMAS = 4

_Sigma = Annotated[float, Key(ge=0, le=MAX_RADIUS / _RADIUS_IN_SIGMAS)]


class Smooth(Op):
    """Replace each pixel by a mean of its neighbours, leaving out NaN and masked pixels.

    Parameters
    ----------
    size
        The window of a boxcar: one odd number, or [height, width].
    sigma
        Instead, the standard deviation of a Gaussian in pixels: one number, or [y, x].
    mode, cval
        What lies beyond the map's edge, as in scipy.
    """

    op = "smooth"
    positional = ("size",)

    size: OddSize | None = None
    sigma: Annotated[tuple[_Sigma, _Sigma], BeforeValidator(for_both_axes)] | None = None
    mode: Mode = "nearest"
    cval: Annotated[float, Key(allow_inf_nan=False)] = 0.0

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.size is None) == (self.sigma is None):
            raise InputError("give either 'size', for a boxcar, or 'sigma', for a Gaussian")
        if self.size and max(self.size) > 2 * MAX_RADIUS + 1:
            raise InputError(f"size: the limit is {2 * MAX_RADIUS + 1} pixels a side")
        return self

    def bind(self, upstream: Upstream) -> Stage:
        lines = [*map(np.ones, self.size or ()), *map(_gaussian, self.sigma or ())]
        return _SmoothStage(self, upstream.field, [line / line.sum() for line in lines])


def _gaussian(sigma: float) -> np.ndarray:
    radius = int(_RADIUS_IN_SIGMAS * sigma + 0.5)
    return np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2) if radius else np.ones(1)


class _SmoothStage(Stage):
    def __init__(self, op: Smooth, field: Field, lines: list[np.ndarray]) -> None:
        self.op = op
        self.weights = {field.dims.index(dim): line for dim, line in zip(IMAGE, lines, strict=True)}
        self.halo = (len(lines[0]) // 2, len(lines[1]) // 2)
        self.outputs = {"data": like(field, dtype=float_dtype(field.dtype))}
        self.bytes_per_pixel = 5 * field.depth * self.outputs["data"].dtype.itemsize

    def compute(self, block: Block) -> dict[str, Array]:
        device, field = block.device, self.outputs["data"]
        core = field.index(block.core.within(block.window))

        def smoothed(values: Array, outside: float) -> Array:
            values = values.astype(field.dtype, copy=False)
            return device.kernels("smooth").correlate(values, self.weights, self.op.mode, outside)[
                core
            ]

        kept = usable(block, field)
        if kept is None or kept.all():
            return {"data": smoothed(block.data, self.op.cval)}
        kept = per_pixel(kept, field)
        with np.errstate(invalid="ignore"):
            means = smoothed(device.xp.where(kept, block.data, 0), self.op.cval) / smoothed(
                kept, 1.0
            )
        return {"data": blanked(device, means, core_valid(block), field)}
