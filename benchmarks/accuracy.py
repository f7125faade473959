"""How right the maps and the verdicts are, on simulated maps whose truth is known.

    python benchmarks/accuracy.py [--tables methods rough verdicts search] [--samples 200]

methods   bias, scatter and error bars of each method, given the true peak shapes but not the
          continuum; `nnls` is PyXRF's method and gives its numbers
rough     maps with the faults of measured ones, beside PyXRF and PyMca (rough_maps.py)
verdicts  how often a verdict is wrong, over random samples (verdict_rates.py)
search    how often the search for elements is wrong, over random samples (search_rates.py)
"""

import argparse
import importlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

import dask.system
import numpy as np
from scipy.interpolate import BSpline

import xrfmap
from xrfmap import ops
from xrfmap.grid import Window
from xrfmap.physics.columns import design
from xrfmap.physics.model import Model
from xrfmap.physics.phantom import Phantom

RATES = {"verdicts": "verdict_rates", "search": "search_rates"}
TABLES = ("methods", "rough", *RATES)
CHANNELS = 2048
COUNTS = (100, 2_000, 50_000)
METHODS = ("nnls", "weighted", "poisson")
CONTINUUM_SHARE = 0.3
# An element is major in a pixel where it has this share of the counts in peaks.
MAJOR = 0.1
BOUND_SPLINES = 12
STEEL = {"Si": 6, "Ti": 1, "V": 0, "Cr": 245, "Mn": 25, "Fe": 910, "Co": 0, "Ni": 120, "Cu": 2.7}


@dataclass(frozen=True)
class Sample:
    """`truth` is (component, y, x) and `expected` is (y, x, channel)."""

    model: Model
    truth: np.ndarray
    expected: np.ndarray

    def measured(self, seed: int = 0) -> np.ndarray:
        return np.random.default_rng(seed).poisson(self.expected).astype(np.uint16)


def steel(side: int, counts: float) -> Sample:
    """One alloy that varies by 10 % from pixel to pixel, over a continuum with a hump."""
    model = Model(calibration={"gain": 0.01}, incident_energy=12, range=(1.3, 12.5), lines=[*STEEL])
    columns = design(model, CHANNELS)
    shares = np.array([*STEEL.values(), 30, 60])
    variation = np.random.default_rng(1).normal(1, 0.1, (side, side, len(shares) + 1))
    truth = variation[..., :-1] * shares / shares.sum() * counts * (1 - CONTINUUM_SHARE)
    energy = columns.calibration.energy(np.arange(*columns.channels))
    shape = np.exp(-energy / 6) + 0.8 * np.exp(-0.5 * ((energy - 6.2) / 1.0) ** 2)
    continuum = variation[..., -1:] * shape / shape.sum() * counts * CONTINUUM_SHARE
    expected = np.zeros((side, side, CHANNELS))
    expected[..., slice(*columns.channels)] = truth @ columns.matrix.T + continuum
    return Sample(model, np.moveaxis(truth, -1, 0), expected)


def rock(side: int, counts: float) -> Sample:
    """Sixteen distinct phases, with 24 line groups."""
    phantom, window = Phantom((side, side), CHANNELS, counts), Window.covering((side, side))
    return Sample(phantom.model, phantom.truth(window), phantom.abundance(window) @ phantom.spectra)


def cramer_rao(sample: Sample) -> np.ndarray:
    """The least scatter that an unbiased fit of the lines and 12 splines can have in each pixel."""
    columns = design(sample.model, CHANNELS)
    knots = np.pad(np.linspace(0, 1, BOUND_SPLINES - 2), 3, mode="edge")
    splines = BSpline(knots, np.eye(BOUND_SPLINES), 3)(np.linspace(0, 1, len(columns.matrix)))
    matrix = np.hstack([columns.matrix, splines])
    pairs = np.einsum("ci,cj->cij", matrix, matrix)
    fisher = np.tensordot(1 / sample.expected[..., slice(*columns.channels)], pairs, 1)
    variances = np.diagonal(np.linalg.inv(fisher), axis1=-2, axis2=-1)
    return np.sqrt(np.moveaxis(variances, -1, 0)[: len(sample.truth)])


