"""Read a scan in the caller's process: as a lazy array, or summed over chosen pixels."""

import functools
import itertools
import math
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.array as da
import dask.system
import numpy as np

from xrfmap.engine.sampling import valid_spectra
from xrfmap.engine.windows import read_mask, read_scaler, read_window
from xrfmap.fields import CUBE, IMAGE
from xrfmap.grid import Window
from xrfmap.sources.arranging import refuse_wrapped
from xrfmap.sources.arrays import ArraySource
from xrfmap.sources.base import Source

_BYTES_A_READ = 16 << 20
_MOST_THREADS = 8

Chunks = tuple[tuple[int, ...], ...]


def lazy_values(source: Source, dtype: np.dtype, by_detector: bool = False) -> da.Array:
    """A dask array with the source's dims, and NaN where nothing was measured.

    The detectors are summed or, with `by_detector`, lie along an extra first axis.
    """
    if isinstance(source, ArraySource) and not source.empty:
        return da.asarray(source.array).astype(dtype)
    field = source.field
    chunks = dict(zip(IMAGE, _chunks(source), strict=True))
    sizes = ({"detector": len(field.detectors)} if by_detector else {}) | field.sizes
    return da.map_blocks(
        functools.partial(_read_chunk, source, tuple(sizes), dtype),
        chunks=tuple(chunks.get(dim, (size,)) for dim, size in sizes.items()),
        dtype=dtype,
        meta=np.empty((0,) * len(sizes), dtype),
        name=f"read-scan-{uuid.uuid4().hex}",
    )


def _read_chunk(
    source: Source, dims: tuple[str, ...], dtype: np.dtype, block_info: Any = None
) -> np.ndarray:
    spans = dict(zip(dims, block_info[None]["array-location"], strict=True))
    stored, measured = read_window(source, Window(*spans["y"], *spans["x"]))
    present = True if measured is None else measured[..., None] if dims == CUBE else measured
    if "detector" in dims:
        values = stored.astype(dtype, copy=False)
    elif len(stored) == 1:
        values = stored[0].astype(dtype, copy=False)
    else:
        values = stored.sum(axis=0, dtype=dtype)
        refuse_wrapped(list(stored), values, present)
    return values if np.all(present) else np.where(present, values, np.nan)


def sum_pixels(
    source: Source, rows: range, columns: range, masks: Sequence[Source], live_time: Source | None
) -> tuple[np.ndarray, int, np.ndarray]:
    """Sum the spectra in these rows and columns that every mask keeps, a few windows at a time.

    Returns the spectrum, the number of pixels in it, and each detector's live time in them.
    """
    dtype = np.result_type(source.field.dtype, np.int64)
    ny, nx = source.field.map_shape
    in_rows, in_columns = np.isin(np.arange(ny), rows), np.isin(np.arange(nx), columns)

    def of_window(window: Window) -> tuple[Any, int, Any]:
        keep = np.outer(in_rows[window.slices[0]], in_columns[window.slices[1]])
        for mask in masks:
            keep = keep & read_mask(mask, window) if keep.any() else keep
        if not keep.any():
            return 0, 0, 0
        y, x = np.nonzero(keep)
        used = Window(int(y.min()), int(y.max()) + 1, int(x.min()), int(x.max()) + 1)
        keep, window = keep[used.slices], used.shifted(window.y0, window.x0)
        values, measured = read_window(source, window)
        kept = valid_spectra([window], values, keep if measured is None else keep & measured)
        times = read_scaler(live_time, window) if live_time else np.zeros((1, *window.shape))
        seconds = times[:, kept.y - window.y0, kept.x - window.x0].sum(axis=1)
        return kept.spectra.sum(axis=(0, 1), dtype=dtype), len(kept.y), seconds

    total, pixels, times = np.zeros(source.field.depth, dtype), 0, np.zeros(1)
    with ThreadPoolExecutor(min(_MOST_THREADS, dask.system.CPU_COUNT)) as pool:
        for spectrum, count, time in pool.map(of_window, _windows(source, in_rows, in_columns)):
            total, pixels, times = total + spectrum, pixels + count, times + time
    return total, pixels, times


def _windows(source: Source, *wanted: np.ndarray) -> Iterator[Window]:
    """The windows of one read each that hold any of the wanted rows and columns."""
    spans = []
    for sizes, chosen in zip(_chunks(source), wanted, strict=True):
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        spans.append([(start, stop) for start, stop in edges if chosen[start:stop].any()])
    return (Window(*y, *x) for y, x in itertools.product(*spans))


def _chunks(source: Source) -> Chunks:
    """The heights and widths of the reads: whole stored chunks, where they fit in memory."""
    values_a_pixel = math.prod(source.buffer_shape(Window(0, 1, 0, 1)))
    return da.core.normalize_chunks(
        "auto",
        source.field.map_shape,
        limit=max(_BYTES_A_READ // values_a_pixel, source.field.dtype.itemsize),
        dtype=source.field.dtype,
        previous_chunks=source.chunks,
    )
