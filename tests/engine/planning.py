"""What a job would do, from `xrfmap plan` or for a cluster that is only described."""

import contextlib
import dataclasses
import io
import json
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import h5py
from dask.utils import parse_bytes

from xrfmap.cli import main
from xrfmap.engine.capacity import Capacity
from xrfmap.engine.memory import worker_memory
from xrfmap.engine.planner import make_plan
from xrfmap.engine.tiling import tile_passes
from xrfmap.engine.workflow import as_workflow
from xrfmap.kernels.device import CPU, GPU

MB, GB = 2**20, 2**30
COUNTS = {"counts": {"op": "reduce", "stat": "sum", "over": "channel"}}


@contextlib.contextmanager
def empty_scan(shape, dtype="u4", **storage):
    """An HDF5 file whose values were never written, so that any size is quick to make."""
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder, "scan.h5"), "w") as file:
            file.create_dataset("counts", shape, dtype, **storage)
        yield path


def printed_plan(scan, *flags, steps=COUNTS):
    """The first pass and the memory that `xrfmap plan` prints for the CPU."""
    workflow = scan.with_name("workflow.yaml")
    workflow.write_text(json.dumps({"steps": steps}))
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
        contextlib.suppress(SystemExit),
    ):
        main([str(part) for part in ("plan", workflow, scan, "--device", "cpu", *flags)])
    text = output.getvalue()
    found = re.search(r"([\d,]+) blocks? of (\d+)x(\d+) pixels, (\d+)x(\d+) at a time", text)
    assert found, errors.getvalue()
    sizes = [int(number.replace(",", "")) for number in found.groups()]
    memory = parse_bytes(re.search(r"Memory: up to (.*) a worker", text)[1])
    return SimpleNamespace(
        blocks=sizes[0], block=tuple(sizes[1:3]), piece=tuple(sizes[3:]), memory=memory
    )


def plan_for(
    scan,
    device,
    threads=16,
    thread_bytes=4 * GB,
    block=None,
    steps=COUNTS,
    capability=None,
    **input,
):
    """The first pass and the memory for one worker, which this machine need not be like."""
    plan = make_plan(scan, as_workflow(steps).with_input(**input))
    capacity = Capacity(
        {"cpu": CPU, "gpu": GPU}[device], 1, threads, thread_bytes, None, capability
    )
    tilings = tile_passes(plan, capacity, block)
    memory, gpu_memory = dataclasses.astuple(worker_memory(plan, tilings, capacity))
    return SimpleNamespace(
        blocks=len(tilings[0].blocks),
        block=tilings[0].blocks.tile,
        piece=tilings[0].piece,
        route=tilings[0].route,
        memory=memory,
        gpu_memory=gpu_memory,
    )
