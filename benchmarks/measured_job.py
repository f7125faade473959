"""One job in a process of its own, for scale.py. It imports no more than `xrfmap run` does.

The argument and the last line of the output are JSON.
"""

import json
import os
import sys
import time
from typing import Any

import psutil
from measuring import most_resident

import xrfmap
from xrfmap.engine.cluster import connected
from xrfmap.engine.memory import worker_memory
from xrfmap.engine.planner import make_plan
from xrfmap.engine.tiling import tile_passes
from xrfmap.engine.workflow import as_workflow


def card_bytes() -> int:
    """Runs on the worker. CuPy's pool keeps what is freed, so what it holds now is the peak."""
    import pynvml

    pynvml.nvmlInit()
    for card in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
        for user in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
            if user.pid == os.getpid():
                return user.usedGpuMemory
    raise RuntimeError("NVML does not know this process; in a container, share the host's PIDs")


def measure(
    scan: str, workflow: dict, store: str, device: str, threads: int, scheduler: str, runs: int
) -> dict[str, Any]:
    """Without a `scheduler`, the cluster is that of `xrfmap run --workers THREADS`."""
    job, workers = as_workflow(workflow), None if scheduler else threads if device == "cpu" else 1
    with connected(scheduler, device, workers) as (client, capacity):
        seconds = []
        for _ in range(runs):
            start = time.perf_counter()
            xrfmap.run(
                scan, job, store, client=client, device=device, overwrite=True, progress=False
            )
            seconds.append(time.perf_counter() - start)
        (worker,) = client.run(os.getpid).values()
        pids = {"worker": worker, "scheduler": client.run_on_scheduler(os.getpid), "driver": None}
        found = {role: most_resident(psutil.Process(pid)) for role, pid in pids.items()}
        if device == "gpu":
            (found["card"],) = client.run(card_bytes).values()
    plan = make_plan(scan, job)
    estimate = worker_memory(plan, tile_passes(plan, capacity), capacity)
    return found | {
        "seconds": seconds,
        "estimates": {"worker": estimate.host, "card": estimate.gpu},
    }


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
