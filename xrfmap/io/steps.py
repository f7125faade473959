"""An earlier step's output as the source of a later pass."""

from typing import TYPE_CHECKING

import numpy as np

from xrfmap.fields import Field
from xrfmap.grid import Window
from xrfmap.io.arrays import not_all_nan
from xrfmap.io.source import Source

if TYPE_CHECKING:
    import zarr


class StepSource(Source):
    """An array of the store that is being written."""

    def __init__(self, array: "zarr.Array", field: Field) -> None:
        self.array = array
        self.field = field
        sizes = dict(zip(field.dims, array.chunks, strict=True))
        self.chunks = (sizes["y"], sizes["x"])

    def read(self, window: Window, out: np.ndarray) -> np.ndarray | None:
        out[0] = self.array[self.field.index(window)]
        return not_all_nan(out[0], self.field)
