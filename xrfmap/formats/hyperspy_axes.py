"""Read the axes of a HyperSpy signal, which .hspy and .zspy files describe alike."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xrfmap.fields import CUBE, IMAGE, Calibration, Coordinate
from xrfmap.formats.axes import POINTS, setting
from xrfmap.formats.description import Scaler, ScanDescription
from xrfmap.formats.energies import calibration, calibration_from_axis
from xrfmap.lengths import unit_named
from xrfmap.physics.units import kev_per
from xrfmap.readers.attributes import number, text
from xrfmap.readers.views import Constant

Axis = Mapping[str, Any]


def described_by(shape: tuple[int, ...], axes: Sequence[Axis]) -> dict[str, Any]:
    """The members of a ScanDescription that follow from a signal's `axis-N` groups.

    `axes` has the attributes of `axis-0`, `axis-1`... for the array `data` of this shape. An axis
    of unequal steps has its values under the key `axis`.
    """
    names = _names(shape, axes)
    if names is None:
        listed = ", ".join(text(axis.get("name")) or "unnamed" for axis in axes)
        doubt = f"its axes ({listed}) are not those of a map; set, for example, {setting(CUBE)}"
        return {"axes": None, "doubt": doubt}
    found: dict[str, Any] = {"axes": names, "snake": False, "coords": {}}
    for index, (name, size, axis) in enumerate(zip(names, shape, axes, strict=True)):
        if name == "channel":
            found["calibration"] = _calibration(axis)
            found["origins"] = {"calibration": f"axis-{index}"}
        elif name == "point":
            found["shape"] = (1, size)
        if name != "channel" and (positions := _positions(axis, size)):
            dim = "y" if name == "y" else "x"
            found["coords"][dim] = Coordinate(dim, *positions)
    return found


def with_live_time(scan: ScanDescription, stated: object, detector: str) -> ScanDescription:
    """Add the one live time that HyperSpy keeps in a detector's group, which is that of a pixel."""
    sizes = zip(scan.axes or (), scan.arrays[0].shape, strict=False)
    pixels = tuple(size for axis, size in sizes if axis != "channel")
    if not pixels or (live := number(stated) or 0) <= 0:
        return scan
    every = Scaler((Constant(live, pixels, scan.arrays[0]),), f"{detector}@live_time", units="s")
    return dataclasses.replace(scan, scalers={"live_time": every})


def _names(shape: tuple[int, ...], axes: Sequence[Axis]) -> tuple[str, ...] | None:
    """HyperSpy stores the scanned axes in the order (y, x), whatever they are called."""
    units = [text(axis.get("units")) for axis in axes]
    if len(axes) != len(shape) or any(unit in ("deg", "°", "degrees", "rad") for unit in units):
        return None
    spectral = [index for index, unit in enumerate(units) if kev_per(unit)]
    if not spectral:
        signal = [i for i, axis in enumerate(axes) if text(axis.get("navigate")) in ("False", "0")]
        spectral = signal if len(signal) == 1 else []
    if len(spectral) == 1 and len(shape) == 3:
        return (*IMAGE[: spectral[0]], "channel", *IMAGE[spectral[0] :])
    if len(spectral) == 1 and len(shape) == 2:
        return POINTS if spectral[0] else POINTS[::-1]
    return IMAGE if len(shape) == 2 and not spectral else None


def _calibration(axis: Axis) -> Calibration | None:
    if not kev_per(units := text(axis.get("units"))):
        return None
    if axis.get("axis") is not None:
        return calibration_from_axis(np.asarray(axis["axis"]), units)
    return calibration(axis.get("offset"), axis.get("scale"), units=units)


def _positions(axis: Axis, size: int) -> tuple[np.ndarray, str] | None:
    if not (unit := unit_named(text(axis.get("units")))):
        return None
    if axis.get("axis") is not None:
        listed = np.asarray(axis["axis"])
        fits = listed.shape == (size,) and listed.dtype.kind in "iuf"
        return (listed.astype(float), unit) if fits else None
    offset, scale = number(axis.get("offset")) or 0.0, number(axis.get("scale"))
    return (offset + scale * np.arange(size), unit) if scale else None
