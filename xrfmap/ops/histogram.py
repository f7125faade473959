"""The `histogram` step: count how often each value occurs."""

import copy
import math
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field as Key
from pydantic import model_validator

from xrfmap.errors import InputError, RunError
from xrfmap.fields import STACK, Field
from xrfmap.grid import ceil_div
from xrfmap.kernels.device import Array
from xrfmap.ops.base import Arrays, Op, Piece, Stage, Summary, Upstream, WholeMap
from xrfmap.ops.keys import signature_only
from xrfmap.ops.reduce import finite_extremes

# The limit for all components together, since each block reports a count for every bin.
MAX_BINS = 2**24
_FLOAT_BINS = 256
_INTEGER_BINS = 2**16
# The kernels index with bins / span, which must be finite.
_LEAST_SPAN = 1e-290


class Histogram(Op):
    """Count a map's values in evenly spaced bins, separately for each component.

    The array `edges` beside the result holds the edges of the bins.

    Parameters
    ----------
    bins
        The number of bins, as in `numpy.histogram`. By default floats get 256, and integers one for
        each value. Without a `range`, integers that span more than 65,536 share bins.
    range
        The lowest and the highest value to count. By default all finite values are counted.
    input
        The name of the step whose `data` it reads. By default it reads the scan.
    mask
        The name of a step that gives an image. Only the pixels above 0 in it are used.

    Examples
    --------
    >>> step = ops.Histogram(100, range=(0, 5000), input="elements")
    """

    op = "histogram"

    bins: Annotated[int, Key(ge=1, le=MAX_BINS)] | None = None
    range: tuple[float, float] | None = None

    @signature_only
    def __init__(
        self,
        bins: int | None = None,
        *,
        range: Sequence[float] | None = None,
        input: str | None = None,
        mask: str | None = None,
    ) -> None: ...

    @model_validator(mode="after")
    def _ascending(self) -> Self:
        if self.range and not 0 < self.range[1] - self.range[0] < math.inf:
            raise InputError(f"range: it must run from low to high, not {list(self.range)}")
        return self

    def bind(self, upstream: Upstream) -> Stage:
        return _HistogramStage(self, upstream.field)


class _HistogramStage(Stage):
    edges: np.ndarray

    def __init__(self, op: Histogram, field: Field) -> None:
        self.by_value = op.bins is None and field.dtype.kind != "f"
        self.range, self.bins = op.range, op.bins or _FLOAT_BINS
        if self.by_value:
            self.bins = _INTEGER_BINS
            if op.range:
                self.range = (math.ceil(op.range[0]), math.floor(op.range[1]))
            elif field.dtype.itemsize <= 2:
                self.range = (np.iinfo(field.dtype).min, np.iinfo(field.dtype).max)
            if self.range:
                self.bins = int(self.range[1] - self.range[0]) + 1
        self.planes = field.depth if field.dims == STACK else 1
        if not 0 < self.planes * self.bins <= MAX_BINS:
            raise InputError(
                f"that makes {self.planes * self.bins:,} bins; set 'bins' or 'range' to have "
                f"1 to {MAX_BINS:,}"
            )
        if self.range is None:
            self.statistics = finite_extremes(field, "min", "max")
        dims, shape = (("component",), (self.planes,)) if field.dims == STACK else ((), ())
        coords = {name: coord for name, coord in field.coords.items() if coord.dim in dims}
        self.outputs = {
            "data": Field((*dims, "bin"), (*shape, self.bins), np.dtype(np.int64), coords),
            "edges": Field((*dims, "edge"), (*shape, self.bins + 1), np.dtype(np.float64), coords),
        }

    def prepare(self, whole_map: WholeMap) -> Stage:
        ready = copy.copy(self)
        if self.range:
            ranges = [self.range] * self.planes
        else:
            ends = (whole_map.statistic(stat)["data"].ravel().tolist() for stat in ("min", "max"))
            ranges = list(zip(*ends, strict=True))
        ready.edges = np.array([self._edges(low, high) for low, high in ranges])
        return ready

    def _edges(self, low: float, high: float) -> np.ndarray:
        if self.by_value:
            width = ceil_div(int(high - low) + 1, self.bins)
            edges = low - 0.5 + width * np.arange(self.bins + 1.0)
        elif math.isnan(low):
            edges = np.linspace(0, 1, self.bins + 1)
        elif math.isfinite(high - low):
            margin = 0.5 if low == high else 0.0
            edges = np.linspace(low - margin, max(high + margin, low + _LEAST_SPAN), self.bins + 1)
        else:
            raise RunError(
                f"no bins can span values from {low} to {high}; give a 'range' or 'value'"
            )
        if edges[0] == edges[-1]:
            edges[-1] = np.nextafter(edges[-1], math.inf)
        return edges

    def compute(self, piece: Piece) -> dict[str, Array]:
        values = piece.data.reshape(self.planes, piece.core.pixels, -1)
        valid = None if piece.valid is None else piece.valid.reshape(-1)
        return {"counts": piece.device.kernels("histogram").histogram(values, valid, self.edges)}

    def finish(self, merged: Arrays) -> Summary:
        arrays = {"data": merged["counts"], "edges": self.edges}
        return Summary({name: arrays[name].reshape(self.outputs[name].shape) for name in arrays})
