"""One pass as the workers receive it, with the sources that it reads."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xrfmap.engine.delivery import Delivery
from xrfmap.engine.plan import Pass, Plan, Step
from xrfmap.engine.sampling import sample_spectra
from xrfmap.engine.tiling import Tiling
from xrfmap.io.arrays import ArraySource
from xrfmap.io.source import Source
from xrfmap.kernels.device import CPU, Device
from xrfmap.ops.base import Arrays

# Keys of `Work.sources`: what a source is for, and a name.
Role = tuple[str, str]
DATA: Role = ("data", "")
MASK: Role = ("mask", "")

# For each step, its partial results. The engine's own pixel counts stand under TALLY, and the
# pixels of each map that set its display range under SWATCHES. No step can have these names.
Partials = dict[str, Arrays]
TALLY, SWATCHES = "", "/"


@dataclass(frozen=True)
class Work:
    """Everything that the blocks of a pass have in common.

    While there is a `preparation`, the steps that need a sample must come from `ready`.
    """

    pass_: Pass
    tiling: Tiling
    device: Device
    sources: Mapping[Role, Source]
    preparation: Delivery[dict[str, Step]] | None = None

    def parts_in_memory(self, block: int) -> dict[Role, Any]:
        """What a block reads of the arrays that the caller holds."""
        window = self.pass_.reads(self.tiling.blocks[block])
        return {role: source.part(window) for role, source in self.in_memory().items()}

    def without_arrays(self) -> "Work":
        emptied = {role: source.holding(None) for role, source in self.in_memory().items()}
        return replace(self, sources={**self.sources, **emptied})

    def with_parts(self, block: int, parts: Mapping[Role, np.ndarray]) -> "Work":
        if not parts:
            return self
        window = self.pass_.reads(self.tiling.blocks[block])
        filled = {
            role: source.holding(parts[role], (window.y0, window.x0))
            for role, source in self.in_memory().items()
        }
        return replace(self, sources={**self.sources, **filled})

    def in_memory(self) -> dict[Role, ArraySource]:
        return {r: source for r, source in self.sources.items() if isinstance(source, ArraySource)}

    def masks_of(self, step: Step) -> list[Source]:
        roles = (MASK, ("mask", step.mask))
        return [source for role, source in self.sources.items() if role in roles]

    def samples(self) -> dict[str, np.ndarray]:
        """For each step that asks for one, a sample of its input's spectra."""
        return {
            step.name: sample_spectra(self.sources[DATA], self.masks_of(step), step.stage.channels)
            for step in self.pass_.steps
            if step.stage.sampled
        }

    def prepared(
        self, statistics: Mapping[str, Arrays], samples: Mapping[str, np.ndarray]
    ) -> "Work":
        """This work with each stage told what it needs to know of the whole map."""
        return self._with_steps(_prepared(self.pass_.steps, statistics, samples))

    def _with_steps(self, changed: Mapping[str, Step]) -> "Work":
        steps = tuple(changed.get(step.name, step) for step in self.pass_.steps)
        return replace(self, pass_=replace(self.pass_, steps=steps))

    def preparing(self, statistics: Mapping[str, Arrays]) -> "Work":
        """As `prepared`, but where a GPU would idle meanwhile, samples are taken as it starts."""
        if not self._would_idle():
            return self.prepared(statistics, self.samples())
        early = _prepared((s for s in self.pass_.steps if not s.stage.sampled), statistics, {})
        late = Delivery(functools.partial(self._sampled_steps, dict(statistics)))
        return replace(self._with_steps(early), preparation=late)

    def _would_idle(self) -> bool:
        sampled = any(step.stage.sampled for step in self.pass_.steps)
        return sampled and self.tiling.route != "host" and not self.in_memory()

    def _sampled_steps(self, statistics: Mapping[str, Arrays]) -> dict[str, Step]:
        sampled = (step for step in self.pass_.steps if step.stage.sampled)
        return _prepared(sampled, statistics, self.samples())

    def open_ahead(self) -> None:
        """On a worker, use the time in which the first blocks are on their way to it."""
        if (placement := self.sources[DATA].placement) and self.tiling.route != "host":
            threading.Thread(target=placement.arrays[0].open_ahead, daemon=True).start()

    def ready(self) -> "Work":
        if self.preparation is None:
            return self
        return replace(self._with_steps(self.preparation.get()), preparation=None)

    def steps_as_they_get_ready(self) -> Iterator[Step]:
        yield from (step for step in self.pass_.steps if not step.stage.sampled)
        yield from (step for step in self.ready().pass_.steps if step.stage.sampled)

    def merged(self, first: Partials, second: Partials) -> Partials:
        if not first:
            return second
        stages = {step.name: step.stage for step in self.ready().pass_.steps}
        merged = first | second
        for name in first.keys() & second.keys():
            if name == TALLY:
                merged[name] = {key: first[name][key] + second[name][key] for key in first[name]}
            elif name == SWATCHES:
                merged[name] = {
                    step: np.hstack([values, second[name][step]])
                    for step, values in first[name].items()
                }
            else:
                merged[name] = stages[name].merge(first[name], second[name])
        return merged


@dataclass(frozen=True)
class _Survey:
    step: Step
    statistics: Mapping[str, Arrays]
    samples: Mapping[str, np.ndarray]

    def statistic(self, name: str) -> Arrays:
        return self.statistics[self.step.statistic_name(name)]

    def sample(self) -> np.ndarray:
        return self.samples[self.step.name]


def _prepared(
    steps: Iterable[Step], statistics: Mapping[str, Arrays], samples: Mapping[str, np.ndarray]
) -> dict[str, Step]:
    return {
        step.name: replace(step, stage=step.stage.prepare(_Survey(step, statistics, samples)))
        for step in steps
    }


def gather_work(
    plan: Plan, pass_: Pass, tiling: Tiling, device: Device, output: Callable[[str, str], Source]
) -> Work:
    """Collect a pass's sources. `output(step, array)` gives those that earlier passes made."""
    sources = {DATA: output(pass_.input, "data") if pass_.input else plan.scan.source}
    # On the other routes whole spectra move faster than parts of them.
    if pass_.channels and tiling.route == "host":
        sources[DATA] = sources[DATA].narrowed(pass_.channels)
    if pass_.input is None and plan.scan.mask is not None:
        sources[MASK] = plan.scan.mask
    for step in pass_.steps:
        if step.mask:
            sources["mask", step.mask] = output(step.mask, "data")
        for name in step.stage.scalers:
            sources["scaler", name] = plan.scalers[name]
        for name in step.stage.beside:
            sources["beside", name] = output(str(pass_.input), name)
    return Work(pass_, tiling, CPU if pass_.on_host else device, sources)
