"""The standard map and job, and PyXRF's rate on them."""

import gc
import os
import shutil
import time
from pathlib import Path

import dask.system
import distributed
import h5py
import numpy as np
from measuring import median_seconds

import xrfmap
from xrfmap import ops
from xrfmap.api.simulation import simulate
from xrfmap.physics.columns import design
from xrfmap.physics.phantom import standard_model

ROWS, COLUMNS, CHANNELS, COUNTS = 512, 1024, 4096, 2400
DATASET = "/entry/data/data"
PEER_ROWS_A_CORE = 4
# As the command line does.
os.environ.setdefault("XRFMAP_MAP_FILES", "1")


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


def time_job(
    scan: Path, steps: dict, client: distributed.Client, device: str, in_memory=False, name="job"
):
    """The seconds of one job, and its result."""
    store, source = scan.with_suffix(f".{name}.zarr"), scan
    shutil.rmtree(store, ignore_errors=True)
    if in_memory:
        with h5py.File(scan) as file:
            source = file[DATASET][...]
    start = time.perf_counter()
    result = xrfmap.run(source, steps, store, client=client, device=device, progress=False)
    return time.perf_counter() - start, result


def time_jobs(scan: Path, jobs: dict, client: distributed.Client, device: str, repeats: int):
    """Each job's warm seconds. They take turns, so that a drift of the machine favours none."""
    times = {name: [] for name in jobs}
    for _ in range(1 + repeats):
        for name, steps in jobs.items():
            # Each replaces its own store. Memory that was freed a moment ago is quicker to fill.
            times[name].append(time_job(scan, steps, client, device, name=name)[0])
    return {name: seconds[1:] for name, seconds in times.items()}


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
