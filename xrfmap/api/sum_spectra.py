"""Each detector's sum spectrum, read in this process so that calibrating needs no cluster."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xrfmap.engine.scan import Scan, open_scan, read_mask, read_window
from xrfmap.engine.workflow import InputSettings
from xrfmap.errors import InputError
from xrfmap.fields import CUBE, Calibration, Detector
from xrfmap.grid import Grid, Window
from xrfmap.io.spectrum_file import holds_spectrum, read_spectrum
from xrfmap.settings import absolute_path

_WINDOW_BYTES = 16 << 20
_MOST_VALUES = 1 << 29
_THREADS = 8
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, eq=False)
class Sums:
    """`spectra` is (detector, channel). `origin` says in words what was summed."""

    spectra: np.ndarray
    origin: str
    detectors: tuple[Detector, ...] = ()
    calibration: Calibration | None = None
    incident_energy: float | None = None
    warnings: tuple[str, ...] = ()


def sum_spectra(source: Any, keys: dict[str, Any]) -> Sums:
    """Sum a map, opened with the `input` keys of a workflow, or read a single spectrum."""
    if isinstance(source, np.ndarray) and source.ndim == 1:
        return Sums(source[None], "a spectrum")
    named = isinstance(source, str | os.PathLike)
    if named and holds_spectrum(path := absolute_path(source)):
        counts, calibration = read_spectrum(path)
        return Sums(counts[None], path.name, calibration=calibration)
    scan = open_scan(source, InputSettings(**keys).relative_to(Path.cwd()))
    field = scan.field
    if field.dims != CUBE:
        raise InputError(f"calibrating needs spectra, but the input's axes are {list(field.dims)}")
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        spectra, pixels = np.zeros((max(len(field.detectors), 1), field.depth)), 0
        for part, count in pool.map(lambda window: _sum_of(scan, window), _windows(scan)):
            spectra += part
            pixels += count
    name = scan.files[0].name if named else "an array"
    origin = f"{pixels:,} of the {math.prod(field.map_shape):,} pixels of {name}"
    return Sums(
        spectra, origin, field.detectors, field.calibration, field.incident_energy, scan.warnings
    )


def _windows(scan: Scan) -> list[Window]:
    """Whole stored chunks where they fit: all of a map, or a part spread over a large one."""
    source, (ny, nx) = scan.source, scan.field.map_shape
    values = math.prod(source.buffer_shape(Window(0, 1, 0, 1)))
    pixels = max(1, _WINDOW_BYTES // (values * source.field.dtype.itemsize))

    def filled(chunk: int, room: int) -> int:
        return max(room // chunk * chunk or room, 1)

    tall = min(source.chunks[0], ny, pixels)
    wide = min(filled(source.chunks[1], pixels // tall), nx)
    tall = min(filled(tall, pixels // wide), ny)
    grid = Grid(Window.covering((ny, nx)), (tall, wide))
    wanted = max(1, _MOST_VALUES // (values * tall * wide))
    if wanted >= len(grid):
        return list(grid)
    # An even stride could keep to one column of the grid.
    picks = {int((0.5 + step * _GOLDEN) % 1 * len(grid)) for step in range(wanted)}
    return [grid[index] for index in sorted(picks)]


def _sum_of(scan: Scan, window: Window) -> tuple[np.ndarray, int]:
    values, measured = read_window(scan.source, window)
    keep = np.ones(window.shape, bool) if measured is None else measured
    if scan.mask is not None:
        keep = keep & read_mask(scan.mask, window)
    if values.dtype.kind == "f":
        keep = keep & np.isfinite(values).all(axis=(0, 3))
    kept = values.reshape(len(values), keep.size, -1) if keep.all() else values[:, keep]
    return kept.sum(axis=1, dtype=np.float64), int(keep.sum())
