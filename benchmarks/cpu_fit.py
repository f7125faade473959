"""The fit of the standard map on the CPU, file to zarr, beside PyMca's fast fit and PyXRF.

    python benchmarks/cpu_fit.py FOLDER [--rows 256] [--methods nnls,weighted,poisson]

Every program gets all the cores that this process may use; put `taskset -c 0` first for one. The
map is simulated into FOLDER (17 MB a row) and kept. The peers need
`pip install --no-deps PyMca5 fisx pyxrf progress`. They fit the same lines over the same range, and
write nothing. PyMca runs as one process a core, and its set-up time is taken off.
"""

import argparse
import contextlib
import multiprocessing
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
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
    time_job,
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

    def seconds_for(spectra, repeats: int) -> float:
        together.wait(timeout=120)
        return median_seconds(
            lambda: results.append(
                fitter.fitMultipleSpectra(y=spectra, configuration=configuration, **keys)
            ),
            repeats,
        )

    with h5py.File(scan) as file:
        spectra = file[DATASET]
        rows = min(way.rows or len(spectra), len(spectra) // CORES)
        if not way.from_file:
            spectra = spectra[core * rows : (core + 1) * rows]
        setup = seconds_for(spectra[:1, :2], 3)
        rate = len(spectra) * COLUMNS / (seconds_for(spectra, 1) - setup)
    iron = list(results[-1].labels("parameters")).index("Fe K")
    return rate, results[-1]["parameters"][iron]


@contextlib.contextmanager
def pymca_on_all_cores(scan: Path) -> Iterator[Callable[[Way], tuple[float, np.ndarray]]]:
    """The call gives the spectra a second of all processes together, and the first rows' iron."""
    os.environ.update(ONE_BLAS_THREAD)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(CORES, context) as pool:
        together = manager.Barrier(CORES)

        def run(way: Way) -> tuple[float, np.ndarray]:
            shares = [pool.submit(pymca_process, scan, way, n, together) for n in range(CORES)]
            return sum(share.result()[0] for share in shares), shares[0].result()[1]

        yield run


def xrfmap_fit(scan: Path, steps: dict, client, in_memory=False) -> tuple[float, np.ndarray]:
    """Spectra a second, and the map of iron."""
    seconds, result = time_job(scan, steps, client, "cpu", in_memory)
    iron = result["elements"].sel(component="Fe_K").values
    return iron.size / seconds, iron


def xrfmap_lazy(scan: Path, steps: dict) -> tuple[float, np.ndarray]:
    """From an array to an array, as PyMca is timed in memory."""
    with h5py.File(scan) as file:
        spectra = file[DATASET][...]
    start = time.perf_counter()
    maps = xrfmap.lazy(spectra, steps, device="cpu")["elements"].compute()
    seconds, iron = time.perf_counter() - start, maps.sel(component="Fe_K").values
    return iron.size / seconds, iron


def contestants(scan: Path, method: str, client, pymca: Callable) -> dict[str, Callable]:
    steps, name = standard_steps(method), f"xrfmap `{method}`"
    fit_alone = partial(xrfmap_fit, scan, {"elements": steps["elements"]}, client)
    # PyMca takes a dataset only whole, so processes cannot share one.
    runs = {
        peer: partial(pymca, way)
        for peer, way in PYMCA_BESIDE[method].items()
        if CORES == 1 or not way.from_file
    }
    runs[name] = fit_alone
    if method == "weighted":
        runs[f"{name}, from a numpy array"] = partial(fit_alone, in_memory=True)
        runs[f"{name}, in memory"] = partial(xrfmap_lazy, scan, {"elements": steps["elements"]})
    if method != "poisson":
        runs[f"{name}, with counts and sum spectrum"] = partial(xrfmap_fit, scan, steps, client)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--methods", default="poisson,nnls,weighted")
    parser.add_argument("--repeats", type=int, default=7, help="`poisson` gets one")
    arguments = parser.parse_args()
    scan = standard_map(arguments.folder, "contiguous", arguments.rows)
    found, irons = defaultdict(list), {}
    with pymca_on_all_cores(scan) as pymca, connected(device="cpu") as (client, _):
        for method in arguments.methods.split(","):
            runs = contestants(scan, method, client, pymca)
            # They take turns, so that a drift of the machine favours none. The first warms up.
            for _ in range(1 + (1 if method == "poisson" else arguments.repeats)):
                for name, run in runs.items():
                    rate, irons[name] = run()
                    found[name].append(rate)
    pyxrf = pyxrf_rate(scan, arguments.folder)[0]

    rates = {"PyXRF": [pyxrf]} | {name: each[1:] for name, each in found.items()}
    peers = {name: median(each) for name, each in rates.items() if not name.startswith("xrfmap")}
    print(f"{processor()}; {CORES} used")
    print_table(
        ("Program", "Spectra/s (range)", *(f"Times {name}" for name in peers)),
        [
            (
                name,
                f"{median(each):,.0f} ({min(each):,.0f}-{max(each):,.0f})",
                *(f"{median(each) / peer:.2f}" for peer in peers.values()),
            )
            for name, each in rates.items()
        ],
    )
    theirs, *_, ours = (irons[name] for name in runs)
    correlation = np.corrcoef(ours[: len(theirs)].ravel(), theirs.ravel())[0, 1]
    print(f"\nPyMca's iron correlates with ours at {correlation:.4f}.")


if __name__ == "__main__":
    main()
