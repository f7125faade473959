"""The lower levels of a large map, which viewers and reports show in its place."""

import math
from dataclasses import replace

import numpy as np

from xrfmap.fields import IMAGE, STACK, Coordinate, Field
from xrfmap.grid import Window
from xrfmap.kernels.device import Array
from xrfmap.ops.base import Block, Stage

LONGEST_SIDE_OF_LAST_LEVEL = 1024


def needs_lower_level(field: Field) -> bool:
    return field.dims in (IMAGE, STACK) and max(field.map_shape) > LONGEST_SIDE_OF_LAST_LEVEL


class HalfSize(Stage):
    """The mean of each 2x2 pixels, leaving out NaN. All levels share one dtype, as OME asks."""

    shrink = (2, 2)

    def __init__(self, field: Field) -> None:
        pixels = Window.covering(field.map_shape).shrunk(self.shrink).shape
        coords = {
            name: _halved(coord) if coord.dim in IMAGE else coord
            for name, coord in field.coords.items()
            if coord.dim not in IMAGE or coord.values.dtype.kind in "iuf"
        }
        self.outputs = {"data": replace(field, shape=field.shape_of(pixels), coords=coords)}
        self.bytes_per_pixel = (8 + 3 * field.dtype.itemsize) * field.depth

    def compute(self, block: Block) -> dict[str, Array]:
        xp, dtype = block.device.xp, self.outputs["data"].dtype
        data, (ny, nx) = block.data, block.core.shape
        if ny % 2 or nx % 2:
            # A repeated last row or column leaves the mean as it is.
            data = xp.pad(data, [(0, 0), (0, ny % 2), (0, nx % 2)][-data.ndim :], mode="edge")
        # Quarters cannot overflow.
        quarters = data.astype(np.result_type(dtype, np.float32))
        quarters *= 0.25
        if dtype.kind != "f":
            means = xp.rint(_sums_of_four(quarters))
            if dtype.itemsize == 8:
                # The largest of these integers round up to a float that would wrap.
                means = xp.minimum(means, math.nextafter(np.iinfo(dtype).max, 0))
            return {"data": means.astype(dtype)}
        known = quarters == quarters
        share = _sums_of_four(known.view(np.uint8)).astype(quarters.dtype) / 4
        with np.errstate(invalid="ignore"):
            mean = _sums_of_four(xp.where(known, quarters, 0)) / share
        return {"data": mean.astype(dtype, copy=False)}


def _sums_of_four(values: Array) -> Array:
    rows = values[..., ::2, :] + values[..., 1::2, :]
    return rows[..., ::2] + rows[..., 1::2]


def _halved(coord: Coordinate) -> Coordinate:
    values = coord.values.astype(np.float64)
    if len(values) % 2:
        # The last pixel is as wide as the others, though half of it lies outside the map.
        values = np.append(values, 2 * values[-1] - values[max(len(values) - 2, 0)])
    return replace(coord, values=values.reshape(-1, 2).mean(axis=1))
