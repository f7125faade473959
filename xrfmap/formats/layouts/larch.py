"""The layout of Larch's map files (GSECARS)."""

import re
from typing import Any

from xrfmap.errors import InputError
from xrfmap.fields import CUBE, Calibration, Detector
from xrfmap.formats.description import Scaler, ScanDescription
from xrfmap.formats.energies import beam_energy, calibration, calibration_from_axis
from xrfmap.formats.layouts.dead_time import with_live_time
from xrfmap.formats.layouts.detectors import shared_members, with_sum
from xrfmap.formats.layouts.quantities import scaler, with_i0
from xrfmap.formats.layouts.stages import Positions, in_unit
from xrfmap.formats.layouts.tree import Tree, leaf, parent
from xrfmap.readers.attributes import number
from xrfmap.readers.views import Picked

_MONO = re.compile(r"mono[ ._]energy\W*(k?ev|rbv|readback)?\W*", re.IGNORECASE)
_AMPERES = {"pA/V": 1e-12, "nA/V": 1e-9, "uA/V": 1e-6, "mA/V": 1e-3}


def find(tree: Tree) -> list[ScanDescription]:
    root = "/xrfmap" if not tree.is_group("/xrmmap") and _is_old_file(tree) else "/xrmmap"
    spectra = [f"{group}/counts" for group in tree.children(root, r"(mca|det)(\d+|sum)")]
    spectra = [name for name in spectra if tree.rank(name) == 3]
    sums = [parent(name) for name in spectra if name.endswith("sum/counts")]
    singles = [parent(n) for n in tree.distinct([n for n in spectra if parent(n) not in sums])]
    return with_sum(_scan(tree, root, sums[:1]), _scan(tree, root, singles))


def _is_old_file(tree: Tree) -> bool:
    """Whether `/xrfmap` is an old Larch file's root. PyXRF's files have the same names."""
    if tree.children("/xrfmap", r"mca(\d+|sum)") or tree.attr("/xrfmap", "Last_Row") is not None:
        return True
    is_pyxrf = tree.rank("/xrfmap/scalers/val") == 3
    return not is_pyxrf and bool(tree.children("/xrfmap", "roimap|config|scalars"))


def _scan(tree: Tree, root: str, groups: list[str]) -> ScanDescription | None:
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
        # Larch corrected the sum for dead time until it began to store the sum's own factor.
        found["normalized_by"] = () if "dtfactor" in scalers else ("dead_time_factor",)
    else:
        found["detectors"] = tuple(Detector(leaf(g), _calibration(tree, g)) for g in groups)
    stated = tree.attr(root, "Last_Row")
    if stated is None:
        stated = tree.attr("/", "Last_Row")
    last_row = number(stated)
    if last_row is None and stated is not None:
        found["warnings"] = (
            f"the Last_Row of {tree.path} is not a number, so rows that were never measured read "
            "as 0; leave them out with `region`",
        )
    if last_row is not None:
        if last_row < 0:
            raise InputError(f"{tree.path} is empty: its Last_Row says that no row was measured")
        found["shape"] = (min(int(last_row) + 1, arrays[0].shape[0]), arrays[0].shape[1])
        found["origins"]["shape"] = f"{root}@Last_Row"
    # The stored live time is the trigger's or, of an Xspress3, just the real time.
    scalers = with_live_time(scalers, "realtime", "dtfactor")
    environ = f"{root}/config/environ"
    scalers = with_i0(scalers, "counted", _gain(tree, environ))
    found["incident_energy"] = _beam_energy(tree, environ)
    found["origins"]["incident_energy"] = environ
    positions = _positions(tree, f"{root}/positions")
    return ScanDescription(
        "Larch", arrays, CUBE, snake=False, scalers=scalers, positions=positions, **found
    )


def _calibration(tree: Tree, group: str) -> Calibration | None:
    energy = f"{group}/energy"
    terms = (tree.attr(energy, key) for key in ("cal_offset", "cal_slope", "cal_quad"))
    return calibration(*terms) or calibration_from_axis(tree.values(energy), tree.units(energy))


def _beam_energy(tree: Tree, environ: str) -> float | None:
    columns = (tree.strings(f"{environ}/{key}") for key in ("name", "value"))
    pairs = zip(*columns, strict=False)
    return next((beam_energy(value) for name, value in pairs if _MONO.fullmatch(name)), None)


def _gain(tree: Tree, environ: str) -> float | None:
    """The gain of I0's amplifier in V/A, if its sensitivity is among the process variables."""
    columns = (tree.strings(f"{environ}/{key}") for key in ("name", "address", "value"))
    setting = {
        match[1]: value
        for name, address, value in zip(*columns, strict=False)
        if "i0" in name.casefold() and (match := re.search("sens_(num|unit)", address))
    }
    amperes = (number(setting.get("num")) or 0) * _AMPERES.get(setting.get("unit", ""), 0)
    return 1 / amperes if amperes > 0 else None


def _positions(tree: Tree, group: str) -> Positions:
    """The motors' positions. Larch stores the fast one, then any slow one, then times."""
    name = f"{group}/pos"
    if (shape := tree.shape(name)) is None or len(shape) != 3 or shape[2] < 2:
        return (None, None)
    array, units = tree.array(name, direct=False), tree.units(name)
    fast, slow = (Scaler((Picked(array, 2, i),), f"{name} [{i}]", units=units) for i in (0, 1))
    fast_motor, slow_motor, *_ = (*tree.strings(f"{group}/name"), "", "")
    positions = (None if slow_motor == "mca realtime" else slow, fast)
    return in_unit("mm", positions, (slow_motor, fast_motor))
