"""The layout of Oxford Instruments' .h5oina: flat lists of pixels, described by a header."""

import numpy as np

from xrfmap.fields import Coordinate, Detector
from xrfmap.formats.axes import POINTS
from xrfmap.formats.description import Scaler, ScanDescription
from xrfmap.formats.energies import calibration
from xrfmap.formats.layouts.tree import Tree, leaf
from xrfmap.grid import Shape
from xrfmap.readers import limits
from xrfmap.readers.attributes import number
from xrfmap.readers.base import Array
from xrfmap.readers.views import Picked

_LAYOUT = "Oxford h5oina"


def find(tree: Tree) -> list[ScanDescription]:
    scans = []
    for entry in tree.entries(r"\d+"):
        alike: dict[tuple[Shape, tuple[int, ...] | None], list[str]] = {}
        for group in tree.children(entry, r"EDS ?\d*"):
            if not (shape := _shape(tree, group)):
                continue
            if tree.rank(spectra := f"{group}/Data/Spectrum") == 2:
                alike.setdefault((shape, tree.shape(spectra)), []).append(group)
            scans += _element_maps(tree, group, shape)
        scans += [_scan(tree, groups, shape) for (shape, _), groups in alike.items()]
    return scans


def _header(tree: Tree, group: str, key: str) -> float | None:
    return number(tree.values(f"{group}/Header/{key}"))


def _shape(tree: Tree, group: str) -> Shape | None:
    ny, nx = (int(_header(tree, group, f"{axis} Cells") or 0) for axis in "YX")
    return (ny, nx) if 0 < min(ny, nx) <= max(ny, nx) <= limits.MAX_SIDE else None


def _coords(tree: Tree, group: str, shape: Shape) -> dict[str, Coordinate]:
    steps = (_header(tree, group, f"{axis} Step") for axis in "YX")
    return {
        dim: Coordinate(dim, step * np.arange(size), "um")
        for dim, size, step in zip("yx", shape, steps, strict=True)
        if step
    }


def _column(tree: Tree, name: str) -> Array | None:
    """One value a pixel, which may be stored as a table of one column."""
    if not (shape := tree.shape(name)) or shape[1:] not in ((), (1,)):
        return None
    array = tree.array(name, direct=False)
    return Picked(array, 1, 0) if shape[1:] else array


def _scan(tree: Tree, groups: list[str], shape: Shape) -> ScanDescription:
    scalers = {}
    for key in ("Live Time", "Real Time"):
        times = tuple(filter(None, (_column(tree, f"{group}/Data/{key}") for group in groups)))
        if len(times) == len(groups):
            scalers[key] = Scaler(times, f"{groups[0]}/Data/{key}", units="s")
    detectors = []
    for group in groups:
        # Despite its name, `Start Channel` is the energy of channel 0.
        terms = (_header(tree, group, key) for key in ("Start Channel", "Channel Width"))
        detectors.append(Detector(leaf(group), calibration(*terms, units="eV")))
    return ScanDescription(
        _LAYOUT,
        tuple(tree.array(f"{group}/Data/Spectrum") for group in groups),
        POINTS,
        shape=shape,
        snake=False,
        detectors=tuple(detectors),
        scalers=scalers,
        coords=_coords(tree, groups[0], shape),
        origins=dict.fromkeys(("shape", "calibration"), f"{groups[0]}/Header"),
    )


def _element_maps(tree: Tree, group: str, shape: Shape) -> list[ScanDescription]:
    """AZtec's own results, which are all that files before version 7 hold."""
    names = [name for kind in tree.children(f"{group}/Data") for name in tree.children(kind)]
    coords = _coords(tree, group, shape)
    return [
        ScanDescription(
            _LAYOUT, (array,), ("point",), shape=shape, coords=coords, by_name_only=True
        )
        for name in names
        if (array := _column(tree, name))
    ]
