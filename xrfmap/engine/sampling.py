"""A fixed sample of a map's spectra, for steps that need to know what is typical."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from xrfmap.engine.scan import read_mask, read_window
from xrfmap.grid import Shape, Window
from xrfmap.io.source import Source

_WHOLE_MAP_PIXELS = 2048
_WANTED_PIXELS = 1024
_RUN_PIXELS = 32
_MOST_RUNS_TRIED = 4096
_MOST_RUNS_READ = 256
# Steps of an additive sequence that covers a square evenly however early it is cut off.
_STRIDES = (0.7548776662466927, 0.5698402909980532)


def sample_spectra(source: Source, masks: list[Source]) -> np.ndarray:
    """Valid spectra as (detector, pixel, channel), chosen by the map's shape and masks alone."""
    kept = itertools.islice(_unmasked_runs(source.field.map_shape, masks), _MOST_RUNS_READ)
    detectors, _, _, channels = source.buffer_shape(Window(0, 1, 0, 1))
    spectra = [np.empty((detectors, 0, channels), source.field.dtype)]

    def valid_spectra(run: tuple[Window, np.ndarray]) -> np.ndarray:
        window, keep = run
        values, measured = read_window(source, window)
        if values.dtype.kind == "f":
            keep = keep & np.isfinite(values).all(axis=(0, 3))
        return values[:, keep if measured is None else keep & measured]

    with ThreadPoolExecutor(8) as pool:
        while sum(part.shape[1] for part in spectra) < _WANTED_PIXELS and (
            runs := list(itertools.islice(kept, _WANTED_PIXELS // _RUN_PIXELS))
        ):
            spectra += pool.map(valid_spectra, runs)
    return np.concatenate(spectra, axis=1)


def _unmasked_runs(map_shape: Shape, masks: list[Source]) -> Iterator[tuple[Window, np.ndarray]]:
    for window in _runs(map_shape):
        keep = np.ones(window.shape, bool)
        for mask in masks:
            keep &= read_mask(mask, window)
        if keep.any():
            yield window, keep


def _runs(map_shape: Shape) -> Iterator[Window]:
    """Short runs of pixels, since neighbours cost little more to read than one pixel."""
    ny, nx = map_shape
    if ny * nx <= _WHOLE_MAP_PIXELS:
        yield Window.covering(map_shape)
        return
    wide = min(nx, _RUN_PIXELS)
    tall = _RUN_PIXELS // wide
    seen = set()
    for index in range(_MOST_RUNS_TRIED):
        y0 = int((0.5 + index * _STRIDES[0]) % 1 * ny) // tall * tall
        x0 = int((0.5 + index * _STRIDES[1]) % 1 * nx) // wide * wide
        if (y0, x0) not in seen:
            seen.add((y0, x0))
            yield Window(y0, min(y0 + tall, ny), x0, min(x0 + wide, nx))
