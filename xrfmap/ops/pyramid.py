"""The lower levels of a large map, which viewers and reports show in its place."""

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
        self.bytes_per_pixel = 12 * field.depth

    def compute(self, block: Block) -> dict[str, Array]:
        xp, dtype = block.device.xp, self.outputs["data"].dtype
        shape = self.outputs["data"].shape_of(block.core.shrunk(self.shrink).shape)
        total = xp.zeros(shape, np.result_type(dtype, np.float32))
        count = xp.zeros(shape, np.uint8)
        for dy, dx in np.ndindex(2, 2):
            corner = block.data[..., dy::2, dx::2]
            covered = (..., slice(corner.shape[-2]), slice(corner.shape[-1]))
            known = corner == corner
            # Quarters cannot overflow.
            total[covered] += xp.where(known, corner, 0) * total.dtype.type(0.25)
            count[covered] += known
        with np.errstate(invalid="ignore"):
            mean = total / (count * total.dtype.type(0.25))
        return {"data": (mean if dtype.kind == "f" else xp.rint(mean)).astype(dtype)}


def _halved(coord: Coordinate) -> Coordinate:
    values = coord.values.astype(np.float64)
    if len(values) % 2:
        # The last pixel is as wide as the others, though half of it lies outside the map.
        values = np.append(values, 2 * values[-1] - values[max(len(values) - 2, 0)])
    return replace(coord, values=values.reshape(-1, 2).mean(axis=1))
