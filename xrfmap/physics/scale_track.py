"""Follow a detector's energy scale through the rows of a scan.

A drift moves all peaks along one straight line, offset plus gain, and leaves their shapes as they
are. A change of composition does neither, which tells the two apart.
"""

from dataclasses import dataclass, replace

import numpy as np

from xrfmap.physics import continuum
from xrfmap.physics.peak_shifts import STEADY, Gauge, Reading, aligned, solved

# In peak widths: the furthest shift that is followed, and the least that is worth it where the
# scale varies and where it is only off.
REACH, _LEAST_VARIATION, _LEAST_ERROR = 0.5, 0.003, 0.03
# In squared peak widths.
_LEAST_WIDENING = 0.004
_COUNTS_A_POINT, _MOST_POINTS = 1000, 160
_ROUNDS, _GROUPS, _MANY_PEAKS = 5, 3, 4
# In chi-squared: what one more straight piece of the track must gain.
_SIGNIFICANT = 25.0
# One peak that moves may be two that take turns, until the counts show that it keeps its shape.
_SIGNIFICANT_ALONE = 2000.0


@dataclass(frozen=True, eq=False)
class Track:
    """The move of the energy scale along a scan, as straight pieces.

    Attributes
    ----------
    starts, spans
        The row at which each piece starts, and the first and last at which it was measured.
    terms
        (piece, 2, 3): the offset, the gain and the widening at row 0, and their change with each
        row. The widening is the channels² that every peak has in variance beyond the model's.
    ends, width
        The channels of the outermost strong peaks, and the FWHM of a peak.
    """

    starts: np.ndarray
    spans: np.ndarray
    terms: np.ndarray
    ends: np.ndarray
    width: float

    @property
    def varies(self) -> bool:
        return len(self.terms) > 1 or bool(self.terms[:, 1].any())

    def moves(self, rows: np.ndarray) -> np.ndarray:
        """(row, 3): the offset, the gain and the widening."""
        piece = np.searchsorted(self.starts, rows, "right") - 1
        at = np.clip(rows, *self.spans[piece].T)
        return self.terms[piece, 0] + at[:, None] * self.terms[piece, 1]

    def shifts(self, rows: np.ndarray) -> np.ndarray:
        """(row, 2): by how many channels the outermost peaks lie too high."""
        return (self.moves(rows)[:, :2] - STEADY) @ np.array([np.ones(2), self.ends])


def reach(peaks: np.ndarray) -> int:
    """The channels by which an end of the fit range may follow a drift."""
    return round(2 * REACH * continuum.peak_width(peaks)) + 1


def track(
    rows: np.ndarray,
    spectra: np.ndarray,
    channels: tuple[int, int],
    peaks: np.ndarray,
    sharp: tuple[int, ...],
) -> Track | None:
    """Follow the scale through (row, channel) counts; None if nothing shows that it is off.

    Of the columns `peaks`, over `channels`, only the `sharp` ones have a known place.
    """
    rows, spans, spectra = _pooled(rows, spectra, spectra[:, slice(*channels)].sum(axis=1))
    if (gauge := Gauge.of(spectra, channels, peaks, sharp)) is None:
        return None
    found = _variation(gauge, rows, spans, spectra) if len(rows) > 1 else None
    steadied = spectra
    if found is not None:
        moves = STEADY + _along(found, rows) @ gauge.to_move
        steadied = aligned(spectra, moves, np.arange(spectra.shape[1]))
    error = _common_error(gauge, steadied.sum(axis=0, keepdims=True), is_needed=found is not None)
    if found is None and not error.any():
        return None
    starts, spans, terms = found or (np.zeros(1, int), np.zeros((1, 2)), np.zeros((1, 2, 2)))
    terms[:, 0] += error
    widenings = np.zeros((1, 2))
    if found is not None:
        on_scale = gauge.aligned(spectra, _along((starts, spans, terms), rows))
        widenings = _widenings(gauge, rows, starts, on_scale)
    terms = terms @ gauge.to_move
    terms[:, 0] += STEADY
    return Track(starts, spans, np.dstack([terms, widenings]), gauge.centres[[0, -1]], gauge.width)


