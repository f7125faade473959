"""GDA's raster scans (Diamond): `MCAs` of all the detectors beside their `AllElementSum`."""

import dataclasses

from xrfmap.fields import CUBE
from xrfmap.io.axes import DETECTOR_CUBE
from xrfmap.io.hdf5.tree import Tree, join, leaf
from xrfmap.io.layouts.detectors import with_sum
from xrfmap.io.layouts.neighbours import furnished
from xrfmap.io.scan import Scan


def find(tree: Tree) -> list[Scan]:
    scans: list[Scan] = []
    for entry in tree.entries():
        seen = set()
        # Each detector is there twice: in the entry, and under `instrument`.
        for group in tree.children(entry) + tree.children(f"{entry}/instrument"):
            summed = _scan(tree, entry, join(group, "AllElementSum"), CUBE)
            for scan in with_sum(summed, _scan(tree, entry, join(group, "MCAs"), DETECTOR_CUBE)):
                scans.append(dataclasses.replace(scan, by_name_only=leaf(group) in seen))
                seen.add(leaf(group))
    return scans


def _scan(tree: Tree, entry: str, name: str, axes: tuple[str, ...]) -> Scan | None:
    if tree.rank(name) != len(axes):
        return None
    scan = furnished(tree, Scan("Diamond GDA", (tree.array(name),), axes, snake=False), entry)
    traced = [s for key, s in scan.scalers.items() if key.startswith("traj") and key.endswith("X")]
    stepped = [s for key, s in scan.scalers.items() if key.startswith(("sc_", "table_"))]
    if any(scan.positions) or len(traced) != 1:
        return scan
    return dataclasses.replace(scan, positions=(stepped[0] if len(stepped) == 1 else None, *traced))
