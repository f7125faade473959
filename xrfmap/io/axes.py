"""Which axis is which in an array that does not say."""

import math
from collections.abc import Sequence

from xrfmap.fields import CUBE, IMAGE
from xrfmap.grid import Shape
from xrfmap.io.scan import plain

POINTS = ("point", "channel")
DETECTOR_POINTS = ("point", "detector", "channel")
DETECTOR_CUBE = ("y", "x", "detector", "channel")
CHANNELS_FIRST = ("channel", "y", "x")

_LABELS = {
    "y": "y row rows",
    "x": "x column columns col",
    "point": "point points frame frames",
    "detector": "detector detectors det",
    "channel": "channel channels energy e mca bin bins",
    "component": "component components c",
}


def setting(axes: Sequence[str]) -> str:
    return f"`axes: [{', '.join(axes)}]` (--axes {','.join(axes)})"


def labelled_axes(labels: Sequence[str | None]) -> tuple[str, ...] | None:
    """The axes of an array whose dimensions all have telling names."""
    known = {word: axis for axis, words in _LABELS.items() for word in words.split()}
    axes = tuple(known.get(plain(label or ""), "") for label in labels)
    spatial = {"y", "x", "point"}.intersection(axes)
    distinct = len({"channel" if axis == "component" else axis for axis in axes}) == len(axes)
    return axes if all(axes) and distinct and spatial in ({"y", "x"}, {"point"}) else None


def guess_axes(
    stored: tuple[int, ...], shape: Shape | None, is_row: bool = False
) -> tuple[tuple[str, ...] | None, str]:
    """The axes; or None, and what to tell the user. `shape` is the option of that name."""
    rank = len(stored)
    if rank == 1 and shape:
        return ("point",), ""
    if rank == 2:
        return (POINTS if is_row or shape not in (None, stored) else IMAGE), ""
    if rank == 3 and (is_row or shape not in (None, stored[:2])):
        if shape and stored[0] == math.prod(shape) and stored[1:] != shape:
            return DETECTOR_POINTS, ""
        likely = CHANNELS_FIRST if stored[1:] == shape else DETECTOR_POINTS
        return None, f"its axes are not known; set, for example, {setting(likely)}"
    if rank == 3 and _channels_seem_first(stored):
        return None, (
            f"its channels may be the first axis or the last; set {setting(CHANNELS_FIRST)} "
            f"or {setting(CUBE)}"
        )
    if rank == 3:
        return CUBE, ""
    if rank == 4:
        return None, (
            "it has 4 dimensions, where a map has 2 (y, x) or 3 (y, x, channel); if one of them "
            f"counts detectors, set, for example, {setting(DETECTOR_CUBE)}"
        )
    advice = "; for a list of one value a pixel, set `shape` (--shape NYxNX)" if rank == 1 else ""
    plural = "" if rank == 1 else "s"
    return (
        None,
        f"it has {rank} dimension{plural}, where a map has 2 (y, x) or 3 (y, x, channel){advice}",
    )


def _channels_seem_first(stored: tuple[int, ...]) -> bool:
    first, middle, last = stored
    if first < 256 or first <= max(middle, last) or _is_usual_channel_count(last):
        return False
    return _is_usual_channel_count(first) or first >= 8 * max(middle, last)


def _is_usual_channel_count(count: int) -> bool:
    return count % 64 == 0 or count % 1000 == 0
