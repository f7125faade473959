"""Helpers for scans in which each detector has an HDF5 group of its own."""

import dataclasses

from xrfmap.formats.description import Scaler, ScanDescription, by_detector
from xrfmap.formats.layouts import channels
from xrfmap.formats.layouts.quantities import scaler
from xrfmap.formats.layouts.tree import Tree, join, leaf


def shared_members(tree: Tree, groups: list[str], rank: int) -> dict[str, Scaler]:
    """The datasets of this rank that each of the groups has, such as `live_time`."""
    return {
        name: scaler(tree, *(join(group, name) for group in groups))
        for name in map(leaf, tree.children(groups[0]))
        if name not in channels.NAMES
        and all(tree.rank(join(group, name)) == rank for group in groups)
    }


def one_detector(scan: ScanDescription, index: int) -> ScanDescription:
    """Narrow a scan that has a dataset for each detector to the detector `index`."""
    if len(scan.arrays) == 1:
        return scan
    scalers = dict(scan.scalers)
    for name, each in scan.scalers.items():
        if len(parts := by_detector(each)) == len(scan.arrays):
            scalers[name] = dataclasses.replace(
                each, arrays=(parts[index],), origin=parts[index].name, detector_axis=None
            )
    return dataclasses.replace(
        scan,
        arrays=(scan.arrays[index],),
        detectors=scan.detectors[index : index + 1],
        scalers=scalers,
    )


def with_sum(
    summed: ScanDescription | None, apart: ScanDescription | None
) -> list[ScanDescription]:
    """List the scan of the stored sum, with the detectors attached; else that of the detectors."""
    if summed:
        return [dataclasses.replace(summed, per_detector=apart)]
    return [apart] if apart else []
