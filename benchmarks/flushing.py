"""What flushing a store to the disk costs: the standard job on the CPU, with and without fsync.

    python benchmarks/flushing.py FOLDER [--rows 512]

It also times `verify`, which is what a job does that finds its store finished.
"""

import argparse
import contextlib
import os
from pathlib import Path
from statistics import median
from unittest import mock

from measuring import median_seconds, print_table, processor
from workload import ROWS, standard_map, standard_steps, time_job

import xrfmap
from xrfmap.engine.cluster import connected

TURNS = 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=ROWS)
    arguments = parser.parse_args()
    steps, table = standard_steps("weighted"), []
    with connected(device="cpu") as (client, _):
        for rows in (1, arguments.rows):
            scan = standard_map(arguments.folder, "gzip", rows)
            times: dict[bool, list[float]] = {False: [], True: []}
            for _ in range(1 + TURNS):
                for flush, seconds in times.items():
                    os.sync()
                    with contextlib.nullcontext() if flush else mock.patch("os.fsync"):
                        taken, result = time_job(scan, steps, client, "cpu")
                    seconds.append(taken)
            size = sum(file.stat().st_size for file in result.path.rglob("*"))
            check = median_seconds(lambda store=result.path: xrfmap.verify(store), repeats=TURNS)
            medians = [*(median(seconds[1:]) for seconds in times.values()), check]
            table.append((str(rows), f"{size / 1e6:.1f}", *(f"{each:.3f}" for each in medians)))
    print(processor())
    print_table(("Rows", "Store, MB", "Seconds without", "With flushing", "verify"), table)


if __name__ == "__main__":
    main()
