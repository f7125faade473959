"""From counts to µg/cm², by comparison with a measured thin-film standard."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import field_validator

from xrfmap.errors import InputError
from xrfmap.fields import STACK
from xrfmap.kernels.device import Array
from xrfmap.ops.base import Block, Op, Stage, Upstream
from xrfmap.ops.gaps import blanked, float_dtype
from xrfmap.ops.planes import sigma_of
from xrfmap.physics.groups import parse_group

UNITS = "µg/cm²"


class Quantify(Op):
    """Turn the element maps of a fit into µg/cm², and their `sigma` too.

    Parameters
    ----------
    standard
        The result store of the standard, which was fitted and normalised like the input.
    contents
        The standard's µg/cm² by element, or a maps_standardinfo.txt. Other elements follow from
        these by the ratios of their cross-sections, with the model's absorption.
    step
        The step of `standard` to compare with. By default it has the name of `input`.
    """

    op = "quantify"

    standard: Path
    contents: Any
    step: str | None = None

    @field_validator("contents")
    @classmethod
    def _path_or_masses(cls, contents: Any) -> Path | dict[str, float]:
        return Path(contents) if isinstance(contents, str | os.PathLike) else _masses(contents)

    def bind(self, upstream: Upstream) -> Stage:
        # These load scipy and xraylib.
        from xrfmap.physics.standards import Measured, compare

        field, step = upstream.field, self.step or self.input
        if step is None or field.dims != STACK:
            raise InputError("quantify needs element maps: name a fit or normalize step as `input`")
        standard = upstream.result(self.standard, step)
        maps = standard["data"]
        if maps.dims != STACK:
            raise InputError(f"the step {step!r} of {self.standard} holds no element maps")
        _check_comparable(field.attrs, maps.attrs)

        names = [str(name) for name in maps["component"].values]
        means = maps.astype(np.float64).mean(("y", "x")).values
        errors = np.zeros(len(names))
        if "sigma" in standard:
            total = (standard["sigma"].astype(np.float64) ** 2).sum(("y", "x")).values
            errors = np.sqrt(total) / np.maximum(maps.count(("y", "x")).values, 1)
        measured = {
            name: Measured(float(mean), float(error))
            for name, mean, error in zip(names, means, errors, strict=True)
        }
        factors, warnings = compare(
            [str(name) for name in field.coords["component"].values],
            field.attrs.get("sensitivity", {}),
            measured,
            maps.attrs.get("sensitivity", {}),
            self._read_contents(),
        )
        return _Scaled(upstream, {name: vars(one) for name, one in factors.items()}, warnings)

    def _read_contents(self) -> dict[str, float]:
        from xrfmap.physics.formats.maps import standard_contents
        from xrfmap.physics.reading import read_text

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


def _check_comparable(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    if UNITS in (ours.get("units"), theirs.get("units")):
        raise InputError(f"the maps are in {UNITS} already")
    divisors = [sorted(attrs.get("normalized_by", ())) for attrs in (ours, theirs)]
    if {"max", "minmax"} & {*divisors[0], *divisors[1]}:
        raise InputError("maps that are scaled to their own range cannot be quantified")
    if divisors[0] != divisors[1]:
        sample, standard = (" and ".join(names) or "nothing" for names in divisors)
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
        self.beside = sigma_of(upstream)
        self.outputs = {"data": data} | {
            name: replace(data, attrs={"units": UNITS}) for name in self.beside
        }
        self.bytes_per_pixel = 2 * field.depth * data.dtype.itemsize
        self.resolved, self.warnings = {"factors": factors}, tuple(warnings)

    def compute(self, block: Block) -> dict[str, Array]:
        device, field = block.device, self.outputs["data"]
        planes, factors = device.xp.asarray(self._planes), device.xp.asarray(self._factors)
        return {
            name: blanked(device, values[planes] * factors[:, None, None], block.valid, field)
            for name, values in {"data": block.data, **block.beside}.items()
        }
