"""Judge a scan's scalers against its counts: which can be used, and what they measure."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from xrfmap.errors import InputError
from xrfmap.kernels.device import Array
from xrfmap.ops.base import Sample, Sampler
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
    dividing_by,
    evaluated,
    holds_dwell,
    inverse,
    parts_in,
    product,
    scalers_in,
)
from xrfmap.physics import count_unit

# Below this share of the typical flux there is no beam.
LEAST_FLUX = 0.1
# A scaler is not used if pixels where it reads nothing hold the first share of the counts, or
# pixels where it reads a beam too faint for them the second.
_MOST_MISSED, _MOST_IN_THE_DARK = 1 / 3, 0.1
# Noise from pixel to pixel: too little to do harm, and too much for a measurement.
_HARMLESS, _WILD = 0.01, 0.2
# The standard error below which a slope tells 0 from 1.
_CLEAR = 0.2
_FEWEST_PAIRS = 6
# The chi-squared of the counts that a scaler must explain.
_RELATED = 25
# A real time that changes less from pixel to pixel may only be the jitter of a clock.
_CHANGE_OF_DWELL = 0.1


@dataclass(frozen=True)
class _Slope:
    value: float = 0.0
    error: float = np.inf

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> "_Slope":
        """Through the origin. No pair counts for more than a slope of a few would."""
        known = np.isfinite(x) & np.isfinite(y) & (x != 0)
        if np.count_nonzero(known) < _FEWEST_PAIRS:
            return cls()
        x, y = x[known], y[known]
        bound = 3 * np.abs(x) + 4 * np.median(np.abs(y))
        y = y.clip(-bound, bound)
        value = x @ y / (x @ x)
        return cls(value, np.linalg.norm(x * (y - value * x)) / (x @ x))


def counts_in(sample: Sample, channels: slice) -> np.ndarray:
    """(detector, pixel)"""
    return np.maximum(sample.spectra[..., channels].sum(axis=2, dtype=np.float64), 0)


def unit_of(sample: Sample) -> count_unit.CountUnit:
    """That of the detector with the most counts."""
    if len(spectra := sample.spectra) == 1 or spectra.dtype.kind != "f":
        return count_unit.find(spectra[0])
    return count_unit.find(spectra[np.abs(spectra).sum(axis=(1, 2)).argmax()])


class Scalers:
    """The usable scalers of a scan, over the detectors `alive`.

    The counts in `channels` are asked only about a scaler that looks doubtful by itself.

    Attributes
    ----------
    parts
        How each part of the exposure that the scan records is computed.
    trusted
        For a scaler that each detector has, the detectors whose values are usable.
    applied
        The roles that the spectra were corrected by before they were saved.
    """

    def __init__(self, scan: Sampler, channels: slice, alive: tuple[int, ...]) -> None:
        self._scan, self._channels, self._alive = scan, channels, alive
        self.not_used: dict[str, str] = {}
        self.trusted: dict[str, tuple[int, ...]] = {}
        self.typical: dict[str, float] = {}
        # Some rows of each, with NaN for what is no reading.
        self._rows: dict[str, np.ndarray] = {}
        for role in scan.scaler_roles:
            try:
                self._read(role)
            except InputError as error:
                self.not_used[role] = f"cannot be used: {error}"
        attrs = scan.scaler(I0).attrs if I0 in self._rows else {}
        self.i0_kind, self.i0_gain, self.i0_units = map(attrs.get, ("kind", "gain", "units"))
        for role in [role for role in self._rows if role != I0 and _counts_up(self._rows[role][0])]:
            self._drop(role, "counts up through the scan")
        self.parts = self._parts()
        self.applied = self._applied()
        # Counts that are corrected by a scaler no longer follow it.
        if not {*self.applied} - {I0} and self._drop_noisy_times():
            self.parts = self._parts()
        if I0 in self._rows and (reason := self._fault_of_i0()):
            self._drop(I0, reason)
            del self.parts[FLUX]
        self.typical |= {role: self._median(role) for role in self._rows}

    def _median(self, role: str) -> float:
        return float(np.nanmedian(self._rows[role]))

    @cached_property
    def _counts(self) -> np.ndarray:
        return counts_in(self._scan.sample(), self._channels)[list(self._alive)]

    def _sampled(self, powers: Powers) -> np.ndarray:
        """The logarithm of a product at the sample's pixels."""
        values = {}
        for role in scalers_in(powers):
            own = self._scan.scaler_at(role, self._scan.sample())
            own = mended(np, own, self._alive, self.trusted.get(role, self._alive))
            values[role] = np.where(_is_reading(own * np.nanmax(self._rows[role])), own, np.nan)
        return _log(evaluated(powers, values))

    def _read(self, role: str) -> None:
        rows = self._scan.scaler_rows(role)
        # An electrometer may read the beam as a negative current.
        sign = -1 if role == I0 and np.mean(rows < 0) > 0.5 else 1
        own = self._alive if len(rows) > 1 else (0,)
        good = tuple(i for i in own if self._is_alive(role, sign, rows, i))
        if not good:
            self.not_used[role] = "is dead: it reads nothing where there are counts"
            return
        for index in sorted({*own} - {*good}):
            name = self._scan.field.detectors[index].name
            self.not_used[f"{role} of detector {name}"] = "is dead: it reads nothing"
        if len(rows) > 1:
            self.trusted[role] = good
        rows = mended(np, rows, self._alive, good)
        self._rows[role] = np.where(_is_reading(sign * rows), rows, np.nan)

    def _is_alive(self, role: str, sign: int, rows: np.ndarray, index: int) -> bool:
        readings = _is_reading(sign * rows[index])
        if readings.all() or not readings.any():
            return bool(readings.all())
        counts = (
            self._counts[self._alive.index(index)] if len(rows) > 1 else self._counts.sum(axis=0)
        )
        sampled = self._scan.scaler_at(role, self._scan.sample())[index]
        return bool(counts[~_is_reading(sign * sampled)].sum() <= _MOST_MISSED * counts.sum())

    def _drop(self, role: str, reason: str) -> None:
        self.not_used[role] = reason
        del self._rows[role]

    def _drop_noisy_times(self) -> bool:
        """Returns whether there was one."""
        rows, before = self._rows, len(self._rows)
        for role in [role for role in (LIVE, FACTOR, REAL) if role in rows]:
            # Beside a live time, the counts need not follow the real time.
            if not (role == REAL and LIVE in rows) and self._is_noise(role):
                if _white(_log(rows[role])) < _WILD:
                    self.typical[role] = self._median(role)
                self._drop(role, "is only noise")
        return len(rows) < before

    def _is_noise(self, time: str) -> bool:
        if _white(_log(self._rows[time])) < _HARMLESS:
            return False
        slope = self._followed({time: dividing_by(time)}, {})
        if slope.value + 2 * slope.error > 0.5:
            return False
        # With dead time, the counts may rise, fall or peak as the live time falls.
        values, rate = self._sampled({time: 1}), self._rate({})
        values, rate = values[np.isfinite(values)], rate[np.isfinite(values)]
        curve = np.polynomial.polynomial.polyvander(values - values.mean(), 4)
        explained = np.var(curve @ np.linalg.lstsq(curve, rate)[0])
        return bool(len(rate) * explained < _RELATED * np.var(rate))

    def _parts(self) -> dict[str, Powers]:
        parts = self._time_parts()
        if I0 in self._rows:
            dwell = parts[DWELL] if DWELL in parts and self._holds(parts[DWELL]) else {}
            parts[FLUX] = product([{I0: 1}, inverse(dwell)])
        return parts

    def _time_parts(self) -> dict[str, Powers]:
        known = self._rows
        several = LIVE in known and len(known[LIVE]) > 1
        dwell = REAL if REAL in known else LONGEST_LIVE if several else LIVE
        parts = {DWELL: {dwell: 1}} if known.keys() & {LIVE, REAL} else {}
        # Beside a factor that varies alone, the live time is only the one that was asked for.
        varying = [role for role in known if role != I0 and _varies(known[role])]
        if LIVE in known and varying != [FACTOR]:
            return parts | {DEAD_TIME: product([{LIVE: 1}, {dwell: -1}])}
        return parts | ({DEAD_TIME: {FACTOR: -1}} if FACTOR in known else {})

    def _holds(self, dwell: Powers) -> bool:
        """Whether I0 must be divided by the dwell to give the flux. It may settle `i0_kind`."""
        logs = (_log(evaluated(powers, self._rows)) for powers in (dwell, {I0: 1}))
        changes, of_i0 = map(_steps, logs)
        # A live time changes with the dead time too, but wherever a counted I0 does, so must it.
        if (back := _Slope.of(of_i0, changes)).error < _CLEAR / 2 and abs(back.value - 1) < 0.3:
            self.i0_kind = "counted"
            return True
        if (slope := _Slope.of(changes, of_i0)).error < _CLEAR:
            # Whatever the file says, an I0 holds this dwell only if it follows it.
            if slope.value > 0.5:
                self.i0_kind = "counted"
            elif REAL in self._rows and np.nanmax(np.abs(changes)) > _CHANGE_OF_DWELL:
                self.i0_kind = self.i0_kind or "rate"
            return slope.value > 0.5
        if self.i0_kind is None and REAL in self._rows:
            # It matters only if the dwell changes in rows that were not read.
            return not np.nansum(self._rows[I0] % 1)
        return self.i0_kind == "counted"

    def _fault_of_i0(self) -> str | None:
        """Why it cannot be used. Otherwise its rows lose the pixels that had no beam."""
        flux = self.parts[FLUX]
        rows = _log(evaluated(flux, self._rows))
        least = np.nanmax(rows, initial=-np.inf) + np.log(LEAST_FLUX)
        if (rows < least).any():
            # The beam's level is the one at which the counts were taken.
            sampled, counts = self._sampled(flux), self._counts.sum(axis=0)
            if (known := np.isfinite(sampled) & (counts > 0)).any():
                keys: dict[str, Any] = {"weights": counts[known], "method": "inverted_cdf"}
                least = np.quantile(sampled[known], 0.8, **keys) + np.log(LEAST_FLUX)
            if counts[sampled < least].sum() > _MOST_IN_THE_DARK * counts.sum():
                return "reads no beam where there are counts"
        if not (lit := rows >= least).any():
            return "is dead: it reads nothing in most of the scan"
        self._rows[I0], rows = np.where(lit, self._rows[I0], np.nan), np.where(lit, rows, np.nan)

        if I0 in self.applied:
            return None
        done = parts_in(self.applied, False) | {FLUX}
        times = product(powers for part, powers in self.parts.items() if part not in done)
        if (white := _white(rows)) > _HARMLESS:
            slope = self._followed(flux, times)
            if white > _WILD and slope.value - 2 * slope.error < 0.5:
                return "is only noise"
            if 2 * white**2 > np.nanvar(rows) and slope.value + 2 * slope.error < 0.5:
                # Its level still tells the beam from a dump, and from that of a standard.
                self.not_used[I0] = "varies only by its own noise"
                return None
        is_ignored = np.nanstd(rows) > _HARMLESS and self._is_ignored(flux, times)
        return "changes while the counts stay level" if is_ignored else None

    def _rate(self, besides: Powers) -> np.ndarray:
        """The logarithm of the sample's counts, corrected for a product."""
        counts = self._counts.sum(axis=0)
        floor = min(0.5, 0.01 * counts.mean()) or 1
        return np.log(counts + floor) - (self._sampled(besides) if besides else 0)

    @cached_property
    def _neighbours(self) -> np.ndarray:
        """Which of the sample's pixels lie beside the next."""
        sample = self._scan.sample()
        return np.abs(np.diff(sample.y)) + np.abs(np.diff(sample.x)) == 1

    def _followed(self, powers: Powers, besides: Powers) -> _Slope:
        """How the counts, corrected for `besides`, change with a product between neighbours."""
        logs = self._sampled(powers), self._rate(besides)
        return _Slope.of(*(np.diff(values)[self._neighbours] for values in logs))

    def _is_ignored(self, flux: Powers, times: Powers) -> bool:
        """Whether the counts are far more level than the flux, apart from the noise of both."""
        logs = np.array([self._sampled(flux), self._rate(times)])
        known = np.isfinite(logs).all(axis=0)
        if np.count_nonzero(pairs := self._neighbours & known[1:] & known[:-1]) < _RELATED:
            return False
        logs -= logs[:, known].mean(axis=1, keepdims=True)
        of_flux, of_counts = (logs[:, 1:] * logs[:, :-1])[:, pairs]
        most = of_counts.mean() + 3 * of_counts.std() / np.sqrt(len(of_counts))
        return bool(max(most, _HARMLESS**2 / 4) < of_flux.mean() / 4)

    def _applied(self) -> list[str]:
        """The value of one count varies from pixel to pixel with what has been divided out."""
        if not self.parts or self._scan.field.dtype.kind != "f":
            return []
        if (unit := unit_of(self._scan.sample())).each is None:
            return []
        logs = {name: self._sampled(powers) for name, powers in self.parts.items() if powers}
        table = np.column_stack([np.log(unit.each), np.ones(len(unit.each)), *logs.values()])
        table = table[np.isfinite(table).all(axis=1)]
        if len(table) < 2 * table.shape[1]:
            return []
        target, terms = table[:, 0], table[:, 1:]
        covariance = np.linalg.inv(terms.T @ terms + 1e-8 * np.eye(terms.shape[1]))
        slopes = covariance @ (target @ terms)
        errors = np.sqrt(np.diag(covariance) * (np.var(target - terms @ slopes) + 1e-8))
        tests = zip(logs, slopes[1:], errors[1:], strict=True)
        found = {name for name, slope, error in tests if slope < -0.5 and error < _CLEAR}
        roles, value = [], unit.value
        if FLUX in found:
            roles, value = [I0], value * abs(self._median(I0))
        # A dwell that is the same everywhere shows only in the size of the unit.
        is_rate = (
            unit.value != 1
            and abs(value * (self._median(LIVE) if LIVE in self._rows else np.inf) - 1) < 0.05
        )
        if is_rate or (DWELL in found and not (roles and holds_dwell(self.parts))):
            is_real = REAL in self._rows and DEAD_TIME not in found and not is_rate
            return [*roles, REAL if is_real else LIVE]
        return roles + [FACTOR] * (DEAD_TIME in found)


