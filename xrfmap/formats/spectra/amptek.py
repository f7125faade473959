"""Read Amptek's .mca files: sections such as `<<DATA>>`."""

import re

import numpy as np

from xrfmap.errors import InputError
from xrfmap.fields import Calibration
from xrfmap.formats.spectra.header import leading, numbers
from xrfmap.formats.spectra.measurement import Measurement, calibration
from xrfmap.physics.units import kev_per

NAME = "Amptek"


def recognises(text: str) -> bool:
    return "<<PMCA SPECTRUM>>" in text


def read(text: str) -> Measurement:
    data = re.search(r"<<DATA>>([^<]*)<<END>>", text)
    if data is None or not len(counts := numbers(text, *data.span(1))):
        raise InputError("it has no counts between <<DATA>> and <<END>>")
    if len(counts) != len(data[1].split()):
        raise InputError("each line after <<DATA>> must hold one count")
    live, real = (
        leading("".join(re.findall(rf"^{key} -(.*)", text, re.MULTILINE)[:1]), key, 1)
        for key in ("LIVE_TIME", "REAL_TIME")
    )
    return Measurement(counts[None], [_calibration(text)], live, real)


def _calibration(text: str) -> Calibration | None:
    """The line through the pairs of channel and energy that the file lists."""
    section = re.search(r"<<CALIBRATION>>\s*LABEL -(.*)([^<]*)", text)
    if section is None:
        return None
    pairs = [leading(row, "<<CALIBRATION>>", 2) for row in section[2].split("\n") if row.strip()]
    channels, energies = np.reshape([pair for pair in pairs if pair], (-1, 2)).T
    if len(channels) < 2 or not (spread := channels.var()):
        return None
    gain = np.mean((channels - channels.mean()) * energies) / spread
    units = section[1].strip()
    terms = [energies.mean() - gain * channels.mean(), gain]
    return calibration(terms, units if kev_per(units) else "")
