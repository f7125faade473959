"""The `calibration` key of steps that work in keV without fitting."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from xrfmap.errors import InputError
from xrfmap.fields import Calibration, Field
from xrfmap.physics.model import EnergyScale

CalibrationLike = Mapping[str, float] | Calibration | EnergyScale | str | PathLike[str]


def chosen_calibration(given: EnergyScale | Path | None, field: Field) -> Calibration | None:
    """The calibration that the key gives as numbers or as a model file, or else the input's."""
    if given is None:
        return field.calibration
    if isinstance(given, EnergyScale):
        return given.calibration().shifted(field.first_channel)
    from xrfmap.physics.reading import load_model

    if (scale := load_model(given)[0].calibration) is None:
        raise InputError(f"the model {given} holds no calibration")
    return scale.calibration().shifted(field.first_channel)
