"""The files of MAPS and XRF-Maps (APS): versions 9 and 10, and raw fly scans."""

import dataclasses
import operator
from typing import Any

from xrfmap.fields import Detector
from xrfmap.io.axes import CHANNELS_FIRST
from xrfmap.io.energies import calibration
from xrfmap.io.hdf5.tree import Tree, leaf
from xrfmap.io.layouts.quantities import earlier_result, named_planes, scaler, with_i0
from xrfmap.io.readers.views import Computed, Picked
from xrfmap.io.scan import Scaler, Scan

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
_SENSITIVITY_NUMBERS = (1, 2, 5, 10, 20, 50, 100, 200, 500)
_SENSITIVITY_UNITS = (1e-12, 1e-9, 1e-6, 1e-3)


def find(tree: Tree) -> list[Scan]:
    scans: list[Scan] = []
    shared: dict[str, Any] = {"snake": False}
    for layout, (spectra, terms, values, names, units, amplifier, axes) in _VERSIONS.items():
        if tree.rank(spectra) != 3:
            continue
        times = [n for n in tree.children("/MAPS/Spectra", "Elapsed_.*") if tree.rank(n) == 2]
        scalers = {leaf(name): scaler(tree, name, units="s") for name in times}
        scalers = named_planes(tree, values, names, 0, units) | scalers
        # MAPS divides the ion chambers' counts by the time of each pixel.
        shared["scalers"] = with_i0(scalers, "rate", _gain(tree, amplifier))
        shared["positions"] = (_axis(tree, f"{axes}/y_axis", 0), _axis(tree, f"{axes}/x_axis", 1))
        stored = tree.values(terms)
        scans.append(
            Scan(
                layout,
                (tree.array(spectra),),
                CHANNELS_FIRST,
                calibration=None if stored is None else calibration(*stored.ravel()[:3]),
                by_name_only=bool(scans),
                origins={"calibration": terms},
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


def _gain(tree: Tree, name: str) -> float | None:
    """In V/A, from the places of the sensitivity's number and unit in the amplifier's menus."""
    if tree.shape(name) != (3,) or (stored := tree.values(name)) is None:
        return None
    number, unit = stored[:2].tolist()
    # A setting that was not read is left at 0, 0.
    if number not in range(9) or unit not in range(4) or number == unit == 0:
        return None
    return 1 / (_SENSITIVITY_NUMBERS[int(number)] * _SENSITIVITY_UNITS[int(unit)])


def _axis(tree: Tree, name: str, along: int) -> Scaler | None:
    rank = tree.rank(name)
    return scaler(tree, name, along=along if rank == 1 else None) if rank in (1, 2) else None


def _raw(tree: Tree) -> list[Scan]:
    spectra = [name for name in tree.children("/MAPS_RAW", "data_[a-z]") if tree.rank(name) == 3]
    if not spectra:
        return []
    indices = [ord(name[-1]) - ord("a") for name in spectra]
    scalers = {}
    for name in tree.children("/MAPS_RAW", "(?!data_).*"):
        if (shape := tree.shape(name)) and len(shape) == 3 and shape[0] > max(indices):
            array = tree.array(name, direct=False)
            scalers[leaf(name)] = Scaler(tuple(Picked(array, 0, i) for i in indices), name)
    arrived, kept = scalers.get("inputcounts"), scalers.get("ouputcounts")
    if arrived and kept:
        pairs = zip(arrived.arrays, kept.arrays, strict=True)
        factors = tuple(Computed(pair, operator.truediv) for pair in pairs)
        scalers["dead_time_factor"] = Scaler(factors, f"{arrived.origin} / {kept.origin}")
    arrays = tuple(map(tree.array, spectra))
    detectors = tuple(Detector(leaf(name)) for name in spectra)
    return [Scan("APS MAPS raw", arrays, CHANNELS_FIRST, detectors=detectors, scalers=scalers)]
