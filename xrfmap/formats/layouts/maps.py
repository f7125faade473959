"""The layouts of MAPS and XRF-Maps (APS): versions 9 and 10, and raw fly scans."""

import dataclasses
from typing import Any

import numpy as np

from xrfmap.fields import Detector
from xrfmap.formats.axes import CHANNELS_FIRST
from xrfmap.formats.description import Scaler, ScanDescription
from xrfmap.formats.energies import beam_energy, calibration
from xrfmap.formats.layouts.dead_time import factor_from_rates, with_live_time
from xrfmap.formats.layouts.quantities import (
    earlier_result,
    first_values,
    in_seconds,
    named_planes,
    scaler,
    with_i0,
)
from xrfmap.formats.layouts.stages import in_unit
from xrfmap.formats.layouts.tree import Tree, leaf
from xrfmap.lengths import unit_named
from xrfmap.readers.views import Picked

# Spectra, calibration, scalers, their names and units, the setting of I0's amplifier, and the group
# of the positions; the newer first.
_VERSIONS = {
    "APS MAPS v10": (
        "/MAPS/Spectra/mca_arr",
        "/MAPS/Spectra/Energy_Calibration",
        "/MAPS/Scalers/Values",
        "/MAPS/Scalers/Names",
        "/MAPS/Scalers/Units",
        "/MAPS/Scalers/us_amp",
        "/MAPS/Scan",
    ),
    "APS MAPS v9": (
        "/MAPS/mca_arr",
        "/MAPS/energy_calib",
        "/MAPS/scalers",
        "/MAPS/scaler_names",
        "/MAPS/scaler_units",
        "/MAPS/us_amp",
        "/MAPS",
    ),
}
_FIT_PARAMETERS = "/MAPS/Fit_Parameters_Override"
_SENSITIVITY_NUMBERS = (1, 2, 5, 10, 20, 50, 100, 200, 500)
_SENSITIVITY_UNITS = (1e-12, 1e-9, 1e-6, 1e-3)


def find(tree: Tree) -> list[ScanDescription]:
    scans: list[ScanDescription] = []
    shared: dict[str, Any] = {"snake": False}
    for layout, (spectra, terms, values, names, units, amplifier, axes) in _VERSIONS.items():
        if tree.rank(spectra) != 3:
            continue
        times = [n for n in tree.children("/MAPS/Spectra", "Elapsed_.*") if tree.rank(n) == 2]
        scalers = {leaf(name): scaler(tree, name, units="s") for name in times}
        scalers = named_planes(tree, values, names, 0, units) | scalers
        # MAPS divides the ion chambers' counts by the time of each pixel.
        shared["scalers"] = with_i0(in_seconds(scalers), "rate", _gain(tree, amplifier))
        positions = (_axis(tree, f"{axes}/y_axis", 0), _axis(tree, f"{axes}/x_axis", 1))
        shared["positions"] = in_unit(_position_unit(tree, scalers), positions)
        stored = tree.values(terms)
        scale = None if stored is None else calibration(*stored.ravel()[:3])
        scans.append(
            ScanDescription(
                layout,
                (tree.array(spectra),),
                CHANNELS_FIRST,
                calibration=scale,
                incident_energy=_beam_energy(tree),
                by_name_only=bool(scans),
                origins={"calibration": terms, "incident_energy": _FIT_PARAMETERS},
                **shared,
            )
        )
    results = dict.fromkeys(tree.children("/MAPS", "XRF_.*"), "/MAPS/channel_names")
    for group in tree.children("/MAPS/XRF_Analyzed"):
        results[f"{group}/Counts_Per_Sec"] = f"{group}/Channel_Names"
    scans += [dataclasses.replace(raw, by_name_only=bool(scans)) for raw in _raw(tree)]
    return scans + [
        earlier_result(tree, "APS MAPS", name, names, **shared)
        for name, names in results.items()
        if tree.rank(name) == 3
    ]


def _beam_energy(tree: Tree) -> float | None:
    """The energy of the elastic peak that XRF-Maps fitted the scan with."""
    names = tree.strings(f"{_FIT_PARAMETERS}/Fit_Parameters_Names")
    values = tree.values(f"{_FIT_PARAMETERS}/Fit_Parameters_Values")
    if values is None or values.ndim != 2 or not values.size:
        return None
    return beam_energy(dict(zip(names, values[:, 0], strict=False)).get("COHERENT_SCT_ENERGY"))


def _gain(tree: Tree, name: str) -> float | None:
    """An amplifier's gain in V/A, from the menu indices of its sensitivity's number and unit."""
    if tree.shape(name) != (3,) or (stored := tree.values(name)) is None:
        return None
    number, unit = stored[:2].tolist()
    # A setting that was not read is left at 0, 0.
    if number not in range(9) or unit not in range(4) or number == unit == 0:
        return None
    return 1 / (_SENSITIVITY_NUMBERS[int(number)] * _SENSITIVITY_UNITS[int(unit)])


def _axis(tree: Tree, name: str, along: int) -> Scaler | None:
    if (rank := tree.rank(name)) not in (1, 2):
        return None
    found = scaler(tree, name, along=along if rank == 1 else None)
    corner = first_values(found.arrays[0])
    side = min(corner.shape) if along == 0 and corner.ndim == 2 else 0
    # XRF-Maps overwrites the first row with the list of all y.
    if side > 1 and np.array_equal(corner[0, :side], corner[:side, 0]):
        return dataclasses.replace(found, arrays=(Picked(found.arrays[0], 1, 0),), along=0)
    return found


def _position_unit(tree: Tree, scalers: dict[str, Scaler]) -> str:
    """The unit of the outer scan's motor or of the coordinates, if the file has it; else mm."""
    listed = (tree.strings(f"/MAPS/Scan/Extra_PVs/{key}") for key in ("Names", "Values"))
    pvs = dict(zip(*listed, strict=False))
    pvs |= dict(line.partition(", ")[::2] for line in tree.strings("/MAPS/extra_pvs_as_csv"))
    motors = [pv.partition(".")[0] for name, pv in pvs.items() if name.endswith("scan2.P1PV")]
    stated = [pvs.get(f"{motor}.EGU", "") for motor in motors]
    stated += [scalers["x_coord"].units] if "x_coord" in scalers else []
    return next(filter(None, map(unit_named, stated)), "mm")


def _raw(tree: Tree) -> list[ScanDescription]:
    spectra = [name for name in tree.children("/MAPS_RAW", "data_[a-z]") if tree.rank(name) == 3]
    if not spectra:
        return []
    indices = [ord(name[-1]) - ord("a") for name in spectra]
    scalers = {}
    for name in tree.children("/MAPS_RAW", "(?!data_).*"):
        if (shape := tree.shape(name)) and len(shape) == 3 and shape[0] > max(indices):
            array = tree.array(name, direct=False)
            scalers[leaf(name)] = Scaler(tuple(Picked(array, 0, i) for i in indices), name)
    if factor := factor_from_rates(scalers):
        scalers["dead_time_factor"] = factor
    # The stored live time is the trigger's, which misses the counts lost to pile-up.
    scalers = with_live_time(in_seconds(scalers), "realtime", "dead_time_factor")
    arrays = tuple(map(tree.array, spectra))
    detectors = tuple(Detector(leaf(name)) for name in spectra)
    return [
        ScanDescription(
            "APS MAPS raw", arrays, CHANNELS_FIRST, detectors=detectors, scalers=scalers
        )
    ]
