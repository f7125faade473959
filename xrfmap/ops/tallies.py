"""Statistics as parts that can be measured on pieces of a map and folded together."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from xrfmap.errors import RunError
from xrfmap.kernels.device import Array, Device

Parts = dict[str, Array]


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """The accumulator for values of `dtype`."""
    if dtype.kind == "f":
        return np.dtype(np.float64)
    return np.dtype(np.uint64 if dtype == np.uint64 else np.int64)


def summed(add_up: Callable[[Array, Any], Array], values: Array) -> Parts:
    """The `total` from `add_up(values, accumulator)`, and a `rough` one if that may have wrapped.

    A wrapped total is off by a multiple of 2**64, which a sum in floats cannot miss.
    """
    accumulator = sum_dtype(values.dtype)
    if values.dtype.kind == "f" or values.itemsize < 8:
        return {"total": add_up(values, accumulator)}
    total = add_up(values.view(np.uint64), np.uint64).view(accumulator)
    return {"total": total, "rough": add_up(values, np.float64)}


def total_as(dtype: np.dtype, parts: Parts, xp: Any) -> Array:
    """The total in `dtype`. Raises RunError if that is an integer too small for it."""
    total = parts["total"]
    if "rough" not in parts:
        return total.astype(dtype, copy=False)
    wrapped = abs(parts["rough"] - total) > 2.0**63
    if dtype.kind == "f":
        return xp.where(wrapped, parts["rough"], total).astype(dtype, copy=False)
    if wrapped.any():
        worst = float(abs(parts["rough"]).max())
        raise RunError(f"a sum of about {worst:.3g} overflows {dtype.name}")
    return total


@dataclass(frozen=True)
class Lines:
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
        """The values kept in each line; one number if it is the same for all."""
        length = self.matrix.shape[self.axis]
        if self.keep is None:
            return np.int64(length)
        if self.keep.ndim == 2:
            return self.kernels.sums(self.keep.view(np.uint8), self.axis, None, np.int64)
        return self.keep * length if self.axis else self.keep.sum()


class Tally(ABC):
    """One family of statistics."""

    @abstractmethod
    def measure(self, lines: Lines) -> Parts:
        """The parts of each line, on the device."""

    @abstractmethod
    def fold(self, parts: Parts) -> Parts:
        """Combine host parts, `count` among them, along their first axis."""

    @abstractmethod
    def value(self, parts: Parts, dtype: np.dtype, xp: Any) -> Array:
        """The statistic; anything where no value was counted."""


class Sum(Tally):
    def measure(self, lines: Lines) -> Parts:
        return summed(lines.sums, lines.matrix)

    def fold(self, parts: Parts) -> Parts:
        if parts["total"].dtype.kind != "f":
            # Over a whole map even narrow integers can overflow.
            parts = {"rough": parts["total"].astype(np.float64)} | parts
        return {name: part.sum(axis=0) for name, part in parts.items()}

    def value(self, parts: Parts, dtype: np.dtype, xp: Any) -> Array:
        return total_as(dtype, parts, xp)


class Mean(Sum):
    def value(self, parts: Parts, dtype: np.dtype, xp: Any) -> Array:
        return total_as(dtype, parts, xp) / xp.maximum(parts["count"], 1)


class Deviation(Tally):
    """Squares are taken about each piece's own mean, so a large offset costs no digits."""

    def measure(self, lines: Lines) -> Parts:
        mean = lines.sums(lines.matrix, np.float64) / lines.device.xp.maximum(lines.counts(), 1)
        squares = lines.kernels.squared_deviations(lines.matrix, lines.axis, lines.keep, mean)
        return {"mean": mean, "squares": squares}

    def fold(self, parts: Parts) -> Parts:
        count = parts["count"].sum(axis=0)
        mean = (parts["count"] * parts["mean"]).sum(axis=0) / np.maximum(count, 1)
        squares = parts["squares"] + parts["count"] * (parts["mean"] - mean) ** 2
        return {"count": count, "mean": mean, "squares": squares.sum(axis=0)}

    def value(self, parts: Parts, dtype: np.dtype, xp: Any) -> Array:
        return xp.sqrt(parts["squares"] / xp.maximum(parts["count"], 1))


@dataclass(frozen=True)
class Extreme(Tally):
    """The "min", "max" or "absmax" with the lowest index; reports its "value" or its "index"."""

    kind: str
    reports: str

    def measure(self, lines: Lines) -> Parts:
        value, index = lines.kernels.extremes(lines.matrix, lines.axis, lines.keep, self.kind)
        return {"value": value, "index": index}

    def fold(self, parts: Parts) -> Parts:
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


TALLIES: dict[str, Tally] = {
    "sum": Sum(),
    "mean": Mean(),
    "std": Deviation(),
    "min": Extreme("min", "value"),
    "max": Extreme("max", "value"),
    "absmax": Extreme("absmax", "value"),
    "argmin": Extreme("min", "index"),
    "argmax": Extreme("max", "index"),
}
