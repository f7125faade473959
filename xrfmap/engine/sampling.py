"""A fixed sample of a map's spectra, for steps that need to know what is typical."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from xrfmap.engine.scan import read_mask, read_window
from xrfmap.grid import Shape, Window
from xrfmap.io.readers.base import extent
from xrfmap.io.source import Source

_WHOLE_MAP_PIXELS = 2048
_WANTED_PIXELS = 1024
_RUN_PIXELS = 32
_MOST_RUNS_TRIED = 4096
_MOST_RUNS_READ = 256
_QUICK_BYTES, _THREADS_FOR_QUICK_RUNS = 2**21, 2
# Steps of an additive sequence that covers a square evenly however early it is cut off.
_STRIDES = (0.7548776662466927, 0.5698402909980532)

# Neighbouring pixels, and which of them the masks keep.
Run = tuple[Window, np.ndarray]


def sample_spectra(
    source: Source, masks: list[Source], channels: tuple[int, int] | None = None
) -> np.ndarray:
    """The sum of valid spectra, chosen by the map's shape and masks alone: (detector, channel).

    It is 0 outside `channels`.
    """
    kept = itertools.islice(_unmasked_runs(source.field.map_shape, masks), _MOST_RUNS_READ)
    detectors, _, _, depth = source.buffer_shape(Window(0, 1, 0, 1))
    total, pixels, used = np.zeros((detectors, depth)), 0, slice(*channels or (0, depth))

    while pixels < _WANTED_PIXELS and (
        runs := list(itertools.islice(kept, _WANTED_PIXELS // _RUN_PIXELS))
    ):
        for spectrum, count in _sums(source, runs, used):
            total[:, used] += spectrum
            pixels += count
    return total


def _sums(source: Source, runs: list[Run], used: slice) -> list[tuple[np.ndarray, int]]:
    quick = _runs_are_quick(source)
    if quick and (together := _read_together(source, [window for window, _ in runs])):
        return [_summed(keep, used, v, None) for (_, keep), v in zip(runs, together, strict=True)]
    with ThreadPoolExecutor(_THREADS_FOR_QUICK_RUNS if quick else 8) as pool:
        return list(pool.map(lambda run: _summed(run[1], used, *read_window(source, run[0])), runs))


def _summed(
    keep: np.ndarray, used: slice, values: np.ndarray, measured: np.ndarray | None
) -> tuple[np.ndarray, int]:
    if measured is not None:
        keep = keep & measured
    if values.dtype.kind == "f":
        keep = keep & np.isfinite(values).all(axis=(0, 3))
    valid = values.reshape(len(values), keep.size, -1) if keep.all() else values[:, keep]
    return valid[..., used].sum(axis=1, dtype=np.float64), valid.shape[1]


def _read_together(source: Source, windows: list[Window]) -> list[np.ndarray] | None:
    boxes = [box for window in windows if (box := source.stored_box(window))]
    if not (boxes and source.placement):
        return None
    out = np.empty(
        (len(boxes), *np.max([extent(box) for box in boxes], axis=0)), source.field.dtype
    )
    # Whatever is wrong, reading them one by one reports.
    with contextlib.suppress(OSError):
        if source.placement.arrays[0].read_together(boxes, out):
            return [out[None, at, : w.shape[0], : w.shape[1]] for at, w in enumerate(windows)]
    return None


def _runs_are_quick(source: Source) -> bool:
    """Then many threads would lose more time to the GIL than they gain."""
    if (placement := source.placement) and (
        placement.axes[0 if placement.arrays[0].fortran else -1] != "channel"
    ):
        # A run of pixels is a request to the disk for each channel.
        return False
    decoded = math.prod(source.chunks) * source.field.depth * source.field.dtype.itemsize
    return source.route == "streamed" or (source.route == "inflated" and decoded <= _QUICK_BYTES)


def _unmasked_runs(map_shape: Shape, masks: list[Source]) -> Iterator[Run]:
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
