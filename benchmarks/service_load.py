"""Many jobs from many clients at once: are all right, and does the scheduler stay small and quick?

    python benchmarks/service_load.py [--jobs 200] [--clients 8] [--rounds 3]

Each round is that many jobs, on one `xrfmap serve`. The peer for `status` is the simplest question
that plain Dask answers, put to the same scheduler at the same moments.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import psutil
from measuring import print_table, processor

import xrfmap
from xrfmap import ops
from xrfmap.engine.cluster import connect

STEPS = {"counts": ops.Reduce("sum", over="channel"), "spectrum": ops.Reduce("sum", over="pixels")}


def cube(number: int) -> np.ndarray:
    return np.random.default_rng(number).poisson(5, (16, 32, 256)).astype(np.uint16)


def submit_and_wait(address: str, folder: Path, numbers: range) -> None:
    """Every fourth job uploads an array; each of the others has an HDF5 file of its own."""
    jobs = []
    with xrfmap.Client(address) as client:
        for number in numbers:
            source = cube(number)
            if number % 4:
                with h5py.File(folder / f"{number}.h5", "w") as file:
                    file["counts"] = source
                source = folder / f"{number}.h5"
            jobs.append(client.submit(source, STEPS, folder / f"{number}.zarr", block=(4, 32)))
    for job in jobs:
        job.wait()


def is_right(folder: Path, number: int) -> bool:
    result, truth = xrfmap.open(folder / f"{number}.zarr"), cube(number)
    return np.array_equal(result["counts"], truth.sum(axis=2)) and np.array_equal(
        result["spectrum"], truth.sum(axis=(0, 1))
    )


def watch(address: str, job: xrfmap.Job, scheduler: psutil.Process, clients: list[Future]) -> list:
    """The median and slowest answers, in ms, and the most open files, until the clients end."""
    ours, dasks, files = [], [], []
    with connect(address) as peer:
        while not all(client.done() for client in clients):
            for times, question in ((ours, job.status), (dasks, peer.nthreads)):
                start = time.perf_counter()
                question()
                times.append(1000 * (time.perf_counter() - start))
            files.append(scheduler.num_fds())
            time.sleep(0.1)
    for client in clients:
        client.result()
    return [*(f"{np.median(times):.0f} / {max(times):.0f}" for times in (ours, dasks)), max(files)]


def measure(folder: Path, address: str, scheduler: psutil.Process, options: argparse.Namespace):
    first = xrfmap.Client(address).submit(cube(0), STEPS, folder / "first.zarr")
    first.wait()
    with ProcessPoolExecutor(options.clients, multiprocessing.get_context("spawn")) as pool:
        for round_ in range(options.rounds):
            numbers = range(round_ * options.jobs, (round_ + 1) * options.jobs)
            shares = [numbers[start :: options.clients] for start in range(options.clients)]
            start = time.perf_counter()
            clients = [pool.submit(submit_and_wait, address, folder, share) for share in shares]
            answers = watch(address, first, scheduler, clients)
            seconds = f"{time.perf_counter() - start:.0f}"
            right = sum(is_right(folder, number) for number in numbers)
            after = (scheduler.num_fds(), f"{scheduler.memory_info().rss / 1e6:.0f}")
            yield (round_ + 1, f"{right} of {len(numbers)}", seconds, *answers, *after)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [sys.executable, "-m", "xrfmap", "serve", "--state-dir", str(folder / "state")]
        command += ["--port", "0", "--dashboard-port", "0"]
        with (
            (folder / "log").open("w") as log,
            psutil.Popen(command, stdout=subprocess.PIPE, stderr=log) as service,
        ):
            try:
                if not service.stdout.readline():
                    sys.exit((folder / "log").read_text())
                address = json.loads((folder / "state/service.json").read_text())["scheduler"]
                rows = list(measure(folder, address, service, options))
            finally:
                service.terminate()
                service.communicate()
    print(processor())
    answers = ("`status`, median / slowest ms", "Dask's `nthreads`, ms")
    scheduler = ("Most open files", "Open files after", "Scheduler MB after")
    print_table(("Round", "Right", "Seconds", *answers, *scheduler), rows)


if __name__ == "__main__":
    main()
