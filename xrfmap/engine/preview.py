"""Fit a scan's sum spectrum as its job would, without running the job."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xrfmap.engine.plan import Plan
from xrfmap.engine.planner import make_plan
from xrfmap.engine.sums import summed
from xrfmap.engine.work import prepared_on_scan
from xrfmap.engine.workflow import InputSettings, Workflow
from xrfmap.ops import Fit
from xrfmap.ops.base import Sample
from xrfmap.ops.fit import drift
from xrfmap.ops.fit.stage import FitStage
from xrfmap.ops.fit.summary import fitted_sums
from xrfmap.physics.model import Model


@dataclass(frozen=True, eq=False)
class SumFit:
    """Curves over the fit range, summed over detectors. `components` is (channel, component)."""

    names: tuple[str, ...]
    counts: np.ndarray
    energy: np.ndarray
    measured: np.ndarray
    fitted: np.ndarray
    background: np.ndarray
    components: np.ndarray


def _prepared(location: Any, keys: Mapping[str, Any], fit: Fit) -> tuple[Plan, FitStage]:
    settings = InputSettings(**keys).relative_to(Path.cwd())
    plan = make_plan(location, Workflow(input=settings, steps={"fit": fit}), pyramids=False)
    stage = prepared_on_scan(plan, "fit")
    assert isinstance(stage, FitStage)
    return plan, stage


def fit_of_sum(location: Any, keys: Mapping[str, Any], fit: Fit, spectra: np.ndarray) -> SumFit:
    """Fit (detector, channel) sums with the columns, continuum and weights that make the maps.

    `location` and `keys` open the scan. Without a location, `spectra` is the whole of it. The sums
    of a scan that drifts should come from `aligned_sum`.
    """
    if location is None:
        location, keys = spectra.sum(axis=0)[None, None], {}
    stage = _prepared(location, keys, fit)[1]
    totals = [
        spectra[list(one.detectors)].sum(axis=0)[slice(*one.columns.template.channels)]
        for one in stage.fits
    ]
    (measured, fitted, background), counts, components = fitted_sums(
        stage.kind, stage.fits, totals, stage.setup.templates[0]
    )
    energy = stage.outputs["sum_spectrum"].coords["energy"].values
    return SumFit(stage.setup.names, counts, energy, measured, fitted, background, components)


def aligned_sum(location: Any, keys: Mapping[str, Any], model: Model) -> np.ndarray | None:
    """The (detector, channel) sums with the scan's drift taken out; None for a steady scan."""
    fit = Fit(model=model, correct=("drift",), energy=model.incident_energy)
    plan, stage = _prepared(location, keys, fit)
    drifts = {index: one.drift for one in stage.fits for index in one.detectors}
    if all(len(one.starts) == 1 for one in drifts.values()):
        return None

    def add_up(sample: Sample) -> np.ndarray:
        rows, sums = drift.row_sums(sample, stage.slow_axis)
        each = (drifts.get(index, drift.Drift()) for index in range(len(sums)))
        return np.array([one.aligned_sum(rows, own) for one, own in zip(each, sums, strict=True)])

    return summed(plan.scan, add_up)[0]
