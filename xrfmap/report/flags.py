"""A fit's `flags` as a picture, with a colour for each reason to doubt a pixel."""

from dataclasses import dataclass

import numpy as np
from matplotlib.colors import to_rgb

from xrfmap.report import style
from xrfmap.report.findings import flag_label
from xrfmap.report.overview import overview
from xrfmap.report.result_reader import StoredStep
from xrfmap.report.wording import counted

# Few enough that one flagged pixel of a large map can be seen.
_MOST_PIXELS = 128**2


@dataclass(frozen=True, eq=False)
class FlagMap:
    """A picture of flags: `colours` is (y, x, rgb), and `keys` the legend's colours and labels."""

    colours: np.ndarray
    keys: list[tuple[str, str]]


def flag_map(step: StoredStep) -> FlagMap:
    """Draw a fit's flags. A bin shows the rarest of the flags that any of its pixels has."""
    view = overview(step, "flags", _MOST_PIXELS)
    counts = np.rint(view.mean * np.prod(view.array.field.map_shape)).astype(int)
    colours = np.full((*view.planes.shape[1:], 3), to_rgb(style.UNFLAGGED))
    for index in np.argsort(-counts, kind="stable"):
        colours[view.planes[index] > 0] = to_rgb(style.FLAG_COLOURS[index])
    keys = [
        (colour, f"{flag_label(meaning)}: {counted(count, 'pixel')}")
        for colour, meaning, count in zip(
            style.FLAG_COLOURS, view.array.flags, counts.tolist(), strict=False
        )
        if count
    ]
    return FlagMap(colours, keys)
