"""The layout of PyXRF's files, as NSLS-II writes them."""

import re
from typing import Any

from xrfmap.fields import CUBE, Detector
from xrfmap.formats.description import Scaler, ScanDescription
from xrfmap.formats.energies import beam_energy
from xrfmap.formats.layouts.detectors import with_sum
from xrfmap.formats.layouts.quantities import earlier_result, named_planes, with_i0
from xrfmap.formats.layouts.stages import Positions, in_unit
from xrfmap.formats.layouts.tree import Tree, leaf
from xrfmap.lengths import unit_named
from xrfmap.readers.attributes import number, text
from xrfmap.readers.views import Constant

_METADATA = "/xrfmap/scan_metadata"
_ENERGY = (_METADATA, "instrument_mono_incident_energy")


def find(tree: Tree) -> list[ScanDescription]:
    groups = tree.children("/xrfmap", r"det(\d+|sum)")
    if not groups:
        return []
    energy = beam_energy(tree.attr(*_ENERGY))
    shared: dict[str, Any] = {
        # The rows are in order even where the metadata says that the stage snaked.
        "snake": False,
        "incident_energy": energy,
        "scalers": _scalers(tree),
        "positions": _positions(tree),
        "origins": {"incident_energy": "@".join(_ENERGY)} if energy else {},
    }
    measured = [group for group in groups if tree.rank(f"{group}/counts") == 3]
    summed = apart = None
    if "/xrfmap/detsum" in measured:
        measured.remove("/xrfmap/detsum")
        summed = ScanDescription("PyXRF", (tree.array("/xrfmap/detsum/counts"),), CUBE, **shared)
    if measured:
        arrays = tuple(tree.array(f"{group}/counts") for group in measured)
        detectors = tuple(Detector(leaf(group)) for group in measured)
        apart = ScanDescription("PyXRF", arrays, CUBE, detectors=detectors, **shared)
    results = [
        earlier_result(tree, "PyXRF", name, f"{name}_name", **shared)
        for group in groups
        for name in tree.children(group, "xrf_fit|xrf_roi")
        if tree.rank(name) == 3
    ]
    return with_sum(summed, apart) + results


def _scalers(tree: Tree) -> dict[str, Scaler]:
    found = named_planes(tree, "/xrfmap/scalers/val", "/xrfmap/scalers/name", 2)
    dwell = number(tree.attr(_METADATA, "param_dwell"))
    if found and dwell and dwell > 0:
        plane = next(iter(found.values())).arrays[0]
        every = Constant(dwell, plane.shape, plane)
        found.setdefault("dwell", Scaler((every,), f"{_METADATA}@param_dwell", units="s"))
    # A plain `i0` is a scaler's counts at some beamlines, and an electrometer's current at others.
    return found | with_i0({k: v for k, v in found.items() if k.startswith("sclr")}, "counted")


def _positions(tree: Tree) -> Positions:
    found = named_planes(tree, "/xrfmap/positions/pos", "/xrfmap/positions/name", 0)
    motors = {each.origin: name for name, each in found.items()}

    def take(letter: str) -> Scaler | None:
        named = [name for name in found if letter in re.split(r"[^a-z]", name.casefold())]
        return found.pop(named[0]) if named else None

    x, y = take("x"), take("y")
    others = iter(found.values())
    x = x or next(others, None)
    positions = (y or next(others, None), x)
    names = [motors[each.origin] if each else "" for each in positions]
    return in_unit(_position_unit(tree, names), positions, names)


def _position_unit(tree: Tree, motors: list[str]) -> str:
    """The unit of the positions, or "" if unknown: some stages move in mm, and others in µm."""
    stated = {text(tree.attr(_METADATA, f"param_{axis}_axis_units")) for axis in ("slow", "fast")}
    if units := {unit_named(each) for each in stated if each}:
        return (units.pop() or "") if len(units) == 1 else ""
    return "mm" if any(motor.startswith("hf_stage") for motor in motors) else ""
