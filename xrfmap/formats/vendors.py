"""Read Bruker .bcf and EDAX .spd maps through RosettaSciIO, an optional library under the GPL."""

import contextlib
import functools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from xrfmap.errors import InputError
from xrfmap.fields import CUBE, IMAGE, Coordinate
from xrfmap.formats.description import Scaler, ScanDescription, undecided
from xrfmap.formats.energies import beam_energy, calibration
from xrfmap.formats.extras import imported
from xrfmap.formats.options import ReadOptions
from xrfmap.readers import limits
from xrfmap.readers.base import Array
from xrfmap.readers.raw import RawArray
from xrfmap.readers.views import Listed
from xrfmap.readers.whole import WholeArray

NAME = "Bruker .bcf, EDAX .spd"
_BRUKER, _EDAX = b"AAMVHFSS", b"MAPSPECTRA_DATA"


def recognises(path: Path, start: bytes) -> bool:
    return start.startswith((_BRUKER, _EDAX))


def find_scan(path: Path, options: ReadOptions, is_row: bool) -> ScanDescription:
    with path.open("rb") as file:
        is_bruker = file.read(len(_BRUKER)) == _BRUKER
    with _as_input_error(path):
        return _bruker(path, options.dataset) if is_bruker else _edax(path, options.dataset)


@contextlib.contextmanager
def _as_input_error(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # The library trusts the file, so a damaged one can fail in any way.
        raise InputError(
            f"{path} is damaged or holds no map of spectra: {type(error).__name__}: {error}"
        ) from None


def _bruker(path: Path, dataset: str | None) -> ScanDescription:
    library, file = _bcf(path)
    maps = {f"/{index}": _hypermap(library, file, index, True) for index in file.available_indexes}
    name = "/" + dataset.strip("/") if dataset else f"/{file.def_index}"
    if name not in maps or (len(maps) > 1 and not dataset):
        problem = f"has no map {dataset!r}. It has" if dataset else "holds a map for each detector"
        raise undecided(path, problem, {key: each["data"].shape for key, each in maps.items()})
    signal = maps[name]
    shape, dtype = tuple(map(int, signal["data"].shape)), signal["data"].dtype
    decode = functools.partial(_bruker_spectra, path, name[1:], shape, dtype)
    array = WholeArray(path, shape, dtype, decode)
    array.name, array.reader = name, "RosettaSciIO"
    return _described("Bruker .bcf", array, signal, _dwell(array, signal["original_metadata"]))


def _bcf(path: Path) -> tuple[Any, Any]:
    # The public `file_reader` picks a dtype from the mean spectrum, in which a grain can overflow.
    library = imported("rsciio.bruker._api", "vendors", path)
    file = library.BCF_reader(str(path))
    estimate = file.header.estimate_map_depth
    file.header.estimate_map_depth = lambda **keys: (
        np.uint16 if np.dtype(estimate(**keys)).itemsize == 1 else np.uint32
    )
    return library, file


def _hypermap(library: Any, file: Any, index: int, lazy: bool) -> dict[str, Any]:
    return library.bcf_hyperspectra(file, index=index, downsample=1, lazy=lazy)[0]


def _bruker_spectra(path: Path, index: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Decode a map in a process of its own, since a damaged file can crash the library."""
    values = np.empty(shape, dtype)
    command = [sys.executable, "-P", "-m", __name__, str(path), index]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        received = child.stdout.readinto(values)  # type: ignore[union-attr]
    if child.returncode or received != values.nbytes:
        raise InputError(
            f"RosettaSciIO could not decode it (status {child.returncode}): the file is damaged, "
            f"or there is no memory for its {values.nbytes:,} bytes"
        )
    return values


def _send_bruker_spectra(path: Path, index: int) -> None:
    try:
        with _as_input_error(path):
            sys.stdout.buffer.write(_hypermap(*_bcf(path), index, False)["data"].data)
    except InputError as error:
        sys.exit(str(error))


def _dwell(array: Array, header: dict[str, Any]) -> dict[str, Scaler]:
    """Each row's real time. Those above where the last frame stopped were swept once more."""
    sweeps = np.atleast_1d(header.get("Line counter", ())).astype(float)
    settings = header.get("DSP Configuration", {})
    keys = ("PixelTime", "PixelAverage", "LineAverage")
    seconds = 1e-6 * np.prod([float(settings.get(key) or 0) for key in keys])
    if sweeps.shape != array.shape[:1] or not (seconds > 0 and sweeps.any()):
        return {}
    times = (Listed(sweeps * seconds, array),)
    return {"real_time": Scaler(times, "the sweeps of each line", along=0, units="s")}


def _edax(path: Path, dataset: str | None) -> ScanDescription:
    if dataset:
        raise InputError(f"{path} is an EDAX map, which has no dataset {dataset!r}")
    (signal,) = imported("rsciio.edax", "vendors", path).file_reader(str(path), lazy=True)
    offset = int(signal["original_metadata"]["spd_header"]["dataOffset"])
    array = RawArray(path, offset, tuple(map(int, signal["data"].shape)), signal["data"].dtype)
    beside = (path.with_suffix(".spc"), path.with_name(f"{path.stem}_Img.ipr"))
    array.files = (path, *(file for file in beside if file.is_file()))
    return _described("EDAX .spd", array, signal, {})


def _described(
    layout: str, array: Array, signal: dict[str, Any], scalers: dict[str, Scaler]
) -> ScanDescription:
    limits.refuse_beyond(limits.MAX_SIDE, max(array.shape), "values along one axis", array.label)
    *pixels, energy = signal["axes"]
    coords = {
        dim: Coordinate(dim, axis["offset"] + axis["scale"] * np.arange(size), axis["units"])
        for dim, axis, size in zip(IMAGE, pixels, array.shape, strict=False)
        if axis.get("units") not in (None, "pix") and axis["scale"]
    }
    terms = (energy["offset"], energy["scale"]) if energy.get("units") else ()
    instruments = signal["metadata"].get("Acquisition_instrument", {}).values()
    voltage = next((each.get("beam_energy") for each in instruments), None)
    return ScanDescription(
        layout,
        (array,),
        CUBE,
        snake=False,
        calibration=calibration(*terms, units=energy.get("units") or ""),
        incident_energy=beam_energy(voltage),
        scalers=scalers,
        coords=coords,
        origins={"calibration": "the header", "incident_energy": "the source's voltage"},
    )


if __name__ == "__main__":
    _send_bruker_spectra(Path(sys.argv[1]), int(sys.argv[2]))
