"""Read columns of text: counts, alone or beside channels or energies."""

import re
from dataclasses import replace

import numpy as np

from xrfmap.errors import InputError, unknown
from xrfmap.formats.spectra.axis import CHANNELS, placed
from xrfmap.formats.spectra.measurement import Measurement
from xrfmap.formats.spectra.table import Table, is_ordered, read_table

_LONGEST_RISE, _FEWEST_STATED = 16, 256
_UNIT = re.compile(r"(?<![a-z])k?ev(?![a-z])", re.IGNORECASE)
_CHANNEL = re.compile(r"(ch|chn|chan|channels?|kanal|canal)\W*", re.IGNORECASE)
_COUNTS = re.compile(r"(counts?|cts|intensity|impulse|data|y)\W*(\(.*\))?", re.IGNORECASE)
_DETECTOR = re.compile(r"(det|detector|mca|sdd|element)[ _-]?(\d+|[a-d])(.counts)?", re.IGNORECASE)


def read(text: str, column: str | None = None) -> Measurement:
    """Read a table. `column` is the heading of its counts, or their column's number from 1."""
    table = read_table(text)
    places = range(len(table.columns))
    axes = [i for i in places if is_ordered(table.columns[i]) or _units(table.headings[i])]
    if len(axes) == len(places):
        axes.pop()
    others = [i for i in places if i not in axes]
    if column:
        chosen = [_named(table, column)]
    elif not (chosen := _counts(table, others)):
        if len(places) == 2:
            # Its error names the line at which the first column is no axis.
            placed(table.columns[1:], table.columns[0], table.lines, "")
        listed = ", ".join(table.headings[i] or str(i + 1) for i in others[:20])
        raise InputError(
            f"expected a column of counts, but it has several ({listed}); choose one with "
            "`dataset` (--dataset)"
        )
    counts = table.columns[chosen]
    has_one_more = len(places) == 1 and counts.size % _FEWEST_STATED == 1 and counts.size > 1
    # Some programs write the number of channels on the first line.
    if has_one_more and counts[0, 0] == counts.size - 1:
        counts = counts[:, 1:]
    elif has_one_more and counts[0, 0] == 0 and not table.headings[0]:
        raise InputError(
            f"it has {counts.size:,} numbers, and the first, 0, may be a count or the heading that "
            "pandas writes; write `counts` above the first count"
        )
    if counts.shape[1] >= _LONGEST_RISE and (np.diff(counts) > 0).all():
        raise InputError("its numbers only rise, like channels or energies: it has no counts")
    # Every axis is checked. Channels say where the counts start, and energies give the scale.
    found = [
        placed(counts, table.columns[i], table.lines, _units(table.headings[i]))
        for i in axes
        if i not in chosen
    ]
    scaled = next((one for one in found if any(one.calibrations)), None)
    first = max((one.first_channel for one in found), default=0)
    return replace(scaled or next(iter(found), Measurement(counts)), first_channel=first)


def _units(heading: str) -> str:
    if unit := _UNIT.search(heading):
        return unit[0]
    return CHANNELS if _CHANNEL.fullmatch(heading) else ""


def _counts(table: Table, others: list[int]) -> list[int]:
    """Those of the `others` that hold counts, if there is only one or the headings tell."""
    if len(others) == 1:
        return others
    if detectors := [i for i in others if _DETECTOR.fullmatch(table.headings[i])]:
        return detectors
    named = [i for i in others if _COUNTS.fullmatch(table.headings[i])]
    return named if len(named) == 1 else []


def _named(table: Table, column: str) -> int:
    numbers = [str(i + 1) for i in range(len(table.columns))]
    for names in ([heading.casefold() for heading in table.headings], numbers):
        if (wanted := column.strip("/ ").casefold()) in names:
            return names.index(wanted)
    raise InputError(unknown("column", column, [*filter(None, table.headings), *numbers]))