def _pooled(
    rows: np.ndarray, spectra: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Join neighbours until each has enough counts: their middles, spans and sums."""
    counts = np.maximum(counts, 0)
    enough = max(_COUNTS_A_POINT, counts.sum() / _MOST_POINTS * (len(rows) > _MOST_POINTS))
    firsts = np.flatnonzero(np.diff((np.cumsum(counts) - counts) // enough, prepend=-1))
    spans = np.column_stack([rows[firsts], rows[np.append(firsts[1:], len(rows)) - 1]])
    sums = spectra if len(firsts) == len(rows) else np.add.reduceat(spectra, firsts)
    return spans.mean(axis=1), spans, sums


_Pieces = tuple[np.ndarray, np.ndarray, np.ndarray]


def _variation(
    gauge: Gauge, rows: np.ndarray, spans: np.ndarray, spectra: np.ndarray
) -> _Pieces | None:
    """A track's starts, spans and terms, about the mean scale."""
    inside = gauge.aligned(spectra, np.zeros(1))
    first = gauge.read(inside, relative=True)
    pulls = gauge.equations(first.shift, first.noise)
    if not _may_vary(pulls[1][:, 0], pulls[0][:, 0, 0]):
        return None
    reading = gauge.settled(inside, first, relative=True)
    variance = _variance(gauge, reading)
    size = 3 * np.sqrt(np.average(reading.shift**2, weights=1 / variance)) + 1e-6
    firsts, terms, gain = _pieces(rows, *gauge.equations(reading.shift, variance), size)
    ends = np.column_stack([spans[firsts, 0], spans[np.append(firsts[1:], len(rows)) - 1, 1]])
    starts = np.append(0, (ends[1:, 0] + ends[:-1, 1] + 1) // 2)
    along = _along((starts, ends, terms), rows)
    is_large = np.abs(along @ gauge.design.T).max() > _LEAST_VARIATION * gauge.width
    is_real = gain > _SIGNIFICANT and is_large and _is_borne_out(gauge, spectra, along)
    return (starts, ends, terms) if is_real else None


def _is_borne_out(gauge: Gauge, spectra: np.ndarray, lines: np.ndarray) -> bool:
    """Whether a track holds once spectra with like shifts are added up.

    The noise of a single spectrum hides the change of shape that a change of composition makes.
    """
    shifts, before = lines @ gauge.design.T, gauge.aligned(spectra, np.zeros(1))
    ranked = shifts[:, shifts.std(axis=0).argmax()]
    groups = np.digitize(ranked, np.linspace(ranked.min(), ranked.max(), _GROUPS + 1)[1:-1])
    members = (groups == np.unique(groups)[:, None]).astype(float)
    counts = members * (np.abs(before).sum(axis=1) + 1e-30)
    shifts = counts @ shifts / counts.sum(axis=1, keepdims=True)
    after = members @ gauge.aligned(spectra, lines)
    left = gauge.read(after, relative=True, any_width=False)
    gain = gauge.chi2(members @ before, relative=True) - gauge.chi2(after, relative=True)
    reading, weights = replace(left, shift=left.shift + shifts), 1 / (left.noise + left.misfit)
    own = shifts - (weights * shifts).sum(axis=0) / weights.sum(axis=0)
    expected = np.sqrt((weights * own**2).sum(axis=0)) + 1e-9
    seen = (weights * own * reading.shift).sum(axis=0) / expected
    moving = np.count_nonzero(seen > np.maximum(3, expected / 2))
    # No change of composition moves many peaks in concert, whatever else it does to them.
    in_concert = moving >= max(_MANY_PEAKS, 0.7 * np.count_nonzero(expected > 4))
    needed = _SIGNIFICANT if moving > 1 else _SIGNIFICANT_ALONE
    return gain > needed and (bool(in_concert) or gauge.is_clean(reading, shifts))


def _variance(gauge: Gauge, reading: Reading) -> np.ndarray:
    """Of each shift. A peak that lies far off the line through the others counts for less."""
    variance = own = reading.noise + reading.misfit
    for _ in range(_ROUNDS):
        lines = solved(*gauge.equations(reading.shift, variance), gauge.width)
        variance = np.maximum(own, (reading.shift - lines @ gauge.design.T) ** 2 / 4)
    return variance


def _widenings(
    gauge: Gauge, rows: np.ndarray, starts: np.ndarray, spectra: np.ndarray
) -> np.ndarray:
    """(piece, 2). A detector that warms up gets noisier as its gain drifts."""
    values, weights = gauge.widenings(spectra)
    pieces = np.searchsorted(starts, rows, "right") - 1
    terms = np.zeros((len(starts), 2))
    for piece in np.unique(pieces).tolist():
        at = pieces == piece
        level = np.average(values[at], weights=weights[at])
        middle = np.average(rows[at], weights=weights[at])
        time = weights[at] * (rows[at] - middle)
        slope = time @ values[at] / (time @ (rows[at] - middle) + 1e-30) * (at.sum() > 1)
        terms[piece] = level - slope * middle, slope
    fitted = terms[pieces, 0] + rows * terms[pieces, 1]
    change = fitted - np.average(fitted, weights=weights)
    is_real = (
        weights @ change**2 > _SIGNIFICANT * len(starts) + 3 * weights @ (values - fitted) ** 2
    )
    return terms * (is_real and np.abs(change).max() > _LEAST_WIDENING * gauge.width**2)


def _may_vary(pull: np.ndarray, weight: np.ndarray) -> bool:
    """A quick test, which a steady scan fails: whether any run of spectra is off the mean."""
    share = weight / weight.sum()
    running = np.pad(np.cumsum([pull - share * pull.sum(), share], axis=1), ((0, 0), (1, 0)))
    pulls, shares = np.abs(running[:, None] - running[..., None])
    variances = weight.sum() * (shares * (1 - shares) + 1e-9)
    return bool((pulls**2 > 0.7 * _SIGNIFICANT * variances).any())


def _along(pieces: _Pieces, rows: np.ndarray) -> np.ndarray:
    return Track(*pieces, np.zeros(2), 0).moves(rows)


def _pieces(
    rows: np.ndarray, normal: np.ndarray, side: np.ndarray, size: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """The best cut into straight pieces: where each begins, its terms, and what all gain."""
    count, length = len(rows), rows[-1] - rows[0]
    best, cuts = np.zeros(count + 1), [(0, np.zeros((2, 2)))]
    for stop in range(1, count + 1):
        # Every piece that ends here at once, with time counted back from its end.
        time = np.column_stack([np.ones(stop), (rows[:stop] - rows[stop - 1]) / length])
        normals = np.einsum("si,sj,skl->sikjl", time, time, normal[:stop]).reshape(-1, 4, 4)
        sides = np.einsum("si,sk->sik", time, side[:stop]).reshape(-1, 4)
        normals, sides = (np.cumsum(terms[::-1], axis=0)[::-1] for terms in (normals, sides))
        scale = np.array([1, 1, 10, 10])
        terms = solved(normals * scale * scale[:, None], sides * scale, size) * scale
        gains = best[:stop] + (terms * sides).sum(axis=1) - _SIGNIFICANT
        start = int(gains.argmax())
        level, slope = terms[start, :2], terms[start, 2:] / length
        best[stop] = gains[start]
        cuts.append((start, np.array([level - slope * rows[stop - 1], slope])))
    chosen = [cuts[count]]
    while chosen[0][0]:
        chosen.insert(0, cuts[chosen[0][0]])
    firsts, terms = map(np.array, zip(*chosen, strict=True))
    return firsts, terms, float(best[-1] + _SIGNIFICANT)


def _common_error(gauge: Gauge, spectrum: np.ndarray, is_needed: bool) -> np.ndarray:
    """The line by which the whole scan is off; 0 unless it `is_needed` or is beyond doubt."""
    total = gauge.aligned(spectrum, np.zeros(1))
    first = gauge.read(total, relative=False)
    least = _LEAST_ERROR * gauge.width
    if not is_needed and not (np.abs(first.shift) > np.maximum(least, 3 * first.noise**0.5)).any():
        return np.zeros(2)
    reading = gauge.settled(total, first, relative=False)
    # No tabulated energy is exact, so the strongest peak must not decide alone.
    variance = reading.noise + reading.misfit + (_LEAST_VARIATION * gauge.width) ** 2
    normal, side = gauge.equations(reading.shift, variance)
    line = solved(
        normal, side, 3 * np.sqrt(np.average(reading.shift**2, weights=1 / variance)) + 1e-6
    )
    shifts = line @ gauge.design.T
    # One peak alone could be another element's.
    is_certain = (
        (shifts**2 > 4 * variance).sum() > 1
        and (line * side).sum() > _SIGNIFICANT
        and np.abs(shifts).max() > least
        and gauge.is_clean(reading, shifts)
    )
    if not (is_needed or is_certain):
        return np.zeros(2)
    helps = gauge.chi2(gauge.aligned(spectrum, line), False) < gauge.chi2(total, False)
    return line[0] * helps
