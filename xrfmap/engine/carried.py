"""A scan's scalers on the pixels of a cube that steps have binned, smoothed or moved."""

from dataclasses import replace

import numpy as np

from xrfmap.engine.scan import Scan
from xrfmap.engine.windows import read_scaler
from xrfmap.grid import Window
from xrfmap.io.source import Source
from xrfmap.kernels.device import CPU
from xrfmap.ops import Bin, Flip, Median, Regrid, Smooth
from xrfmap.ops.base import Block, Op, Resampler, Stage


def for_scalers(op: Op) -> Op | None:
    """The op that mixes a scaler's pixels as `op` mixes the spectra; None if it mixes none."""
    if isinstance(op, Bin) and op.y * op.x > 1:
        return Bin(y=op.y, x=op.x, stat="mean")
    if isinstance(op, Smooth) or (isinstance(op, Median) and op.threshold is None):
        return op.model_copy(update={"mode": "nearest"}) if op.mode == "constant" else op
    return op if isinstance(op, Flip | Regrid) else None


class Lines(Source):
    """The line of the whole scan that each pixel of the region lies in."""

    def __init__(self, scan: Scan) -> None:
        self.field, self.chunks = scan.source.field.image(np.float64), (1, 1)
        self._origin, self._axis = scan.sampler.origin, "yx".index(scan.sampler.slow_axis)

    def read(self, window: Window, out: np.ndarray) -> None:
        out[...] = np.ogrid[window.shifted(*self._origin).slices][self._axis]


class Carried(Source):
    """A scaler after a stage, computed as it is read."""

    def __init__(self, scaler: Source, stage: Stage) -> None:
        self._scaler, self._stage, self.warnings = scaler, stage, scaler.warnings
        self.field = replace(stage.outputs["data"], detectors=scaler.field.detectors)
        self.chunks = (1, 1)

    def read(self, window: Window, out: np.ndarray) -> None:
        stage, (ny, nx), core = self._stage, self._scaler.field.map_shape, window
        if isinstance(stage, Resampler):
            needed = stage.reads(window)
        else:
            tall, wide = stage.shrink
            rows = window.y0 * tall, min(window.y1 * tall, ny)
            core = Window(*rows, window.x0 * wide, min(window.x1 * wide, nx))
            needed = core.grown(stage.halo, (ny, nx))
        for plane, values in zip(out, read_scaler(self._scaler, needed), strict=True):
            results = stage.compute(Block(CPU, values, None, needed, core))
            plane[...] = stage.conclude(results, core)["data"]
