"""The `bin` step: add up neighbouring pixels and channels."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field as Key

from xrfmap.errors import InputError
from xrfmap.fields import CUBE, IMAGE, STACK, Calibration, Field
from xrfmap.grid import Shape, ceil_div
from xrfmap.kernels.device import Array
from xrfmap.ops.base import Op, Piece, Stage, Upstream
from xrfmap.ops.beside import (
    contributed_flags,
    count_units,
    needed_beside,
    pixel_totals,
    with_errors,
    with_flags,
)
from xrfmap.ops.exposure import Exposure
from xrfmap.ops.gaps import per_pixel, usable_values
from xrfmap.ops.keys import signature_only
from xrfmap.ops.planes import output_like
from xrfmap.ops.sums import sum_dtype, summed, total_as

_Factor = Annotated[int, Key(ge=1)]
# numpy's sum is slow over very short axes; up to this length, adding slices is faster.
_MOST_SLICES = 8


class Bin(Op):
    """Add up neighbouring pixels or channels, keeping every count.

    A bin at the far edge, or with masked pixels, holds fewer pixels than the others. The array
    `pixels` beside the result says how many.

    Parameters
    ----------
    y
        How many pixels are joined along y.
    x
        How many pixels are joined along x.
    channel
        How many channels are joined.
    stat
        `sum`, or `mean` to divide by the number of valid pixels in the bin. Channels are always
        added.
    input
        The name of the step whose `data` it reads. By default it reads the scan.
    mask
        The name of a step that gives an image. Only the pixels above 0 in it are used.

    Examples
    --------
    >>> step = ops.Bin(2, 2)
    >>> step = ops.Bin(channel=4)
    """

    op = "bin"

    y: _Factor = 1
    x: _Factor = 1
    channel: _Factor = 1
    stat: Literal["sum", "mean"] = "sum"

    @signature_only
    def __init__(
        self,
        y: int = 1,
        x: int = 1,
        channel: int = 1,
        *,
        stat: Literal["sum", "mean"] = "sum",
        input: str | None = None,
        mask: str | None = None,
    ) -> None: ...

    def bind(self, upstream: Upstream) -> Stage:
        factors = {dim: getattr(self, dim) for dim in CUBE if getattr(self, dim) > 1}
        if not factors:
            raise InputError("give a factor above 1 for y, x or channel")
        for dim, factor in factors.items():
            if factor > (size := upstream.field.sizes.get(dim, 0)):
                problem = f"only {size} along {dim}" if size else "no channels"
                raise InputError(f"{dim}: cannot join {factor}, as the input has {problem}")
        return _BinStage(upstream, factors, self.stat)


def _binned_field(field: Field, factors: dict[str, int]) -> Field:
    shape = tuple(ceil_div(size, factors.get(dim, 1)) for dim, size in field.sizes.items())
    coords = {name: coord for name, coord in field.coords.items() if coord.dim not in factors}
    for name, coord in field.coords.items():
        if coord.dim in factors and coord.values.dtype.kind in "iuf":
            # A partial bin is as wide as the others, so an even axis stays even.
            factor, values = factors[coord.dim], coord.values.astype(np.float64)
            values = np.pad(values, (0, -len(values) % factor), "reflect", reflect_type="odd")
            coords[name] = replace(coord, values=values.reshape(-1, factor).mean(axis=1))
    new = old = field.calibration
    if old and (factor := factors.get("channel", 0)):
        centre = (factor - 1) / 2
        offset, slope = old.energy(np.array(centre)), old.gain + 2 * old.quadratic * centre
        new = Calibration(float(offset), factor * slope, factor**2 * old.quadratic)
    attrs = dict(field.attrs)
    if field.first_channel:
        attrs["first_channel"] = field.first_channel / factors.get("channel", 1)
    return output_like(field, shape=shape, coords=coords, calibration=new, attrs=attrs)


def _bin_axis(values: Array, axis: int, factor: int, dtype: Any, xp: Any) -> Array:
    values = xp.moveaxis(values, axis, 0)
    total = values[::factor].astype(dtype)
    if factor <= _MOST_SLICES:
        for offset in range(1, factor):
            part = values[offset::factor]
            total[: len(part)] += part
    else:
        whole = len(values) // factor
        bins = values[: whole * factor].reshape(whole, factor, *values.shape[1:])
        total[:whole] = bins.sum(axis=1, dtype=dtype)
        total[whole:] = values[whole * factor :].sum(axis=0, dtype=dtype)
    return xp.moveaxis(total, 0, axis)


def _any_flag(flags: Array, shrink: Shape) -> Array:
    """The bitwise or of the flags in each bin."""
    for factor in shrink:
        joined = flags[::factor].copy()
        for offset in range(1, factor):
            part = flags[offset::factor]
            joined[: len(part)] |= part
        flags = joined.T
    return flags


class _BinStage(Stage):
    def __init__(self, upstream: Upstream, factors: dict[str, int], stat: str) -> None:
        field, self.factors, self.stat = upstream.field, factors, stat
        self.shrink = (factors.get("y", 1), factors.get("x", 1))
        dtype = np.dtype(np.float64) if field.gaps or stat == "mean" else sum_dtype(field.dtype)
        data = replace(_binned_field(field, factors), dtype=dtype)
        pixels = replace(data.image(np.int64), gaps=False)
        if stat == "sum" and (count := math.prod(self.shrink)) > 1:
            pixels = replace(pixels, attrs={"summed": count})
            if "exposure" in field.attrs or field.dims == CUBE:
                before = Exposure.of(field.attrs)
                after = replace(before, pixels=before.pixels * count)
                data = replace(data, attrs={**data.attrs, "exposure": after.record()})
        outputs = with_flags(upstream, with_errors(upstream, data, adds=self.shrink != (1, 1)))
        if "sigma" in outputs:
            outputs["sigma"] = replace(outputs["sigma"], dtype=np.dtype(np.float64))
        self.outputs = {"data": data, "pixels": pixels} | outputs
        self.beside = needed_beside(upstream, outputs)
        self.bytes_per_pixel = field.depth * (field.dtype.itemsize + 10 + 16 * ("sigma" in outputs))
        self.bytes_per_pixel += 40

    def compute(self, piece: Piece) -> dict[str, Array]:
        xp, field = piece.device.xp, self.outputs["data"]

        def add_up(values: Array, dtype: Any, dims: tuple[str, ...] = field.dims) -> Array:
            for axis, dim in enumerate(dims):
                if dim in self.factors:
                    values = _bin_axis(values, axis, self.factors[dim], dtype, xp)
            return values.astype(dtype, copy=False)

        kept = usable_values(piece, field)

        def only_kept(values: Array, of: Field = field) -> Array:
            zero = values.dtype.type(0)
            return values if kept is None else xp.where(per_pixel(kept, of), values, zero)

        if kept is None:
            counts = add_up(xp.ones(piece.core.shape, bool), np.int64, IMAGE)
        else:
            counts = add_up(kept, np.int64, STACK[-kept.ndim :])
        with np.errstate(invalid="ignore"):
            results = {"data": total_as(field.dtype, summed(add_up, only_kept(piece.data)), xp)}
            if "sigma" in self.outputs:
                squares = only_kept(piece.beside["sigma"]).astype(np.float64) ** 2
                results["sigma"] = xp.sqrt(add_up(squares, np.float64))
            if image := self.outputs.get("count_unit"):
                totals = only_kept(pixel_totals(piece), image)
                variances = add_up(only_kept(totals * count_units(piece), image), np.float64, IMAGE)
                results["count_unit"] = variances / add_up(totals, np.float64, IMAGE)
        if kept is not None or self.stat == "mean":
            divisor = xp.where(counts == 0, np.nan, counts if self.stat == "mean" else 1)
            results = {
                name: total / per_pixel(divisor, self.outputs[name])
                for name, total in results.items()
            }
        if "count_unit" in results:
            results["count_unit"] = results["count_unit"].astype(np.float32)
        results["pixels"] = counts if counts.ndim == 2 else counts.max(axis=0)
        if "flags" in self.outputs:
            # The flags of an empty bin may say why it is empty.
            results["flags"] = xp.where(
                results["pixels"] > 0,
                _any_flag(contributed_flags(piece, field), self.shrink),
                _any_flag(piece.beside["flags"], self.shrink),
            )
        return results
