"""How time and memory grow with the map, and `xrfmap plan`'s estimate beside the real peak.

    python benchmarks/scale.py FOLDER [--device gpu] [--real-data DIR] [--at-once 12]

Every job gets fresh processes. The maps, up to 10 GB, are written into FOLDER and removed. The
exit status is 1 if a limit is broken. It needs Linux, which records each process's peak.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import dask.system
import repeated_maps as maps
from large_image import write_image
from measuring import print_table, processor
from workload import CHANNELS, COLUMNS, ROWS

from xrfmap.fields import LONGEST_SIDE_OF_LAST_LEVEL
from xrfmap.physics.phantom import standard_model
from xrfmap.physics.reading import save_model

GROWTH, MOST_TIME, MOST_MEMORY, LOOSEST_ESTIMATE = 10, 11, 1.2, 2
# Enough for every thread to work on whole pieces.
ROWS_A_THREAD = {"cpu": 16, "gpu": 64}
ROWS_OF_A_LONG_JOB = 4 * ROWS
ROWS_OF_A_DETECTOR_ARRAY = 4
IMAGE_SIDE = 16_384
REAL_MAP, REAL_MODEL = "nsls2/scan2D_16411_1.h5", "nsls2/scan2D_16411_params.json"
ROLES = ("worker", "scheduler", "driver")


@dataclass(frozen=True)
class Job:
    name: str
    scan: Path
    workflow: dict
    threads: int
    compiling: bool = False
    # The estimate allows for the samples and columns of a drift in hundreds of detectors.
    has_no_drift: bool = False


@contextlib.contextmanager
def service(verb: str, folder: Path, *flags: object) -> Iterator[Callable[[], str]]:
    """Start `xrfmap serve` or `xrfmap scheduler` on loopback; the call waits for its address."""
    own = Path(tempfile.mkdtemp(dir=folder))
    command = [verb, "--state-dir", own, "--port", 0, "--dashboard-port", 0, *flags]

    def address() -> str:
        while not (own / "service.json").exists():
            if process.poll() is not None:
                sys.exit((own / "log").read_text())
            time.sleep(0.05)
        return json.loads((own / "service.json").read_text())["scheduler"]

    with (
        (own / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, "-m", "xrfmap", *map(str, command)], stdout=log, stderr=log
        ) as process,
    ):
        try:
            yield address
        finally:
            process.terminate()


def one_worker(folder: Path, device: str, threads: int) -> contextlib.AbstractContextManager:
    return service("serve", folder, "--device", device, "--workers", 1, "--threads", threads)


def measure(job: Job, folder: Path, device: str, scheduler: str | None, runs: int = 1) -> dict:
    """Without a `scheduler`, the job has the cluster of `xrfmap run` in its own process."""
    with tempfile.TemporaryDirectory(dir=folder) as own:
        order = {
            "scan": str(job.scan),
            "workflow": job.workflow,
            "store": f"{own}/result.zarr",
            "device": device,
            "threads": job.threads,
            "scheduler": scheduler,
            "runs": runs,
        }
        environment = os.environ | ({"NUMBA_CACHE_DIR": own} if job.compiling else {})
        command = [sys.executable, Path(__file__).with_name("measured_job.py"), json.dumps(order)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job.name} failed:\n{done.stderr}")
    print(job.name, job.threads, done.stdout.strip(), file=sys.stderr, flush=True)
    return json.loads(done.stdout.splitlines()[-1])


def standard_job(
    folder: Path,
    storage: maps.Storage | maps.DetectorArray,
    rows: int,
    threads: int,
    method: str = "nnls",
) -> Job:
    steps = {
        "counts": {"op": "reduce", "stat": "sum", "over": "channel"},
        "spectrum": {"op": "reduce", "stat": "sum", "over": "pixels"},
        "elements": {"op": "fit", "model": str(folder / "model.yaml"), "method": method},
    }
    workflow = {"input": {"axes": storage.axes}, "steps": steps}
    return Job(f"`{method}`, {storage.name}", storage.write(folder, rows), workflow, threads)


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def growth(folder: Path, device: str) -> list[str]:
    """Print the table, and return the limits that were broken."""
    threads = min(dask.system.CPU_COUNT, 16)
    filling = ROWS_A_THREAD["cpu"] * threads if device == "cpu" else ROWS
    # Only the larger gzip map gets a pyramid, which must fit within the limits too.
    storages = {maps.GZIP: max(filling, LONGEST_SIDE_OF_LAST_LEVEL // 8)}
    # Ten times a plain map that fills many threads would not fit in the page cache.
    if device == "cpu" and threads <= 4:
        storages |= dict.fromkeys([maps.CONTIGUOUS, maps.AUTOMATIC, maps.PER_PIXEL], filling)
    places = (*ROLES, *["card"] * (device == "gpu"))
    table, broken = [], []
    for storage, fewest_rows in storages.items():
        found, heights = [], [fewest_rows, GROWTH * fewest_rows]
        with contextlib.ExitStack() as stack:
            # They start while the maps are written.
            clusters = [stack.enter_context(one_worker(folder, device, threads)) for _ in heights]
            jobs = [standard_job(folder, storage, rows, threads) for rows in heights]
            # Or one of the two would compile the kernels, and the other not.
            measure(jobs[1], folder, device, None)
            for rows, job, address in zip(heights, jobs, clusters, strict=True):
                peaks = measure(job, folder, device, address(), runs=6)
                # The first run loads the kernels, which would flatter the ratio.
                found.append([median(peaks["seconds"][1:]), *(peaks[place] for place in places)])
                sizes = map(megabytes, found[-1][1:])
                table.append((storage.name, f"{rows * COLUMNS:,}", f"{found[-1][0]:.2f}", *sizes))
        jobs[1].scan.unlink()
        ratios = [large / small for small, large in zip(*found, strict=True)]
        table.append(("", "ratio", *(f"{ratio:.2f}" for ratio in ratios)))
        if ratios[0] > MOST_TIME or max(ratios[1:]) > MOST_MEMORY:
            broken.append(f"growth on {storage.name}")
    print(f"\nThe standard job, one worker of {threads} threads\n")
    print_table(("File", "Pixels", "Seconds", *(f"{p.capitalize()} MB" for p in places)), table)
    return broken


def spread_of_jobs(folder: Path, device: str, real_data: Path | None) -> Iterator[Job]:
    def standard(storage: maps.Storage, threads: int, method: str = "nnls") -> Job:
        rows = min(max(threads * ROWS_A_THREAD[device], 32), 512 if storage.chunks else 256)
        return standard_job(folder, storage, rows, threads, method)

    write_image(folder / "image.npy", IMAGE_SIDE)
    median = {"steps": {"clean": {"op": "median", "size": 5}}}
    binned = {"steps": {"binned": {"op": "bin", "y": 2, "x": 2, "channel": 4}}}
    for threads in (2, 16) if device == "cpu" else (4,):
        yield Job("median and pyramid of an image", folder / "image.npy", median, threads)
        yield Job("`bin`, gzip", standard(maps.GZIP, threads).scan, binned, threads)
    if real_data:
        fit = {"steps": {"elements": {"op": "fit", "model": str(real_data / REAL_MODEL)}}}
        yield Job("the NSLS-II map", real_data / REAL_MAP, fit, 16)
    for array in maps.DETECTOR_ARRAYS:
        job = standard_job(folder, array, ROWS_OF_A_DETECTOR_ARRAY, 2)
        yield replace(job, has_no_drift=True)
        sums = {name: step for name, step in job.workflow["steps"].items() if name != "elements"}
        if array.live_times:
            # Each detector then has a fit of its own.
            job = standard_job(folder, array, ROWS_OF_A_DETECTOR_ARRAY, 2, "weighted")
            yield replace(job, has_no_drift=True)
        else:
            yield Job(f"sums, {array.name}", job.scan, job.workflow | {"steps": sums}, 2)
    yield standard(maps.GZIP, 1)
    yield standard(maps.GZIP, 16)
    yield standard(maps.GZIP, 2, "weighted")
    yield standard(maps.GZIP, 2, "poisson")
    yield standard(maps.SHUFFLED_FLOATS, 2)
    yield standard(maps.FOUR_DETECTORS, 2)
    yield standard(maps.AUTOMATIC, 16 if device == "cpu" else 4)
    yield standard(maps.CONTIGUOUS, 16 if device == "cpu" else 2)
    if device == "gpu":
        for storage, method in ((maps.GZIP, "weighted"), (maps.AUTOMATIC, "nnls")):
            job = standard_job(folder, storage, ROWS_OF_A_LONG_JOB, 16, method)
            yield replace(job, name=f"{job.name}, 34 GB")
    else:
        yield standard(maps.CONTIGUOUS, 2)
        yield standard(maps.PER_PIXEL, 16)
        yield standard(maps.SHUFFLED_FLOATS, 16, "weighted")
        yield standard(maps.FOUR_DETECTORS, 16)
        for method in ("nnls", "poisson"):
            job = standard(maps.GZIP, 2, method)
            yield replace(job, name=f"{job.name}, compiling the kernels", compiling=True)


def estimates(folder: Path, device: str, real_data: Path | None, at_once: int) -> list[str]:
    """On the CPU the peak is that of all `xrfmap run`, which is more than a worker's alone."""

    def measured(job: Job) -> dict:
        if device == "cpu":
            return measure(job, folder, device, None)
        with one_worker(folder, device, job.threads) as address:
            return measure(job, folder, device, address())

    with ThreadPoolExecutor(at_once) as pool:
        jobs = [(j, pool.submit(measured, j)) for j in spread_of_jobs(folder, device, real_data)]
    places = {"worker": "Peak MB"} | ({"card": "Card MB"} if device == "gpu" else {})
    table, broken = [], []
    for job, future in jobs:
        found, cells = future.result(), []
        for place in places:
            peak, estimate = found[place], found["estimates"][place]
            cells += [megabytes(peak), megabytes(estimate), f"{estimate / peak:.2f}"]
            if not peak <= estimate <= (LOOSEST_ESTIMATE + job.has_no_drift) * peak:
                broken.append(f"the estimate for {job.name} on {job.threads} threads")
        table.append((job.name, job.threads, *cells))
    header = [cell for title in places.values() for cell in (title, "Estimate", "Ratio")]
    print("\nThe estimate of `xrfmap plan`\n")
    print_table(("Job", "Threads", *header), table)
    return broken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu", choices=("cpu", "gpu"))
    parser.add_argument("--real-data", type=Path, default=os.environ.get("XRFMAP_TEST_DATA"))
    parser.add_argument("--only", choices=("growth", "estimates"))
    parser.add_argument("--at-once", type=int, default=1, help="jobs, for the estimates")
    options = parser.parse_args()
    print(f"{processor()}; {options.device}")
    real_data, broken = options.real_data and options.real_data.resolve(), []
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as name:
        folder = Path(name)
        save_model(standard_model(CHANNELS), folder / "model.yaml")
        if options.only != "estimates":
            broken += growth(folder, options.device)
        if options.only != "growth":
            broken += estimates(folder, options.device, real_data, options.at_once)
    if broken:
        sys.exit(f"Beyond the limits: {'; '.join(broken)}")


if __name__ == "__main__":
    main()
