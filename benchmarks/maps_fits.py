"""Compare xrfmap's maps with the fits that MAPS and XRF-Maps stored in two real files.

    python benchmarks/maps_fits.py DATA

DATA is the folder of public measurements that XRFMAP_TEST_DATA names for the tests.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xraylib

import xrfmap
from xrfmap import ops

Run = Callable[..., xrfmap.Result]
Maps = dict[str, np.ndarray]  # by element
KINDS = ("linear", "matrix")


@dataclass(frozen=True)
class Agreement:
    """Our mean over theirs, less 1, and the correlation of the two maps."""

    excess: float
    correlation: float


def fitted(scan: Path, run: Run) -> xrfmap.Result:
    """Fit the lines of MAPS's override file, with the scale and shapes refined on the scan."""
    model = xrfmap.calibrate(scan, model=scan.with_name("maps_fit_parameters_override.txt")).model
    return run(scan, {"fit": ops.Fit(model=model, correct=False)})


def ka1_counts(result: xrfmap.Result, symbol: str) -> np.ndarray:
    """The counts of Kα1 alone, which is what MAPS reports for an element."""
    share = xraylib.RadRate(xraylib.SymbolToAtomicNumber(symbol), xraylib.KL3_LINE)
    return share * result["fit"].sel(component=f"{symbol}_K").values


def stored(group: h5py.Group, values: str, names: str) -> Maps:
    return dict(zip(group[names].asstr()[()], group[values][()], strict=True))


def compared(ours: np.ndarray, theirs: np.ndarray) -> Agreement:
    correlation = np.corrcoef(ours.ravel(), theirs.ravel())[0, 1]
    return Agreement(ours.mean() / theirs.mean() - 1, correlation)


def version_9(data: Path, run: Run) -> dict[str, list[Agreement]]:
    """By element, the agreement with each of KINDS in the file that MAPS wrote."""
    result = fitted(scan := data / "aps/axo_std_v9.h5", run)
    with h5py.File(scan) as file:
        maps = file["MAPS"]
        fits = [stored(maps, name, "channel_names") for name in ("XRF_roi_plus", "XRF_fits")]
        # The spectra are the detectors' sum, while everything else is their mean.
        detectors = round(maps["mca_arr"][()].sum() / maps["int_spec"][()].sum())
        seconds = detectors * stored(maps, "scalers", "scaler_names")["ELT1"]
    return {
        symbol: [compared(ka1_counts(result, symbol) / seconds, fit[symbol]) for fit in fits]
        for symbol in ("Si", "Ca", "Fe", "Cu")
    }


def version_10(data: Path, run: Run) -> dict[str, list[Agreement]]:
    """The same for the file that XRF-Maps wrote."""
    result = fitted(scan := data / "aps/2xfm_0011.mda.h50", run)
    with h5py.File(scan) as file:
        groups = (file[f"MAPS/XRF_Analyzed/{name}"] for name in ("NNLS", "Fitted"))
        fits = [stored(group, "Counts_Per_Sec", "Channel_Names") for group in groups]
        seconds = file["MAPS/Spectra/Elapsed_Livetime"][()]
        # The last two columns were not measured: they repeat the first two, a channel lower.
        measured = stored(file["MAPS/Scalers"], "Values", "Names")["US_IC"] > 0
    return {
        symbol: [
            compared((ka1_counts(result, symbol) / seconds)[measured], fit[symbol][measured])
            for fit in fits
        ]
        for symbol in ("Ar", "Ca", "Fe", "Cu")
    }


def iron_explained(data: Path, run: Run) -> dict[str, float]:
    """The share of the counts in Fe's K peaks that each fit of the version 10 file accounts for."""
    lo, hi = 640, 767  # 6.1 to 7.3 keV
    result = fitted(scan := data / "aps/2xfm_0011.mda.h50", run)
    with h5py.File(scan) as file:
        measured = file["MAPS/Spectra/mca_arr"][lo:hi].sum()
        shares = {
            kind: file[f"MAPS/XRF_Analyzed/{name}/Fitted_Integrated_Spectra"][lo:hi].sum()
            for kind, name in zip(KINDS, ("NNLS", "Fitted"), strict=True)
        }
    shares["xrfmap's Fe_K"] = result["fit"].sel(component="Fe_K").values.sum()
    return {name: counts / measured for name, counts in shares.items()}


def main(data: Path) -> None:
    from measuring import print_table

    warnings.simplefilter("once", xrfmap.XrfmapWarning)
    with tempfile.TemporaryDirectory() as folder:

        def run(source: Path, steps: dict[str, Any]) -> xrfmap.Result:
            output = Path(tempfile.mkdtemp(dir=folder)) / "result.zarr"
            return xrfmap.run(source, steps, output, device="cpu", progress=False)

        rows = []
        for title, measure in (("MAPS v9", version_9), ("XRF-Maps v10", version_10)):
            for index, (symbol, fits) in enumerate(measure(data, run).items()):
                cells = [
                    text for f in fits for text in (f"{f.excess:+.1%}", f"{f.correlation:.2f}")
                ]
                rows.append(["" if index else title, symbol, *cells])
        shares = iron_explained(data, run)
    columns = [text for kind in KINDS for text in (f"Against the {kind} fit", "Correlation")]
    print_table(["File", "Element", *columns], rows)
    print("\nOf the counts in Fe's peaks:", ", ".join(f"{k} {v:.0%}" for k, v in shares.items()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
