"""xrfmap run"""

import sys
from typing import Any

from xrfmap.cli import options
from xrfmap.errors import InputError


def run(
    workflow: options.WorkflowFile,
    inputs: options.Inputs,
    output: options.Output,
    device: options.Device = "auto",
    block: options.Block = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    overwrite: options.Overwrite = False,
    dataset: options.Dataset = None,
    axes: options.Axes = None,
    shape: options.MapShape = None,
    snake: options.Snake = None,
    detectors: options.Detectors = None,
) -> None:
    """Run a workflow on a map. An interrupted run goes on where it stopped."""
    keys = options.input_keys(dataset, axes, shape, snake, detectors)
    job = {"device": device, "block": block, "workers": workers, "scheduler": scheduler}
    run_jobs(workflow, inputs, output, overwrite=overwrite, **job, **keys)


def run_jobs(steps: Any, inputs: list[str], output: str, **keywords: Any) -> None:
    """Run `steps` on the inputs, with the keywords of `xrfmap.run`."""
    from xrfmap.api.running import run

    if len(inputs) > 1:
        raise InputError("give one input")
    result = run(inputs[0], steps, output, **keywords)
    print(f"Done: {output} holds {', '.join(result)}", file=sys.stderr)
