"""Read the mesh and line scans of SPEC files, with their `@A` spectra, through silx."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from xrfmap.errors import InputError
from xrfmap.fields import Calibration, Detector
from xrfmap.formats.axes import DETECTOR_POINTS
from xrfmap.formats.description import Scaler, ScanDescription, undecided
from xrfmap.formats.energies import beam_energy, calibration, cropped_at
from xrfmap.formats.extras import imported
from xrfmap.formats.motors import row_length
from xrfmap.formats.options import ReadOptions
from xrfmap.formats.roles import plain, role_named
from xrfmap.readers import limits
from xrfmap.readers.views import Listed
from xrfmap.readers.whole import WholeArray

NAME = "SPEC"
# mesh fast_motor start end intervals slow_motor start end intervals time
_MESH = re.compile(r"\w*mesh\w*\s+(\S+)\s+\S+\s+\S+\s+(\d{1,9})\s+(\S+)\s+\S+\s+\S+\s+(\d{1,9})\b")
_LINE = re.compile(r"[ad]\d?scan\s")
_BEAM = ("energy", "mono", "monoenergy", "monoe")


def recognises(path: Path, start: bytes) -> bool:
    # A file with one spectrum is not a map, even if SPEC wrote it.
    is_spec = start.lstrip().startswith((b"#F", b"#E ", b"#S ", b"#C "))
    of_scan = rb"#L (?!(?i: *(channel|energy)s? +(energy +)?counts\b))"
    return is_spec and _count(path, of_scan) > 0 and _count(path, rb"@A") != 1


def is_companion(path: Path) -> bool:
    """Whether this file holds no mesh or no spectra, so that a batch skips it."""
    return not (_count(path, rb"#S +\d+ +\w*mesh") and _count(path, rb"@A"))


def _count(path: Path, pattern: bytes) -> int:
    """How many lines start with this pattern, counting no further than 2."""
    with path.open("rb") as file:
        return sum(1 for _ in itertools.islice(filter(re.compile(pattern).match, file), 2))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    specfile = imported("silx.io.specfile", "spec", path)
    limits.refuse_beyond(limits.MAX_SPEC_BYTES, path.stat().st_size, "bytes", str(path))
    try:
        with contextlib.closing(specfile.SpecFile(str(path))) as file:
            yield file
    except InputError:
        raise
    except (specfile.SfError, OSError, LookupError, ValueError) as error:
        raise InputError(f"{path} is a damaged SPEC file: {error}") from None


def find_scan(path: Path, options: ReadOptions, is_row: bool) -> ScanDescription:
    with _opened(path) as file:
        key = _chosen(path, file, options.dataset, with_spectra=True)
        scan = file[key]
        columns = _columns(path, scan)
        points = columns.shape[1]
        # A scan may stop between a point's spectra and its line of counters.
        detectors = round(len(scan.mca) / points)
        is_stopped = (shape := _shape(scan)) and points < shape[0] * shape[1]
        if not detectors or abs(len(scan.mca) - detectors * points) > detectors * bool(is_stopped):
            raise InputError(
                f"{path}::/{key} has {len(scan.mca):,} spectra for {points:,} points, so some are "
                "lost and the rest cannot be placed"
            )
        points = min(points, len(scan.mca) // detectors)
        if not points:
            raise InputError(f"{path}::/{key} was stopped before its first point")
        first, step = _channels(scan)
        stored = (points, detectors, len(scan.mca[0]))
        decode = functools.partial(_spectra, path, key, stored)
        array = WholeArray(path, stored, np.dtype(np.float32), decode)
        array.name, array.reader = f"/{key}", "silx"
        found = _calibrations(scan, first + (step - 1) / 2, step)
        found = found if len(found) == detectors else found[:1] * detectors or [None] * detectors
        described = ScanDescription(
            "SPEC",
            (array,),
            DETECTOR_POINTS,
            detectors=tuple(Detector(str(index), each) for index, each in enumerate(found)),
            attrs=cropped_at(first // step),
        )
        return _with_counters(described, scan, columns[:, :points])


def find_scalers(path: Path, options: ReadOptions) -> ScanDescription:
    """Describe a scan's counters. Its first column stands in the place of the spectra."""
    with _opened(path) as file:
        key = _chosen(path, file, options.dataset, with_spectra=False)
        columns = _columns(path, file[key])
        array = WholeArray(path, columns[0].shape, columns.dtype, columns[0].copy)
        array.name = f"/{key}"
        return _with_counters(ScanDescription("SPEC", (array,), ("point",)), file[key], columns)


