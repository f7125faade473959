"""Scalers and earlier results, in the forms that several layouts share."""

import functools
import operator

import numpy as np

from xrfmap.fields import STACK, Coordinate
from xrfmap.io.hdf5.tree import Tree
from xrfmap.io.metadata import text
from xrfmap.io.readers.base import Array
from xrfmap.io.readers.views import Computed, Picked
from xrfmap.io.scan import Scaler, Scan

_SECONDS_PER_UNIT = {"ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}


def units_of(tree: Tree, name: str) -> str:
    return text(tree.attr(name, "units")) or text(tree.attr(name, "unit"))


def scaled(array: Array, factor: float) -> Array:
    return Computed([array], functools.partial(operator.mul, factor))


def scaler(tree: Tree, *names: str, along: int | None = None, units: str = "") -> Scaler:
    """From one dataset, or one for each detector. Times come in seconds."""
    arrays: tuple[Array, ...] = tuple(tree.array(name, direct=False) for name in names)
    units = units_of(tree, names[0]) or units
    if factor := _SECONDS_PER_UNIT.get(units):
        arrays, units = tuple(scaled(array, factor) for array in arrays), "s"
    origin = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
    return Scaler(arrays, origin, along=along, units=units)


def named_planes(tree: Tree, values: str, names: str, axis: int) -> dict[str, Scaler]:
    """The planes along `axis` of one dataset, under the names that another lists."""
    if (shape := tree.shape(values)) is None or len(shape) != 3:
        return {}
    array, units = tree.array(values, direct=False), units_of(tree, values)
    planes: dict[str, Scaler] = {}
    for index, name in enumerate(tree.strings(names)[: shape[axis]]):
        plane = Scaler((Picked(array, axis, index),), f"{values} [{name}]", units=units)
        planes.setdefault(name or str(index), plane)
    return planes


def earlier_result(tree: Tree, layout: str, values: str, names: str, **shared: object) -> Scan:
    """Element maps that another program left in the file: a stack, opened only by name."""
    coords = {"component": Coordinate("component", np.array(tree.strings(names), dtype=str))}
    return Scan(layout, (tree.array(values),), STACK, coords=coords, by_name_only=True, **shared)  # type: ignore[arg-type]
