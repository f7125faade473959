"""The layout of Praxes and phynx (CHESS): SPEC scans as flat lists of points."""

import re

from xrfmap.formats.axes import POINTS
from xrfmap.formats.description import ScanDescription
from xrfmap.formats.layouts.channels import with_channels
from xrfmap.formats.layouts.detectors import shared_members
from xrfmap.formats.layouts.quantities import in_seconds, scaler, with_i0
from xrfmap.formats.layouts.stages import in_unit
from xrfmap.formats.layouts.tree import Tree, leaf
from xrfmap.readers.attributes import number, text


def find(tree: Tree) -> list[ScanDescription]:
    return [
        _scan(tree, entry, group)
        for entry in tree.entries()
        if tree.attr(entry, "acquisition_shape") is not None
        for group in tree.children(f"{entry}/measurement")
        if tree.rank(f"{group}/counts") == 2
    ]


def _scan(tree: Tree, entry: str, group: str) -> ScanDescription:
    scalers = shared_members(tree, [group], 1)
    motors = {}
    for name in tree.children(f"{entry}/measurement/scalar_data"):
        if tree.rank(name) == 1:
            scalers.setdefault(leaf(name), scaler(tree, name))
            motors[number(tree.attr(name, "axis"))] = scalers[leaf(name)]
    # I0 is counted for SPEC's `seconds`; the MCA keeps its own time, and can run for longer.
    gate = scalers.get("seconds") or scalers.get("Seconds")
    if gate and not gate.is_clock:
        scalers["real_time"] = gate
    positions = (motors.get(2), motors.get(1))
    names = [leaf(each.origin) if each else "" for each in positions]
    sizes = [int(size) for size in re.findall(r"\d+", text(tree.attr(entry, "acquisition_shape")))]
    scan = ScanDescription(
        "Praxes",
        (tree.array(f"{group}/counts"),),
        POINTS,
        shape=(sizes[0], sizes[1]) if len(sizes) == 2 and all(sizes) else None,
        scalers=with_i0(in_seconds(scalers), "counted"),
        positions=in_unit("mm", positions, names),
        origins={"shape": f"{entry}@acquisition_shape"},
    )
    return with_channels(tree, scan)
