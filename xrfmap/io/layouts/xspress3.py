"""Xspress3 through EPICS areaDetector: frames of all the detectors, often one file a row."""

import numpy as np

from xrfmap.fields import CUBE, Detector
from xrfmap.io.axes import DETECTOR_CUBE, DETECTOR_POINTS, setting
from xrfmap.io.hdf5.tree import Tree, parent
from xrfmap.io.layouts.quantities import scaler
from xrfmap.io.limits import MAX_DETECTORS
from xrfmap.io.scan import Scan

_DATA = ("/entry/instrument/detector/data", "/entry/data/data")
_ATTRIBUTES = ("/entry/instrument/NDAttributes", "/entry/instrument/detector/NDAttributes")
_LAYOUT = "areaDetector Xspress3"
_MOST_USUAL_DETECTORS = 16
_DOUBT = (
    "if these are the frames and detectors of an Xspress3, set `shape: [ny, nx]` (--shape NYxNX); "
    f"if it is a map, set {setting(CUBE)}"
)


def find(tree: Tree) -> list[Scan]:
    name = next((name for name in _DATA if tree.rank(name) in (3, 4)), None)
    if name is None:
        return []
    array = tree.array(name)
    groups = [group for group in _ATTRIBUTES if tree.is_group(group)]
    # Ordinary NeXus maps use the same paths, so without areaDetector's group it takes a hint.
    if not groups:
        if len(array.shape) != 3 or any(_names_its_axes(tree, path) for path in _DATA):
            return []
        if not tree.is_row and tree.options.shape in (None, array.shape[:2], array.shape[1:]):
            unsettled = not (tree.options.shape or tree.options.axes)
            if unsettled and name == _DATA[0] and array.shape[1] <= _MOST_USUAL_DETECTORS:
                return [Scan(_LAYOUT, (array,), None, _DOUBT)]
            return []
    channels = [f"CHAN{number}" for number in range(1, min(array.shape[-2], MAX_DETECTORS) + 1)]
    scalers = {}
    for group in groups:
        factors = [f"{group}/{channel}DTFactor" for channel in channels]
        if factors and all(tree.rank(factor) == len(array.shape) - 2 for factor in factors):
            scalers["dead_time_factor"] = scaler(tree, *factors)
    # The driver writes float64 only when it corrects for dead time itself.
    applied = ("dead_time_factor",) if groups and array.dtype == np.float64 else ()
    axes = DETECTOR_POINTS if len(array.shape) == 3 else DETECTOR_CUBE
    detectors = tuple(map(Detector, channels))
    return [
        Scan(_LAYOUT, (array,), axes, detectors=detectors, scalers=scalers, normalized_by=applied)
    ]


def _names_its_axes(tree: Tree, name: str) -> bool:
    holders = ((name, "axes"), (name, "DIMENSION_LABELS"), (parent(name), "axes"))
    return any(tree.attr(*holder) is not None for holder in holders)
