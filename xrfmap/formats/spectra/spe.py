"""Read the .spe files of the IAEA's QXAS and of ORTEC: sections such as `$DATA:`."""

import re

from xrfmap.errors import InputError
from xrfmap.formats.spectra.header import leading, numbers
from xrfmap.formats.spectra.measurement import Measurement, calibration

NAME = ".spe"
_SECTION = re.compile(r"^[ \t]*\$(\w+)[ \t]*:([^$]*)", re.MULTILINE)


def recognises(text: str) -> bool:
    return any(section[1].upper() == "DATA" for section in _SECTION.finditer(text))


def read(text: str) -> Measurement:
    sections = list(_SECTION.finditer(text))
    data, *more = (section for section in sections if section[1].upper() == "DATA")
    if more:
        raise InputError(f"it holds {len(more) + 1} spectra, not one")
    values = numbers(text, *data.span(2))
    if len(values) < 3 or len(values) - 2 != values[1] - values[0] + 1:
        raise InputError("$DATA must give the first and last channel, and then a count for each")
    header = {section[1].upper(): section[2] for section in sections}
    # $MCA_CAL starts with the number of its terms, and alone has the quadratic one.
    full, linear, times = (
        leading(header.get(key, ""), f"${key}") for key in ("MCA_CAL", "ENER_FIT", "MEAS_TIM")
    )
    scale = calibration(full[1:]) or calibration(linear)
    scales, first = [scale and scale.shifted(values[0])], values[0]
    return Measurement(values[None, 2:], scales, times[:1], times[1:2], first_channel=first)
