"""Read EMSA/MAS files (.msa, ISO 22029): lines of `#KEY : value`, then the counts."""

import re
from dataclasses import replace

import numpy as np

from xrfmap.errors import InputError
from xrfmap.formats.spectra.axis import placed
from xrfmap.formats.spectra.header import leading, rows
from xrfmap.formats.spectra.measurement import Measurement, calibration, tube
from xrfmap.physics.groups import SYMBOLS
from xrfmap.physics.units import kev_per

NAME = "EMSA"
_FLAGS = re.MULTILINE | re.IGNORECASE
# A unit may follow the key: `#LIVETIME  -s: 120`.
_ENTRY = re.compile(r"^[ \t]*##?(\w+)\b([^:\n]*):(.*)", _FLAGS)
_START = re.compile(r"^[ \t]*#SPECTRUM\b.*", _FLAGS)
_END = re.compile(r"^[ \t]*#ENDOFDATA|\Z", _FLAGS)
_SECONDS = {"ms": 1e-3, "us": 1e-6}


def recognises(text: str) -> bool:
    return bool(re.search(r"^[ \t]*#(FORMAT[ \t]*:[ \t]*EMSA|NPOINTS[ \t]*:)", text, _FLAGS))


class _Header:
    """The values before the counts, and the units that their keys name."""

    def __init__(self, text: str) -> None:
        entries = _ENTRY.findall(text)
        self._values = {key.upper(): value for key, _, value in entries}
        self.units = {key.upper(): unit.strip(" \t-").casefold() for key, unit, _ in entries}

    def text(self, key: str) -> str:
        return self._values.get(key, "").strip()

    def word(self, key: str) -> str:
        return "".join(re.findall(r"[^\W\d]+", self.text(key))[:1]).upper()

    def numbers(self, key: str, count: int = 1) -> list[float]:
        return leading(self.text(key), f"#{key}", count)

    def seconds(self, key: str, count: int) -> list[float]:
        return [time * _SECONDS.get(self.units[key], 1) for time in self.numbers(key, count)]


def read(text: str) -> Measurement:
    if (start := _START.search(text)) is None:
        raise InputError("it has no line #SPECTRUM, and so no counts")
    header = _Header(text[: start.start()])
    if (signal := header.word("SIGNALTYPE")) in ("ELS", "AES", "PES", "CLS"):
        raise InputError(f"its #SIGNALTYPE is {signal}, which is no spectrum of X-rays")
    table = rows(text, start.end(), next(_END.finditer(text, start.end())).start())
    values = np.array([value for row in table.values() for value in row])
    has_x = header.word("DATATYPE").startswith("X")
    width = _values_a_channel(header, table, has_x)
    columns, detectors = values.reshape(-1, width).T, width - has_x
    units = header.word("XUNITS")
    units = units if kev_per(units) else ""
    if has_x:
        lines = np.repeat(list(table), [len(row) for row in table.values()])[::width]
        found = placed(columns[1:], columns[0], lines, units)
    else:
        gains = header.numbers("XPERCHAN", detectors)
        offsets = header.numbers("OFFSET", detectors) or [0.0] * detectors
        scales = [calibration(terms, units) for terms in zip(offsets, gains, strict=False)]
        found = Measurement(columns, scales)
    return replace(
        found,
        live_times=_live_times(header, detectors),
        real_times=header.seconds("REALTIME", detectors),
        tube=tube(_anode(header), header.numbers("BEAMKV")),
    )


def _live_times(header: _Header, count: int) -> list[float]:
    """PIXL's LIVETIME is that of its triggers, of which only some became events."""
    live, triggers = header.seconds("LIVETIME", count), header.numbers("TRIGGERS", count)
    if not (live and triggers and all(triggers) and header.numbers("EVENTS", count)):
        return live
    kinds = (header.numbers(key, count) for key in ("EVENTS", "OVERFLOWS", "UNDERFLOWS"))
    return (np.sum([*filter(None, kinds)], axis=0) / triggers * live).tolist()


def _anode(header: _Header) -> list[float]:
    """The anode's atomic number, which PIXL's ##ANODE may also give as a symbol."""
    if not header.text("ANODE")[:1].isalpha():
        return header.numbers("ANODE")
    symbol = header.word("ANODE").capitalize()
    return [SYMBOLS.index(symbol) + 1] if symbol in SYMBOLS else []


def _values_a_channel(header: _Header, table: dict[int, list[float]], has_x: bool) -> int:
    """How many values each channel has: its X, if any, and a count for each detector.

    NCOLUMNS is the values a line in the standard, and the detectors for PIXL. NPOINTS tells which.
    """
    total, widths = sum(map(len, table.values())), {len(row) for row in table.values()}
    named = max(header.word("DATATYPE").count("Y"), 1)
    (points,) = header.numbers("NPOINTS") or [total // (has_x + named)]
    (columns,) = header.numbers("NCOLUMNS") or [1]
    if total and total == points * (has_x + named):
        return has_x + named
    if columns > 1 and widths == {has_x + columns} and len(table) == points:
        return has_x + int(columns)
    raise InputError(
        f"#NPOINTS and #DATATYPE call for {points * (has_x + named):g} numbers after #SPECTRUM, "
        f"but there are {total}"
    )
