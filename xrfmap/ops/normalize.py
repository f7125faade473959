"""Division by what the scan recorded for each pixel, or by a map's own range."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import field_validator

from xrfmap.errors import InputError
from xrfmap.fields import CUBE, STACK, Field
from xrfmap.kernels.device import Array
from xrfmap.ops.base import Arrays, Block, Op, Stage, Summary, Survey, Upstream
from xrfmap.ops.gaps import blanked, float_dtype, per_pixel
from xrfmap.ops.planes import like, sigma_of
from xrfmap.ops.reduce import finite_extremes
from xrfmap.settings import fold

_FACTOR = "dead_time_factor"
_RANGES = ("max", "minmax")


class Normalize(Op):
    """Divide a map or a cube, and the `sigma` beside it.

    Parameters
    ----------
    by
        `i0`, `live_time`, another scaler or a dataset's path, or a list of them, to divide each
        pixel by; `dead_time_factor` multiplies instead. Or `max` or `minmax`, which scale each
        component to 1 at its maximum, and with `minmax` to 0 at its minimum.
    """

    op = "normalize"
    positional = ("by",)

    by: tuple[str, ...]

    @field_validator("by", mode="before")
    @classmethod
    def _listed(cls, by: Any) -> Any:
        return by if isinstance(by, list | tuple) else [by]

    @field_validator("by")
    @classmethod
    def _spelled(cls, by: tuple[str, ...]) -> tuple[str, ...]:
        by = tuple(fold(name) if fold(name) in (_FACTOR, *_RANGES) else name for name in by)
        if not by or len(set(by)) < len(by):
            raise InputError("name at least one value, and each only once")
        if len(by) > 1 and set(by) & set(_RANGES):
            raise InputError("max and minmax stand alone; give them a step of their own")
        return by

    def bind(self, upstream: Upstream) -> Stage:
        return (
            _ByRange(upstream, self.by) if self.by[0] in _RANGES else _ByScalers(upstream, self.by)
        )


def _outputs(
    upstream: Upstream, by: tuple[str, ...], formula: str, **notes: Any
) -> dict[str, Field]:
    field = upstream.field
    attrs = {**field.attrs, "formula": formula, **notes}
    attrs["normalized_by"] = [*attrs.get("normalized_by", ()), *by]
    if "units" in attrs:
        attrs["units"] = "1" if by[0] in _RANGES else formula.replace("data", attrs["units"], 1)
    # Counts in a cube are far below 2**24, and a cube is large.
    dtype = np.dtype(np.float32)
    if field.dims != CUBE or field.dtype.kind == "f":
        dtype = float_dtype(field.dtype)
    data = like(field, dtype=dtype, gaps=True, attrs=attrs)
    return {"data": data} | {name: replace(data, attrs={}) for name in sigma_of(upstream)}


def _divided(values: Array, divisor: Array, dtype: np.dtype) -> Array:
    values = values.astype(dtype)
    values /= divisor.astype(dtype, copy=False)
    return values


class _ByScalers(Stage):
    def __init__(self, upstream: Upstream, by: tuple[str, ...]) -> None:
        field = upstream.field
        own = [name for name in by if len(upstream.scaler(name).detectors) > 1]
        self.scalers = by
        self.detectors = upstream.scaler(own[0]).detectors if own else ()
        self.per_detector = bool(own) and len(field.detectors) > 1
        self.beside = sigma_of(upstream)
        formula = "data" + "".join(f" {'*' if name == _FACTOR else '/'} {name}" for name in by)
        notes = {}
        if self.per_detector:
            notes["detectors"] = f"each corrected by its own {', '.join(own)}, then summed"
        elif own:
            notes["detectors"] = f"summed, then corrected by their mean {', '.join(own)}"
        self.outputs = _outputs(upstream, by, formula, **notes)
        self.bytes_per_pixel = 2 * field.depth * self.outputs["data"].dtype.itemsize + 32

    def compute(self, block: Block) -> dict[str, Array]:
        xp, field = block.device.xp, self.outputs["data"]
        with np.errstate(all="ignore"):
            divisors = xp.ones((1, *block.core.shape))
            each_usable = xp.ones((len(self.detectors) or 1, *block.core.shape), bool)
            for name, scaler in block.scalers.items():
                each_usable &= xp.isfinite(scaler) & (scaler != 0)
                scaler = scaler if self.per_detector else scaler.mean(axis=0, keepdims=True)
                divisors = divisors / scaler if name == _FACTOR else divisors * scaler
            usable = each_usable.all(axis=0)
            kept = usable if block.valid is None else usable & block.valid
            divisors = per_pixel(xp.where(kept, divisors, np.nan), field)
            parts: Array = block.detectors if self.per_detector else [block.data]
            results = {"data": _divided(parts[0], divisors[0], field.dtype)}
            for part, divisor in zip(parts[1:], divisors[1:], strict=True):
                results["data"] += _divided(part, divisor, field.dtype)
            for name, sigma in block.beside.items():
                results[name] = _divided(sigma, abs(divisors[0]), field.dtype)
        lost = ~kept if block.valid is None else block.valid & ~kept
        return results | {"lost": lost.sum(), "faults": (~each_usable & lost).sum(axis=(1, 2))}

    def finish(self, merged: Arrays) -> Summary:
        lost, pixels = int(merged["lost"]), math.prod(self.outputs["data"].map_shape)
        warning = (
            f"{' or '.join(self.scalers)} is 0, NaN or infinite at {lost:,} of {pixels:,} pixels; "
            "they are NaN"
        )
        # What fails in every detector alike, such as I0, is no one detector's fault.
        faults = merged["faults"]
        if faulty := [
            self.detectors[index].name for index in np.flatnonzero(faults > faults.min())
        ]:
            warning += (
                f". The cause is detector {', '.join(faulty)}: to do without it, list the others "
                "under 'detectors'"
            )
        return Summary(attrs={"pixels_without_divisor": lost}, warnings=(warning,) if lost else ())


class _ByRange(Stage):
    low: np.ndarray
    high: np.ndarray

    def __init__(self, upstream: Upstream, by: tuple[str, ...]) -> None:
        field, from_min = upstream.field, by == ("minmax",)
        stats: Any = ("min", "max") if from_min else ("max",)
        self.statistics = finite_extremes(field, *stats)
        self.beside = sigma_of(upstream)
        formula = "(data - min) / (max - min)" if from_min else "data / max"
        self.outputs = _outputs(upstream, by, formula)
        self.bytes_per_pixel = 2 * field.depth * self.outputs["data"].dtype.itemsize

    def prepare(self, survey: Survey) -> Stage:
        ready, dtype = copy.copy(self), self.outputs["data"].dtype
        ends = {stat: survey.statistic(stat)["data"].astype(dtype) for stat in self.statistics}
        ready.high, ready.low = ends["max"], ends.get("min", np.zeros_like(ends["max"]))
        return ready

    def _spans(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            spans = self.high - self.low
        return np.where(np.isfinite(spans) & (spans != 0), spans, np.nan)

    def compute(self, block: Block) -> dict[str, Array]:
        device, field = block.device, self.outputs["data"]
        low, span = (device.xp.asarray(ends[..., None, None]) for ends in (self.low, self._spans()))
        with np.errstate(all="ignore"):
            results = {"data": (block.data.astype(field.dtype, copy=False) - low) / span}
            results |= {name: sigma / abs(span) for name, sigma in block.beside.items()}
        return {name: blanked(device, part, block.valid, field) for name, part in results.items()}

    def finish(self, merged: Arrays) -> Summary:
        field, flat = self.outputs["data"], np.isnan(self._spans())
        ends = {"min": self.low, "max": self.high}
        attrs = {
            stat: np.where(
                np.isfinite(ends[stat]), ends[stat].astype(object), np.array(None)
            ).tolist()
            for stat in self.statistics
        }
        if not flat.any():
            return Summary(attrs=attrs)
        names = field.coords["component"].values[flat] if field.dims == STACK else ["the map"]
        warning = f"the divisor is 0 or not finite for {', '.join(names)}; the result there is NaN"
        return Summary(attrs=attrs, warnings=(warning,))