def _chosen(path: Path, file: Any, dataset: str | None, with_spectra: bool) -> str:
    """silx's key, such as 3.1, of the scan that the user names, or else of the only map."""
    keys = file.keys()
    if name := (dataset or "").strip("/"):
        named = [key for key in keys if name in (key, key.partition(".")[0])]
        if not named:
            raise InputError(f"{path} has no scan {name!r}; it has {', '.join(keys[:40])}")
        keys = named
    keys = [key for key in keys if not with_spectra or len(file[key].mca)]
    keys = [key for key in keys if _shape(file[key])] or keys
    if not keys:
        raise InputError(
            f"{path} holds no `@A` spectra{f' in scan {name}' * bool(name)}. If they are in a file "
            f"of their own, open that with `scalers: {path.name}` (--scalers)"
        )
    if len(keys) > 1:
        shapes = {f"/{key}": _shape(file[key]) or file[key].data.shape[1:] for key in keys}
        raise undecided(path, "holds several scans that could be the map", shapes)
    return keys[0]


def _command(scan: Any) -> str:
    return scan.scan_header_dict.get("S", "").strip().partition(" ")[2].strip()


def _shape(scan: Any) -> tuple[int, int] | None:
    mesh = _MESH.match(_command(scan))
    return (int(mesh[4]) + 1, int(mesh[2]) + 1) if mesh else None


def _columns(path: Path, scan: Any) -> np.ndarray:
    """The motors and counters as (column, point)."""
    columns = np.array(scan.data, np.float64)
    if not columns.size or len(columns) != len(scan.labels):
        raise InputError(f"scan {scan.number} of {path} has no points with a value for each label")
    # silx passes over a damaged line, and every point after it would move up by one.
    if (shape := _shape(scan)) and min(shape) > 1 and len(columns) > 1:
        is_stopped = shape[1] + 1 < columns.shape[1] < shape[0] * shape[1]
        if is_stopped and row_length(columns[1], columns[0]) != shape[1]:
            raise InputError(
                f"scan {scan.number} of {path} has lost a line: its positions are not those of the "
                f"first {columns.shape[1]:,} points of a {shape[0]}x{shape[1]} mesh"
            )
    return columns


def _channels(scan: Any) -> tuple[int, int]:
    """The first channel that was saved, and how many were summed into each."""
    numbers = scan.mca_header_dict.get("CHANN", "").split()[:4]
    first, step = (int(numbers[1]), int(numbers[3])) if len(numbers) == 4 else (0, 1)
    if not (0 <= first < limits.MAX_CHANNELS and step > 0):
        raise ValueError(f"#@CHANN {' '.join(numbers)} lists no channels")
    return first, step


def _calibrations(scan: Any, start: float, step: int) -> list[Calibration | None]:
    """Each #@CALIB line, for stored channels whose centres are `step` apart from `start` on."""
    lines = scan.mca_header_dict.get("CALIB", "").splitlines()
    return [
        each
        and Calibration(
            float(each.energy(start)),
            step * (each.gain + 2 * each.quadratic * start),
            step**2 * each.quadratic,
        )
        for each in (calibration(*map(float, line.split())) for line in lines)
    ]


def _spectra(path: Path, key: str, shape: tuple[int, int, int]) -> np.ndarray:
    values = np.zeros(shape, np.float32)
    with _opened(path) as file:
        scan = file[key]
        for index, spectrum in enumerate(values.reshape(-1, shape[2])):
            if len(counts := scan.mca[index]) != len(spectrum):
                raise InputError(
                    f"spectrum {index + 1:,} has {len(counts):,} channels, not {len(spectrum):,}"
                )
            spectrum[...] = counts
    return values


def _with_counters(described: ScanDescription, scan: Any, columns: np.ndarray) -> ScanDescription:
    shape = _shape(scan)
    scalers: dict[str, Scaler] = {}
    for label, values in zip(scan.labels, columns, strict=True):
        role = role_named(label)
        scalers[label] = Scaler(
            (Listed(values, described.arrays[0]),),
            f"the column {label}",
            units="s" if role in ("live_time", "real_time") else "",
            kind="counted",
        )
    motors = list(scalers.values())
    if "i0" not in map(role_named, scalers) and "Monitor" in scalers:
        scalers["i0"] = scalers["Monitor"]
    positions: tuple[Scaler | None, Scaler | None] = (None, None)
    if shape and len(motors) > 1:
        positions = (motors[1], motors[0])
    elif _LINE.match(_command(scan)):
        shape, positions = (1, columns.shape[1]), (None, motors[0])
    at_start = dict(zip(map(plain, scan.motor_names), scan.motor_positions, strict=False))
    beam = next((name for name in _BEAM if name in at_start), "")
    return dataclasses.replace(
        described,
        shape=shape,
        scalers=scalers,
        positions=positions,
        incident_energy=beam_energy(at_start.get(beam)),
        origins={"shape": "#S", "calibration": "#@CALIB", "incident_energy": f"the motor {beam}"},
    )
