"""Judge a scan's scalers against its counts: which can be used, and what they measure."""

from dataclasses import dataclass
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
    evaluated,
    product,
)
from xrfmap.physics.count_unit import CountUnit

# Below this share of the typical flux there is no beam.
LEAST_FLUX = 0.1
# A scaler is dead if it reads nothing at pixels that hold this share of the counts.
_MOST_MISSED = 0.1
# Noise from pixel to pixel: too little to do harm, and too much for a measurement.
_HARMLESS, _WILD = 0.01, 0.2
# The standard error below which a slope tells 0 from 1.
_CLEAR = 0.2
_FEWEST_PAIRS = 6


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


class Scalers:
    """The usable scalers of a scan, over the detectors `alive`.

    `counts` is (detector, pixel): those of the sample's spectra in the fit range.

    Attributes
    ----------
    parts
        How each part of the exposure that the scan records is computed.
    trusted
        For a scaler that each detector has, the detectors whose values are usable.
    """

    def __init__(
        self, scan: Sampler, sample: Sample, counts: np.ndarray, alive: tuple[int, ...]
    ) -> None:
        self._sample, self._counts = sample, np.maximum(counts[list(alive)], 0)
        self.not_used: dict[str, str] = {}
        self.trusted: dict[str, tuple[int, ...]] = {}
        self._rows: dict[str, np.ndarray] = {}
        self._sampled: dict[str, np.ndarray] = {}
        for role in scan.scaler_roles:
            try:
                self._read(scan, role, alive)
            except InputError as error:
                self.not_used[role] = f"cannot be used: {error}"
        self._sift_times()
        self.parts = self._time_parts()
        attrs = scan.scaler(I0).attrs if I0 in self._rows else {}
        self.i0_kind, self.i0_gain = attrs.get("kind"), attrs.get("gain")
        if I0 in self._rows:
            self._add_flux()
        self.typical = {role: float(np.nanmedian(rows)) for role, rows in self._rows.items()}

    def _read(self, scan: Sampler, role: str, alive: tuple[int, ...]) -> None:
        sampled, rows = scan.scaler_at(role, self._sample), scan.scaler_rows(role)
        # An electrometer may read the beam as a negative current.
        sign = -1 if role == I0 and np.mean(rows < 0) > 0.5 else 1
        own = len(rows) > 1
        good = []
        for place, index in enumerate(alive if own else [0]):
            counts = self._counts[place] if own else self._counts.sum(axis=0)
            missed = counts[~_is_reading(sign * sampled[index])].sum()
            if missed <= _MOST_MISSED * counts.sum() and _is_reading(sign * rows[index]).any():
                good.append(index)
            elif own:
                name = scan.field.detectors[index].name
                self.not_used[f"{role} of detector {name}"] = "is dead: it reads nothing"
        if not good:
            self.not_used = {k: v for k, v in self.not_used.items() if not k.startswith(role)}
            self.not_used[role] = "is dead: it reads nothing where there are counts"
            return
        if own:
            self.trusted[role] = tuple(good)
        for kept, values in ((self._sampled, sampled), (self._rows, rows)):
            values = mended(np, values, alive, tuple(good))
            kept[role] = np.where(_is_reading(sign * values), values, np.nan)

    def _drop(self, role: str, reason: str) -> None:
        self.not_used[role] = reason
        del self._rows[role], self._sampled[role]

    def _sift_times(self) -> None:
        rows = self._rows
        for role in [role for role in (LIVE, REAL, FACTOR) if role in rows]:
            if _counts_up(rows[role][0]):
                self._drop(role, "counts up through the scan")
            elif _white(_log(rows[role])) > _WILD and not self._is_bounded(role):
                # Dead time makes the counts fall as the live time rises, which is no noise either.
                slope = self._followed({role: 1}, {})
                if abs(slope.value) + 2 * slope.error < 0.5:
                    self._drop(role, "is only noise")

    def _is_bounded(self, role: str) -> bool:
        """Whether live and real time bear each other out."""
        if role == FACTOR or not {LIVE, REAL} <= self._rows.keys():
            return False
        return bool(_white(_log(self._rows[LIVE]) - _log(self._rows[REAL])) < _WILD)

    def _time_parts(self) -> dict[str, Powers]:
        known = self._rows
        several = LIVE in known and len(known[LIVE]) > 1
        dwell = REAL if REAL in known else LONGEST_LIVE if several else LIVE
        parts = {DWELL: {dwell: 1}} if known.keys() & {LIVE, REAL} else {}
        # Beside a factor that varies alone, the live time is only the one that was asked for.
        if LIVE in known and [role for role in known if role != I0 and _varies(known[role])] != [
            FACTOR
        ]:
            return parts | {DEAD_TIME: product([{LIVE: 1}, {dwell: -1}])}
        return parts | ({DEAD_TIME: {FACTOR: -1}} if FACTOR in known else {})

    def _add_flux(self) -> None:
        dwell, is_counted = self.parts.get(DWELL, {}), self.i0_kind == "counted"
        if dwell:
            steps = (_steps(_log(evaluated(powers, self._rows))) for powers in (dwell, {I0: 1}))
            if (slope := _Slope.of(*steps)).error < _CLEAR:
                # Whatever the file says, an I0 holds this dwell only if it follows it.
                is_counted = slope.value > 0.5
                self.i0_kind = "counted" if is_counted else self.i0_kind or "rate"
        flux = {I0: 1} | dict.fromkeys(dwell if is_counted else (), -1)

        sampled, counts = _log(evaluated(flux, self._sampled)), self._counts.sum(axis=0)
        rows = _log(evaluated(flux, self._rows))
        known = np.isfinite(sampled) & (counts > 0)
        level = (
            np.quantile(sampled[known], 0.8, weights=counts[known], method="inverted_cdf")
            if known.any()
            else np.nanmedian(rows)
        )
        dark = sampled < level + np.log(LEAST_FLUX)
        if counts[dark].sum() > _MOST_MISSED * counts.sum():
            return self._drop(I0, "reads no beam where there are counts")
        lit = rows >= level + np.log(LEAST_FLUX)
        if not lit.any():
            return self._drop(I0, "is dead: it reads nothing in most of the scan")
        self._sampled[I0] = np.where(dark, np.nan, self._sampled[I0])
        self._rows[I0], rows = np.where(lit, self._rows[I0], np.nan), np.where(lit, rows, np.nan)

        if (white := _white(rows)) > _HARMLESS:
            slope = self._followed(flux, product(self.parts.values()))
            if white > _WILD and slope.value - 2 * slope.error < 0.5:
                return self._drop(I0, "is only noise")
            # Its level still tells the beam from a dump, and from that of a standard.
            if 2 * white**2 > np.nanvar(rows) and slope.value + 2 * slope.error < 0.5:
                self.not_used[I0] = "varies only by its own noise"
        self.parts[FLUX] = flux
        return None

    def _followed(self, powers: Powers, besides: Powers) -> _Slope:
        """How the counts, corrected for `besides`, change with a product between neighbours."""
        y, x = self._sample.y, self._sample.x
        neighbours = np.abs(np.diff(y)) + np.abs(np.diff(x)) == 1
        rate = np.log(self._counts.sum(axis=0) + 0.5)
        if besides:
            rate = rate - _log(evaluated(besides, self._sampled))
        change = np.diff(_log(evaluated(powers, self._sampled)))
        return _Slope.of(change[neighbours], np.diff(rate)[neighbours])

    def applied(self, unit: CountUnit) -> list[str]:
        """The roles that the spectra were corrected by before they were saved.

        The value of one count then varies with them from pixel to pixel.
        """
        if unit.each is None:
            return []
        logs = {n: _log(evaluated(p, self._sampled)) for n, p in self.parts.items() if p}
        table = np.column_stack([np.log(unit.each), np.ones(len(self._sample.y)), *logs.values()])
        table = table[np.isfinite(table).all(axis=1)]
        if len(table) < 2 * table.shape[1]:
            return []
        target, terms = table[:, 0], table[:, 1:]
        inverse = np.linalg.inv(terms.T @ terms + 1e-8 * np.eye(terms.shape[1]))
        slopes = inverse @ (target @ terms)
        errors = np.sqrt(np.diag(inverse) * (np.var(target - terms @ slopes) + 1e-8))
        tests = zip(logs, slopes[1:], errors[1:], strict=True)
        found = {name for name, slope, error in tests if slope < -0.5 and error < _CLEAR}
        roles, value = [], unit.value
        if FLUX in found:
            roles, value = [I0], value * abs(self.typical[I0])
        # A dwell that is the same everywhere shows only in the size of the unit.
        is_rate = unit.value != 1 and abs(value * self.typical.get(LIVE, np.inf) - 1) < 0.05
        if is_rate or (DWELL in found and not (roles and len(self.parts[FLUX]) > 1)):
            is_real = REAL in self.typical and DEAD_TIME not in found and not is_rate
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
