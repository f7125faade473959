"""Xspress3 through EPICS areaDetector: frames of all the detectors, often one file a row."""

import numpy as np

from xrfmap.fields import Detector
from xrfmap.io.axes import DETECTOR_CUBE, DETECTOR_POINTS
from xrfmap.io.hdf5.tree import Tree
from xrfmap.io.layouts.quantities import scaler
from xrfmap.io.limits import MAX_DETECTORS
from xrfmap.io.readers.views import Computed
from xrfmap.io.scan import Scaler, Scan

_DATA = ("/entry/instrument/detector/data", "/entry/data/data")
_ATTRIBUTES = ("/entry/instrument/NDAttributes", "/entry/instrument/detector/NDAttributes")


def find(tree: Tree) -> list[Scan]:
    name = next((name for name in _DATA if tree.rank(name) in (3, 4)), None)
    if name is None:
        return []
    array = tree.array(name)
    groups = [group for group in _ATTRIBUTES if tree.is_group(group)]
    # Ordinary NeXus maps use the same paths, so without areaDetector's group it takes a hint.
    is_list = tree.is_row or tree.options.shape not in (None, array.shape[:2], array.shape[1:])
    if not groups and not (is_list and len(array.shape) == 3):
        return []
    channels = [f"CHAN{number}" for number in range(1, min(array.shape[-2], MAX_DETECTORS) + 1)]
    scalers = {}
    for group in groups:
        factors = [f"{group}/{channel}DTFactor" for channel in channels]
        if factors and all(tree.rank(factor) == len(array.shape) - 2 for factor in factors):
            scalers["dead_time_factor"] = scaler(tree, *factors)
    if scalers and array.dtype == np.float64:
        ones = Computed(scalers["dead_time_factor"].arrays[:1], np.ones_like)
        scalers["dead_time_factor"] = Scaler((ones,), "1: float64 spectra are already corrected")
    axes = DETECTOR_POINTS if len(array.shape) == 3 else DETECTOR_CUBE
    detectors = tuple(map(Detector, channels))
    return [Scan("areaDetector Xspress3", (array,), axes, detectors=detectors, scalers=scalers)]
