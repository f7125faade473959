"""Describe a file that holds one spectrum as a map of one pixel."""

from pathlib import Path

import numpy as np

from xrfmap.boxes import Box
from xrfmap.errors import InputError
from xrfmap.fields import CUBE
from xrfmap.formats.description import ScanDescription
from xrfmap.formats.options import ReadOptions
from xrfmap.formats.spectrum_file import read_spectrum
from xrfmap.readers.base import Array


class _Counts(Array):
    """The parsed counts. They are few enough to be pickled with the description."""

    def __init__(self, path: Path, counts: np.ndarray) -> None:
        self._counts = counts[None, None]
        self.files, self.shape, self.dtype = (path,), self._counts.shape, counts.dtype

    def read(self, box: Box, out: np.ndarray) -> None:
        out[...] = self._counts[box]


def find_scan(path: Path, options: ReadOptions) -> ScanDescription:
    if options.dataset:
        raise InputError(f"{path} holds one spectrum, and no dataset {options.dataset!r}")
    counts, calibration = read_spectrum(path)
    return ScanDescription("one spectrum", (_Counts(path, counts),), CUBE, calibration=calibration)
