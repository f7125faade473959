"""The standard job in several checkouts of xrfmap, which take turns on one machine.

    git worktree add ../before main
    python benchmarks/paired.py FOLDER ../before . [--device gpu]

Each checkout has a process and a warm cluster of its own. Times are medians, and ratios are to the
first checkout. A trick must gain a tenth here in order to stay.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
from pathlib import Path

from measuring import print_table, processor
from workload import ROWS, standard_map

TIMER = """
import os, sys
from pathlib import Path
from workload import standard_steps, time_job
from xrfmap.engine.cluster import connected

device = sys.argv[1]
with connected(device=device) as (client, _):
    for line in sys.stdin:
        job = (Path(line.strip()), standard_steps("weighted"), client, device)
        print(time_job(*job, name=str(os.getpid()))[0], flush=True)
"""


def start(checkout: Path, device: str) -> subprocess.Popen:
    folders = [checkout.absolute(), checkout.absolute() / "benchmarks", os.getenv("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-P", "-c", TIMER, device], env=environment, **pipes)


def seconds(timers: list[subprocess.Popen], scan: Path) -> list[float]:
    """Run the job in all of `timers` at once."""
    for timer in timers:
        print(scan, file=timer.stdin, flush=True)
    return [float(timer.stdout.readline()) for timer in timers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("checkouts", type=Path, nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--turns", type=int, default=21)
    arguments = parser.parse_args()
    table = []
    with contextlib.ExitStack() as stack:
        timers = [stack.enter_context(start(c, arguments.device)) for c in arguments.checkouts]
        for storage in ("gzip", "contiguous"):
            scan = standard_map(arguments.folder.absolute(), storage, arguments.rows)
            seconds(timers, scan)
            turns = [[seconds([t], scan)[0] for t in timers] for _ in range(arguments.turns)]
            medians = [statistics.median(times) for times in zip(*turns, strict=True)]
            table.append((storage, *(f"{m:.3f} ({m / medians[0]:.2f})" for m in medians)))
            print(*table[-1], file=sys.stderr, flush=True)
    print(f"{processor()}; {arguments.device}")
    print_table(("File", *map(str, arguments.checkouts)), table)


if __name__ == "__main__":
    main()
