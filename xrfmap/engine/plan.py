"""Binding a workflow's steps to a scan, and ordering them into passes."""

import graphlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from xrfmap.engine.carried import Carried, Rows, for_scalers
from xrfmap.engine.job_input import JobInput, open_input, working_dtype
from xrfmap.engine.sampling import CubeSampler
from xrfmap.engine.windows import read_scaler
from xrfmap.engine.workflow import Workflow
from xrfmap.errors import InputError, unknown
from xrfmap.fields import CUBE, IMAGE, Field
from xrfmap.grid import Shape, Window
from xrfmap.ops import Apply, Bin
from xrfmap.ops.base import ROW, Op, Resampler, Stage
from xrfmap.ops.pyramid import HalfSize
from xrfmap.sources.base import Source
from xrfmap.store.record import FORMAT_VERSION, open_group, read_record
from xrfmap.store.writer import as_json
from xrfmap.version import __version__


@dataclass(frozen=True)
class Step:
    """A stage and its place in the job.

    Besides the workflow's own steps there are the statistics that they need, which are not
    `stored`, and the levels of their pyramids, named `step/1`, `step/2` and so on.

    `pixel_grid` names the last step on the way from the scan that moved pixels, if any.
    `turn` is the number of passes that must come first.
    """

    name: str
    stage: Stage
    input: str | None
    mask: str | None
    pixel_grid: str | None
    turn: int
    stored: bool = True

    def statistic_name(self, name: str) -> str:
        return f"{self.name}/_{name}"

    def scaler_role(self, name: str) -> tuple[str, str]:
        """The key of one of the stage's scalers in `Plan.scalers`."""
        return (
            f"scaler after {self.input}" if self.stage.sampled and self.input else "scaler",
            name,
        )


@dataclass(frozen=True)
class Pass:
    """Steps that share one read. `field` is their input as they receive it.

    Any `first_levels` of their pyramids are made from each block's maps before these are written.
    """

    number: int
    input: str | None
    field: Field
    steps: tuple[Step, ...]
    first_levels: tuple[Step, ...] = ()

    @property
    def steps_and_levels(self) -> tuple[Step, ...]:
        return (*self.steps, *self.first_levels)

    @property
    def resampler(self) -> Resampler | None:
        stage = self.steps[0].stage
        return stage if isinstance(stage, Resampler) else None

    @property
    def on_host(self) -> bool:
        return self.steps[0].stage.on_host

    @property
    def map_shape(self) -> Shape:
        """Of the grid that blocks are cut on."""
        return (self.resampler.outputs["data"] if self.resampler else self.field).map_shape

    @property
    def halo(self) -> Shape:
        return (max(s.stage.halo[0] for s in self.steps), max(s.stage.halo[1] for s in self.steps))

    @property
    def channels(self) -> tuple[int, int] | None:
        """The range that these steps look at; None is all."""
        ranges = [step.stage.channels for step in self.steps if step.stage.channels]
        if len(ranges) < len(self.steps):
            return None
        return (min(lo for lo, _ in ranges), max(hi for _, hi in ranges))

    def reads(self, core: Window) -> Window:
        """The input pixels that these steps need for `core`."""
        if self.resampler:
            return self.resampler.reads(core)
        return core.grown(self.halo, self.map_shape)

    @property
    def label(self) -> str:
        """The workflow's steps that this pass works for."""
        return "+".join(dict.fromkeys(step.name.partition("/")[0] for step in self.steps))


@dataclass(frozen=True)
class Plan:
    """A job that has passed every check that needs neither a cluster nor the output.

    `samplers` has, for each step whose output is a cube, that of the scan which it comes from.
    """

    workflow: Workflow
    scan: JobInput
    scalers: Mapping[tuple[str, str], Source]
    samplers: Mapping[str | None, CubeSampler | None]
    steps: Mapping[str, Step]
    passes: tuple[Pass, ...]

    @property
    def warnings(self) -> list[str]:
        """What is known to be amiss before the job runs."""
        of_scalers = (note for scaler in self.scalers.values() for note in scaler.warnings)
        notes = list(dict.fromkeys([*self.scan.warnings, *of_scalers]))
        for name in self.workflow.steps:
            notes += [f"step {name!r}: {note}" for note in self.steps[name].stage.warnings]
        return notes

    @cached_property
    def record(self) -> dict[str, Any]:
        """What the store says about this job until it is finished."""
        resolved = {name: self.steps[name].stage.resolved for name in self.workflow.steps}
        return as_json(
            {
                "format": FORMAT_VERSION,
                "version": __version__,
                "complete": False,
                "source": self.scan.whole_source.identity,
                "mask": self.scan.whole_mask and self.scan.whole_mask.identity,
                "workflow": self.workflow.describe(),
                "resolved": {name: values for name, values in resolved.items() if values},
            }
        )

    def lower_levels(self, name: str) -> int:
        """How many levels the pyramid of a step has below its `data`."""
        level = 0
        while f"{name}/{level + 1}" in self.steps:
            level += 1
        return level

    def check_apart_from_inputs(self, output: Path) -> None:
        named = [v for op in self.workflow.steps.values() for _, v in op if isinstance(v, Path)]
        for file in (*self.scan.files, *named):
            # Path.resolve raises on a loop of links, which is reported where the path is used.
            ours, theirs = (Path(os.path.realpath(path)) for path in (output, file))
            if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
                raise InputError(f"the output {output} overlaps the input {file}")


