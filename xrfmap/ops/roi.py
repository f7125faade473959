"""The `roi` step: sum the counts in windows of each spectrum."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field as Key
from pydantic import field_validator, model_validator

from xrfmap.errors import InputError
from xrfmap.fields import CUBE, Calibration, Field
from xrfmap.kernels.device import Array
from xrfmap.ops.base import Op, Piece, Stage, Upstream
from xrfmap.ops.beside import (
    count_units,
    exposure_attrs,
    has_errors,
    is_correlated,
    masked_outputs,
    sigma_field,
    with_flags,
)
from xrfmap.ops.energy_scale import CalibrationLike, chosen_calibration
from xrfmap.ops.keys import signature_only
from xrfmap.ops.sums import sum_dtype, summed, total_as
from xrfmap.physics.model import EnergyScale

MAX_WINDOWS = 4096


class Roi(Op):
    """Sum the counts in named windows of the spectrum, giving one map for each.

    Parameters
    ----------
    channels
        The windows by name, each as a half-open range of channels. Give either this or `kev`.
    kev
        The windows by name, each as a half-open range in keV. A window holds the channels whose
        energy lies in it.
    calibration
        The energy scale for `kev`: a mapping of `offset`, `gain` and `quadratic`, or a model file.
        By default it is the input's own.
    net
        Whether to subtract a straight background, drawn through the two ends of each window.
    edge
        How many channels at each end are averaged for that background.
    input
        The name of the step whose `data` it reads. By default it reads the scan.
    mask
        The name of a step that gives an image. Only the pixels above 0 in it are used.

    Examples
    --------
    >>> step = ops.Roi(kev={"Fe": (6.2, 6.6), "Cu": (7.85, 8.25)}, net=True)
    >>> step = ops.Roi(channels={"Fe": (620, 660)})
    """

    op = "roi"

    channels: dict[str, tuple[int, int]] | None = None
    kev: dict[str, tuple[float, float]] | None = None
    calibration: EnergyScale | Path | None = None
    net: bool = False
    edge: Annotated[int, Key(ge=1)] = 1

    @signature_only
    def __init__(
        self,
        *,
        channels: Mapping[str, Sequence[int]] | None = None,
        kev: Mapping[str, Sequence[float]] | None = None,
        calibration: CalibrationLike | None = None,
        net: bool = False,
        edge: int = 1,
        input: str | None = None,
        mask: str | None = None,
    ) -> None: ...

    @field_validator("channels", "kev")
    @classmethod
    def _ascending(cls, windows: dict[str, Any] | None) -> dict[str, Any] | None:
        if windows is not None and not 0 < len(windows) <= MAX_WINDOWS:
            raise InputError(f"give 1 to {MAX_WINDOWS:,} windows, not {len(windows):,}")
        for name, (low, high) in (windows or {}).items():
            if not -math.inf < low < high < math.inf:
                raise InputError(f"the window {name!r} must run from low to high: [{low}, {high}]")
        return windows

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.channels is None) == (self.kev is None):
            raise InputError("give the windows under either 'channels' or 'kev'")
        if self.edge != 1 and not self.net:
            raise InputError("'edge' shapes the background, so it needs net: true")
        if self.calibration is not None and self.kev is None:
            raise InputError("'calibration' places windows in keV, so it needs 'kev'")
        return self

    def bind(self, upstream: Upstream) -> Stage:
        field = upstream.field
        if field.dims != CUBE:
            raise InputError(f"roi needs spectra, but its input has the axes {field.dims}")
        count = field.sizes["channel"]
        windows, resolved = dict(self.channels or {}), {}
        if self.kev:
            calibration = self._calibration(field)
            windows = {
                name: _channels_of(name, ends, calibration, count)
                for name, ends in self.kev.items()
            }
            resolved = {"calibration": asdict(calibration), "channels": windows}
        for name, (start, stop) in windows.items():
            if start < 0 or stop > count:
                raise InputError(
                    f"the window {name!r}, channels [{start}, {stop}], is out of range: "
                    f"the spectra have {count} channels"
                )
            if self.net and stop - start <= 2 * self.edge:
                raise InputError(
                    f"the window {name!r} has {stop - start} channels, which leaves none between "
                    f"the {self.edge} at each end that set its background"
                )
        stage = _RoiStage(upstream, windows, self.edge if self.net else None)
        stage.resolved = resolved
        return stage

    def _calibration(self, field: Field) -> Calibration:
        if (calibration := chosen_calibration(self.calibration, field)) is None:
            raise InputError(
                "windows in keV need a calibration, and the input has none: add "
                "calibration: {offset: ..., gain: ...} or calibration: <model file> to this step, "
                "or give the windows in channels"
            )
        return calibration


def _channels_of(
    name: str, kev: tuple[float, float], calibration: Calibration, count: int
) -> tuple[int, int]:
    energies = calibration.energy(np.arange(-1, count + 1))
    if not np.all(np.diff(energies) > 0):
        raise InputError(f"the calibration does not rise over all {count} channels")
    # An end that is typed as a channel's energy means that channel, however the product rounds.
    slack = 1e-6 * calibration.gain
    start, stop = (int(at) - 1 for at in np.searchsorted(energies, np.array(kev) - slack))
    window = f"the window {name!r}, [{kev[0]:g}, {kev[1]:g}] keV,"
    if start < 0 or stop > count:
        raise InputError(
            f"{window} is out of range: the spectra span {energies[1]:g} to {energies[-1]:g} keV"
        )
    if start == stop:
        raise InputError(f"{window} is so narrow that it holds no channel")
    return start, stop


class _RoiStage(Stage):
    def __init__(
        self, upstream: Upstream, windows: dict[str, tuple[int, int]], edge: int | None
    ) -> None:
        field, self.edge = upstream.field, edge
        self.windows = np.array(list(windows.values()), np.int64)
        starts, stops = self.windows.T
        self.widths, self.channels = stops - starts, (int(starts.min()), int(stops.max()))
        if edge:
            ends = (np.stack([starts, starts + edge], 1), np.stack([stops - edge, stops], 1))
            self.windows = np.concatenate([self.windows, *ends])
        self.bytes_per_pixel = 48 * len(self.windows)
        dtype = np.float64 if edge or field.gaps else sum_dtype(field.dtype)
        channels = {name: list(ends) for name, ends in windows.items()}
        data = field.stack(list(windows), dtype, channels=channels, **exposure_attrs(field))
        outputs = {"data": data}
        # The error of a plain sum of counts is its root, which is not worth storing.
        if has_errors(upstream) and (edge or "count_unit" in upstream.beside):
            outputs["sigma"] = sigma_field(upstream, data, is_correlated(upstream))
        self.outputs = with_flags(upstream, outputs)
        self.beside = tuple(name for name in ("count_unit", "flags") if name in upstream.beside)

    def compute(self, piece: Piece) -> dict[str, Array]:
        output, xp = self.outputs["data"], piece.device.xp
        window_sums = piece.device.kernels("reduce").window_sums
        parts = summed(
            lambda values, dtype: window_sums(values, self.windows, dtype),
            piece.data.reshape(piece.core.pixels, -1),
        )
        counts = variances = total_as(output.dtype, parts, xp).reshape(-1, *piece.core.shape)
        with np.errstate(invalid="ignore"):
            if self.edge:
                gross, left, right = counts.reshape(3, -1, *piece.core.shape)
                ends, widths = left + right, xp.asarray(self.widths)[:, None, None]
                counts = gross - ends * widths / (2 * self.edge)
                # The ends count once in the window, and again, negatively, in its background.
                variances = gross - ends + ends * (1 - widths / (2 * self.edge)) ** 2
            results = {"data": counts}
            if "sigma" in self.outputs:
                results["sigma"] = xp.sqrt(xp.maximum(variances, 0) * count_units(piece))
        return masked_outputs(piece, self.outputs, results)
