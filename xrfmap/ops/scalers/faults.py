"""Find the scalers that would spoil the counts: clocks, noise, and an I0 that misses the beam."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from xrfmap.ops.exposure import (
    FACTOR,
    FLUX,
    I0,
    LEAST_FLUX,
    LIVE,
    REAL,
    Powers,
    dividing_by,
    evaluated,
    parts_in,
    product,
)
from xrfmap.ops.scalers.readings import Readings
from xrfmap.ops.scalers.variation import log_mean, white_noise

# I0 is not used if the pixels where it reads no beam hold more than this share of the counts.
_MOST_WITHOUT_BEAM = 0.1
# Relative noise from pixel to pixel: too little to do harm, and too much for a measurement.
_HARMLESS_NOISE, _EXCESSIVE_NOISE = 0.01, 0.2
# The chi-squared of the counts that a scaler must explain.
_RELATED = 25


def drop_clocks(readings: Readings) -> None:
    """Set aside the times that count up through the scan instead of timing each pixel."""
    for role, rows in list(readings.rows.items()):
        if role != I0 and _counts_up(rows[0]):
            readings.drop(role, "counts up through the scan")


def _counts_up(image: np.ndarray) -> bool:
    """Whether a scaler rises from near 0 in the order of the scan, snaked or not."""
    orders = (np.sort(rows, axis=1).ravel() for rows in (image, image.T))
    known = (times[np.isfinite(times)] for times in orders)
    return any(len(t) > 8 and 8 * t[0] < t[-1] and (np.diff(t) > 0).all() for t in known)


def drop_noisy_times(readings: Readings) -> bool:
    """Set aside the times whose changes the counts do not follow. Return whether there were any."""
    rows, before = readings.rows, len(readings.rows)
    for role in [role for role in (LIVE, FACTOR, REAL) if role in rows]:
        # Beside a live time, the counts need not follow the real time.
        if not (role == REAL and LIVE in rows) and _is_noise(readings, role):
            if white_noise(log_mean(rows[role])) < _EXCESSIVE_NOISE:
                readings.typical[role] = readings.median(role)
            readings.drop(role, "is only noise")
    return len(rows) < before


def _is_noise(readings: Readings, time: str) -> bool:
    if white_noise(log_mean(readings.rows[time])) < _HARMLESS_NOISE:
        return False
    slope = readings.response_to({time: dividing_by(time)}, {})
    if slope.value + 2 * slope.error > 0.5:
        return False
    # With dead time, the counts may rise, fall or peak as the live time falls.
    values, rate = readings.log_sampled({time: 1}), readings.log_rate({})
    values, rate = values[np.isfinite(values)], rate[np.isfinite(values)]
    curve = np.polynomial.polynomial.polyvander(values - values.mean(), 4)
    explained = np.var(curve @ np.linalg.lstsq(curve, rate)[0])
    return bool(len(rate) * explained < _RELATED * np.var(rate))


def check_i0(
    readings: Readings, parts: Mapping[str, Powers], applied: Collection[str]
) -> str | None:
    """Return the reason why I0 cannot be used, or None if it can.

    The pixels that had no beam become NaN in I0's `readings.rows`.
    """
    flux = parts[FLUX]
    rows = log_mean(evaluated(flux, readings.rows))
    least = np.nanmax(rows, initial=-np.inf) + np.log(LEAST_FLUX)
    if (rows < least).any():
        # The beam's level is the one at which the counts were taken.
        sampled, counts = readings.log_sampled(flux), readings.counts.sum(axis=0)
        if (known := np.isfinite(sampled) & (counts > 0)).any():
            keys: dict[str, Any] = {"weights": counts[known], "method": "inverted_cdf"}
            least = np.quantile(sampled[known], 0.8, **keys) + np.log(LEAST_FLUX)
        if counts[sampled < least].sum() > _MOST_WITHOUT_BEAM * counts.sum():
            return "reads no beam where there are counts"
    if not (has_beam := rows >= least).any():
        return "is dead: it reads nothing in most of the scan"
    readings.rows[I0] = np.where(has_beam, readings.rows[I0], np.nan)
    rows = np.where(has_beam, rows, np.nan)

    if I0 in applied:
        return None
    done = parts_in(applied, False) | {FLUX}
    times = product(powers for part, powers in parts.items() if part not in done)
    if (noise := white_noise(rows)) > _HARMLESS_NOISE:
        slope = readings.response_to(flux, times)
        if noise > _EXCESSIVE_NOISE and slope.value - 2 * slope.error < 0.5:
            return "is only noise"
        if 2 * noise**2 > np.nanvar(rows) and slope.value + 2 * slope.error < 0.5:
            # Its level still tells the beam from a dump, and from that of a standard.
            readings.not_used[I0] = "varies only by its own noise"
            return None
    if np.nanstd(rows) > _HARMLESS_NOISE and _counts_stay_level(readings, flux, times):
        return "changes while the counts stay level"
    return None


def _counts_stay_level(readings: Readings, flux: Powers, times: Powers) -> bool:
    """Whether the counts are far more level than the flux, apart from the noise of both."""
    logs = np.array([readings.log_sampled(flux), readings.log_rate(times)])
    known = np.isfinite(logs).all(axis=0)
    if np.count_nonzero(pairs := readings.neighbours & known[1:] & known[:-1]) < _RELATED:
        return False
    logs -= logs[:, known].mean(axis=1, keepdims=True)
    of_flux, of_counts = (logs[:, 1:] * logs[:, :-1])[:, pairs]
    most = of_counts.mean() + 3 * of_counts.std() / np.sqrt(len(of_counts))
    return bool(max(most, _HARMLESS_NOISE**2 / 4) < of_flux.mean() / 4)
