"""The median filter, and the removal of hot pixels."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field as Key
from pydantic import field_validator

from xrfmap.errors import InputError
from xrfmap.fields import CUBE, Field
from xrfmap.grid import Window
from xrfmap.kernels.device import Array
from xrfmap.kernels.edges import Mode
from xrfmap.ops.base import Block, Op, Stage, Upstream
from xrfmap.ops.gaps import blanked, core_valid
from xrfmap.ops.planes import OddSize, as_planes, from_planes, like

# A window and its neighbours must fit the shared memory of a GPU.
MAX_SIDE = 61
MAX_REPEATS = 100


class Median(Op):
    """Replace each pixel by the median of the window around it, in each plane by itself.

    It equals `scipy.ndimage.median_filter`, except that NaN and masked pixels are left out of a
    window, as by `numpy.nanmedian`.

    Parameters
    ----------
    size
        The window: one odd number, or [height, width].
    mode, cval
        What lies beyond the map's edge, as in scipy.
    repeats
        How many times the filter is applied.
    threshold
        Replace only the pixels that are NaN or differ from their median by more than this.
    """

    op = "median"
    positional = ("size",)

    size: OddSize = (3, 3)
    mode: Mode = "nearest"
    cval: int | float = 0
    repeats: Annotated[int, Key(ge=1, le=MAX_REPEATS)] = 1
    threshold: Annotated[float, Key(ge=0, allow_inf_nan=False)] | None = None

    @field_validator("size")
    @classmethod
    def _within_limit(cls, size: tuple[int, int]) -> tuple[int, int]:
        if max(size) > MAX_SIDE:
            raise ValueError(f"the limit is {MAX_SIDE} pixels a side, not {max(size)}")
        return size

    def bind(self, upstream: Upstream) -> Stage:
        field = like(upstream.field, dtype=upstream.field.dtype_with_gaps)
        if field.dtype.kind != "f":
            limits = np.iinfo(field.dtype)
            if not limits.min <= self.cval <= limits.max or self.cval != int(self.cval):
                raise InputError(f"cval: {self.cval} is not a value that {field.dtype} can hold")
        return _MedianStage(self, field)


class _MedianStage(Stage):
    def __init__(self, op: Median, field: Field) -> None:
        self.op = op
        self.outputs = {"data": field}
        self.halo = (op.size[0] // 2 * op.repeats, op.size[1] // 2 * op.repeats)
        copies = 3 if op.threshold is None else 6
        if field.dims != CUBE and not field.gaps and op.repeats == 1 and op.threshold is None:
            # The kernel takes the block as it is, unless an earlier step left pixels NaN.
            copies = field.dtype.kind == "f"
        self.bytes_per_pixel = field.depth * field.dtype.itemsize * copies

    def compute(self, block: Block) -> dict[str, Array]:
        op, field, device = self.op, self.outputs["data"], block.device
        kernels, data = device.kernels("median"), block.data
        whole, core = Window.covering(block.window.shape), block.core.within(block.window)
        # Where the block's edge is not the map's, each repeat spoils one more rim of the halo.
        for area in [whole] * (op.repeats - 1) + [core]:
            planes = as_planes(blanked(device, data, block.valid, field), field)
            filtered = kernels.median(planes, op.size, area, op.mode, op.cval)
            if op.threshold is not None:
                filtered = _outliers_replaced(
                    planes[:, *area.slices], filtered, op.threshold, device.xp
                )
            data = from_planes(filtered, field)
        return {"data": blanked(device, data, core_valid(block), field)}


def _outliers_replaced(planes: Array, medians: Array, threshold: float, xp: Any) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        distance = xp.maximum(planes, medians) - xp.minimum(planes, medians)
        if planes.dtype.kind != "f":
            # A signed difference may wrap, but its bits are those of the unsigned one.
            distance = distance.view(f"u{planes.itemsize}")
        return xp.where(distance <= np.float64(threshold), planes, medians)
