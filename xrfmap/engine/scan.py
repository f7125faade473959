"""A job's input: the source and its mask, cropped to the region."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from xrfmap.engine.workflow import InputSettings, Region
from xrfmap.errors import InputError
from xrfmap.fields import CUBE, IMAGE, Field
from xrfmap.grid import Window
from xrfmap.io.arranging import sum_dtype
from xrfmap.io.arrays import is_array, open_array
from xrfmap.io.opening import open_source, split_location
from xrfmap.io.options import ReadOptions
from xrfmap.io.region import cropped
from xrfmap.io.source import Source


@dataclass(frozen=True)
class Scan:
    """`source` and `mask` cover the region; `files` are those that were named to open them."""

    source: Source
    mask: Source | None
    whole_source: Source
    whole_mask: Source | None
    files: tuple[Path, ...]
    warnings: tuple[str, ...]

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


def open_scan(location: Any, settings: InputSettings) -> Scan:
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
    return Scan(cropped(source, region), mask, source, whole_mask, files, source.warnings)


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


def read_window(source: Source, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
    """Read into new memory: the values, detectors first, and which pixels were measured."""
    values = np.empty(source.buffer_shape(window), source.field.dtype)
    return values, source.read(window, values)


def read_mask(mask: Source, window: Window) -> np.ndarray:
    values, measured = read_window(mask, window)
    keep = values[0] > 0
    return keep if measured is None else keep & measured


def read_scaler(scaler: Source, window: Window) -> np.ndarray:
    values, measured = read_window(scaler, window)
    values = values.astype(np.float64, copy=False)
    return values if measured is None else np.where(measured, values, np.nan)
