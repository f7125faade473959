"""Read a SPEC file with one `@A` spectrum, as PyMca saves an .mca."""

import re

from xrfmap.errors import InputError
from xrfmap.fields import Calibration
from xrfmap.formats.spectra.header import leading, numbers
from xrfmap.formats.spectra.measurement import Measurement, calibration

NAME = "SPEC"
_START = re.compile(r"^[ \t]*@A\d?(?!\w)", re.MULTILINE | re.IGNORECASE)
_LAST_LINE = re.compile(r"[^\s\\][ \t]*$", re.MULTILINE)
_ROW = re.compile(r"^[ \t]*[-+.\d]", re.MULTILINE)


def recognises(text: str) -> bool:
    return bool(_START.search(text))


def read(text: str) -> Measurement:
    start, *more = _START.finditer(text)
    if more:
        raise InputError(f"it holds {len(more) + 1} spectra, not one")
    channels, terms, times = (_values(text, key) for key in ("CHANN", "CALIB", "CTIME"))
    last = _LAST_LINE.search(text, start.end())
    # The one row of a scan's counters may follow the spectrum, but no more of its counts.
    if last is None or len(_ROW.findall(text, last.end())) > ("#L" in text):
        raise InputError("each line of its spectrum but the last must end in a backslash")
    counts = numbers(text, start.end(), last.end())
    first, step = channels[1] if len(channels) > 1 else 0, channels[3] if len(channels) > 3 else 1
    if len(channels) > 2 and step > 0:
        # Some programs give the last channel as one past the end.
        expected = (channels[2] - first) // step + 1
        if len(counts) not in (expected, channels[0]):
            raise InputError(f"#@CHANN calls for {expected:g} counts, but there are {len(counts)}")
    scale = calibration(terms)
    if step > 1:
        # Each value is the sum of `step` of the channels that the calibration counts.
        if own := scale and scale.shifted(first + (step - 1) / 2):
            scale = Calibration(own.offset, own.gain * step, own.quadratic * step**2)
        first //= step
    elif scale:
        scale = scale.shifted(first)
    return Measurement(counts[None], [scale], times[1:2], times[2:3], first_channel=first)


def _values(text: str, key: str) -> list[float]:
    found = re.search(rf"^[ \t]*#@{key}(.*)", text, re.MULTILINE | re.IGNORECASE)
    return leading(found[1], f"#@{key}") if found else []
