"""The `quantify` step: turn counts into µg/cm² by comparison with a thin-film standard."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import field_validator

from xrfmap.errors import InputError
from xrfmap.fields import STACK
from xrfmap.kernels.device import Array
from xrfmap.ops import beside
from xrfmap.ops.base import Op, Piece, Stage, Upstream
from xrfmap.ops.exposure import FACTOR, MONITOR, RANGES, Exposure
from xrfmap.ops.exposure_ratio import ratio
from xrfmap.ops.gaps import float_dtype
from xrfmap.ops.keys import signature_only
from xrfmap.physics.groups import parse_group
from xrfmap.settings import read_text

UNITS = "µg/cm²"
# A pixel of a standard that lies this many standard deviations from the median is no part of it.
_SPECK = 5
# Nine in ten normal deviates are smaller than this in size.
_NINETIETH_PERCENTILE = 1.645
_MOST_PIXELS = 2**22


class Quantify(Op):
    """Turn the element maps of a fit, and their `sigma`, into µg/cm².

    Parameters
    ----------
    standard
        The result store of a thin-film standard that was fitted like the input. The two are brought
        to one exposure.
    contents
        The standard's µg/cm² by element (`Fe` or `Fe_K`), or a maps_standardinfo.txt. Other
        elements follow from these by the ratios of their cross-sections, with the model's
        absorption.
    step
        The step of `standard` to compare with. By default it has the name of `input`.
    input
        The name of the `fit` or `normalize` step whose maps it reads.
    mask
        The name of a step that gives an image. Only the pixels above 0 in it are used.

    Examples
    --------
    >>> step = ops.Quantify(standard="film.zarr", contents={"Fe": 0.504}, input="elements")
    """

    op = "quantify"

    standard: Path
    contents: Any
    step: str | None = None

    @signature_only
    def __init__(
        self,
        *,
        standard: str | os.PathLike[str],
        contents: Mapping[str, float] | str | os.PathLike[str],
        step: str | None = None,
        input: str | None = None,
        mask: str | None = None,
    ) -> None: ...

    @field_validator("contents")
    @classmethod
    def _path_or_masses(cls, contents: Any) -> Path | dict[str, float]:
        return Path(contents) if isinstance(contents, str | os.PathLike) else _masses(contents)

    def bind(self, upstream: Upstream) -> Stage:
        # Imported late, since it loads scipy and xraylib.
        from xrfmap.physics.standards import Measured, compare

        field, step = upstream.field, self.step or self.input
        if step is None or field.dims != STACK:
            raise InputError("quantify needs element maps: name a fit or normalize step as `input`")
        standard = upstream.result(self.standard, step)
        maps = standard["data"]
        if maps.dims != STACK:
            raise InputError(f"the step {step!r} of {self.standard} holds no element maps")
        _check_comparable(field.attrs, maps.attrs)
        times, notes = ratio(Exposure.of(field.attrs), Exposure.of(maps.attrs))

        if "pixels" in standard and (summed := standard["pixels"].attrs.get("summed")):
            whole = standard["pixels"] == summed
            maps = maps.where(whole) if whole.any() else maps
        measured = {}
        for index, name in enumerate(maps["component"].values.tolist()):
            sigma = standard["sigma"][index] if "sigma" in standard else None
            mean, error = _mean_without_specks(maps[index], sigma)
            measured[str(name)] = Measured(times * mean, abs(times) * error)
        factors, warnings = compare(
            [str(name) for name in field.coords["component"].values],
            field.attrs.get("sensitivity", {}),
            measured,
            maps.attrs.get("sensitivity", {}),
            self._read_contents(),
        )
        return _Scaled(
            upstream, {name: vars(one) for name, one in factors.items()}, notes + warnings
        )

    def _read_contents(self) -> dict[str, float]:
        from xrfmap.physics.formats.maps import standard_contents

        if not isinstance(self.contents, Path):
            return self.contents
        text = read_text(self.contents, "list of the standard's contents")
        try:
            return _masses(standard_contents(text))
        except InputError as error:
            raise InputError(f"{self.contents}: {error}") from None


def _masses(contents: object) -> dict[str, float]:
    if not isinstance(contents, Mapping) or not contents:
        raise InputError("give µg/cm² by element, such as {Fe: 0.504}, or a maps_standardinfo.txt")
    masses = {}
    for name, value in contents.items():
        try:
            mass = float(value)
        except (TypeError, ValueError):
            mass = math.nan
        if not 0 < mass < math.inf:
            raise InputError(f"{name} must have a number of µg/cm² above 0, not {value!r}")
        if (group := str(parse_group(str(name)))) in masses:
            raise InputError(f"{group} is given twice")
        masses[group] = mass
    return masses


def _mean_without_specks(image: Any, sigma: Any) -> tuple[float, float]:
    """The mean of a standard's lazy map and its standard error, without pixels of dust or holes."""
    ny, nx = image.shape
    step = math.ceil(math.sqrt(ny * nx / _MOST_PIXELS))
    values = image[::step, ::step].values.astype(np.float64)
    errors = np.zeros(values.shape) if sigma is None else sigma[::step, ::step].values
    values, errors = values[np.isfinite(values)], errors[np.isfinite(values)].astype(np.float64)
    if not len(values):
        return math.nan, math.nan
    distances = np.abs(values - np.median(values))
    # The median would be 0 where most pixels have no counts.
    spread = np.percentile(distances, 90, method="lower") / _NINETIETH_PERCENTILE
    kept = distances <= _SPECK * np.maximum(spread, errors)
    if sigma is not None and sigma.attrs.get("correlated"):
        return float(values[kept].mean()), float(errors[kept].mean())
    return float(values[kept].mean()), float(np.linalg.norm(errors[kept]) / kept.sum())


