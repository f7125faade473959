"""The layout of Xspress3 under EPICS areaDetector: frames of all detectors, often a file a row."""

import dataclasses

import numpy as np

from xrfmap.fields import CUBE, Detector
from xrfmap.formats.axes import DETECTOR_CUBE, DETECTOR_POINTS, setting
from xrfmap.formats.description import Scaler, ScanDescription
from xrfmap.formats.layouts.channels import with_channels
from xrfmap.formats.layouts.dead_time import with_live_time
from xrfmap.formats.layouts.neighbours import with_beam
from xrfmap.formats.layouts.quantities import first_values, scaled, scaler
from xrfmap.formats.layouts.tree import Tree, leaf, parent
from xrfmap.readers.limits import MAX_DETECTORS
from xrfmap.readers.views import Computed, WithoutFirst

_DATA = ("/entry/instrument/detector/data", "/entry/data/data")
_ATTRIBUTES = ("/entry/instrument/NDAttributes", "/entry/instrument/detector/NDAttributes")
_LAYOUT = "areaDetector Xspress3"
_MOST_USUAL_DETECTORS = 16
_SECONDS_A_TICK = 1 / 80e6
_USUAL_EVENT_WIDTH = 5
# Of a usual frame's time: a first frame that is shorter than this was left by an erase.
_LONGEST_ERASE = 0.02
_DOUBT = (
    "if these are the frames and detectors of an Xspress3, set `shape: [ny, nx]` (--shape NYxNX); "
    f"if it is a map, set {setting(CUBE)}"
)


def find(tree: Tree) -> list[ScanDescription]:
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
                return [ScanDescription(_LAYOUT, (array,), None, _DOUBT)]
            return []
    channels = [f"CHAN{number}" for number in range(1, min(array.shape[-2], MAX_DETECTORS) + 1)]
    scalers = _times(tree, groups, channels, len(array.shape) - 2)
    # The driver writes float64 only when it corrects for dead time itself.
    applied = ("dead_time_factor",) if groups and tree.get(name).dtype == np.float64 else ()
    axes = DETECTOR_POINTS if len(array.shape) == 3 else DETECTOR_CUBE
    detectors = tuple(map(Detector, channels))
    scan = ScanDescription(
        _LAYOUT, (array,), axes, detectors=detectors, scalers=scalers, normalized_by=applied
    )
    scan = with_beam(tree, with_channels(tree, scan), "/entry")
    is_list = (tree.options.axes or axes)[0] == "point"
    is_erased = is_list and tree.options.skip_points is None and _starts_with_erase(scalers)
    return [_without_first_frame(scan) if is_erased else scan]


def _times(tree: Tree, groups: list[str], channels: list[str], rank: int) -> dict[str, Scaler]:
    """The real time, dead-time factor and live time, from areaDetector's attributes."""
    paths = {
        leaf(name).upper(): name
        for group in groups
        for name in tree.children(group, r"(?i)chan\d+(dtfactor|sca[013]|eventwidth)")
        if tree.rank(name) == rank
    }

    def recorded(key: str) -> Scaler | None:
        names = [paths[channel + key] for channel in channels if channel + key in paths]
        return scaler(tree, *names) if names and len(names) == len(channels) else None

    scalers = {}
    if ticks := recorded("SCA0"):
        seconds = tuple(scaled(array, _SECONDS_A_TICK) for array in ticks.arrays)
        scalers["real_time"] = Scaler(seconds, f"{ticks.origin}, at 80 MHz", units="s")
    if factor := recorded("DTFACTOR"):
        scalers["dead_time_factor"] = factor
    elif ticks and (resets := recorded("SCA1")) and (events := recorded("SCA3")):
        parts = filter(None, (ticks, resets, events, recorded("EVENTWIDTH")))
        factors = (Computed(own, _factor) for own in zip(*(p.arrays for p in parts), strict=True))
        scalers["dead_time_factor"] = Scaler(tuple(factors), "the ticks, resets and events")
    return with_live_time(scalers, "real_time", "dead_time_factor")


def _factor(
    ticks: np.ndarray,
    resets: np.ndarray,
    events: np.ndarray,
    width: np.ndarray | int = _USUAL_EVENT_WIDTH,
) -> np.ndarray:
    live = ticks - resets - events * (width + 1)
    return np.where(live > 0, ticks / live, np.nan)


def _starts_with_erase(scalers: dict[str, Scaler]) -> bool:
    """Whether the first frame is so short that erasing the detector must have left it."""
    if "real_time" not in scalers:
        return False
    times = first_values(scalers["real_time"].arrays[0])
    return times.ndim == 1 and len(times) > 1 and times[0] < _LONGEST_ERASE * np.median(times[1:])


def _without_first_frame(scan: ScanDescription) -> ScanDescription:
    scalers = {
        name: dataclasses.replace(each, arrays=tuple(map(WithoutFirst, each.arrays)))
        for name, each in scan.scalers.items()
    }
    return dataclasses.replace(scan, arrays=(WithoutFirst(scan.arrays[0]),), scalers=scalers)


def _names_its_axes(tree: Tree, name: str) -> bool:
    holders = ((name, "axes"), (name, "DIMENSION_LABELS"), (parent(name), "axes"))
    return any(tree.attr(*holder) is not None for holder in holders)
