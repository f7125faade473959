"""The layout of HyperSpy's .hspy: a group for each signal, with a group for each of its axes."""

import dataclasses

from xrfmap.formats.description import ScanDescription
from xrfmap.formats.hyperspy_axes import Axis, described_by, with_live_time
from xrfmap.formats.layouts.tree import Tree

_KEYS = ("name", "units", "offset", "scale", "navigate")


def find(tree: Tree) -> list[ScanDescription]:
    scans = [
        _scan(tree, signal)
        for signal in tree.children("/Experiments")
        if tree.shape(f"{signal}/data") and tree.is_group(f"{signal}/axis-0")
    ]
    # An image of the sample is no rival to the spectra.
    if any("channel" in (scan.axes or ()) for scan in scans):
        return [
            dataclasses.replace(scan, by_name_only="channel" not in (scan.axes or ()))
            for scan in scans
        ]
    return scans


def _scan(tree: Tree, signal: str) -> ScanDescription:
    array = tree.array(f"{signal}/data")
    axes = [_axis(tree, f"{signal}/axis-{index}") for index in range(len(array.shape))]
    scan = ScanDescription("HyperSpy", (array,), **described_by(array.shape, axes))
    for instrument in tree.children(f"{signal}/metadata/Acquisition_instrument"):
        detector = f"{instrument}/Detector/EDS"
        scan = with_live_time(scan, tree.attr(detector, "live_time"), detector)
    return scan


def _axis(tree: Tree, group: str) -> Axis:
    return {key: tree.attr(group, key) for key in _KEYS} | {"axis": tree.values(f"{group}/axis")}