def mended(xp: Any, values: Array, alive: tuple[int, ...], trusted: tuple[int, ...]) -> Array:
    """A scaler over the detectors `alive`. Those that are not `trusted` get the others' mean."""
    if len(values) == 1:
        return values
    mean = None if trusted == alive else sum(values[d] for d in trusted) / len(trusted)
    return xp.stack([values[d] if d in trusted else mean for d in alive])


def _is_reading(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values > 0)


def _log(values: np.ndarray) -> np.ndarray:
    """Of the mean over detectors."""
    return np.log(np.abs(values.mean(axis=0)))


def _steps(image: np.ndarray) -> np.ndarray:
    return np.concatenate([np.diff(image, axis=axis).ravel() for axis in (0, 1)])


def _white(image: np.ndarray) -> float:
    """The standard deviation of noise between neighbours, along the quieter axis."""
    steps = (np.abs(np.diff(image, axis=axis)) for axis in (0, 1))
    medians = [np.nanmedian(each) for each in steps if np.isfinite(each).any()]
    # 0.954 is the median of the difference between two normal deviates.
    return float(min(medians, default=0.0) / 0.954)


def _varies(values: np.ndarray) -> bool:
    return bool((np.nanmax(values, axis=(1, 2)) > 1.001 * np.nanmin(values, axis=(1, 2))).any())


def _counts_up(image: np.ndarray) -> bool:
    """Whether it is a clock: it rises from near 0 in the order of the scan, snaked or not."""
    orders = (np.sort(rows, axis=1).ravel() for rows in (image, image.T))
    known = (times[np.isfinite(times)] for times in orders)
    return any(len(t) > 8 and 8 * t[0] < t[-1] and (np.diff(t) > 0).all() for t in known)
