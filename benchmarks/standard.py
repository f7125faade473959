"""The standard job, file to zarr, beside PyXRF on the same cores.

    python benchmarks/standard.py FOLDER [--devices gpu,cpu]

The maps are simulated into FOLDER (10 GB) and kept for the next run. The peer needs
`pip install --no-deps pyxrf progress`.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import dask.system
import distributed
import numpy as np
from measuring import median_seconds, peak_memory, print_table, processor
from repeated_maps import AUTOMATIC, GZIP
from workload import (
    CHANNELS,
    COLUMNS,
    ROWS,
    pyxrf_rate,
    standard_map,
    standard_steps,
    time_job,
    time_jobs,
)

from xrfmap.api.simulation import model_path
from xrfmap.engine.cluster import connected

SHUFFLED = replace(GZIP, name="shuffle and gzip", shuffle=True)
READ_BUFFER_MEGABYTES = (16, 1)
# `nnls` and `weighted` differ by far less than one run does from the next.
REPEATS = {"close": 200, "gpu": 21, "cpu": 3}


def read_rate(scan: Path, buffer_bytes: int, pinned: bool) -> float:
    """Bytes a second at which all cores copy the file out of the page cache, and do no more."""
    threads, size = dask.system.CPU_COUNT, scan.stat().st_size
    if pinned:
        from cupyx import empty_pinned as empty
    else:
        empty = np.empty
    buffers = [empty(buffer_bytes, np.uint8) for _ in range(threads)]
    with scan.open("rb") as file, ThreadPoolExecutor(threads) as pool:

        def read(thread: int) -> None:
            for offset in range(thread * buffer_bytes, size, threads * buffer_bytes):
                os.preadv(file.fileno(), [buffers[thread]], offset)

        return size / median_seconds(lambda: list(pool.map(read, range(threads))), repeats=5)


def bus_rate() -> float:
    """Bytes a second from pinned memory to the card."""
    import cupy
    from cupyx import empty_pinned

    source, target = empty_pinned(2**30, np.uint8), cupy.empty(2**30, np.uint8)

    def copy() -> None:
        target.set(source)
        cupy.cuda.runtime.deviceSynchronize()

    return source.size / median_seconds(copy, repeats=5)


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


def against_nnls(scan: Path, method: str, client: distributed.Client, repeats: int) -> dict:
    """The seconds of both on the GPU, where they take turns."""
    jobs = {name: standard_steps(name) for name in ("nnls", method)}
    timed = time_jobs(scan, jobs, client, "gpu", repeats)
    share = np.median(timed["nnls"]) / np.median(timed[method])
    wins = np.less(timed[method], timed["nnls"]).sum()
    print(f"{scan.name}: `{method}` has {share:.3f} of the rate of `nnls`", end=", ")
    print(f"and won {wins} of {repeats} turns", flush=True)
    return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--devices", default="cpu")
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--repeats", type=int, default=REPEATS["close"], help="of `weighted`")
    arguments = parser.parse_args()
    folder, rows, devices = arguments.folder, arguments.rows, arguments.devices.split(",")
    scans = {storage: standard_map(folder, storage, rows) for storage in ("contiguous", "gzip")}
    others = {s.name: s.write(folder, rows) for s in (SHUFFLED, AUTOMATIC) if "gpu" in devices}
    table, size = [], rows * COLUMNS * CHANNELS * 4

    def note(program: str, device: str, file: str, times: list[float]) -> None:
        rate = rows * COLUMNS / np.median(times)
        seconds = f"{np.median(times):.4f}"
        seconds += f" ({min(times):.3f}-{max(times):.3f})" * (len(times) > 1)
        table.append((program, device, file, seconds, f"{rate:,.0f}", f"{rate / peer:.0f}"))
        print(*table[-1], file=sys.stderr, flush=True)

    peer, peer_maps = pyxrf_rate(scans["contiguous"], folder)
    note("PyXRF, fit alone", "cpu", "chunked float32", [rows * COLUMNS / peer])
    for megabytes in READ_BUFFER_MEGABYTES:
        rate = read_rate(scans["contiguous"], megabytes * 2**20, "gpu" in devices)
        note(f"Reading alone, {megabytes} MB at a time", "cpu", "contiguous", [size / rate])
    if "gpu" in devices:
        note("Copying to the card alone", "gpu", "contiguous", [size / bus_rate()])
    for device in devices:
        on_gpu, nnls = device == "gpu", {"nnls": standard_steps("nnls")}
        with connected(device=device) as (client, capacity):
            print(f"{processor()}; {capacity}", flush=True)
            for file, scan in (scans | others if on_gpu else scans).items():
                if on_gpu and file in scans:
                    timed = against_nnls(scan, "weighted", client, arguments.repeats)
                    slower = against_nnls(scan, "poisson", client, REPEATS["gpu"])
                    timed["poisson"] = slower["poisson"]
                else:
                    timed = time_jobs(scan, nnls, client, device, REPEATS[device])
                for method, times in timed.items():
                    note(f"xrfmap `{method}`", device, file, times)
            for scan in scans.values():
                ours = time_job(scan, nnls["nnls"], client, device)[1]["elements"]
                error = np.abs(ours[:, : peer_maps.shape[1]].values - peer_maps).max()
                share = error / peer_maps.max()
                print(f"{scan.name}: PyXRF's maps differ by {share:.1e} at most", flush=True)
    print_table(("Program", "Device", "File", "Seconds", "Spectra/s", "Times PyXRF"), table)
    print()
    cold = {device: cold_run(scans["gzip"], device) for device in devices}
    print_table(
        ("Device", "Seconds from a cold start, gzip", "Peak resident GB"),
        [
            (device, f"{seconds:.1f}", f"{peak / 1e9:.2f}")
            for device, (peak, seconds) in cold.items()
        ],
    )


if __name__ == "__main__":
    main()