def figures(sample: Sample, bound: np.ndarray, fit) -> dict:
    """For each element: bias over scatter, sigma over scatter, and scatter over the bound."""
    elements = len(sample.model.lines)
    truth = sample.truth[:elements]
    error = fit["data"].values[:elements] - truth
    scatter = error.std(axis=(1, 2))
    found = {"bias": error.mean(axis=(1, 2)) / scatter}
    major = truth > MAJOR * sample.truth.sum(axis=0)
    pulls = zip(error / bound[:elements], major, strict=True)
    found["bound"] = np.array([pull[where].std() for pull, where in pulls if where.sum() >= 1000])
    if "sigma" in fit:
        # In units of the bound every pixel counts alike. Otherwise a few specks of a rare phase
        # would make up an element's whole scatter, and measure it poorly.
        quoted = (fit["sigma"].values / bound)[:elements]
        real = (error / bound[:elements]).std(axis=(1, 2))
        found["sigma"] = np.sqrt((quoted**2).mean(axis=(1, 2))) / real
        found["chi2"] = float(fit["chi2"].mean())
    return found


def spread(values: np.ndarray | None) -> str:
    return "" if values is None or not values.size else f"{values.min():.2f} to {values.max():.2f}"


def methods_table(side: int, device: str) -> None:
    from measuring import print_table

    overview, traces, unconverged = [], [], 0
    for make in (steel, rock):
        for counts in COUNTS:
            sample = make(side, counts)
            bound = cramer_rao(sample)
            steps = {method: ops.Fit(sample.model, method=method) for method in METHODS}
            with tempfile.TemporaryDirectory() as folder:
                store = Path(folder) / "fits.zarr"
                result = xrfmap.run(sample.measured(), steps, store, device=device, progress=False)
                fits = {method: result.dataset(method).load() for method in METHODS}
            unconverged += fits["poisson"].attrs["unconverged"]
            for method, fit in fits.items():
                found = figures(sample, bound, fit)
                worst = np.abs(found["bias"]).argmax()
                bias = f"{found['bias'][worst]:+.2f} ({fit.component.values[worst]})"
                chi2 = f"{found['chi2']:.2f}" if "chi2" in found else ""
                cells = (bias, spread(found.get("sigma")), spread(found["bound"]), chi2)
                overview.append((make.__name__, f"{counts:,}", f"`{method}`", *cells))
            for name in ("Fe", "Mn", "Cu", "Co") if make is steel else ():
                index = list(STEEL).index(name)
                means = [fit["data"][index].mean() for fit in fits.values()]
                cells = [f"{mean:,.2f}" for mean in (sample.truth[index].mean(), *means)]
                traces.append((f"{counts:,}", name, *cells))
    header = ("Worst bias / scatter", "Sigma / scatter", "Scatter / bound", "Mean chi2")
    print_table(("Map", "Counts", "Method", *header), overview)
    print()
    print_table(("Counts", "Element", "Truth", *(f"`{method}`" for method in METHODS)), traces)
    print(f"\n{unconverged} pixels did not converge.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--samples", type=int, default=200, help="for verdicts and search")
    parser.add_argument("--processes", type=int, default=dask.system.CPU_COUNT)
    parser.add_argument("--device", default="cpu", help="for methods")
    parser.add_argument("--side", type=int, default=96, help="for methods")
    arguments = parser.parse_args()
    for name in arguments.tables:
        print(f"\n## {name}\n", flush=True)
        if name == "methods":
            methods_table(arguments.side, arguments.device)
        elif name == "rough":
            importlib.import_module("rough_maps").table(arguments.processes)
        else:
            importlib.import_module(RATES[name]).table(arguments.samples, arguments.processes)


if __name__ == "__main__":
    main()
