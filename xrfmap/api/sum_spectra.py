"""Read each detector's sum spectrum in this process, so that calibrating needs no cluster."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xrfmap.api.job_source import as_map, is_spectrum
from xrfmap.engine.job_input import open_input
from xrfmap.engine.sums import summed
from xrfmap.engine.workflow import InputSettings
from xrfmap.errors import InputError
from xrfmap.fields import CUBE, Calibration, Detector
from xrfmap.formats.spectrum_file import holds_spectrum, read_spectrum
from xrfmap.settings import absolute_path
from xrfmap.sources.arrays import open_array


@dataclass(frozen=True, eq=False)
class Sums:
    """Sum `spectra` as (detector, channel). `origin` says in words what was summed."""

    spectra: np.ndarray
    origin: str
    is_map: bool = False
    detectors: tuple[Detector, ...] = ()
    calibration: Calibration | None = None
    incident_energy: float | None = None
    warnings: tuple[str, ...] = ()
    first_channel: float = 0


def sum_spectra(source: Any, keys: dict[str, Any]) -> Sums:
    """Sum a map, opened with the `input` keys of a workflow, or read a single spectrum."""
    if is_spectrum(source):
        scale = open_array(as_map(source)).field.calibration
        counts = np.nan_to_num(np.asarray(source), posinf=0, neginf=0)
        return Sums(counts[None], "a spectrum", calibration=scale)
    named = isinstance(source, str | os.PathLike)
    if named and holds_spectrum(path := absolute_path(source)):
        counts, calibration = read_spectrum(path)
        return Sums(counts[None], path.name, calibration=calibration)
    scan = open_input(source, InputSettings(**keys).relative_to(Path.cwd()))
    field = scan.field
    if field.dims != CUBE:
        raise InputError(f"calibrating needs spectra, but the input's axes are {list(field.dims)}")
    spectra, pixels = summed(scan)
    name = scan.files[0].name if named else "an array"
    origin = f"{pixels:,} of the {math.prod(field.map_shape):,} pixels of {name}"
    return Sums(
        spectra,
        origin,
        True,
        field.detectors,
        field.calibration,
        field.incident_energy,
        scan.warnings,
        first_channel=field.first_channel,
    )
