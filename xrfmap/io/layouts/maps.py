"""The files of MAPS and XRF-Maps (APS): versions 9 and 10, and raw fly scans."""

import dataclasses
import operator
from typing import Any

from xrfmap.fields import Detector
from xrfmap.io.axes import CHANNELS_FIRST
from xrfmap.io.energies import calibration
from xrfmap.io.hdf5.tree import Tree, leaf
from xrfmap.io.layouts.quantities import earlier_result, named_planes, scaler
from xrfmap.io.readers.views import Computed, Picked
from xrfmap.io.scan import Scaler, Scan

# Spectra, calibration, scalers, their names, and the group of the positions; the newer first.
_VERSIONS = {
    "APS MAPS v10": (
        "/MAPS/Spectra/mca_arr",
        "/MAPS/Spectra/Energy_Calibration",
        "/MAPS/Scalers/Values",
        "/MAPS/Scalers/Names",
        "/MAPS/Scan",
    ),
    "APS MAPS v9": (
        "/MAPS/mca_arr",
        "/MAPS/energy_calib",
        "/MAPS/scalers",
        "/MAPS/scaler_names",
        "/MAPS",
    ),
}


def find(tree: Tree) -> list[Scan]:
    scans: list[Scan] = []
    shared: dict[str, Any] = {"snake": False}
    for layout, (spectra, terms, values, names, axes) in _VERSIONS.items():
        if tree.rank(spectra) != 3:
            continue
        times = [n for n in tree.children("/MAPS/Spectra", "Elapsed_.*") if tree.rank(n) == 2]
        scalers = {leaf(name): scaler(tree, name) for name in times}
        shared["scalers"] = named_planes(tree, values, names, 0) | scalers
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