def _check_comparable(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    if UNITS in (ours.get("units"), theirs.get("units")):
        raise InputError(f"the maps are in {UNITS} already")
    names = [sorted(attrs.get("normalized_by", ())) for attrs in (ours, theirs)]
    if {*RANGES} & {*names[0], *names[1]}:
        raise InputError("maps that are scaled to their own range cannot be quantified")
    # Spectra that their file corrects for dead time are still counts.
    roles = [sorted({*Exposure.of(attrs).divided_by} - {FACTOR}) for attrs in (ours, theirs)]
    if roles[0] != roles[1] or (MONITOR in roles[0] and names[0] != names[1]):
        sample, standard = (
            " and ".join(n or r) or "nothing" for n, r in zip(names, roles, strict=True)
        )
        raise InputError(
            f"the input is normalised by {sample}, but the standard by {standard}; treat both "
            "alike, or choose another of the standard's steps with `step`"
        )


class _Scaled(Stage):
    def __init__(
        self, upstream: Upstream, factors: dict[str, dict[str, Any]], warnings: list[str]
    ) -> None:
        field = upstream.field
        components = field.coords["component"].values.tolist()
        self._planes = np.array([components.index(name) for name in factors])
        data = field.stack(list(factors), float_dtype(field.dtype), units=UNITS, factors=factors)
        self._factors = np.array([one["factor"] for one in factors.values()], dtype=data.dtype)
        self.outputs = beside.with_flags(upstream, beside.with_errors(upstream, data))
        self.beside = beside.needed_beside(upstream, self.outputs)
        # A bin at the edge or beside a mask is the sum of fewer pixels than the others.
        self._summed = (
            upstream.beside["pixels"].attrs.get("summed") if "pixels" in upstream.beside else None
        )
        self.beside += ("pixels",) if self._summed else ()
        self.bytes_per_pixel = 2 * field.depth * data.dtype.itemsize
        self.resolved, self.warnings = {"factors": factors}, tuple(warnings)

    def compute(self, piece: Piece) -> dict[str, Array]:
        xp = piece.device.xp
        planes, factors = xp.asarray(self._planes), xp.asarray(self._factors)[:, None, None]
        if self._summed:
            factors = factors * (self._summed / xp.maximum(piece.beside["pixels"], 1))
        results = {"data": piece.data[planes] * factors}
        if "sigma" in piece.beside:
            results["sigma"] = piece.beside["sigma"][planes] * factors
        return beside.masked_outputs(piece, self.outputs, results)
