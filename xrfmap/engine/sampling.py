"""A fixed sample of a map's spectra, for steps that need to know what is typical."""

import itertools
import math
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
_QUICK_BYTES, _THREADS_FOR_QUICK_RUNS = 2**21, 2
# Steps of an additive sequence that covers a square evenly however early it is cut off.
_STRIDES = (0.7548776662466927, 0.5698402909980532)


def sample_spectra(source: Source, masks: list[Source]) -> np.ndarray:
    """The sum of valid spectra, chosen by the map's shape and masks alone: (detector, channel)."""
    kept = itertools.islice(_unmasked_runs(source.field.map_shape, masks), _MOST_RUNS_READ)
    detectors, _, _, channels = source.buffer_shape(Window(0, 1, 0, 1))
    total, pixels = np.zeros((detectors, channels)), 0

    def summed(run: tuple[Window, np.ndarray]) -> tuple[np.ndarray, int]:
        window, keep = run
        values, measured = read_window(source, window)
        if measured is not None:
            keep = keep & measured
        if values.dtype.kind == "f":
            keep = keep & np.isfinite(values).all(axis=(0, 3))
        valid = values.reshape(detectors, -1, channels) if keep.all() else values[:, keep]
        return valid.sum(axis=1, dtype=np.float64), valid.shape[1]

    with ThreadPoolExecutor(_THREADS_FOR_QUICK_RUNS if _runs_are_quick(source) else 8) as pool:
        while pixels < _WANTED_PIXELS and (
            runs := list(itertools.islice(kept, _WANTED_PIXELS // _RUN_PIXELS))
        ):
            for spectrum, count in pool.map(summed, runs):
                total += spectrum
                pixels += count
    return total


def _runs_are_quick(source: Source) -> bool:
    """Then many threads would lose more time to the GIL than they gain."""
    if (placement := source.placement) and (
        placement.axes[0 if placement.arrays[0].fortran else -1] != "channel"
    ):
        # A run of pixels is a request to the disk for each channel.
        return False
    decoded = math.prod(source.chunks) * source.field.depth * source.field.dtype.itemsize
    return source.route == "streamed" or (source.route == "inflated" and decoded <= _QUICK_BYTES)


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