def make_plan(location: Any, workflow: Workflow, *, pyramids: bool = True) -> Plan:
    """Open the input and check each step against it."""
    binder = _Binder(open_input(location, workflow.input))
    for name in _in_order(workflow.steps):
        try:
            binder.add(name, workflow.steps[name])
        except InputError as error:
            raise InputError(f"step {name!r}: {error}") from None
        if pyramids:
            binder.add_pyramid(name)
    groups: dict[tuple, list[Step]] = {}
    for step in sorted(binder.steps.values(), key=lambda step: step.turn):
        alone = step.name if isinstance(step.stage, Resampler) else None
        groups.setdefault((step.turn, step.input, step.stage.on_host, alone), []).append(step)
    passes: list[Pass] = []
    made_earlier: set[str] = set()
    for steps in groups.values():
        if steps[0].name not in made_earlier:
            pass_ = Pass(len(passes), steps[0].input, binder.field_of(steps[0].input), tuple(steps))
            levels = binder.first_levels(steps) if _takes_even_blocks(pass_, binder.scan) else ()
            made_earlier.update(level.name for level in levels)
            passes.append(replace(pass_, first_levels=levels))
    return Plan(workflow, binder.scan, binder.scalers, binder.samplers, binder.steps, tuple(passes))


def _takes_even_blocks(pass_: Pass, scan: JobInput) -> bool:
    """At no cost. Where the least block is large and may be odd, it would grow fourfold."""
    stages = [step.stage for step in pass_.steps]
    sides = zip(scan.source.chunks, scan.field.map_shape, strict=True)
    return (
        pass_.input is None
        and pass_.resampler is None
        and all(stage.shrink == (1, 1) and stage.outputs["data"].dims != CUBE for stage in stages)
        and all(chunk % 2 == 0 or chunk in (1, size) for chunk, size in sides)
    )


def _in_order(steps: Mapping[str, Op]) -> list[str]:
    needs = {name: [n for n in (op.input, op.mask) if n] for name, op in steps.items()}
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise InputError(
            f"steps read each other in a circle: {' -> '.join(error.args[1])}"
        ) from None


