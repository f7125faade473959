"""Tell a list of points from a map, by the lists of positions beside it.

The shape (20, 4, channels) is a map of 20 rows, or 20 points that four detectors saw.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable

import numpy as np

from xrfmap.boxes import whole
from xrfmap.errors import InputError
from xrfmap.fields import CUBE, IMAGE
from xrfmap.formats.axes import DETECTOR_POINTS, POINTS, motor_letter, setting
from xrfmap.formats.description import Scaler, ScanDescription
from xrfmap.formats.layouts.quantities import scaler
from xrfmap.formats.layouts.tree import Tree, leaf, parent
from xrfmap.formats.motors import POINTS_INSPECTED, row_length
from xrfmap.readers.base import DamagedChunks
from xrfmap.readers.limits import MAX_DETECTORS
from xrfmap.readers.views import Picked

_TABLES = ("xy", "xyz", "pos", "position", "positions")
_MOST_LISTS, _MOST_OTHER_LISTS = 8, 16
_USUAL_DETECTORS = 64


def as_points(tree: Tree, scan: ScanDescription, nearby: list[str]) -> ScanDescription:
    """Return a cube or an image as a list of points, if the positions among `nearby` say so.

    Its axes become unknown if they fit both.
    """
    options, stored = tree.options, scan.arrays[0].shape
    if scan.axes not in (CUBE, IMAGE) or any(scan.positions) or options.axes or options.shape:
        return scan
    if 0 in stored:
        return scan
    # The number of points that each reading of the array has.
    readings: dict[tuple[str, ...], int] = {POINTS: stored[0], IMAGE: math.prod(stored)}
    if scan.axes == CUBE:
        readings = {
            axes: stored[at]
            for at, axes in enumerate((DETECTOR_POINTS, ("detector", *POINTS)))
            if stored[1 - at] <= MAX_DETECTORS and len(scan.arrays) == 1
        } | {CUBE: stored[0] * stored[1]}
    # Without a raster of named motors, only the usual numbers of detectors are considered.
    likely = {
        count: axes
        for axes, count in reversed(readings.items())
        if "point" in axes and (axes == POINTS or readings[CUBE] <= _USUAL_DETECTORS * count)
    }
    motors = _motors(tree, nearby)
    if raster := _raster(motors, are_named=True) or _raster(_lists(tree, nearby, likely), False):
        pair, length = raster
        # A scan that was stopped has fewer spectra than positions, or more.
        listed = pair[1].arrays[0].shape[0]
        axes = min(readings, key=lambda each: abs(math.log(readings[each] / listed)))
        if "point" not in axes:
            return scan
        if listed != readings[axes] and length == stored[1]:
            return _in_doubt(scan, pair, f"have rows of {length:,} positions", axes)
        return dataclasses.replace(scan, axes=axes, doubt="", snake=None, positions=pair)
    if 1 in stored[:2]:
        return scan
    if (shape := _grid(tree, nearby)) and shape != stored[:2] and math.prod(shape) in likely:
        claim = f"make a raster of {shape[0]}x{shape[1]}, which `shape` (--shape) would set"
        return _in_doubt(scan, (), claim, likely[math.prod(shape)])
    lengths = {motor.arrays[0].shape[0] for _, motor in motors}
    # A map has the set and the read positions of one motor, or the two limits of each.
    if len(dict(motors)) < 2 or len(lengths) > 1 or stored[0] == stored[1]:
        return scan
    if (count := lengths.pop()) in likely and count > 2:
        return _in_doubt(scan, dict(motors).values(), f"have {count:,} positions", likely[count])
    return scan


def _in_doubt(
    scan: ScanDescription, motors: Iterable[Scaler], claim: str, axes: tuple[str, ...]
) -> ScanDescription:
    names = " and ".join(motor.origin for motor in motors) or "its positions"
    doubt = (
        f"{names} {claim}; set {setting(axes)} if it is a list of points, or "
        f"{setting(scan.axes or ())} if it is a map"
    )
    return dataclasses.replace(scan, axes=None, doubt=doubt)


def _raster(
    lists: list[tuple[str, Scaler]], are_named: bool
) -> tuple[tuple[Scaler, Scaler], int] | None:
    """The first two lists that make a raster, and the length of its rows."""
    tracks = [(each, _track(each)) for _, each in lists] if len(lists) > 1 else []
    for (first, one), (second, other) in itertools.combinations(tracks, 2):
        count = min(len(one), len(other))
        one, other = one[:count], other[:count]
        length = count > 3 and row_length(one, other)
        if length and (are_named or _steps(one, length) or _steps(other, length)):
            return (second, first), length
    return None


def _steps(track: np.ndarray, length: int) -> bool:
    """Whether values stay put within each row, unlike a clock beside the ring's current."""
    rows = track[: len(track) // length * length].reshape(-1, length)
    if min(rows.shape) < 3 or not np.isfinite(rows).all():
        return False
    return bool(np.ptp(rows, axis=1).max() < np.abs(np.diff(rows.mean(axis=1))).min() / 2)


def _key(name: str) -> str:
    return leaf(parent(name)) if leaf(name) in ("data", "value") else leaf(name)


def _motors(tree: Tree, names: list[str]) -> list[tuple[str, Scaler]]:
    """The lists that are named like a position, by x, y, z; then tables' columns."""
    lists: list[tuple[str, Scaler]] = []
    for name in names:
        shape, letter = tree.shape(name) or (), motor_letter(_key(name))
        if len(shape) == 1 and shape[0] > 1 and letter:
            lists.append((letter, scaler(tree, name)))
        elif len(shape) == 2 and max(shape) > 1:
            across = int(shape[1] <= shape[0])
            if shape[across] in (
                (2, 3) if _key(name).casefold() in _TABLES else (1,) * bool(letter)
            ):
                table = tree.array(name, direct=False)
                for i in range(shape[across]):
                    column = Scaler((Picked(table, across, i),), f"{name} [{i}]", units=table.units)
                    lists.append((letter or f"~{i}", column))
    return sorted(lists, key=lambda each: each[0])[:_MOST_LISTS]


def _lists(tree: Tree, names: list[str], counts: Collection[int]) -> list[tuple[str, Scaler]]:
    """The lists of any name that have one of these lengths, since a motor may be called enc1."""
    names = [n for n in names if tree.rank(n) == 1 and (tree.shape(n) or ())[0] in counts]
    return [(name, scaler(tree, name)) for name in names[:_MOST_OTHER_LISTS]]


def _grid(tree: Tree, names: list[str]) -> tuple[int, ...]:
    """The shape that x and y give as two images or as a map's two axes; empty if they give none."""
    shapes = {motor_letter(_key(name)): tree.shape(name) or () for name in reversed(names)}
    y, x = shapes.get("y", ()), shapes.get("x", ())
    shape = y if len(y) == 2 and y == x else y + x if len(y) == len(x) == 1 else ()
    return shape if min(shape, default=0) > 2 else ()


def _track(motor: Scaler) -> np.ndarray:
    array = motor.arrays[0]
    try:
        array.check()
        return array.take(whole((min(array.shape[0], POINTS_INSPECTED),))).astype(float)
    except (OSError, DamagedChunks, InputError):
        return np.empty(0)
