"""A job's input: the source and its mask, cropped to the region."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from xrfmap.engine.sampling import CubeSampler
from xrfmap.engine.workflow import InputSettings, Region
from xrfmap.errors import InputError
from xrfmap.fields import CUBE, IMAGE, Field
from xrfmap.formats.options import ReadOptions
from xrfmap.grid import Window
from xrfmap.sources.arranging import sum_dtype
from xrfmap.sources.arrays import is_array, open_array
from xrfmap.sources.base import Source
from xrfmap.sources.opening import open_source, split_location
from xrfmap.sources.region import cropped


@dataclass(frozen=True)
class JobInput:
    """A job's input. `source` and `mask` cover the region, and `files` are those the user named."""

    source: Source
    mask: Source | None
    whole_source: Source
    whole_mask: Source | None
    files: tuple[Path, ...]
    warnings: tuple[str, ...]
    sampler: CubeSampler

    @cached_property
    def beside(self) -> dict[str, Source]:
        """If the input is a step of an earlier result, that step's other maps."""
        return self.source.beside()

    @property
    def field(self) -> Field:
        """The input as steps receive it."""
        field = self.source.field
        # Any spectrum of floats may hold a NaN, which makes its pixel a gap.
        may_hold_nan = field.dims == CUBE and field.dtype.kind == "f"
        gaps = field.gaps or may_hold_nan or self.mask is not None
        return replace(field, dtype=working_dtype(field), gaps=gaps)


def working_dtype(field: Field) -> np.dtype:
    return sum_dtype(field.dtype, len(field.detectors))


def open_input(location: Any, settings: InputSettings) -> JobInput:
    source = _opened(location, settings.read_options())
    region = (settings.region or Region()).window(source.field.map_shape)
    mask = whole_mask = None
    if settings.mask is not None:
        try:
            whole_mask = _opened(settings.mask, ReadOptions())
        except InputError as error:
            raise InputError(f"mask: {error}") from None
        mask = _fitted_mask(whole_mask, source, region)
    named = [item for item in (location, settings.mask) if isinstance(item, str | os.PathLike)]
    files = tuple(split_location(item)[0] for item in named)
    sampler = CubeSampler(source, (region.y0, region.x0))
    return JobInput(
        cropped(source, region), mask, source, whole_mask, files, source.warnings, sampler
    )


def _opened(location: Any, options: ReadOptions) -> Source:
    if isinstance(location, str | os.PathLike):
        return open_source(location, options)
    if is_array(location):
        return open_array(location, options)
    raise InputError(f"the input is a {type(location).__name__}; pass a file's path or an array")


def _fitted_mask(mask: Source, source: Source, region: Window) -> Source:
    if mask.field.dims == IMAGE and mask.field.shape == source.field.map_shape:
        return cropped(mask, region)
    if mask.field.dims == IMAGE and mask.field.shape == region.shape:
        return mask
    wanted = f"the map has {source.field.map_shape} pixels"
    if region.shape != source.field.map_shape:
        wanted += f" and the region {region.shape}"
    raise InputError(f"the mask has shape {mask.field.shape}, but {wanted}")
