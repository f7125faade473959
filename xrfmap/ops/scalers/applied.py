"""Detect the scalers that a file's spectra were divided by before they were saved."""

from collections.abc import Mapping

import numpy as np

from xrfmap.ops.exposure import DEAD_TIME, DWELL, FACTOR, FLUX, I0, LIVE, REAL, Powers, holds_dwell
from xrfmap.ops.sample_counts import unit_of
from xrfmap.ops.scalers.readings import Readings
from xrfmap.ops.scalers.variation import CLEAR_ERROR


def applied_roles(readings: Readings, parts: Mapping[str, Powers]) -> list[str]:
    """Return the roles of the scalers that the spectra are corrected by already.

    They show in the value of one count, which varies from pixel to pixel with whatever has been
    divided out.
    """
    if not parts or readings.scan.field.dtype.kind != "f":
        return []
    if (unit := unit_of(readings.scan.sample())).each is None:
        return []
    logs = {name: readings.log_sampled(powers) for name, powers in parts.items() if powers}
    table = np.column_stack([np.log(unit.each), np.ones(len(unit.each)), *logs.values()])
    table = table[np.isfinite(table).all(axis=1)]
    if len(table) < 2 * table.shape[1]:
        return []
    target, terms = table[:, 0], table[:, 1:]
    covariance = np.linalg.inv(terms.T @ terms + 1e-8 * np.eye(terms.shape[1]))
    slopes = covariance @ (target @ terms)
    errors = np.sqrt(np.diag(covariance) * (np.var(target - terms @ slopes) + 1e-8))
    tests = zip(logs, slopes[1:], errors[1:], strict=True)
    found = {name for name, slope, error in tests if slope < -0.5 and error < CLEAR_ERROR}
    roles, value = [], unit.value
    if FLUX in found:
        roles, value = [I0], value * abs(readings.median(I0))
    # A dwell that is the same everywhere shows only in the size of the unit.
    is_rate = (
        unit.value != 1 and LIVE in readings.rows and abs(value * readings.median(LIVE) - 1) < 0.05
    )
    if is_rate or (DWELL in found and not (roles and holds_dwell(parts))):
        is_real = REAL in readings.rows and DEAD_TIME not in found and not is_rate
        return [*roles, REAL if is_real else LIVE]
    return roles + [FACTOR] * (DEAD_TIME in found)
