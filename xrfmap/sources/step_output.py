"""An earlier step's output as the source of a later pass."""

import numpy as np

from xrfmap.fields import Field
from xrfmap.grid import Window
from xrfmap.sources.arrays import not_all_nan
from xrfmap.sources.base import Source
from xrfmap.store.chunks import ChunkedArray


class StepSource(Source):
    """An array of the store that is being written."""

    def __init__(self, files: ChunkedArray, field: Field) -> None:
        self.files = files
        self.field = field
        sizes = dict(zip(field.dims, files.chunks, strict=True))
        self.chunks = (sizes["y"], sizes["x"])

    def read(self, window: Window, out: np.ndarray) -> np.ndarray | None:
        self.files.read(self.field.index(window), out[0])
        return not_all_nan(out[0], self.field)
