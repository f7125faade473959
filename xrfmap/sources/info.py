"""Describe an opened scan as JSON values, for `xrfmap info`."""

import dataclasses
from typing import Any

import numpy as np

from xrfmap.errors import InputError, RunError
from xrfmap.fields import IMAGE, Calibration, Field
from xrfmap.grid import Window
from xrfmap.sources.files import ScanSource

_PIXELS_SAMPLED = 64
# Pile-up and harmonics put some counts above the beam's energy, but not this many so far above.
_BEYOND_THE_BEAM = 1.2
_SUSPICIOUS_SHARE = 0.15


def describe(source: ScanSource) -> dict[str, Any]:
    """What was found in the scan's file, where it was found, and any warnings."""
    scan, field, raster = source.scan, source.field, source.placement.raster
    array, components = scan.arrays[0], field.coords.get("component")
    known = {
        "calibration": field.calibration,
        "incident_energy": field.incident_energy,
        "shape": scan.shape == raster.shape,
    }
    return {
        "file": str(array.files[0]),
        "layout": scan.layout,
        "dataset": array.name or None,
        "datasets": [each.name for each in scan.arrays if each.name],
        "axes": list(field.dims),
        "shape": list(field.shape),
        "dtype": field.dtype.name,
        "stored_axes": list(source.axes),
        "stored_shape": list(array.shape),
        "chunks": array.chunks and list(array.chunks),
        "compression": array.compression,
        "snake": raster.snake,
        "measured_pixels": raster.measured,
        "detectors": [
            {"index": i, "name": d.name, "calibration": _as_in_a_model(d.calibration, field)}
            for i, d in zip(source.chosen, field.detectors, strict=False)
        ],
        "summed_detectors": [d.name for d in scan.per_detector.detectors]
        if scan.per_detector
        else [],
        "calibration": _as_in_a_model(field.calibration, field),
        "first_channel": field.first_channel,
        "incident_energy": field.incident_energy,
        "tube": field.attrs.get("tube"),
        "coordinates": {
            dim: {"first": float(c.values[0]), "last": float(c.values[-1]), "units": c.units}
            for dim, c in field.coords.items()
            if dim in IMAGE
        },
        "components": components.values.tolist() if components else [],
        "scalers": {name: scaler.origin for name, scaler in source.scalers().items()},
        "pixel_size": source.options.pixel_size and list(source.options.pixel_size),
        "exposure": {role: _role_attributes(source, role) for role in source.scaler_roles()},
        "normalized_by": list(field.attrs.get("normalized_by", ())),
        "origins": {key: origin for key, origin in scan.origins.items() if origin and known[key]},
        "warnings": [*source.warnings, *_doubts_about_energies(source)],
    }


def _as_in_a_model(scale: Calibration | None, field: Field) -> dict[str, float] | None:
    return dataclasses.asdict(scale.shifted(-field.first_channel)) if scale else None


def _role_attributes(source: ScanSource, role: str) -> dict[str, Any]:
    """The units, kind and gain of the scaler with this role, or why it cannot be used."""
    try:
        attrs = source.scaler(role).field.attrs
    except InputError as error:
        return {"unusable": str(error)}
    return {key: value for key, value in attrs.items() if key != "role"}


def _doubts_about_energies(source: ScanSource) -> list[str]:
    """Warn if, by the file's calibration, many counts lie above the beam's energy."""
    field = source.field
    if field.calibration is None or field.incident_energy is None or source.placement.large_tiles:
        return []
    ny, nx = field.map_shape
    window = Window(ny // 2, ny // 2 + 1, 0, min(nx, _PIXELS_SAMPLED))
    spectra = np.empty(source.buffer_shape(window), field.dtype)
    try:
        source.read(window, spectra)
    except RunError as error:
        return [str(error)]
    total = np.asarray(np.nansum(spectra, axis=(0, 1, 2), dtype=np.float64))
    energy = field.calibration.energy(np.arange(len(total)))
    beyond = total[energy > _BEYOND_THE_BEAM * field.incident_energy].sum()
    if not beyond > _SUSPICIOUS_SHARE * total.sum() > 0:
        return []
    return [
        f"by the file's calibration, {beyond / total.sum():.0%} of the counts lie well above the "
        f"beam's {field.incident_energy:g} keV, so one of the two is probably wrong; "
        "`xrfmap calibrate` finds the calibration from the peaks"
    ]
