"""Read the .mca and .xrf files of GSECARS and Larch: a header, then a column for each detector."""

import re

import numpy as np

from xrfmap.errors import InputError
from xrfmap.formats.energies import beam_energy
from xrfmap.formats.spectra.header import NUMBER, leading, rows
from xrfmap.formats.spectra.measurement import Measurement, calibration

NAME = "GSECARS"
_FLAGS = re.MULTILINE | re.IGNORECASE
_DATA = re.compile(r"^[ \t]*DATA[ \t]*:", _FLAGS)
_ENTRY = re.compile(r"^[ \t]*(\w+)[ \t]*:(.*)", _FLAGS)
_VARIABLE = re.compile(rf'[^"]*" *({NUMBER}) *"(.*)')


def recognises(text: str) -> bool:
    return bool(
        _DATA.search(text) and re.search(r"^[ \t]*(ELEMENTS|CHANNELS)[ \t]*:", text, _FLAGS)
    )


def read(text: str) -> Measurement:
    data = next(_DATA.finditer(text))
    entries = [(key.upper(), value) for key, value in _ENTRY.findall(text, 0, data.start())]
    header, table = dict(entries), rows(text, data.end())

    def each(key: str, count: int) -> list[float]:
        return leading(header.get(key, ""), key, count)

    (detectors,), (channels,) = each("ELEMENTS", 1) or [1], each("CHANNELS", 1) or [len(table)]
    for line, row in table.items():
        if len(row) != detectors:
            raise InputError(f"line {line} has {len(row)} counts, but ELEMENTS is {detectors:g}")
    if not table or len(table) != channels:
        raise InputError(f"it has {len(table)} rows of counts, but CHANNELS is {channels:g}")
    count = int(detectors)
    terms = [each(key, count) or [0.0] * count for key in ("CAL_OFFSET", "CAL_SLOPE", "CAL_QUAD")]
    return Measurement(
        np.transpose(list(table.values())),
        [calibration(own) for own in zip(*terms, strict=True)],
        each("LIVE_TIME", count),
        each("REAL_TIME", count),
        _beam([value for key, value in entries if key == "ENVIRONMENT"]),
    )


def _beam(environment: list[str]) -> float | None:
    """The monochromator's keV, from lines of `NAME="value" (description)`. The last one counts."""
    for line in reversed(environment):
        found = _VARIABLE.match(line)
        if found and all(word in found[2].casefold() for word in ("mono", "energy")):
            return beam_energy(float(found[1]))
    return None
