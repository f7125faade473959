"""Energies, calibrations and scalers, in the forms that several layouts share."""

import functools
import operator

import numpy as np

from xrfmap.fields import STACK, Calibration, Coordinate
from xrfmap.io.hdf5.tree import Tree, number, text
from xrfmap.io.readers.base import Array
from xrfmap.io.readers.views import Computed, Picked
from xrfmap.io.scan import Scaler, Scan

_KEV_PER_UNIT = {"ev": 1e-3, "kev": 1.0}
_SECONDS_PER_UNIT = {"ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
# No beam for fluorescence is harder than 200 keV or softer than 200 eV, and no channel is 0.5 keV.
_HIGHEST_KEV = 200
_WIDEST_CHANNEL_KEV = 0.5


def units_of(tree: Tree, name: str) -> str:
    return text(tree.attr(name, "units")) or text(tree.attr(name, "unit"))


def beam_energy(value: object, units: str = "") -> float | None:
    """In keV, from a value in keV or eV."""
    if (energy := number(value)) is None or energy <= 0:
        return None
    return energy / 1000 if units.casefold() == "ev" or energy > _HIGHEST_KEV else energy


def calibration(*terms: object, units: str = "") -> Calibration | None:
    """From offset, gain and perhaps a quadratic term, in keV or eV."""
    offset, gain, quadratic, *_ = (*map(number, terms), None, None, None)
    # (0, 1) is what programs write for "not calibrated".
    if offset is None or gain is None or gain <= 0 or (not units and (offset, gain) == (0, 1)):
        return None
    scale = _KEV_PER_UNIT.get(units.casefold(), 1e-3 if gain > _WIDEST_CHANNEL_KEV else 1.0)
    return Calibration(offset * scale, gain * scale, (quadratic or 0.0) * scale)


def calibration_from_axis(energies: np.ndarray | None, units: str) -> Calibration | None:
    """From the energy of each channel."""
    if (
        energies is None
        or energies.ndim != 1
        or len(energies) < 3
        or energies.dtype.kind not in "iuf"
    ):
        return None
    steps = np.diff(energies.astype(np.float64))
    if not (np.isfinite(steps).all() and (steps > 0).all()):
        return None
    if units.casefold() not in _KEV_PER_UNIT and (units or (steps == 1).all()):
        return None
    channels = np.arange(len(energies))
    for degree in (1, 2):
        terms = np.polynomial.polynomial.polyfit(channels, energies.astype(np.float64), degree)
        misfit = np.abs(np.polynomial.polynomial.polyval(channels, terms) - energies).max()
        if misfit < 0.01 * steps.mean():
            return calibration(*(float(f"{term:.12g}") for term in terms.round(14)), units=units)
    return None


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
