"""Where the strong peaks of a series of spectra lie, against a model's columns.

Each peak is measured by itself. A drift moves all of them along one line, offset plus gain, and
leaves their shapes as they are. A change of composition does neither, which tells the two apart.
"""

from dataclasses import dataclass, replace

import numpy as np

from xrfmap.physics import continuum

# What the model puts at channel c lies at offset + gain * c.
Move = tuple[float, float]
STEADY: Move = (0.0, 1.0)

# In peak widths: the furthest shift that is followed, and the least that is worth it where the
# scale varies and where it is only off.
REACH, _LEAST_VARIATION, _LEAST_ERROR = 0.5, 0.003, 0.03
_MOST_PEAKS, _FAINTEST = 12, 0.01
_COUNTS_A_POINT, _MOST_POINTS = 1000, 160
_ROUNDS, _GROUPS = 5, 3
# In chi-squared: what one more straight piece of the track must gain.
_SIGNIFICANT = 25.0
# One peak that moves may be two that take turns, until the counts show that it keeps its shape.
_SIGNIFICANT_ALONE = 2000.0
# A shift's square must be this many times that of what it leaves unexplained.
_CLEAN = 6.0


@dataclass(frozen=True, eq=False)
class Track:
    """The move of the energy scale along a scan, as straight pieces.

    Attributes
    ----------
    starts, spans
        The line at which each piece starts, and the first and last at which it was measured.
    terms
        (piece, 2, 2): the offset and gain at line 0, and their change with each line.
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

    def moves(self, lines: np.ndarray) -> np.ndarray:
        """(line, 2)"""
        piece = np.searchsorted(self.starts, lines, "right") - 1
        at = np.clip(lines, *self.spans[piece].T)
        return self.terms[piece, 0] + at[:, None] * self.terms[piece, 1]

    def shifts(self, lines: np.ndarray) -> np.ndarray:
        """(line, 2): by how many channels the outermost peaks lie too high."""
        return (self.moves(lines) - STEADY) @ np.array([np.ones(2), self.ends])


def reach(peaks: np.ndarray) -> int:
    """The most channels by which an end of the fit range is moved."""
    return round(2 * REACH * continuum.peak_width(peaks)) + 1


def aligned(spectra: np.ndarray, moves: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """(spectrum, channel): their counts in these channels of the model's scale.

    The running sum is interpolated by a cubic, since a straight line would widen the peaks.
    """
    edges = moves[:, :1] + moves[:, 1:] * np.append(channels - 0.5, channels[-1] + 0.5) + 0.5
    running = np.cumsum(np.pad(spectra, ((0, 0), (2, 2))), axis=1)
    edges = np.clip(edges, 0, spectra.shape[1])
    t = edges - (whole := edges.astype(int))
    a, b, c, d = (np.take_along_axis(running, whole + step, axis=1) for step in range(4))
    bend = (t - 1) * ((2 - t) * (a - 2 * b + c) + (1 + t) * (b - 2 * c + d)) / 6
    return np.diff(b + t * (c - b + bend), axis=1)


def track(
    lines: np.ndarray,
    spectra: np.ndarray,
    channels: tuple[int, int],
    peaks: np.ndarray,
    sharp: tuple[int, ...],
) -> Track | None:
    """Follow the scale through (line, channel) counts; None if nothing shows that it is off.

    Of the columns `peaks`, over `channels`, only the `sharp` ones have a known place.
    """
    lines, spans, spectra = _pooled(lines, spectra, spectra[:, slice(*channels)].sum(axis=1))
    if (gauge := _Gauge.of(spectra, channels, peaks, sharp)) is None:
        return None
    found = _variation(gauge, lines, spans, spectra) if len(lines) > 1 else None
    if found is not None:
        spectra = aligned(
            spectra, STEADY + _along(found, lines) @ gauge.to_move, np.arange(spectra.shape[1])
        )
    error = _common_error(gauge, spectra.sum(axis=0, keepdims=True), is_needed=found is not None)
    if found is None and not error.any():
        return None
    starts, spans, terms = found or (np.zeros(1, int), np.zeros((1, 2)), np.zeros((1, 2, 2)))
    terms[:, 0] += error
    terms = terms @ gauge.to_move
    terms[:, 0] += STEADY
    return Track(starts, spans, terms, gauge.centres[[0, -1]], gauge.width)


def _pooled(
    lines: np.ndarray, spectra: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Join neighbours until each has enough counts: their middles, spans and sums."""
    counts = np.maximum(counts, 0)
    enough = max(_COUNTS_A_POINT, counts.sum() / _MOST_POINTS * (len(lines) > _MOST_POINTS))
    firsts = np.flatnonzero(np.diff((np.cumsum(counts) - counts) // enough, prepend=-1))
    spans = np.column_stack([lines[firsts], lines[np.append(firsts[1:], len(lines)) - 1]])
    sums = spectra if len(firsts) == len(lines) else np.add.reduceat(spectra, firsts)
    return spans.mean(axis=1), spans, sums


@dataclass(frozen=True)
class _Reading:
    """(spectrum, peak): shifts in channels, their variance from noise, and that from misfit."""

    shift: np.ndarray
    noise: np.ndarray
    misfit: np.ndarray


class _Gauge:
    """Measures the shift of each strong peak.

    A line through the shifts has two terms: the shift at channel 0, and its growth up to the
    peaks' mean channel.
    """

    def __init__(
        self, channels: tuple[int, int], matrix: np.ndarray, sharp: np.ndarray, total: np.ndarray
    ) -> None:
        self.channels, self.width = np.arange(*channels), continuum.peak_width(matrix[:, sharp])
        level = np.convolve(np.maximum(total, 0), np.ones(5) / 5, "same")
        self.weights = 1 / (level + 1e-3 * level.mean() + 1)
        self.matrix, self.sharp = matrix, sharp
        gram = matrix.T @ (matrix * self.weights[:, None])
        self.inverse = np.linalg.inv(gram + 1e-9 * np.diag(np.diag(gram)))
        x = (total * self.weights) @ matrix @ self.inverse
        curve, half = matrix[:, sharp] @ np.maximum(x[sharp], 0), max(round(1.2 * self.width), 2)
        strength = curve * np.sqrt(self.weights * self.width)
        tops = np.flatnonzero((curve[1:-1] > curve[:-2]) & (curve[1:-1] >= curve[2:])) + 1
        tops = tops[(strength[tops] > 10) & (curve[tops] > _FAINTEST * curve.max())]
        tops = tops[(tops >= half) & (tops < len(curve) - half)]
        tops = np.sort(tops[np.argsort(-strength[tops])[:_MOST_PEAKS]])
        middles = (tops[1:] + tops[:-1] + 1) // 2
        self.windows = [
            slice(max(top - half, low), min(top + half + 1, high))
            for top, low, high in zip(tops, [0, *middles], [*middles, len(curve)], strict=False)
        ]
        self.centres = tops + channels[0]
        self.to_move = np.diag([1, 1 / max(self.centres.sum() / max(len(tops), 1), 1)])
        self.design = np.column_stack([np.ones(len(tops)), self.centres]) @ self.to_move

    @classmethod
    def of(
        cls,
        spectra: np.ndarray,
        channels: tuple[int, int],
        peaks: np.ndarray,
        sharp: tuple[int, ...],
    ) -> "_Gauge | None":
        if not sharp or len(peaks) < 4 * peaks.shape[1] + 8:
            return None
        matrix = np.hstack([peaks, continuum.smooth_columns(peaks)])
        gauge = cls(channels, matrix, np.array(sharp), spectra[:, slice(*channels)].sum(0))
        return gauge if gauge.windows else None

    def aligned(self, spectra: np.ndarray, lines: np.ndarray) -> np.ndarray:
        if not lines.any():
            return spectra[:, self.channels[0] : self.channels[-1] + 1]
        return aligned(spectra, STEADY + lines @ self.to_move, self.channels)

    def read(self, spectra: np.ndarray, relative: bool) -> _Reading:
        """If `relative`, each peak is compared with its own mean shape and place."""
        x = (spectra * self.weights) @ self.matrix @ self.inverse
        results = []
        for at in self.windows:
            matrix, weights = self.matrix[at], self.weights[at]
            fitted, curve = x @ matrix.T, x[:, self.sharp] @ matrix[:, self.sharp].T
            residual, slope = spectra[:, at] - fitted, np.gradient(curve, axis=1)
            if relative:
                area = np.maximum(curve.sum(axis=1, keepdims=True), 0)
                residual -= area / (area.sum() + 1e-30) * residual.sum(axis=0)
            variance = np.maximum(np.maximum(fitted, spectra[:, at] / 2), 0) + 0.5
            pull = weights * slope
            # The other columns take up a part of any shift.
            overlap, whole = pull @ matrix, (pull * slope).sum(axis=1) + 1e-30
            own = np.maximum(whole - (overlap @ self.inverse * overlap).sum(axis=1), 0.05 * whole)
            shift = -(pull * residual).sum(axis=1) / own
            noise = (pull**2 * variance).sum(axis=1) / whole / own + 1e-12
            left = (residual + (shift * own / whole)[:, None] * slope) / np.sqrt(variance)
            if not relative:
                # A peak that is wider than the model's still shows where it lies.
                bend = np.gradient(slope, axis=1) / np.sqrt(variance)
                left -= bend * ((left * bend).sum() / ((bend**2).sum() + 1e-30))
            left = (left**2).sum(axis=1)
            excess = np.maximum(left - len(weights) - 2 * np.sqrt(2 * len(weights)), 0)
            is_seen = (curve.sum(axis=1) > 0) & (noise < (0.15 * self.width) ** 2) & (whole > 1e-20)
            shift = np.clip(shift, -self.width, self.width) * is_seen
            results.append((shift, np.where(is_seen, noise, 1e30), noise * excess * is_seen))
        return _Reading(*np.transpose(results, (1, 2, 0)))

    def chi2(self, spectra: np.ndarray, relative: bool) -> float:
        """The misfit of the strong peaks."""
        fitted = (spectra * self.weights) @ self.matrix @ self.inverse @ self.matrix.T
        residuals, total = spectra - fitted, 0.0
        for at in self.windows:
            residual, level = residuals[:, at], np.abs(fitted[:, at] + spectra[:, at]) / 2 + 0.5
            if relative:
                residual = residual - level / level.sum(axis=0) * residual.sum(axis=0)
            total += (residual**2 / level).sum()
        return total

    def equations(self, shift: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The normal equations of each spectrum's line."""
        weighed = self.design.T / variance[:, None]
        return weighed @ self.design, (weighed @ shift[..., None])[..., 0]

    def settled(self, spectra: np.ndarray, first: _Reading, relative: bool) -> _Reading:
        """The shifts once the spectra are aligned, when the misfit is no longer their own."""
        reading, lines = first, np.zeros((len(spectra), 2))
        for _ in range(_ROUNDS):
            normal, side = self.equations(reading.shift, reading.noise + reading.misfit)
            lines, before = _solved(normal, side, self.width), lines
            if np.abs((lines - before) @ self.design.T).max() < 1e-3 * self.width:
                break
            whole = np.pad(spectra, ((0, 0), (self.channels[0], 0)), "edge")
            whole = np.pad(whole, ((0, 0), (0, 2 * round(self.width))), "edge")
            left = self.read(self.aligned(whole, lines), relative)
            reading = _Reading(left.shift + lines @ self.design.T, left.noise, left.misfit)
        return reading

    def is_clean(self, reading: _Reading, shifts: np.ndarray) -> bool:
        """Whether these shifts of the peaks are much more than what the reading leaves unexplained.

        A misfit does not average out over spectra, and no one peak may decide by its strength.
        """
        typical = np.average(shifts**2, weights=1 / (reading.noise + reading.misfit))
        weights = 1 / (reading.noise + reading.misfit + typical / _CLEAN)
        apart = (weights * ((reading.shift - shifts) ** 2 - reading.noise)).sum()
        unexplained = (weights * reading.misfit).sum() + 4 * max(apart, 0)
        return bool((weights * shifts**2).sum() > _CLEAN / 2 * unexplained)


def _solved(normal: np.ndarray, side: np.ndarray, size: float) -> np.ndarray:
    """Terms that the peaks do not determine stay within about `size`, mostly as gain."""
    prior = np.diag(np.resize([4.0, 1.0], side.shape[-1])) / size**2
    return np.linalg.solve(normal + prior, side[..., None])[..., 0]


_Pieces = tuple[np.ndarray, np.ndarray, np.ndarray]


def _variation(
    gauge: _Gauge, lines: np.ndarray, spans: np.ndarray, spectra: np.ndarray
) -> _Pieces | None:
    """A track's starts, spans and terms, about the mean scale."""
    inside = gauge.aligned(spectra, np.zeros(1))
    first = gauge.read(inside, relative=True)
    pulls = gauge.equations(first.shift, first.noise)
    if not _may_vary(pulls[1][:, 0], pulls[0][:, 0, 0]):
        return None
    reading = gauge.settled(inside, first, relative=True)
    variance = reading.noise + reading.misfit
    size = 3 * np.sqrt(np.average(reading.shift**2, weights=1 / variance)) + 1e-6
    firsts, terms, gain = _pieces(lines, *gauge.equations(reading.shift, variance), size)
    ends = np.column_stack([spans[firsts, 0], spans[np.append(firsts[1:], len(lines)) - 1, 1]])
    starts = np.append(0, (ends[1:, 0] + ends[:-1, 1] + 1) // 2)
    along = _along((starts, ends, terms), lines)
    is_large = np.abs(along @ gauge.design.T).max() > _LEAST_VARIATION * gauge.width
    is_real = gain > _SIGNIFICANT and is_large and _is_borne_out(gauge, spectra, along)
    return (starts, ends, terms) if is_real else None


def _is_borne_out(gauge: _Gauge, spectra: np.ndarray, lines: np.ndarray) -> bool:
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
    left = gauge.read(after, relative=True)
    gain = gauge.chi2(members @ before, relative=True) - gauge.chi2(after, relative=True)
    reading, weights = replace(left, shift=left.shift + shifts), 1 / (left.noise + left.misfit)
    own = shifts - (weights * shifts).sum(axis=0) / weights.sum(axis=0)
    moving = (weights * own * reading.shift).sum(axis=0) > 3 * np.sqrt(
        (weights * own**2).sum(axis=0)
    ) + 1e-9
    needed = _SIGNIFICANT if np.count_nonzero(moving) > 1 else _SIGNIFICANT_ALONE
    return gain > needed and gauge.is_clean(reading, shifts)


def _may_vary(pull: np.ndarray, weight: np.ndarray) -> bool:
    """A quick test, which a steady scan fails: whether any run of spectra is off the mean."""
    pulls, weights = (
        np.abs(np.subtract.outer(*[np.append(0, v.cumsum())] * 2)) for v in (pull, weight)
    )
    return bool(
        (pulls**2 > 0.4 * _SIGNIFICANT * weights * (1 - weights / weight.sum()) + 1e-9).any()
    )


def _along(pieces: _Pieces, lines: np.ndarray) -> np.ndarray:
    return Track(*pieces, np.zeros(2), 0).moves(lines)


def _pieces(
    lines: np.ndarray, normal: np.ndarray, side: np.ndarray, size: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """The best cut into straight pieces: where each begins, its terms, and what all gain."""
    count, length = len(lines), lines[-1] - lines[0]
    best, cuts = np.zeros(count + 1), [(0, np.zeros((2, 2)))]
    for stop in range(1, count + 1):
        # Every piece that ends here at once, with time counted back from its end.
        time = np.column_stack([np.ones(stop), (lines[:stop] - lines[stop - 1]) / length])
        normals = np.einsum("si,sj,skl->sikjl", time, time, normal[:stop]).reshape(-1, 4, 4)
        sides = np.einsum("si,sk->sik", time, side[:stop]).reshape(-1, 4)
        normals, sides = (np.cumsum(terms[::-1], axis=0)[::-1] for terms in (normals, sides))
        scale = np.array([1, 1, 10, 10])
        terms = _solved(normals * scale * scale[:, None], sides * scale, size) * scale
        gains = best[:stop] + (terms * sides).sum(axis=1) - _SIGNIFICANT
        start = int(gains.argmax())
        level, slope = terms[start, :2], terms[start, 2:] / length
        best[stop] = gains[start]
        cuts.append((start, np.array([level - slope * lines[stop - 1], slope])))
    chosen = [cuts[count]]
    while chosen[0][0]:
        chosen.insert(0, cuts[chosen[0][0]])
    firsts, terms = map(np.array, zip(*chosen, strict=True))
    return firsts, terms, float(best[-1] + _SIGNIFICANT)


def _common_error(gauge: _Gauge, spectrum: np.ndarray, is_needed: bool) -> np.ndarray:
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
    line = _solved(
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
