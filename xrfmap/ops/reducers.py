"""The statistics of `reduce`, as partial results that are taken from pieces and combined."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from xrfmap.kernels.device import Array, Device
from xrfmap.ops.sums import Parts, summed, total_as


@dataclass(frozen=True)
class Vectors:
    """The rows (axis 1) or columns (axis 0) of a matrix, each to be reduced to one value."""

    device: Device
    matrix: Array
    axis: int
    keep: Array | None

    @property
    def kernels(self) -> Any:
        return self.device.kernels("reduce")

    def sums(self, values: Array, dtype: Any) -> Array:
        return self.kernels.sums(values, self.axis, self.keep, dtype)

    def counts(self) -> Array:
        """The number of values kept in each vector; one number if it is the same for all."""
        length = self.matrix.shape[self.axis]
        if self.keep is None:
            return np.int64(length)
        if self.keep.ndim == 2:
            return self.kernels.sums(self.keep.view(np.uint8), self.axis, None, np.int64)
        return self.keep * length if self.axis else self.keep.sum()


class Reducer(ABC):
    """A statistic that can be computed piece by piece."""

    @abstractmethod
    def measure(self, vectors: Vectors) -> Parts:
        """Take the partial results of each vector, on the device."""

    @abstractmethod
    def combine(self, parts: Parts) -> Parts:
        """Combine numpy partial results, `count` among them, along their first axis."""

    @abstractmethod
    def value(self, parts: Parts, dtype: np.dtype, xp: Any) -> Array:
        """Compute the statistic from partial results. It is undefined where `count` is 0."""


class Sum(Reducer):
    def measure(self, vectors: Vectors) -> Parts:
        return summed(vectors.sums, vectors.matrix)

    def combine(self, parts: Parts) -> Parts:
        if parts["total"].dtype.kind != "f":
            # Over a whole map even narrow integers can overflow.
            parts = {"rough": parts["total"].astype(np.float64)} | parts
        return {name: part.sum(axis=0) for name, part in parts.items()}

    def value(self, parts: Parts, dtype: np.dtype, xp: Any) -> Array:
        return total_as(dtype, parts, xp)


class Mean(Sum):
    def value(self, parts: Parts, dtype: np.dtype, xp: Any) -> Array:
        return total_as(dtype, parts, xp) / xp.maximum(parts["count"], 1)


class Deviation(Reducer):
    """The standard deviation.

    Squares are taken about each piece's own mean, so a large offset costs no digits.
    """

    def measure(self, vectors: Vectors) -> Parts:
        mean = vectors.sums(vectors.matrix, np.float64) / vectors.device.xp.maximum(
            vectors.counts(), 1
        )
        squares = vectors.kernels.squared_deviations(
            vectors.matrix, vectors.axis, vectors.keep, mean
        )
        return {"mean": mean, "squares": squares}

    def combine(self, parts: Parts) -> Parts:
        count = parts["count"].sum(axis=0)
        mean = (parts["count"] * parts["mean"]).sum(axis=0) / np.maximum(count, 1)
        squares = parts["squares"] + parts["count"] * (parts["mean"] - mean) ** 2
        return {"count": count, "mean": mean, "squares": squares.sum(axis=0)}

    def value(self, parts: Parts, dtype: np.dtype, xp: Any) -> Array:
        return xp.sqrt(parts["squares"] / xp.maximum(parts["count"], 1))


@dataclass(frozen=True)
class Extreme(Reducer):
    """The first "min", "max" or "absmax". It `reports` that as a "value" or as an "index"."""

    kind: str
    reports: str

    def measure(self, vectors: Vectors) -> Parts:
        value, index = vectors.kernels.extremes(
            vectors.matrix, vectors.axis, vectors.keep, self.kind
        )
        return {"value": value, "index": index}

    def combine(self, parts: Parts) -> Parts:
        order = (parts["index"], self._best_lowest(parts["value"]), parts["count"] == 0)
        winner = np.lexsort(order, axis=0)[:1]
        won = {name: np.take_along_axis(parts[name], winner, 0)[0] for name in ("value", "index")}
        return won | {"count": parts["count"].sum(axis=0)}

    def value(self, parts: Parts, dtype: np.dtype, xp: Any) -> Array:
        return parts[self.reports]

    def _best_lowest(self, values: np.ndarray) -> np.ndarray:
        if self.kind == "min":
            return values
        if self.kind == "absmax" and values.dtype.kind != "u":
            return np.where(values < 0, values, -values)
        return descending(values)


def descending(values: np.ndarray) -> np.ndarray:
    """A key that sorts the largest value first, and cannot overflow."""
    return -values if values.dtype.kind == "f" else ~values


REDUCERS: dict[str, Reducer] = {
    "sum": Sum(),
    "mean": Mean(),
    "std": Deviation(),
    "min": Extreme("min", "value"),
    "max": Extreme("max", "value"),
    "absmax": Extreme("absmax", "value"),
    "argmin": Extreme("min", "index"),
    "argmax": Extreme("max", "index"),
}
