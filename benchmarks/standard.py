"""The standard job, file to zarr, beside PyXRF on the same cores.

    python benchmarks/standard.py FOLDER [--devices gpu,cpu]

The maps are simulated into FOLDER (9 GB) and kept for the next run. The peer needs
`pip install --no-deps pyxrf progress`.
"""

import argparse
import gc
import os
import shutil
import sys
import time
from pathlib import Path

import dask.system
import distributed
import h5py
import numpy as np
from measuring import median_seconds, peak_memory, print_table, processor

import xrfmap
from xrfmap import ops
from xrfmap.api.simulation import model_path, simulate
from xrfmap.engine.cluster import connected
from xrfmap.physics.columns import design
from xrfmap.physics.phantom import standard_model

ROWS, COLUMNS, CHANNELS, COUNTS = 512, 1024, 4096, 2400
DATASET = "/entry/data/data"
PEER_ROWS_A_CORE = 4


def standard_map(folder: Path, storage: str, rows: int = ROWS) -> Path:
    """`storage` is contiguous or gzip; both hold the same counts."""
    path = folder / f"{storage}-{rows}.h5"
    if not path.exists():
        simulate(path, (rows, COLUMNS), CHANNELS, COUNTS, gzip=storage == "gzip", overwrite=True)
        # Or the timings would include the kernel's writing of this file.
        os.sync()
    return path


def standard_steps(method: str = "nnls") -> dict:
    return {
        "counts": ops.Reduce("sum", over="channel"),
        "spectrum": ops.Reduce("sum", over="pixels"),
        "elements": ops.Fit(model=standard_model(CHANNELS), method=method),
    }


def pyxrf_rate(scan: Path, folder: Path) -> tuple[float, np.ndarray]:
    """Spectra a second of PyXRF's fit alone, warm, one process a core, and the maps it gives."""
    from pyxrf.core.map_processing import RawHDF5Dataset, fit_xrf_map

    cores = dask.system.CPU_COUNT
    columns = design(standard_model(CHANNELS), CHANNELS, pyxrf=True)
    calibration = columns.calibration
    snip = {
        "e_offset": calibration.offset,
        "e_linear": calibration.gain,
        "e_quadratic": calibration.quadratic,
        "b_width": columns.background_width,
    }
    # PyXRF wants chunked floats. Its blocks of 5,000 pixels are cut so that every core has work.
    sliced = folder / "pyxrf.h5"
    with h5py.File(scan) as source, h5py.File(sliced, "w") as target:
        rows = source[DATASET][: PEER_ROWS_A_CORE * cores].astype(np.float32)
        target.create_dataset("counts", data=rows, chunks=(1, 64, CHANNELS))
    cluster = {"n_workers": cores, "threads_per_worker": 1, "host": "127.0.0.1"}
    with distributed.Client(dashboard_address="127.0.0.1:0", **cluster) as client:

        def fit() -> np.ndarray:
            data = RawHDF5Dataset(str(sliced), "counts", rows.shape)
            return fit_xrf_map(
                data, columns.channels, columns.matrix, snip, chunk_pixels=2048, client=client
            )

        maps = fit()[..., : len(columns.names)]
        # PyXRF scatters its matrix under the same key again, which races with its release.
        gc.collect()
        time.sleep(1)
        seconds = median_seconds(fit, repeats=1)
    sliced.unlink()
    return rows.shape[0] * rows.shape[1] / seconds, np.moveaxis(maps, -1, 0)


def time_job(scan: Path, steps: dict, client: distributed.Client, device: str):
    """The seconds of one job, and its result."""
    store = scan.with_suffix(".zarr")
    shutil.rmtree(store, ignore_errors=True)
    start = time.perf_counter()
    result = xrfmap.run(scan, steps, store, client=client, device=device, progress=False)
    return time.perf_counter() - start, result


def time_jobs(scan: Path, jobs: dict, client: distributed.Client, device: str, repeats: int):
    """Each job's warm seconds. They take turns, so that a drift of the machine favours none."""
    times = {name: [] for name in jobs}
    for _ in range(1 + repeats):
        for name, steps in jobs.items():
            times[name].append(time_job(scan, steps, client, device)[0])
    return {name: seconds[1:] for name, seconds in times.items()}


def cold_run(scan: Path, device: str) -> tuple[int, float]:
    """Peak memory and seconds of the command, from a new process."""
    workflow = scan.with_suffix(".yaml")
    workflow.write_text(
        "steps:\n"
        "  counts: {op: reduce, stat: sum, over: channel}\n"
        "  spectrum: {op: reduce, stat: sum, over: pixels}\n"
        f"  elements: {{op: fit, model: {model_path(scan).name}, method: nnls}}\n"
    )
    job = ["run", workflow, scan, "-o", scan.with_suffix(".zarr"), "--overwrite"]
    return peak_memory([sys.executable, "-m", "xrfmap", *job, "--device", device])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--devices", default="cpu")
    parser.add_argument("--methods", default="nnls,weighted,poisson", help="on a GPU")
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--repeats", type=int, default=7, help="on a GPU")
    arguments = parser.parse_args()
    scans = {s: standard_map(arguments.folder, s, arguments.rows) for s in ("contiguous", "gzip")}
    peer, peer_maps = pyxrf_rate(scans["contiguous"], arguments.folder)
    warm = [("PyXRF, fit alone", "cpu", "chunked float32", "", f"{peer:,.0f}", 1)]
    cold, differences = [], []
    for device in arguments.devices.split(","):
        methods = arguments.methods.split(",") if device == "gpu" else ["nnls"]
        jobs = {method: standard_steps(method) for method in methods}
        repeats = arguments.repeats if device == "gpu" else 1
        with connected(device=device) as (client, capacity):
            print(f"{processor()}; {capacity}", flush=True)
            for storage, scan in scans.items():
                for method, times in time_jobs(scan, jobs, client, device, repeats).items():
                    rate = arguments.rows * COLUMNS / np.median(times)
                    seconds = f"{np.median(times):.2f} ({min(times):.2f}-{max(times):.2f})"
                    figures = (seconds, f"{rate:,.0f}", f"{rate / peer:.0f}")
                    warm.append((f"xrfmap `{method}`", device, storage, *figures))
                    print(*warm[-1], file=sys.stderr, flush=True)
            _, result = time_job(scans["contiguous"], standard_steps("nnls"), client, device)
            ours = result["elements"][:, : peer_maps.shape[1]].values
            differences.append(np.abs(ours - peer_maps).max() / peer_maps.max())
        for storage, scan in scans.items():
            peak, seconds = cold_run(scan, device)
            cold.append((device, storage, f"{seconds:.1f}", f"{peak / 1e9:.2f}"))
    print_table(("Program", "Device", "File", "Seconds", "Spectra/s", "Times PyXRF"), warm)
    print(f"\nLargest difference from PyXRF's maps: {max(differences):.1e}\n")
    print_table(("Device", "File", "Seconds from a cold start", "Peak resident GB"), cold)


if __name__ == "__main__":
    main()
