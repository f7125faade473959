"""Tell a list of points from a map, by the lists of positions beside it.

The shape (20, 4, channels) is a map of 20 rows, or 20 points that four detectors saw.
"""

import dataclasses
import itertools
import math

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
_MOST_LISTS = 8


def as_points(tree: Tree, scan: ScanDescription, nearby: list[str]) -> ScanDescription:
    """Return a cube or an image as a list of points, if the positions among `nearby` say so.

    Its axes become unknown if they fit both.
    """
    options, stored = tree.options, scan.arrays[0].shape
    if scan.axes not in (CUBE, IMAGE) or any(scan.positions) or options.axes or options.shape:
        return scan
    motors = _motors(tree, nearby)
    if len(motors) < 2 or 0 in stored:
        return scan
    # The number of points that each reading of the array has.
    readings: dict[tuple[str, ...], int] = {POINTS: stored[0], IMAGE: math.prod(stored)}
    if scan.axes == CUBE:
        readings = {
            axes: stored[at]
            for at, axes in enumerate((DETECTOR_POINTS, ("detector", *POINTS)))
            if stored[1 - at] <= MAX_DETECTORS and len(scan.arrays) == 1
        } | {CUBE: stored[0] * stored[1]}
    tracks = [_track(motor) for motor in motors]
    for first, second in itertools.combinations(range(len(motors)), 2):
        count = min(len(tracks[first]), len(tracks[second]))
        if count > 3 and row_length(tracks[first][:count], tracks[second][:count]):
            # A scan that was stopped has fewer spectra than positions, or more.
            listed = motors[first].arrays[0].shape[0]
            axes = min(readings, key=lambda each: abs(math.log(readings[each] / listed)))
            pair = (motors[second], motors[first])
            found = dataclasses.replace(scan, axes=axes, doubt="", snake=None, positions=pair)
            return found if "point" in axes else scan
    lengths = {motor.arrays[0].shape[0] for motor in motors}
    fitting = [axes for axes, count in readings.items() if "point" in axes and {count} == lengths]
    if not fitting or stored[0] == stored[1] or 1 in stored[:2]:
        return scan
    doubt = (
        f"{motors[0].origin} and {motors[1].origin} both have {lengths.pop():,} positions; set "
        f"{setting(fitting[0])} if it is a list of points, or {setting(scan.axes)} if it is a map"
    )
    return dataclasses.replace(scan, axes=None, doubt=doubt)


def _motors(tree: Tree, names: list[str]) -> list[Scaler]:
    """The lists that are named like a position, in the order x, y, z; then tables' columns."""
    lists: list[tuple[str, Scaler]] = []
    for name in names:
        shape = tree.shape(name) or ()
        key = leaf(parent(name)) if leaf(name) in ("data", "value") else leaf(name)
        if len(shape) == 1 and shape[0] > 1 and (letter := motor_letter(key)):
            lists.append((letter, scaler(tree, name)))
        elif len(shape) == 2 and key.casefold() in _TABLES and shape[1] in (2, 3):
            table = tree.array(name, direct=False)
            lists += [
                ("~", Scaler((Picked(table, 1, i),), f"{name} [{i}]", units=table.units))
                for i in range(shape[1])
            ]
    return [motor for _, motor in sorted(lists, key=lambda each: each[0])][:_MOST_LISTS]


def _track(motor: Scaler) -> np.ndarray:
    array = motor.arrays[0]
    try:
        array.check()
        return array.take(whole((min(array.shape[0], POINTS_INSPECTED),))).astype(float)
    except (OSError, DamagedChunks, InputError):
        return np.empty(0)
