"""Find scalers, positions and energies near the spectra, in an HDF5 file of no strict layout."""

import dataclasses
import math
import re
from collections.abc import Collection

from xrfmap.fields import Calibration, Detector
from xrfmap.formats.description import Scaler, ScanDescription, detector_axis
from xrfmap.formats.energies import beam_energy, calibration, calibration_from_axis
from xrfmap.formats.layouts.dead_time import with_dead_time
from xrfmap.formats.layouts.detectors import shared_members
from xrfmap.formats.layouts.quantities import constant, scaler
from xrfmap.formats.layouts.tree import Tree, is_under, join, leaf, parent
from xrfmap.formats.roles import DWELL_NAMES, plain, role_named
from xrfmap.readers.attributes import number, text
from xrfmap.readers.views import Picked

# Earlier results, and tables that have three axes but hold no spectra.
_NOT_SPECTRA = re.compile(
    r"xrf_(fits?|roi|analyzed).*|element_maps|roimap|piquant|fit(s|ted|_.*)?|results?"
    r"|scal[ae]rs|positions",
    re.IGNORECASE,
)
_POSITION = re.compile(
    r"(?:pos|position|sam|sample|stage|motor)?([xy])(?:pos|positions?|axis)?(mm|um|nm)?"
)
_BEAM = ("monochromator/energy", "DCM/energy", "mono/energy", "beam/incident_energy")
_CALIBRATION_KEYS = (
    (("offset_eV", "eV_per_channel"), "eV"),
    (("offset_keV", "keV_per_channel"), "keV"),
    (("cal_offset", "cal_slope", "cal_quad"), ""),
)


def is_result(tree: Tree, name: str) -> bool:
    """Whether this group or dataset holds what a program made of the spectra."""
    return (
        bool(_NOT_SPECTRA.fullmatch(leaf(name))) or text(tree.attr(name, "NX_class")) == "NXprocess"
    )


def with_metadata(
    tree: Tree, scan: ScanDescription, root: str, rivals: Collection[str] = ()
) -> ScanDescription:
    """Add the scalers, positions, calibrations and beam energy that are found under `root`.

    Nothing is taken from the groups of `rivals`, the file's other maps.
    """
    axes = tree.options.axes or scan.axes
    array = scan.arrays[0]
    if axes is None or len(axes) != len(array.shape) or not {"channel", "component"} & set(axes):
        return scan
    sizes = dict(zip(axes, array.shape, strict=True))
    pixels = tuple(size for axis, size in sizes.items() if axis in ("y", "x", "point"))
    groups = [parent(each.name) for each in scan.arrays]
    count = sizes.get("detector") or len(scan.arrays)
    nearby = _nearby(tree, groups, root, rivals)

    scalers, misshapen = _scalers(tree, [n for n in nearby if n != array.name], pixels, count)
    if len(set(groups)) > 1:
        shared = shared_members(tree, groups, len(pixels))
        shared.pop(leaf(array.name), None)
        scalers = shared | {name: each for name, each in scalers.items() if name not in shared}
        for name in map(leaf, tree.children(groups[0])):
            if (
                (role := role_named(name))
                and name not in shared
                and tree.shape(join(groups[0], name))
            ):
                misshapen.setdefault(role, scaler(tree, join(groups[0], name)))

    calibrations = [_calibration(tree, each.name, sizes.get("channel")) for each in scan.arrays]
    detectors = scan.detectors
    if len(scan.arrays) > 1:
        pairs = zip(detectors, calibrations, strict=True)
        detectors = tuple(Detector(detector.name, found) for detector, (found, _) in pairs)
    energy, energy_origin = find_beam_energy(tree, root)
    return dataclasses.replace(
        scan,
        scalers=with_dead_time(scalers),
        misshapen=misshapen,
        positions=scan.positions if any(scan.positions) else _positions(tree, nearby, axes, pixels),
        detectors=detectors,
        calibration=scan.calibration or (calibrations[0][0] if len(calibrations) == 1 else None),
        incident_energy=energy,
        origins={
            "calibration": calibrations[0][1],
            "incident_energy": energy_origin,
            **scan.origins,
        },
    )


