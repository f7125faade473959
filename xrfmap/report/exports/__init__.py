"""Export a result for other programs. Each format has a module with a function `export`."""

import importlib
import os
from collections.abc import Iterable
from pathlib import Path

from xrfmap.errors import InputError, unknown
from xrfmap.report.destination import target_path
from xrfmap.report.result_reader import StoredResult

FORMATS = ("tiff", "csv", "nexus")
_SUFFIXES = {"tif": "tiff", "nxs": "nexus", "nx": "nexus", "h5": "nexus", "hdf5": "nexus"}


def export(
    store: Path,
    path: str | os.PathLike,
    format: str | None,
    steps: Iterable[str] | str | None,
    overwrite: bool,
) -> list[Path]:
    """Write the files, and return their paths."""
    result = StoredResult.open(store)
    target = target_path(path, [store, *result.sources])
    spelled = (target.suffix if format is None else format).lower().strip(". ")
    name = _SUFFIXES.get(spelled, spelled)
    if name not in FORMATS:
        if format is None:
            raise InputError(f"choose a format for {target}: {', '.join(FORMATS)}")
        raise InputError(unknown("format", format, FORMATS))
    writer = importlib.import_module(f"{__name__}.{name}")
    return writer.export(result, result.chosen(steps), target, overwrite)
