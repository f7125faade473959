"""Find the energy scale that is stored beside the spectra, and the first channel's number."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from xrfmap.fields import Calibration, Detector
from xrfmap.formats.description import ScanDescription
from xrfmap.formats.energies import calibration, calibration_from_axis, cropped_at, first_channel
from xrfmap.formats.layouts.tree import Tree, join, leaf, parent
from xrfmap.physics.units import kev_per
from xrfmap.readers.attributes import text
from xrfmap.readers.limits import MAX_CHANNELS, MAX_DETECTORS

# Datasets beside the spectra that describe their channels, and so are no scalers.
NAMES = ("calibration", "channels", "channel", "energy", "energies")
_ATTRIBUTES = (
    (("offset_eV", "eV_per_channel"), "eV"),
    (("offset_keV", "keV_per_channel"), "keV"),
    (("cal_offset", "cal_slope", "cal_quad"), ""),
)


@dataclass(frozen=True)
class Channels:
    """What a file says of a spectrum's channels. `calibration` counts from the first stored one."""

    calibration: Calibration | None = None
    origin: str = ""
    first: int = 0


def with_channels(tree: Tree, scan: ScanDescription, axis: str = "") -> ScanDescription:
    """Add the first channel, and the calibration of the scan or of each of its detectors."""
    sizes = dict(zip(tree.options.axes or scan.axes or (), scan.arrays[0].shape, strict=False))
    if not (count := sizes.get("channel")):
        return scan
    found = [channels_of(tree, array.name, count, axis) for array in scan.arrays]
    detectors, shared = scan.detectors, found[0].calibration if len(found) == 1 else None
    if not shared and len(found) == 1 and 1 < sizes.get("detector", 0) <= MAX_DETECTORS:
        rows = range(sizes["detector"])
        found = [channels_of(tree, scan.arrays[0].name, count, axis, row) for row in rows]
        if len(detectors) != len(rows):
            detectors = tuple(Detector(str(row)) for row in rows)
    if len(detectors) == len(found):
        pairs = zip(detectors, found, strict=True)
        detectors = tuple(Detector(detector.name, own.calibration) for detector, own in pairs)
    return replace(
        scan,
        calibration=shared,
        detectors=detectors,
        attrs={**scan.attrs, **cropped_at(found[0].first)},
        origins={**scan.origins, "calibration": found[0].origin},
    )


def channels_of(
    tree: Tree, spectra: str, count: int, axis: str = "", detector: int | None = None
) -> Channels:
    """Describe the `count` channels of the dataset `spectra`.

    `axis` is the dataset that labels them, if the file names one. `detector` picks a row of tables
    that have one for each detector.
    """
    groups = _groups(tree, spectra)
    axes = [axis] * bool(axis) + [join(group, name) for group in groups for name in NAMES[1:]]
    numbers, scales = np.arange(count), []
    for name in dict.fromkeys(axes):
        values = _row(tree, name, detector)
        if not count or values is None or values.shape not in ((count,), (count + 1,)):
            continue
        if _counts_channels(tree, name, values):
            numbers = max(numbers, values[:count], key=lambda each: each[-1])
        elif scale := calibration_from_axis(values, tree.units(name), count):
            scales.append((scale, name))
    first = first_channel(numbers)
    if scales:
        return Channels(*scales[0], first)
    scale, origin = _stated(tree, [spectra, *groups], count, detector)
    if scale and (numbers != first + np.arange(count)).any():
        return Channels(calibration_from_axis(scale.energy(numbers), "keV"), origin)
    return Channels(scale and scale.shifted(first), origin, first)


def _groups(tree: Tree, spectra: str) -> list[str]:
    """The group of the spectra, and that of their detector if they are a link to its data."""
    detectors = tree.children(join(parent(parent(spectra)), "instrument"))
    own = [g for g in detectors if tree.identity(join(g, "data")) == tree.identity(spectra)]
    return list(dict.fromkeys([parent(spectra), *own]))


def _row(tree: Tree, name: str, detector: int | None) -> np.ndarray | None:
    if tree.shape(name) is None or (values := tree.values(name)) is None:
        return None
    if values.ndim == 2 and detector is not None and detector < len(values) and values.shape[1] > 1:
        return values[detector]
    return values.squeeze()


def _counts_channels(tree: Tree, name: str, values: np.ndarray) -> bool:
    """Whether an axis holds the numbers of channels, rather than their energies."""
    values = values.astype(float)
    is_whole = (np.abs(values) < 2 * MAX_CHANNELS) & (values == values.round())
    if kev_per(tree.units(name)) or not is_whole.all():
        return False
    label = leaf(name) + text(tree.attr(name, "long_name"))
    return "chan" in label.casefold() or bool((np.diff(values) == 1).all())


def _stated(
    tree: Tree, holders: Sequence[str], count: int, detector: int | None
) -> tuple[Calibration | None, str]:
    """The calibration that is written as its terms, and where."""
    for holder in holders:
        for keys, units in _ATTRIBUTES:
            if found := calibration(*(tree.attr(holder, key) for key in keys), units=units):
                return found, f"{holder}@{keys[1]}"
        name = join(holder, "calibration")
        listed = _row(tree, name, detector)
        if listed is None:
            name, listed = f"{holder}@calibration", tree.attr(holder, "calibration")
        is_numbers = isinstance(listed, np.ndarray) and listed.size > 1
        terms = list(listed.ravel()) if is_numbers else re.findall(r"[^\s,()\[\]]+", text(listed))
        found = calibration(*terms, units=tree.units(name)) if len(terms) in (2, 3) else None
        # Terms in falling order, as numpy fits them, would bend the scale like this.
        if found and abs(found.quadratic) * count < found.gain / 2:
            return found, name
    return None, ""