def _scalers(
    tree: Tree, names: list[str], pixels: tuple[int, ...], detectors: int
) -> tuple[dict[str, Scaler], dict[str, Scaler]]:
    """The datasets with one value a pixel, by name; and those of a wrong shape, by role."""
    scalers: dict[str, Scaler] = {}
    misshapen: dict[str, Scaler] = {}
    dwells: dict[str, Scaler] = {}
    for name in names:
        shape = tree.shape(name) or ()
        key = leaf(parent(name)) if leaf(name) in ("data", "value") else leaf(name)
        if leaf(name) == "data" and text(tree.attr(parent(name), "NX_class")) == "NXmonitor":
            key = "i0"
        axis, role = detector_axis(shape, pixels, detectors), role_named(key)
        # The lists of a scan that was stopped end at different points.
        is_list = len(shape) == 1 and (len(pixels) == 1 or shape[0] == math.prod(pixels))
        if plain(key) in DWELL_NAMES and math.prod(shape) == 1:
            if (number(tree.values(name)) or 0) > 0:
                dwells.setdefault(key, constant(tree, name, pixels))
        elif shape == pixels or axis is not None or (role and is_list):
            scalers.setdefault(key, dataclasses.replace(scaler(tree, name), detector_axis=axis))
        elif role:
            misshapen.setdefault(role, scaler(tree, name))
    if not any(role_named(key) == "real_time" and not s.is_clock for key, s in scalers.items()):
        scalers |= dwells
    return scalers, misshapen


def _nearby(tree: Tree, own: list[str], root: str, rivals: Collection[str]) -> list[str]:
    """The datasets under `root`, those beside the spectra first."""

    def belongs(name: str) -> bool:
        if any(is_under(group, name) for group in own):
            return len(set(own)) == 1 or name not in own
        if tree.is_group(name) and any(is_under(rival, name) for rival in rivals):
            return False
        return not is_result(tree, name) or leaf(name).casefold().startswith(("scal", "pos"))

    names = [name for name in tree.walk(root, belongs) if tree.shape(name) is not None]
    return sorted(names, key=lambda name: parent(name) not in own)


def _positions(
    tree: Tree, nearby: list[str], axes: tuple[str, ...], pixels: tuple[int, ...]
) -> tuple[Scaler | None, Scaler | None]:
    spatial = [axis for axis in axes if axis in ("y", "x")]
    found: dict[str, Scaler] = {}
    for name in sorted(nearby, key=lambda name: leaf(name) == "xyz"):
        shape = tree.shape(name) or ()
        if leaf(name) == "xyz" and shape == (*pixels, 3):
            array, units = tree.array(name, direct=False), tree.units(name)
            for index, dim in enumerate("xy"):
                plane = Picked(array, len(pixels), index)
                found.setdefault(dim, Scaler((plane,), f"{name} [{index}]", units=units))
        if not (match := _POSITION.fullmatch(plain(leaf(name)))):
            continue
        dim, units = match[1], match[2] or ""
        if len(shape) == len(pixels) and shape[1:] == pixels[1:]:
            found.setdefault(dim, scaler(tree, name, units=units))
        elif len(shape) == 1 and spatial:
            found.setdefault(dim, scaler(tree, name, along=spatial.index(dim), units=units))
    return (found.get("y"), found.get("x"))


def _calibration(tree: Tree, name: str, channels: int | None) -> tuple[Calibration | None, str]:
    for holder in (name, parent(name)):
        for keys, units in _CALIBRATION_KEYS:
            if found := calibration(*(tree.attr(holder, key) for key in keys), units=units):
                return found, f"{holder}@{keys[1]}"
    energy = join(parent(name), "energy")
    if tree.shape(energy) == (channels,):
        return calibration_from_axis(tree.values(energy), tree.units(energy)), energy
    return None, ""


def find_beam_energy(tree: Tree, entry: str) -> tuple[float | None, str]:
    """The beam's energy in keV, or None, and the path at which it was found."""
    instrument = join(entry, "instrument")
    names = [join(instrument, name) for name in _BEAM] + [
        join(group, "energy")
        for group in tree.children(instrument)
        if text(tree.attr(group, "NX_class")) == "NXmonochromator"
    ]
    names += [join(entry, "sample/beam/incident_energy"), join(entry, "incident_energy")]
    names += [join(instrument, "positioners/energy")]
    for name in names:
        if energy := beam_energy(tree.values(name), tree.units(name)):
            return energy, name
    energy = beam_energy(tree.attr(entry, "incident_energy"))
    return energy, f"{entry}@incident_energy" if energy else ""
