"""How many blocks a second one scheduler and one driver can hand out and merge.

    python benchmarks/scheduler.py [--blocks 4000] [--clusters 1x16,8x16,64x2]

The job is the standard one with a single pixel in each block. A worker computes its first block,
and returns those partial results for every other, so that few cores can keep a scheduler busy.
Real workers would be on other machines, so the figures are the CPU time of the scheduler's and of
the driver's process alone. In the service the two share a process, and so one core.
"""

import argparse
import asyncio
import contextlib
import logging
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import dask.config
import distributed
import psutil
from measuring import most_resident, print_table, processor
from scale import service
from workload import CHANNELS, COUNTS, standard_steps

from xrfmap.api.simulation import simulate
from xrfmap.engine import dispatch
from xrfmap.engine.cluster import LOOPBACK, WORKER_CONFIG, connected
from xrfmap.engine.driver import drive
from xrfmap.engine.own_service import discovered
from xrfmap.engine.planner import make_plan
from xrfmap.engine.task import Assignment, BlockReport
from xrfmap.engine.tls import secured
from xrfmap.engine.workflow import as_workflow
from xrfmap.grid import ceil_div
from xrfmap.physics.blas import one_blas_thread

COLUMNS = 100


def repeat_first_block() -> None:
    run_block, reports = dispatch.run_block, []

    def repeated(assignment: Assignment, block: int, parts: dict) -> BlockReport:
        # Only a few blocks add to the display ranges, and the first does.
        if block == 0:
            return run_block(assignment, block, parts)
        if not reports:
            reports.append(run_block(assignment, 1, parts))
        assignment.checkpoint.mark(0, block, reports[0].partials)
        return replace(reports[0], block=block)

    dispatch.run_block = repeated


def run_workers(address: str, count: int, threads: int) -> None:
    async def stay() -> None:
        keys = {"host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0", "memory_limit": 0}
        keys |= {"protocol": "tls", "security": discovered(*secured(address))[1]}
        workers = [
            await distributed.Worker(address, nthreads=threads, **keys) for _ in range(count)
        ]
        await workers[0].finished()

    repeat_first_block()
    logging.disable(logging.WARNING)
    with dask.config.set(WORKER_CONFIG), one_blas_thread():
        asyncio.run(stay())


@contextlib.contextmanager
def joined(address: str, count: int, threads: int) -> Iterator[None]:
    """Workers with connections of their own, in a process for each spare core."""
    hosts = min(max(psutil.cpu_count() - 2, 1), count)
    shares = [len(range(first, count, hosts)) for first in range(hosts)]
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=run_workers, args=(address, n, threads)) for n in shares]
    try:
        for process in processes:
            process.start()
        yield
    finally:
        for process in processes:
            process.kill()
            process.join()


def graphs_received(dask_scheduler: distributed.Scheduler) -> int:
    class Counter(distributed.SchedulerPlugin):
        graphs = 0

        def update_graph(self, scheduler: distributed.Scheduler, **_: object) -> None:
            self.graphs += 1

    if "graphs" not in dask_scheduler.plugins:
        dask_scheduler.add_plugin(Counter(), name="graphs")
    return dask_scheduler.plugins["graphs"].graphs


def measure(scan: Path, folder: Path, workers: int, threads: int) -> tuple:
    folder.mkdir()
    with (
        service("scheduler", folder) as address,
        joined(address(), workers, threads),
        connected(address(), "cpu") as (client, _),
    ):
        client.wait_for_workers(workers)

        def run(store: str, **input: object) -> int:
            plan = make_plan(scan, as_workflow(standard_steps()).with_input(**input))
            with connected(client, "cpu") as (_, capacity):
                drive(plan, folder / store, client, capacity, block=(1, 1))
            return plan.scan.field.map_shape[0] * plan.scan.field.map_shape[1]

        def readings() -> list[float]:
            spent = client.run_on_scheduler(time.process_time), time.process_time()
            return [*spent, time.perf_counter(), client.run_on_scheduler(graphs_received)]

        run("warm.zarr", region={"y": [0, 1]})
        before = readings()
        blocks = run("timed.zarr")
        scheduler, driver, wall, graphs = (b - a for a, b in zip(before, readings(), strict=True))
        peak = most_resident(psutil.Process(client.run_on_scheduler(lambda: psutil.Process().pid)))
    return (
        f"{workers} x {threads}",
        f"{blocks / graphs:.1f}",
        f"{1e3 * scheduler / blocks:.2f}",
        f"{1e3 * driver / blocks:.2f}",
        f"{blocks / (scheduler + driver):,.0f}",
        f"{blocks / wall:,.0f}",
        f"{peak / 1e6:.0f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=4000)
    parser.add_argument("--clusters", default="1x16,8x16,64x2", help="workers x their threads")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scan = Path(name) / "scan.h5"
        simulate(scan, (ceil_div(options.blocks, COLUMNS), COLUMNS), CHANNELS, COUNTS)
        rows = [
            measure(scan, Path(name) / cluster, *map(int, cluster.split("x")))
            for cluster in options.clusters.split(",")
        ]
    print(f"{processor()}; {options.blocks:,} blocks\n")
    header = ("Workers x threads", "Blocks a graph", "Scheduler ms a block", "Driver ms a block")
    print_table((*header, "Blocks/s on one core", "Blocks/s here", "Scheduler MB"), rows)


if __name__ == "__main__":
    main()
