"""The standard job on the CPU from the same counts in different chunks, and reading alone.

    python benchmarks/layouts.py FOLDER [--rows 512]

The maps are written into FOLDER and kept for the next run. CPU time, that of all this process's
threads, is the figure to trust on a machine that others use.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask.system
import deflate
import h5py
import numpy as np
from measuring import print_table, processor
from workload import CHANNELS, COLUMNS, DATASET, ROWS, standard_map, standard_steps, time_job

import xrfmap
from xrfmap.boxes import chunks_in, whole
from xrfmap.engine.cluster import connected
from xrfmap.grid import Grid, Window
from xrfmap.sources.base import Source
from xrfmap.sources.opening import open_source

MAPS_DATASET = "/MAPS/Spectra/mca_arr"
PIXELS_A_READ = 512


def automatic_chunks() -> tuple[int, ...]:
    """What h5py chooses for the whole standard map, however few of its rows are used."""
    with h5py.File("probe", "w", driver="core", backing_store=False) as file:
        return file.create_dataset("map", (ROWS, COLUMNS, CHANNELS), "u4", chunks=True).chunks


def rechunked(scan: Path, path: Path, name: str, chunks: tuple[int, ...]) -> Path:
    """`chunks` is in (y, x, channel) order; MAPS's dataset is stored with its channels first."""
    if path.exists():
        return path
    order = (2, 0, 1) if name == MAPS_DATASET else (0, 1, 2)
    stored = tuple(chunks[axis] for axis in order)
    unfinished = path.with_suffix(".partial")
    with h5py.File(scan) as source, h5py.File(unfinished, "w") as target:
        spectra = source[DATASET]
        shape = tuple(spectra.shape[axis] for axis in order)
        dataset = target.create_dataset(name, shape, "u4", chunks=stored, compression="gzip")
        for y in range(0, len(spectra), chunks[0]):
            band = spectra[y : y + chunks[0]].transpose(order)
            for box in chunks_in(whole(band.shape), stored):
                corner = [
                    part.start + y * (axis == 0) for part, axis in zip(box, order, strict=True)
                ]
                dataset.id.write_direct_chunk(corner, deflate.zlib_compress(band[box].tobytes(), 4))
    return unfinished.replace(path)


def timed(action: Callable[[], object], repeats: int) -> np.ndarray:
    """Median seconds by the clock and of CPU time, after one run to warm up."""
    times = []
    for _ in range(1 + repeats):
        start = np.array([time.perf_counter(), time.process_time()])
        action()
        times.append(np.array([time.perf_counter(), time.process_time()]) - start)
    return np.median(times[1:], axis=0)


def read_everything(scan: Path) -> None:
    read_source(open_source(scan))


def read_source(source: Source) -> None:
    rows, columns = source.chunks
    tile = (rows, max(PIXELS_A_READ // (rows * columns), 1) * columns)
    windows = list(Grid(Window.covering(source.field.map_shape), tile))
    threads = dask.system.CPU_COUNT

    def read(thread: int) -> None:
        out = np.empty(source.buffer_shape(windows[0]), source.field.dtype)
        for window in windows[thread::threads]:
            source.read(window, out)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))


def read_with_h5py(scan: Path, name: str, rows: int) -> None:
    with h5py.File(scan) as file:
        file[name][(slice(None), slice(rows)) if name == MAPS_DATASET else slice(rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    folder, rows, automatic = arguments.folder, arguments.rows, automatic_chunks()
    if rows % automatic[0]:
        parser.error(f"--rows must be a multiple of {automatic[0]}")
    by_rows = standard_map(folder, "gzip", rows)
    cases = {f"Rows (1, 64, {CHANNELS})": (by_rows, DATASET)}
    for label, stem, name, chunks in (
        (f"h5py's automatic {automatic}", "automatic", DATASET, automatic),
        (f"MAPS, one a pixel ({CHANNELS}, 1, 1)", "maps", MAPS_DATASET, (1, 1, CHANNELS)),
    ):
        cases[label] = (rechunked(by_rows, folder / f"{stem}-{rows}.h5", name, chunks), name)
    spectra, row_gigabytes = rows * COLUMNS, COLUMNS * CHANNELS * 4 / 1e9
    table, first = [], None
    with connected(device="cpu") as (client, capacity):
        print(f"{processor()}; {capacity}; {rows} x {COLUMNS} x {CHANNELS}", flush=True)
        for label, (scan, name) in cases.items():
            job = partial(time_job, scan, standard_steps(), client, "cpu")
            clock, cpu = timed(job, arguments.repeats)
            counts = xrfmap.open(scan.with_suffix(".zarr"))["counts"].values
            first = first or (clock, cpu, counts)
            np.testing.assert_array_equal(counts, first[2])
            ours = timed(partial(read_everything, scan), arguments.repeats)[1]
            peer = timed(partial(read_with_h5py, scan, name, automatic[0]), 1)[1]
            table.append(
                (
                    label,
                    f"{spectra / clock:,.0f} ({first[0] / clock:.2f})",
                    f"{spectra / cpu:,.0f} ({first[1] / cpu:.2f})",
                    f"{rows * row_gigabytes / ours:.2f}",
                    f"{automatic[0] * row_gigabytes / peer:.2f}",
                )
            )
    header = ("Job, spectra/s", "Job, spectra/CPU s", "Reading, GB/CPU s", "h5py, GB/CPU s")
    print_table(("gzip chunks", *header), table)


if __name__ == "__main__":
    main()
