"""Read some of each scaler, and the counts to compare it with. Dead scalers are set aside."""

from functools import cached_property
from typing import Any

import numpy as np

from xrfmap.errors import InputError
from xrfmap.kernels.device import Array
from xrfmap.ops.base import Sampler
from xrfmap.ops.exposure import I0, Powers, evaluated, scalers_in
from xrfmap.ops.sample_counts import counts_in
from xrfmap.ops.scalers.variation import Slope, log_mean

# A scaler is dead if the pixels where it reads nothing hold more than this share of the counts.
_MOST_MISSED = 1 / 3


class Readings:
    """A scan's scalers over the detectors `alive`, and its sample's counts in `channels`.

    Attributes
    ----------
    rows
        Some rows of each scaler that is still in use, by role, with NaN where it has no reading.
    trusted
        For a scaler that each detector has, the detectors whose values are usable.
    not_used
        The reason for each scaler that was set aside.
    typical
        The median of each scaler that was set aside, but whose level can still be trusted.
    """

    def __init__(self, scan: Sampler, channels: slice, alive: tuple[int, ...]) -> None:
        self.scan, self._channels, self._alive = scan, channels, alive
        self.rows: dict[str, np.ndarray] = {}
        self.trusted: dict[str, tuple[int, ...]] = {}
        self.not_used: dict[str, str] = {}
        self.typical: dict[str, float] = {}
        for role in scan.scaler_roles:
            try:
                self._read(role)
            except InputError as error:
                self.not_used[role] = f"cannot be used: {error}"

    def drop(self, role: str, reason: str) -> None:
        self.not_used[role] = reason
        del self.rows[role]

    def median(self, role: str) -> float:
        return float(np.nanmedian(self.rows[role]))

    @cached_property
    def counts(self) -> np.ndarray:
        """The sample's counts, as (detector alive, pixel)."""
        return counts_in(self.scan.sample(), self._channels)[list(self._alive)]

    @cached_property
    def neighbours(self) -> np.ndarray:
        """Whether each pixel of the sample lies beside the next one."""
        sample = self.scan.sample()
        return np.abs(np.diff(sample.y)) + np.abs(np.diff(sample.x)) == 1

    def log_sampled(self, powers: Powers) -> np.ndarray:
        """The logarithm of a product of scalers at the sample's pixels."""
        values = {}
        for role in scalers_in(powers):
            own = self.scan.scaler_at(role, self.scan.sample())
            own = fill_untrusted(np, own, self._alive, self.trusted.get(role, self._alive))
            values[role] = np.where(_is_reading(own * np.nanmax(self.rows[role])), own, np.nan)
        return log_mean(evaluated(powers, values))

    def log_rate(self, divisor: Powers) -> np.ndarray:
        """The logarithm of the sample's counts, divided by a product of scalers."""
        counts = self.counts.sum(axis=0)
        floor = min(0.5, 0.01 * counts.mean()) or 1
        return np.log(counts + floor) - (self.log_sampled(divisor) if divisor else 0)

    def response_to(self, powers: Powers, divisor: Powers) -> Slope:
        """How the counts over `divisor` change with a product of scalers, between neighbours."""
        logs = self.log_sampled(powers), self.log_rate(divisor)
        return Slope.of(*(np.diff(values)[self.neighbours] for values in logs))

    def _read(self, role: str) -> None:
        rows = self.scan.scaler_rows(role)
        # An electrometer may read the beam as a negative current.
        sign = -1 if role == I0 and np.mean(rows < 0) > 0.5 else 1
        own = self._alive if len(rows) > 1 else (0,)
        good = tuple(i for i in own if self._is_alive(role, sign, rows, i))
        if not good:
            self.not_used[role] = "is dead: it reads nothing where there are counts"
            return
        for index in sorted({*own} - {*good}):
            name = self.scan.field.detectors[index].name
            self.not_used[f"{role} of detector {name}"] = "is dead: it reads nothing"
        if len(rows) > 1:
            self.trusted[role] = good
        rows = fill_untrusted(np, rows, self._alive, good)
        self.rows[role] = np.where(_is_reading(sign * rows), rows, np.nan)

    def _is_alive(self, role: str, sign: int, rows: np.ndarray, index: int) -> bool:
        readings = _is_reading(sign * rows[index])
        if readings.all() or not readings.any():
            return bool(readings.all())
        counts = self.counts[self._alive.index(index)] if len(rows) > 1 else self.counts.sum(axis=0)
        sampled = self.scan.scaler_at(role, self.scan.sample())[index]
        return bool(counts[~_is_reading(sign * sampled)].sum() <= _MOST_MISSED * counts.sum())


def fill_untrusted(
    xp: Any, values: Array, alive: tuple[int, ...], trusted: tuple[int, ...]
) -> Array:
    """A scaler over the detectors `alive`. Those that are not `trusted` get the others' mean."""
    if len(values) == 1:
        return values
    mean = None if trusted == alive else sum(values[d] for d in trusted) / len(trusted)
    return xp.stack([values[d] if d in trusted else mean for d in alive])


def _is_reading(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values > 0)
