"""The fit of the standard map on the CPU, file to zarr, beside PyMca's fast fit and PyXRF.

    python benchmarks/cpu_fit.py FOLDER [--rows 256] [--methods nnls,weighted,poisson]

Every program gets all the cores that this process may use; put `taskset -c 0` first for one. The
map is simulated into FOLDER (17 MB a row) and kept. The peers need
`pip install --no-deps PyMca5 fisx pyxrf progress`. They fit the same lines over the same range, and
write nothing. PyMca runs as one process a core, and its set-up time is taken off.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import dask.system
import h5py
import numpy as np
from measuring import median_seconds, print_table, processor
from workload import (
    CHANNELS,
    COLUMNS,
    DATASET,
    pyxrf_rate,
    standard_map,
    standard_steps,
    time_jobs,
)

import xrfmap
from xrfmap.engine.cluster import ONE_BLAS_THREAD, connected
from xrfmap.physics.columns import design
from xrfmap.physics.phantom import standard_model

CORES = dask.system.CPU_COUNT


class Way(NamedTuple):
    """A way to run PyMca. A slow one is timed on a few `rows` a core."""

    snip: bool = False
    refit: bool = False
    from_file: bool = False
    rows: int | None = None


PYMCA_BESIDE = {
    "poisson": {"PyMca without SNIP, refitting negative areas, in memory": Way(refit=True, rows=4)},
    "nnls": {"PyMca with SNIP, in memory": Way(snip=True, rows=8)},
    "weighted": {
        "PyMca without SNIP, from the file": Way(from_file=True),
        "PyMca without SNIP, in memory": Way(),
    },
}


def pymca_configuration(snip: bool) -> dict:
    from PyMca5.PyMcaPhysics.xrf.ClassMcaTheory import McaTheory

    model = standard_model(CHANNELS)
    lo, hi = design(model, CHANNELS).channels
    configuration = McaTheory().getConfiguration()
    configuration["peaks"] = dict(name.split("_") for name in model.lines)
    configuration["detector"].update(
        zero=model.calibration.offset,
        gain=model.calibration.gain,
        noise=model.resolution.noise,
        fano=model.resolution.fano,
    )
    configuration["fit"].update(
        energy=[model.incident_energy],
        energyweight=[1.0],
        energyflag=[1],
        energyscatter=[1],
        scatterflag=1,
        xmin=lo,
        xmax=hi - 1,
        use_limit=1,
        escapeflag=0,
        sumflag=0,
        hypermetflag=1,
        continuum=0,
        stripflag=int(snip),
        stripalgorithm=1,
    )
    return configuration


def pymca_process(scan: Path, way: Way, core: int, together) -> tuple[float, np.ndarray]:
    """One process's spectra a second on its share of the rows, and its map of iron."""
    from PyMca5.PyMcaPhysics.xrf.FastXRFLinearFit import FastXRFLinearFit

    fitter, keys = FastXRFLinearFit(), {"weight": 0, "refit": way.refit, "save": False}
    configuration, results = pymca_configuration(way.snip), []

    def seconds_for(spectra) -> float:
        together.wait(timeout=120)
        return median_seconds(
            lambda: results.append(
                fitter.fitMultipleSpectra(y=spectra, configuration=configuration, **keys)
            )
        )

    with h5py.File(scan) as file:
        spectra = file[DATASET]
        rows = min(way.rows or len(spectra), len(spectra) // CORES)
        if not way.from_file:
            spectra = spectra[core * rows : (core + 1) * rows]
        setup = seconds_for(spectra[:1, :2])
        rate = len(spectra) * COLUMNS / (seconds_for(spectra) - setup)
    iron = list(results[-1].labels("parameters")).index("Fe K")
    return rate, results[-1]["parameters"][iron]


def pymca_rates(scan: Path, ways: dict[str, Way]) -> tuple[dict[str, float], np.ndarray]:
    """Spectra a second of all processes together, and the last way's iron in the first rows."""
    os.environ.update(ONE_BLAS_THREAD)
    context, rates = multiprocessing.get_context("spawn"), {}
    with context.Manager() as manager, ProcessPoolExecutor(CORES, context) as pool:
        together = manager.Barrier(CORES)
        for name, way in ways.items():
            shares = [pool.submit(pymca_process, scan, way, n, together) for n in range(CORES)]
            rates[name] = sum(share.result()[0] for share in shares)
    return rates, shares[0].result()[1]


def xrfmap_rates(scan: Path, methods: list[str], repeats: int) -> tuple[dict, np.ndarray]:
    """Spectra a second, and the last method's map of iron."""
    seconds = {}
    with connected(device="cpu") as (client, _):
        for method in methods:
            steps = standard_steps(method)
            jobs = {
                f"xrfmap `{method}`": {"elements": steps["elements"]},
                f"xrfmap `{method}`, with counts and sum spectrum": steps,
            }
            if method == "poisson":
                jobs.popitem()
            seconds |= time_jobs(scan, jobs, client, "cpu", 1 if method == "poisson" else repeats)
    iron = xrfmap.open(scan.with_suffix(".zarr"))["elements"].sel(component="Fe_K").values
    return {job: iron.size / np.median(times) for job, times in seconds.items()}, iron


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--methods", default="poisson,nnls,weighted")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    methods = arguments.methods.split(",")
    scan = standard_map(arguments.folder, "contiguous", arguments.rows)
    # PyMca takes a dataset only whole, so processes cannot share one.
    ways = {
        name: way
        for method in methods
        for name, way in PYMCA_BESIDE[method].items()
        if CORES == 1 or not way.from_file
    }
    ours, iron = xrfmap_rates(scan, methods, arguments.repeats)
    pymca, their_iron = pymca_rates(scan, ways)
    pyxrf = pyxrf_rate(scan, arguments.folder)[0]

    rates = {"PyXRF, from a file": pyxrf} | pymca | ours
    peers = {"PyXRF": pyxrf} | {n: pymca[n] for n, way in ways.items() if not way.refit}
    print(f"{processor()}; {CORES} used")
    print_table(
        ("Program", "Spectra/s", *(f"Times {name}" for name in peers)),
        [
            (name, f"{rate:,.0f}", *(f"{rate / peer:.2f}" for peer in peers.values()))
            for name, rate in rates.items()
        ],
    )
    correlation = np.corrcoef(iron[: len(their_iron)].ravel(), their_iron.ravel())[0, 1]
    print(f"\nPyMca's iron correlates with ours at {correlation:.4f}.")


if __name__ == "__main__":
    main()
