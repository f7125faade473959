"""The layout of HyperSpy's .hspy: a group for each signal, with a group for each of its axes."""

import dataclasses

from xrfmap.formats.description import Scaler, ScanDescription
from xrfmap.formats.hyperspy_axes import Axis, described_by
from xrfmap.formats.layouts.tree import Tree
from xrfmap.readers.attributes import number
from xrfmap.readers.views import Constant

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
    sizes = zip(scan.axes or (), array.shape, strict=False)
    pixels = tuple(size for axis, size in sizes if axis != "channel")
    for instrument in tree.children(f"{signal}/metadata/Acquisition_instrument"):
        # HyperSpy keeps one live time, which is that of a pixel.
        detector = f"{instrument}/Detector/EDS"
        if pixels and (live := number(tree.attr(detector, "live_time")) or 0) > 0:
            every = Scaler((Constant(live, pixels, array),), f"{detector}@live_time", units="s")
            return dataclasses.replace(scan, scalers={"live_time": every})
    return scan


def _axis(tree: Tree, group: str) -> Axis:
    return {key: tree.attr(group, key) for key in _KEYS} | {"axis": tree.values(f"{group}/axis")}