@dataclass
class _Binder:
    scan: JobInput
    steps: dict[str, Step] = field(default_factory=dict)
    ops: dict[str, Op] = field(default_factory=dict)
    scalers: dict[tuple[str, str], Source] = field(default_factory=dict)
    samplers: dict[str | None, CubeSampler | None] = field(default_factory=dict)
    # How the scan's pixels were moved to make each grid. Equal moves give the same pixels.
    moves: dict[str | None, tuple] = field(default_factory=lambda: {None: ()})

    def __post_init__(self) -> None:
        self.samplers[None] = self.scan.sampler

    def field_of(self, name: str | None) -> Field:
        if name is None:
            return self.scan.field
        data = self.steps[name].stage.outputs["data"]
        if not data.is_map:
            raise InputError(f"the step {name!r} gives no map, so no other step can read it")
        return replace(data, dtype=working_dtype(replace(data, detectors=())), detectors=())

    def grid_of(self, name: str | None) -> str | None:
        return self.steps[name].pixel_grid if name else None

    def add(self, name: str, op: Op, stored: bool = True) -> None:
        if (earlier := self.ops.get(op.input or "")) and earlier.input is None:
            op = op.including(earlier) or op
        data = self.field_of(op.input)
        if op.mask:
            self._check_mask(op.mask, op.input)
            data = replace(data, gaps=True)
        upstream = _Upstream(data, self._beside(op.input), self, op.input)
        stage = op.bind(upstream)
        self.ops[name], self.samplers[name] = op, upstream.scan
        if isinstance(op, Apply) or stage.outputs["data"].dims != CUBE:
            self.samplers[name] = None
        elif isinstance(op, Bin) and upstream.scan:
            self.samplers[name] = upstream.scan.binned(op.channel)
        if self.samplers[name] and (roles := self.scan.sampler.scaler_roles):
            # A later job that fits this cube can then say what it lacks.
            cube = stage.outputs["data"]
            attrs = {**cube.attrs, "scalers_not_kept": list(roles)}
            stage.outputs = {**stage.outputs, "data": replace(cube, attrs=attrs)}
        grid = self.grid_of(op.input)
        if isinstance(stage, Resampler) or stage.shrink != (1, 1):
            unlinked = op.model_copy(update={"input": None, "mask": None})
            move = unlinked if isinstance(stage, Resampler) else stage.shrink
            grid, self.moves[name] = name, (*self.moves[grid], move)
        step = Step(name, stage, op.input, op.mask, grid, 0, stored)
        for scaler in stage.scalers:
            source = self._carried(scaler, op.input) if stage.sampled else upstream.source(scaler)
            self.scalers[step.scaler_role(scaler)] = source
        needs = [other for other in (op.input, op.mask) if other]
        for key, statistic in stage.statistics.items():
            needs.append(step.statistic_name(key))
            same_pixels = statistic.model_copy(update={"input": op.input, "mask": op.mask})
            self.add(needs[-1], same_pixels, stored=False)
        turn = max((self.steps[other].turn + 1 for other in needs), default=0)
        self.steps[name] = replace(step, turn=turn)

    def _beside(self, name: str | None) -> dict[str, Field]:
        if name is None:
            return {key: source.field for key, source in self.scan.beside.items()}
        return {
            key: value for key, value in self.steps[name].stage.outputs.items() if key != "data"
        }

    def _carried(self, scaler: str, name: str | None) -> Source:
        """A scaler of the scan after the steps up to `name`."""
        if name is None:
            return Rows(self.scan) if scaler == ROW else self.scan.source.scaler(scaler)
        before = self.ops[name].input
        source = self._carried(scaler, before)
        if (op := for_scalers(self.ops[name])) is None:
            return source
        image = replace(self.field_of(before).image(np.float64), gaps=True)
        return Carried(source, op.bind(_Upstream(image, {}, self, before)), name)

    def _check_mask(self, mask: str, masked: str | None) -> None:
        if self.field_of(mask).dims != IMAGE:
            raise InputError(f"mask: the step {mask!r} must give one (y, x) image")
        if self.moves[self.grid_of(mask)] != self.moves[self.grid_of(masked)]:
            moved = self.grid_of(mask) or self.grid_of(masked)
            raise InputError(
                f"mask: {mask!r} and this step's input lie on different pixels, "
                f"because the step {moved!r} moves those of one"
            )

    def add_pyramid(self, name: str) -> None:
        above, level = self.steps[name], 1
        while above.stage.outputs["data"].needs_lower_level:
            lower = f"{name}/{level}"
            stage = HalfSize(above.stage.outputs["data"])
            above = self.steps[lower] = Step(lower, stage, above.name, None, lower, above.turn + 1)
            level += 1

    def first_levels(self, steps: list[Step]) -> tuple[Step, ...]:
        names = (f"{step.name}/1" for step in steps)
        return tuple(self.steps[name] for name in names if name in self.steps)


@dataclass(frozen=True)
class _Upstream:
    field: Field
    beside: Mapping[str, Field]
    binder: _Binder
    input: str | None

    @property
    def scan(self) -> CubeSampler | None:
        return self.binder.samplers[self.input]

    @property
    def is_scan(self) -> bool:
        return self.input is None

    def source(self, name: str) -> Source:
        if (moved := self.binder.grid_of(self.input)) is not None:
            raise InputError(
                f"{name!r} belongs to the scan's own pixels, which the step {moved!r} "
                "has moved; put this step before that one"
            )
        if ("scaler", name) not in self.binder.scalers:
            self.binder.scalers["scaler", name] = self.binder.scan.source.scaler(name)
        return self.binder.scalers["scaler", name]

    def scaler(self, name: str) -> Field:
        return self.source(name).field

    def scaler_values(self, name: str) -> np.ndarray:
        return read_scaler(self.source(name), Window.covering(self.field.map_shape))

    def typical(self, name: str) -> float:
        rows = self.binder.scan.sampler.scaler_rows(name)
        return float(np.median(known)) if len(known := rows[np.isfinite(rows)]) else np.nan

    def result(self, store: Path, step: str) -> Any:
        steps = read_record(store)["workflow"]["steps"]
        if step not in steps:
            raise InputError(f"{store}: {unknown('step', step, steps)}")
        return open_group(store, step)
