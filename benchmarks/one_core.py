"""The fit of the standard map on one CPU core, file to zarr, beside PyMca's fast fit and PyXRF.

    taskset -c 0 python benchmarks/one_core.py FOLDER [--rows 256]

The map is simulated into FOLDER (17 MB a row) and kept. The peers need
`pip install --no-deps PyMca5 fisx pyxrf progress`. They fit the same lines over the same range, and
write nothing.
"""

import argparse
from pathlib import Path

import dask.system
import h5py
import numpy as np
from fit_kernels import rate, standard_problems
from measuring import median_seconds, print_table, processor
from standard import (
    CHANNELS,
    COLUMNS,
    DATASET,
    pyxrf_rate,
    standard_map,
    standard_steps,
    time_job,
    time_jobs,
)

from xrfmap.engine.cluster import connected
from xrfmap.kernels.device import CPU
from xrfmap.physics.columns import design
from xrfmap.physics.phantom import standard_model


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


def pymca_fit(spectra, snip: bool = False, refit: bool = False) -> tuple[float, np.ndarray]:
    """Spectra a second, less the time of its set-up, and the map of iron."""
    from PyMca5.PyMcaPhysics.xrf.FastXRFLinearFit import FastXRFLinearFit

    fitter, keys = FastXRFLinearFit(), {"weight": 0, "refit": refit, "save": False}
    configuration, results = pymca_configuration(snip), []

    def fit(spectra) -> None:
        results.append(fitter.fitMultipleSpectra(y=spectra, configuration=configuration, **keys))

    setup = median_seconds(lambda: fit(spectra[:1, :2]))
    seconds = median_seconds(lambda: fit(spectra)) - setup
    iron = list(results[-1].labels("parameters")).index("Fe K")
    return len(spectra) * COLUMNS / seconds, results[-1]["parameters"][iron]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if dask.system.CPU_COUNT != 1:
        parser.error("run this on one core, as with `taskset -c 0`")
    scan = standard_map(arguments.folder, "contiguous", arguments.rows)

    ours = {}
    with connected(device="cpu", workers=1) as (client, _):
        for method in ("poisson", "nnls", "weighted"):
            steps = standard_steps(method)
            jobs = {"file to zarr": {"elements": steps["elements"]}}
            if method == "weighted":
                jobs["with counts and sum spectrum, file to zarr"] = steps
            repeats = 1 if method == "poisson" else arguments.repeats
            for job, times in time_jobs(scan, jobs, client, "cpu", repeats).items():
                ours[f"xrfmap `{method}`, {job}"] = arguments.rows * COLUMNS / np.median(times)
        _, result = time_job(scan, steps, client, "cpu")
        iron = result["elements"].sel(component="Fe_K").values
    spectra, problems = standard_problems()
    ours["xrfmap `weighted`, kernel in memory"] = rate(
        CPU, "weighted", problems["weighted"], spectra, 1024
    )

    with h5py.File(scan) as file:
        from_file, their_iron = pymca_fit(file[DATASET])
        held = file[DATASET][()]
    pyxrf = pyxrf_rate(scan, arguments.folder)[0]
    refitting = pymca_fit(held[:4], refit=True)[0]
    peers = {
        "PyXRF, from a file": pyxrf,
        "PyMca with SNIP, in memory": pymca_fit(held[:8], snip=True)[0],
        "PyMca without SNIP, refitting negative areas, in memory": refitting,
        "PyMca without SNIP, from the file": from_file,
        "PyMca without SNIP, in memory": pymca_fit(held)[0],
    }
    print(processor())
    print_table(
        ("Program", "Spectra/s", "Times PyXRF", "Times PyMca without SNIP, from the file"),
        [
            (name, f"{speed:,.0f}", f"{speed / pyxrf:.1f}", f"{speed / from_file:.2f}")
            for name, speed in (peers | ours).items()
        ],
    )
    correlation = np.corrcoef(iron.ravel(), their_iron.ravel())[0, 1]
    print(f"\nPyMca's iron correlates with ours at {correlation:.4f}.")


if __name__ == "__main__":
    main()
