"""Make scalers, and stacks of earlier results, from HDF5 datasets. Several layouts use these."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from xrfmap.boxes import whole
from xrfmap.errors import InputError
from xrfmap.fields import STACK, Coordinate
from xrfmap.formats.description import Scaler, ScanDescription
from xrfmap.formats.layouts.tree import Tree
from xrfmap.formats.roles import CLOCK_NAMES, plain, role_named
from xrfmap.readers.attributes import number
from xrfmap.readers.base import Array, DamagedChunks
from xrfmap.readers.views import Computed, Constant, Picked

_SECONDS_PER_UNIT = {
    spelling: seconds
    for seconds, spellings in (
        (1.0, "sec secs second seconds"),
        (1e-3, "ms msec millisecond milliseconds"),
        (1e-6, "us μs usec microsecond microseconds"),
        (1e-9, "ns nsec nanosecond nanoseconds"),
    )
    for spelling in spellings.split()
}
_VALUES_INSPECTED = 64
# So many durations hardly ever rise one after the other by chance.
_STEPS_OF_A_CLOCK = 10


def scaled(array: Array, factor: float) -> Array:
    return Computed([array], functools.partial(operator.mul, factor))


def scaler(tree: Tree, *names: str, along: int | None = None, units: str = "") -> Scaler:
    """Make a scaler of one dataset, or of one for each detector. Times are converted to seconds."""
    arrays: tuple[Array, ...] = tuple(tree.array(name, direct=False) for name in names)
    origin = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
    gain = number(tree.attr(names[0], "gain"))
    found = Scaler(
        arrays,
        origin,
        along=along,
        units=arrays[0].units or units,
        gain=gain if gain and gain > 0 else None,
        is_clock=_is_clock(arrays[0], *names[0].split("/")[-2:]),
    )
    return _in_seconds(found)


def constant(tree: Tree, name: str, pixels: tuple[int, ...]) -> Scaler:
    """Make a scaler of a dataset whose one number holds for every pixel."""
    array = tree.array(name, direct=False)
    every = Constant(number(tree.values(name)) or 0.0, pixels, array)
    return _in_seconds(Scaler((every,), name, units=array.units))


def _in_seconds(found: Scaler) -> Scaler:
    if not (factor := _SECONDS_PER_UNIT.get(found.units.casefold())):
        return found
    arrays = tuple(scaled(array, factor) for array in found.arrays)
    return dataclasses.replace(found, arrays=arrays, units="s")


def first_values(array: Array) -> np.ndarray:
    """Read the first few values along each axis, as floats; empty if they cannot be read."""
    try:
        corner = array.take(whole(tuple(min(size, _VALUES_INSPECTED) for size in array.shape)))
    except (OSError, DamagedChunks, InputError):
        return np.empty(0)
    return corner.astype(float)


def _is_clock(times: Array, *names: str) -> bool:
    """Whether these are the readings of a clock, rather than the durations of the pixels."""
    if not any(plain(name) in CLOCK_NAMES for name in names):
        return False
    first = np.atleast_2d(first_values(times))
    # A clock may start anew in each row; and the rows of a snake that was put in order do not
    # run one way.
    return bool(first.size) and (_counts_up(first[0]) or _counts_up(first.max(axis=1)))


def _counts_up(readings: np.ndarray) -> bool:
    readings = readings[readings > 0]
    steps = np.diff(readings)
    if len(steps) < 2 or not (steps > 0).all():
        return False
    return len(steps) >= _STEPS_OF_A_CLOCK or bool(readings[-1] > 1.5 * readings[0])


def named_planes(
    tree: Tree, values: str, names: str, axis: int, units: str | None = None
) -> dict[str, Scaler]:
    """Make a scaler of each plane along `axis`. `values`, `names` and `units` are datasets."""
    if (shape := tree.shape(values)) is None or len(shape) != 3:
        return {}
    array = tree.array(values, direct=False)
    listed = dict(enumerate(tree.strings(units) if units else ()))
    planes: dict[str, Scaler] = {}
    for index, name in enumerate(tree.strings(names)[: shape[axis]]):
        own = listed.get(index) or array.units
        picked = Picked(array, axis, index)
        plane = Scaler((picked,), f"{values} [{name}]", units=own, is_clock=_is_clock(picked, name))
        planes.setdefault(name or str(index), _in_seconds(plane))
    return planes


def in_seconds(scalers: Mapping[str, Scaler]) -> dict[str, Scaler]:
    """Give the unit "s" to those live and real times among the scalers that state none."""
    return {
        name: dataclasses.replace(each, units=each.units or "s")
        if role_named(name) in ("live_time", "real_time")
        else each
        for name, each in scalers.items()
    }


def with_i0(
    scalers: Mapping[str, Scaler], kind: str, gain: float | None = None
) -> dict[str, Scaler]:
    """Give the I0 among the scalers the kind and the gain that the layout knows."""
    return {
        name: dataclasses.replace(each, kind=kind, gain=each.gain or gain)
        if role_named(name) == "i0"
        else each
        for name, each in scalers.items()
    }


def earlier_result(
    tree: Tree, layout: str, values: str, names: str, **shared: Any
) -> ScanDescription:
    """Describe the element maps that another program left in the file. They open only by name."""
    coords = {"component": Coordinate("component", np.array(tree.strings(names), dtype=str))}
    return ScanDescription(
        layout, (tree.array(values),), STACK, coords=coords, by_name_only=True, **shared
    )
