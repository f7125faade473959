"""A job as the client sends it, and the plan that the service makes of it."""

import getpass
import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from xrfmap.engine.capacity import check_choice
from xrfmap.engine.plan import Plan
from xrfmap.engine.planner import make_plan
from xrfmap.engine.step_files import StepFiles, paths_in
from xrfmap.engine.workflow import Workflow
from xrfmap.errors import InputError
from xrfmap.grid import Shape
from xrfmap.ops import Apply
from xrfmap.service.roots import Roots
from xrfmap.service.serialization import Packer, Unpacker, is_uploadable
from xrfmap.service.uploads import JobFolder
from xrfmap.sources.arrays import is_array, open_array
from xrfmap.sources.opening import scalers_file, split_location


@dataclass(frozen=True)
class Submission:
    """A job, ready to send.

    `request` is JSON, `arrays` are to be uploaded, and `held` is a pickle that the service keeps
    only in memory.
    """

    request: dict[str, Any]
    arrays: list[Any]
    held: bytes | None


def pack_submission(
    source: Any, workflow: Workflow, output: Path, device: str, block: Shape | None
) -> Submission:
    """Pack a job in the submitter's process, from whose working folder relative paths count."""
    check_choice(device)
    if isinstance(source, str | os.PathLike):
        path, dataset = split_location(source)
        source = label = f"{path}::{dataset}" if dataset else str(path)
    elif is_array(source):
        label = f"array of shape {tuple(source.shape)}"
        if not is_uploadable(source):
            open_array(source)
    else:
        raise InputError(f"the input is a {type(source).__name__}; pass a file's path or an array")
    # The originals may be on a laptop, or be edited while the job waits.
    files = workflow.files or StepFiles.read(workflow.steps.values())
    copies = [
        {key: np.frombuffer(content, np.uint8) for key, content in table.items()}
        for table in (files.contents, files.functions)
    ]
    packer = Packer()
    request = {
        "user": _user(),
        "label": label,
        "source": packer.pack(source),
        "workflow": packer.pack(
            (workflow.input, dict(workflow.steps), copies, dict(workflow.expected))
        ),
        "output": str(output),
        "device": device,
        "block": block,
        "tries_a_function": any(
            isinstance(op, Apply) and None in (op.dtype, op.components)
            for op in workflow.steps.values()
        ),
        "held": sorted({getattr(item, "__name__", type(item).__name__) for item in packer.held}),
    }
    try:
        held = cloudpickle.dumps(packer.held) if packer.held else None
    except Exception as error:
        raise InputError(f"the workflow cannot be sent to the service: {error}") from None
    return Submission(request, packer.arrays, held)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return ""


@dataclass(frozen=True)
class PlannedJob:
    plan: Plan
    output: Path
    device: str
    block: Shape | None


def plan_request(
    request: dict[str, Any], held: bytes | None, folder: JobFolder, roots: Roots
) -> PlannedJob:
    """Plan a job in the service, which sees the same files as the workers.

    Raises InputError as `run` does.
    """
    unpacker = Unpacker(folder, _unpickled(request, held))
    source = unpacker.unpack(request["source"])
    settings, steps, copies, expected = unpacker.unpack(request["workflow"])
    files = StepFiles(*({key: one.tobytes() for key, one in table.items()} for table in copies))
    workflow = Workflow(settings, steps, files, expected)
    output = Path(request["output"])
    roots.check_output(output)
    for location in (source, workflow.input.mask):
        if isinstance(location, str | Path):
            roots.check_input(split_location(location)[0])
    if isinstance(source, str) and (scalers := scalers_file(source, workflow.input)):
        roots.check_input(scalers)
    for op in workflow.steps.values():
        for path in paths_in(op).values():
            if path not in files.contents:
                roots.check_named_by_a_step(path)
    plan = make_plan(source, workflow)
    plan.check_apart_from_inputs(output)
    block = request["block"] and tuple(request["block"])
    return PlannedJob(plan, output, request["device"], block)


def _unpickled(request: dict[str, Any], held: bytes | None) -> list[Any]:
    if not request["held"]:
        return []
    if held is None:
        raise InputError(
            f"the workflow holds Python objects ({', '.join(request['held'])}) that the service "
            "kept only in memory, and no longer has. Submit the job again, and its finished "
            'blocks will be kept. A function named as "module:name" outlasts a restart'
        )
    try:
        return pickle.loads(held)
    except Exception as error:
        raise InputError(
            f"the service cannot load the workflow's Python objects: {error}. It needs the same "
            "Python and packages as the submitter"
        ) from None
