"""The layout of GDA's raster scans (Diamond): all detectors' `MCAs` beside `AllElementSum`."""

import dataclasses

from xrfmap.fields import CUBE, Detector
from xrfmap.formats.axes import DETECTOR_CUBE
from xrfmap.formats.description import ScanDescription
from xrfmap.formats.layouts.detectors import with_sum
from xrfmap.formats.layouts.neighbours import with_metadata
from xrfmap.formats.layouts.quantities import with_i0
from xrfmap.formats.layouts.stages import in_unit
from xrfmap.formats.layouts.tree import Tree, join, leaf
from xrfmap.readers.limits import MAX_DETECTORS


def find(tree: Tree) -> list[ScanDescription]:
    scans: list[ScanDescription] = []
    for entry in tree.entries():
        seen = set()
        # Each detector is there twice: in the entry, and under `instrument`.
        for group in tree.children(entry) + tree.children(f"{entry}/instrument"):
            summed = _scan(tree, entry, join(group, "AllElementSum"), CUBE)
            for scan in with_sum(summed, _scan(tree, entry, join(group, "MCAs"), DETECTOR_CUBE)):
                scans.append(dataclasses.replace(scan, by_name_only=leaf(group) in seen))
                seen.add(leaf(group))
    return scans


def _scan(tree: Tree, entry: str, name: str, axes: tuple[str, ...]) -> ScanDescription | None:
    if tree.rank(name) != len(axes):
        return None
    array = tree.array(name)
    count = min(array.shape[2], MAX_DETECTORS) if "detector" in axes else 0
    detectors = tuple(Detector(str(index)) for index in range(count))
    scan = ScanDescription("Diamond GDA", (array,), axes, snake=False, detectors=detectors)
    scan = _with_exposure(with_metadata(tree, scan, entry))
    traced = [s for key, s in scan.scalers.items() if key.startswith("traj") and key.endswith("X")]
    stepped = [s for key, s in scan.scalers.items() if key.startswith(("sc_", "table_"))]
    if any(scan.positions) or len(traced) != 1:
        return scan
    positions = (stepped[0] if len(stepped) == 1 else None, traced[0])
    motors = [each.origin if each else "" for each in positions]
    return dataclasses.replace(scan, positions=in_unit("mm", positions, motors))


def _with_exposure(scan: ScanDescription) -> ScanDescription:
    timer = {key: s for key, s in scan.scalers.items() if "countertimer" in s.origin.casefold()}
    scalers = {**scan.scalers, **with_i0(timer, "counted")}
    # The timer's "live" time is how long its gate was open, and knows nothing of the detectors.
    if "liveTime" in timer and not scan.scaler_named("real_time"):
        scalers["real_time"] = dataclasses.replace(timer["liveTime"], units="s")
        scalers["liveTime"] = scalers["real_time"]
    # GDA multiplies an Xspress's counts by their dead-time factor, which makes them floats.
    array = scan.arrays[0]
    is_corrected = array.dtype.kind == "f" and "xspress" in array.name.casefold()
    applied = ("dead_time_factor",) if is_corrected else ()
    return dataclasses.replace(scan, scalers=scalers, normalized_by=applied)
