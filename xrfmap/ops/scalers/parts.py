"""Work out how a scan's scalers give the flux, the dwell and the dead time of a pixel."""

from collections.abc import Mapping

import numpy as np

from xrfmap.ops.exposure import (
    DEAD_TIME,
    DWELL,
    FACTOR,
    FLUX,
    I0,
    LIVE,
    LONGEST_LIVE,
    REAL,
    Powers,
    evaluated,
    inverse,
    product,
)
from xrfmap.ops.scalers.variation import CLEAR_ERROR, Slope, differences, log_mean, varies

# A real time that changes less from pixel to pixel may only be the jitter of a clock.
_CHANGE_OF_DWELL = 0.1


def exposure_parts(
    rows: Mapping[str, np.ndarray], i0_kind: str | None
) -> tuple[dict[str, Powers], str | None]:
    """Return each part of the exposure as a product of scalers, and the kind of I0.

    `rows` holds some rows of each usable scaler. `i0_kind` ("counted", "rate" or None) is what
    is known so far; the readings may overrule it.
    """
    parts = _time_parts(rows)
    if I0 in rows:
        holds = False
        if DWELL in parts:
            holds, i0_kind = _i0_holds_dwell(rows, parts[DWELL], i0_kind)
        parts[FLUX] = product([{I0: 1}, inverse(parts[DWELL] if holds else {})])
    return parts, i0_kind


def _time_parts(rows: Mapping[str, np.ndarray]) -> dict[str, Powers]:
    several = LIVE in rows and len(rows[LIVE]) > 1
    dwell = REAL if REAL in rows else LONGEST_LIVE if several else LIVE
    parts = {DWELL: {dwell: 1}} if rows.keys() & {LIVE, REAL} else {}
    # Beside a factor that varies alone, the live time is only the one that was asked for.
    varying = [role for role in rows if role != I0 and varies(rows[role])]
    if LIVE in rows and varying != [FACTOR]:
        return parts | {DEAD_TIME: product([{LIVE: 1}, {dwell: -1}])}
    return parts | ({DEAD_TIME: {FACTOR: -1}} if FACTOR in rows else {})


def _i0_holds_dwell(
    rows: Mapping[str, np.ndarray], dwell: Powers, i0_kind: str | None
) -> tuple[bool, str | None]:
    """Return whether I0 must be divided by the dwell to give the flux, and the kind of I0."""
    logs = (log_mean(evaluated(powers, rows)) for powers in (dwell, {I0: 1}))
    of_dwell, of_i0 = map(differences, logs)
    # A live time changes with the dead time too, but wherever a counted I0 does, so must it.
    if (back := Slope.of(of_i0, of_dwell)).error < CLEAR_ERROR / 2 and abs(back.value - 1) < 0.3:
        return True, "counted"
    if (slope := Slope.of(of_dwell, of_i0)).error < CLEAR_ERROR:
        # Whatever the file says, an I0 holds this dwell only if it follows it.
        if slope.value > 0.5:
            return True, "counted"
        if REAL in rows and np.nanmax(np.abs(of_dwell)) > _CHANGE_OF_DWELL:
            return False, i0_kind or "rate"
        return False, i0_kind
    if i0_kind is None and REAL in rows:
        # It matters only if the dwell changes in rows that were not read.
        return not np.nansum(rows[I0] % 1), i0_kind
    return i0_kind == "counted", i0_kind
