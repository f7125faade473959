"""The `top` step: find the brightest pixels."""

import math
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field as Key

from xrfmap.errors import InputError
from xrfmap.fields import IMAGE, Field
from xrfmap.kernels.device import Array
from xrfmap.ops.base import Arrays, Op, Piece, Stage, Summary, Upstream
from xrfmap.ops.beside import is_correlated, sigma_field
from xrfmap.ops.gaps import valid_values
from xrfmap.ops.keys import signature_only
from xrfmap.ops.planes import as_planes, needed_sigma, refuse_cube
from xrfmap.ops.reducers import descending

MAX_K = 100_000


class Top(Op):
    """Find the brightest pixels of each component, brightest first, and where they lie.

    Parameters
    ----------
    k
        How many pixels to find. Among equal pixels, the first in row order comes first.
    input
        The name of the step whose `data` it reads. By default it reads the scan.
    mask
        The name of a step that gives an image. Only the pixels above 0 in it are used.

    Examples
    --------
    >>> step = ops.Top(20, input="elements")
    """

    op = "top"

    k: Annotated[int, Key(ge=1, le=MAX_K)] = 10

    @signature_only
    def __init__(
        self, k: int = 10, *, input: str | None = None, mask: str | None = None
    ) -> None: ...

    def bind(self, upstream: Upstream) -> Stage:
        refuse_cube(upstream.field, self.op)
        if self.k > (pixels := math.prod(upstream.field.map_shape)):
            raise InputError(f"k is {self.k:,}, but the map has only {pixels:,} pixels")
        return _TopStage(upstream, self.k)


def _brightest(values: Array, k: int, xp: Any) -> Array:
    """The indices of the k largest values, or of all if there are fewer."""
    if len(values) <= k:
        return xp.arange(len(values))
    # A sort is quick on a GPU, where CuPy's partition is not.
    least = (np.partition(values, -k) if xp is np else xp.sort(values))[-k]
    above = xp.flatnonzero(values > least)
    return xp.concatenate([above, xp.flatnonzero(values == least)[: k - len(above)]])


class _TopStage(Stage):
    """Keeps the k brightest pixels so far, as (plane, k). An index of -1 marks an empty place."""

    def __init__(self, upstream: Upstream, k: int) -> None:
        field = upstream.field
        self.field, self.k, self.beside = field, k, needed_sigma(upstream)
        self.bytes_per_pixel = 2 * field.depth + 3 * field.dtype.itemsize + 16
        coords = {name: coord for name, coord in field.coords.items() if coord.dim not in IMAGE}
        data = Field(
            (*field.dims[:-2], "rank"), (*field.shape[:-2], k), field.dtype_with_gaps, coords
        )
        self.outputs = {"data": data}
        if self.beside:
            self.outputs["sigma"] = sigma_field(upstream, data, is_correlated(upstream))
        for dim in IMAGE:
            self.outputs[f"{dim}_index"] = replace(data, dtype=np.dtype(np.int64))
            if coord := field.coords.get(dim):
                units = {"units": coord.units}
                self.outputs[f"{dim}_position"] = replace(data, dtype=np.dtype(float), attrs=units)

    def compute(self, piece: Piece) -> dict[str, Array]:
        xp, core = piece.device.xp, piece.core
        planes = as_planes(piece.data, self.field)
        kept = valid_values(piece.device, planes, piece.valid)
        value = xp.zeros((len(planes), self.k), planes.dtype)
        index = xp.full(value.shape, -1, np.int64)
        results = {"value": value, "index": index}
        if self.beside:
            sigmas = piece.beside["sigma"].reshape(len(planes), -1)
            results["sigma"] = xp.full(value.shape, np.nan, self.outputs["sigma"].dtype)
        for number, plane in enumerate(planes.reshape(len(planes), -1)):
            if kept is None:
                places = _brightest(plane, self.k, xp)
            else:
                places = xp.flatnonzero(kept[number])
                places = places[_brightest(plane[places], self.k, xp)]
            y, x = core.y0 + places // core.shape[1], core.x0 + places % core.shape[1]
            value[number, : len(places)] = plane[places]
            index[number, : len(places)] = y * self.field.map_shape[1] + x
            if self.beside:
                results["sigma"][number, : len(places)] = sigmas[number, places]
        return results

    def merge(self, first: Arrays, second: Arrays) -> Arrays:
        return self._ranked({name: np.hstack([first[name], second[name]]) for name in first})

    def _ranked(self, parts: Arrays) -> Arrays:
        order = np.lexsort((parts["index"], descending(parts["value"]), parts["index"] < 0))
        return {
            name: np.take_along_axis(part, order[:, : self.k], 1) for name, part in parts.items()
        }

    def finish(self, merged: Arrays) -> Summary:
        output = self.outputs["data"]
        ranked = {name: part.reshape(output.shape) for name, part in self._ranked(merged).items()}
        value, index = ranked["value"], ranked["index"]
        empty = index < 0
        arrays = {
            "data": (np.where(empty, np.nan, value) if empty.any() else value).astype(output.dtype)
        }
        arrays |= {name: ranked[name] for name in self.beside}
        for dim, place in zip(IMAGE, np.divmod(index, self.field.map_shape[1]), strict=True):
            arrays[f"{dim}_index"] = np.where(empty, -1, place)
            if coord := self.field.coords.get(dim):
                arrays[f"{dim}_position"] = np.where(
                    empty, np.nan, coord.values[place].astype(float)
                )
        warning = f"fewer than {self.k:,} pixels are valid; the ranks left over are NaN"
        return Summary(arrays, warnings=(warning,) if empty.any() else ())
