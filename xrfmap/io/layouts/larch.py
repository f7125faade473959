"""Larch's map files (GSECARS)."""

from typing import Any

from xrfmap.errors import InputError
from xrfmap.fields import CUBE, Calibration, Detector
from xrfmap.io.energies import calibration, calibration_from_axis
from xrfmap.io.hdf5.tree import Tree, leaf
from xrfmap.io.layouts.detectors import shared_members, with_sum
from xrfmap.io.layouts.quantities import scaler, units_of
from xrfmap.io.metadata import number
from xrfmap.io.readers.views import Picked
from xrfmap.io.scan import Scaler, Scan


def find(tree: Tree) -> list[Scan]:
    # Old files share their root's name with PyXRF's.
    is_old = tree.children("/xrfmap", r"mca(\d+|sum)|roimap|config|scalars")
    root = "/xrfmap" if is_old and not tree.is_group("/xrmmap") else "/xrmmap"
    groups = [
        g for g in tree.children(root, r"(mca|det)(\d+|sum)") if tree.rank(f"{g}/counts") == 3
    ]
    sums = [group for group in groups if group.endswith("sum")]
    singles = [group for group in groups if group not in sums]
    return with_sum(_scan(tree, root, sums[:1]), _scan(tree, root, singles))


def _scan(tree: Tree, root: str, groups: list[str]) -> Scan | None:
    if not groups:
        return None
    arrays = tuple(tree.array(f"{group}/counts") for group in groups)
    scalers = shared_members(tree, groups, 2)
    for name in {"livetime", "realtime"}.intersection(scalers):
        scalers[name] = scaler(tree, *(f"{group}/{name}" for group in groups), units="us")
    for name in tree.children(f"{root}/scalars"):
        if tree.rank(name) == 2:
            scalers.setdefault(leaf(name), scaler(tree, name))
    found: dict[str, Any] = {"origins": {"calibration": f"{groups[0]}/energy"}}
    if groups[0].endswith("sum"):
        found["calibration"] = _calibration(tree, groups[0])
    else:
        found["detectors"] = tuple(Detector(leaf(g), _calibration(tree, g)) for g in groups)
    last_row = number(tree.attr(root, "Last_Row"))
    if last_row is None:
        last_row = number(tree.attr("/", "Last_Row"))
    if last_row is not None:
        if last_row < 0:
            raise InputError(f"{tree.path} is empty: its Last_Row says that no row was measured")
        found["shape"] = (min(int(last_row) + 1, arrays[0].shape[0]), arrays[0].shape[1])
        found["origins"]["shape"] = f"{root}@Last_Row"
    positions = _positions(tree, f"{root}/positions/pos")
    return Scan("Larch", arrays, CUBE, snake=False, scalers=scalers, positions=positions, **found)


def _calibration(tree: Tree, group: str) -> Calibration | None:
    energy = f"{group}/energy"
    terms = (tree.attr(energy, key) for key in ("cal_offset", "cal_slope", "cal_quad"))
    return calibration(*terms) or calibration_from_axis(tree.values(energy), units_of(tree, energy))


def _positions(tree: Tree, name: str) -> tuple[Scaler | None, Scaler | None]:
    """The fast motor comes first, then the slow one, then times."""
    if (shape := tree.shape(name)) is None or len(shape) != 3 or shape[2] < 2:
        return (None, None)
    array, units = tree.array(name, direct=False), units_of(tree, name)
    fast, slow = (Scaler((Picked(array, 2, i),), f"{name} [{i}]", units=units) for i in (0, 1))
    return (slow, fast)
