"""`xrfmap fit` of a small map from a new process, beside PyXRF's time to its first result.

    python benchmarks/cold_start.py SCAN.h5 PARAMETERS.json

The scan is in PyXRF's layout. The peer needs `pip install --no-deps pyxrf progress`. It does less
than its users wait for: it imports only its fitting module, is handed its columns, writes nothing,
and is timed until the fit returns. xrfmap is timed until its process has ended.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from measuring import print_table, processor

import xrfmap
from xrfmap.physics.columns import design
from xrfmap.physics.reading import load_model

DATASET = "xrfmap/detsum/counts"
PEER = f"""
import sys, time
import h5py
import numpy as np
from pyxrf.core.map_processing import RawHDF5Dataset, dask_client_create, fit_xrf_map

scan, folder = sys.argv[1:]
given = np.load(folder + "/columns.npz")
snip = dict(zip(("e_offset", "e_linear", "e_quadratic", "b_width"), given["snip"].tolist()))
with h5py.File(scan) as file:
    data = RawHDF5Dataset(scan, "{DATASET}", file["{DATASET}"].shape)
with dask_client_create(host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
    maps = fit_xrf_map(data, given["channels"].tolist(), given["matrix"], snip, client=client)
    np.savez(folder + "/pyxrf.npz", ended=time.time(), maps=maps)
"""


def write_columns(scan: Path, parameters: Path, folder: Path) -> None:
    with h5py.File(scan) as file:
        columns = design(load_model(parameters)[0], file[DATASET].shape[-1], pyxrf=True)
    scale = columns.calibration
    snip = [scale.offset, scale.gain, scale.quadratic, columns.background_width]
    np.savez(folder / "columns.npz", channels=columns.channels, matrix=columns.matrix, snip=snip)


def python(*words: object) -> float:
    """Run Python with these arguments, and return the time at which it was started."""
    # An installed package has its bytecode, and so must a checkout.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    start, command = time.time(), [sys.executable, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return start


def pyxrf_seconds(scan: Path, folder: Path) -> float:
    start = python("-c", PEER, scan, folder)
    return float(np.load(folder / "pyxrf.npz")["ended"]) - start


def xrfmap_seconds(*words: object) -> float:
    start = python("-m", "xrfmap", *words)
    return time.time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path)
    parser.add_argument("parameters", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scan, folder = arguments.scan, Path(name)
        write_columns(scan, arguments.parameters, folder)
        store = folder / "maps.zarr"
        fit = ("fit", scan, "--model", arguments.parameters, "-o", store, "--overwrite")
        programs = {
            "PyXRF, to its first result": lambda: pyxrf_seconds(scan, folder),
            "`xrfmap fit`": lambda: xrfmap_seconds(*fit),
            "`xrfmap fit --method nnls`": lambda: xrfmap_seconds(*fit, "--method", "nnls"),
            "`xrfmap --help`": lambda: xrfmap_seconds("--help"),
        }
        # They take turns. The first round compiles kernels and bytecode, and is not counted.
        rounds = [[run() for run in programs.values()] for _ in range(1 + arguments.repeats)]
        ours = xrfmap.open(store)["elements"].values
        theirs = np.moveaxis(np.load(folder / "pyxrf.npz")["maps"], -1, 0)[: len(ours)]
    seconds = np.transpose(rounds[1:])
    print(processor())
    print_table(
        ("Program", "Seconds (range)", "Share of PyXRF's time"),
        [
            (
                program,
                f"{np.median(times):.2f} ({min(times):.2f}-{max(times):.2f})",
                f"{np.median(times) / np.median(seconds[0]):.2f}",
            )
            for program, times in zip(programs, seconds, strict=True)
        ],
    )
    print(f"\nLargest difference from PyXRF's maps: {abs(ours - theirs).max() / theirs.max():.1e}")


if __name__ == "__main__":
    main()
