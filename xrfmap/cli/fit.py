"""xrfmap fit"""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from xrfmap.cli import options
from xrfmap.cli.batch import say
from xrfmap.cli.calibrate import Energy, Lines, ModelFile, Range, Tube
from xrfmap.cli.run import run_jobs
from xrfmap.errors import XrfmapError, XrfmapWarning

if TYPE_CHECKING:
    from xrfmap.api.calibration import CalibratedModel


def fit(
    inputs: options.Inputs,
    output: options.Output,
    model: ModelFile = None,
    lines: Lines = None,
    energy: Energy = None,
    tube: Tube = None,
    range: Range = None,
    method: Annotated[
        str, Option(metavar="weighted|poisson|nnls", help="nnls gives PyXRF's numbers.")
    ] = "weighted",
    correct: Annotated[
        str | None,
        Option(
            metavar="true|false|LIST",
            help="Some of live_time,i0,drift,diffraction. By default all, but none with nnls.",
        ),
    ] = None,
    device: options.Device = "auto",
    block: options.Block = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    overwrite: options.Overwrite = False,
    shard: options.Shard = None,
    dataset: options.Dataset = None,
    axes: options.Axes = None,
    shape: options.MapShape = None,
    snake: options.Snake = None,
    detectors: options.Detectors = None,
    skip_bad_chunks: options.SkipBadChunks = False,
    pixel_size: options.PixelSize = None,
    position_unit: options.PositionUnit = None,
) -> None:
    """Go from scans to element maps. Without --model, each scan is calibrated first."""
    from xrfmap import ops
    from xrfmap.api.batch import list_batch
    from xrfmap.api.calibration import calibrate_from, overridden
    from xrfmap.ops.base import Op
    from xrfmap.physics.model import Model
    from xrfmap.physics.reading import load_model, readings

    keys = options.input_keys(
        dataset, axes, shape, snake, detectors, skip_bad_chunks, pixel_size, position_unit
    )
    job: dict[str, Any] = {"device": device, "block": block, "workers": workers}
    job |= {"scheduler": scheduler, "overwrite": overwrite, "shard": shard}
    settings = {"method": method, "correct": correct, "energy": energy}
    changes = (options.listed(lines), energy, tube)

    def steps_with(chosen: Model | Path) -> dict[str, Op]:
        scale = (load_model(chosen)[0] if isinstance(chosen, Path) else chosen).calibration
        return {
            "counts": ops.Reduce(stat="sum", over="channel"),
            "spectrum": ops.Reduce(stat="sum", over="pixels", calibration=scale),
            "elements": ops.Fit.from_mapping({"model": chosen} | settings),
        }

    if model is not None and lines is tube is range is None:
        run_jobs(steps_with(model), inputs, output, **job, **keys)
        return
    if model is not None:
        models, notes = readings(model)
        models = [overridden(one, *changes, range=range) for one in models]
        for note in notes:
            warnings.warn(note, XrfmapWarning, stacklevel=1)

        def likeliest_steps(source: str) -> dict[str, Op]:
            from xrfmap.api.sum_spectra import sum_spectra
            from xrfmap.ops.fit.beam import likeliest

            sums = sum_spectra(source, keys)
            return steps_with(likeliest(models, sums.calibration, sums.spectra.sum(axis=0)))

        steps = steps_with(models[0])
        run_jobs(likeliest_steps if len(models) > 1 else steps, inputs, output, **job, **keys)
        return

    # A typo in an option is refused here, once, and not for each map.
    steps_with(overridden(Model(lines=()), *changes, range=range))
    batch = list_batch(inputs, output, shard)
    found: dict[str, CalibratedModel] = {}

    def calibrated_steps(source: str) -> dict[str, Op]:
        one, notes = calibrate_from(
            Model(lines=()),
            source,
            *changes,
            keys,
            fit_follows=True,
            range=range,
            settings=settings,
        )
        prefix = "" if batch.single else f"{source}: "
        say(f"{prefix}Calibrated; lines: {', '.join(one.model.lines)}")
        for note in notes:
            warnings.warn(f"{prefix}{note}", XrfmapWarning, stacklevel=1)
        found[source] = one
        return steps_with(one.model)

    try:
        run_jobs(calibrated_steps, inputs, output, **job, **keys)
    finally:
        for each in batch.jobs:
            if one := found.get(inputs[0] if batch.single else each.source):
                _keep_beside(one, each.output, overwrite)


def _keep_beside(found: "CalibratedModel", store: Path, overwrite: bool) -> None:
    """The store records its model; this copy is for looking at, editing and the next scan."""
    from xrfmap.physics.reading import model_keys
    from xrfmap.store.record import find_record

    path = store.with_name(f"{store.name.removesuffix('.zarr')}.calibrated.yaml")
    try:
        recorded = (find_record(store) or {}).get("resolved", {}).get("elements", {}).get("model")
        if recorded != model_keys(found.model):
            return
        if path.exists() and not overwrite:
            say(f"{path} exists, and was left as it is")
        else:
            say("Wrote {} and {}".format(*found.save(path, overwrite=overwrite)))
    except XrfmapError as error:
        warnings.warn(f"the model is in the store only: {error}", XrfmapWarning, stacklevel=1)
