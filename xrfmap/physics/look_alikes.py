"""Find the line groups outside a fit that would explain one of its peaks just as well."""

import math
from functools import cache

import numpy as np
import xraylib

from xrfmap.physics import atoms, shapes
from xrfmap.physics.calibration.candidates import is_common, is_rare
from xrfmap.physics.emission import of_entry
from xrfmap.physics.excitation import beam_of
from xrfmap.physics.groups import SYMBOLS, Group, parts
from xrfmap.physics.misfit import Fit
from xrfmap.physics.model import Model

# Main lines within this many FWHM of each other are one peak.
ALIKE = 0.45
# The lightest element of each shell, and its main, second and minor lines.
_SHELLS = {
    "K": ("Na", "KL3", "KM3", ""),
    "L": ("Ni", "L3M5", "L2M4", "L3N5 L2N4"),
    "M": ("Hf", "M5N7", "M4N6", "M3N5"),
}
_DEEPER = {"L": "K", "M": "L"}
# Absorption favours a deeper shell's lines, but a thin detector may miss all but this share.
_LEAST_SEEN = 0.2
# The deviations by which a component must outlast a look-alike that is no rarer, or a rank rarer.
_OUTLASTS = (3.0, 2.0)
# What an absent component may keep of a look-alike's peak, with both in the fit.
_LEFT_OVER = 0.3


class Groups:
    """Any line group's column, in bins of `step` channels. `axis` has the channels' keV."""

    def __init__(self, model: Model, axis: np.ndarray, step: int) -> None:
        self.model, self._axis, self._step = model, axis, step
        self.beam = beam_of(model, None)
        lit = beam_of(model.changed(scatter=model.scatter or True), None)
        sharp = lit.sharp.values() if lit else ()
        strong = (energies[photons > 0.03 * photons.sum()] for energies, photons in sharp)
        self._scattered = np.concatenate([[], *strong])
        self._columns: dict[Group, np.ndarray] = {}
        self._rivals: dict[Group, list[Group]] = {}

    def column(self, group: Group) -> np.ndarray:
        """A group's column, in proportion to its counts per mass; all 0 if it is not excited."""
        if group not in self._columns:
            model = self.model
            lines = [of_entry(str(group), model, self.beam)]
            curve = shapes.render(lines, self._axis, model.resolution, model.shape, model.compton)
            inside = (self._axis[0] < lines[0].energies) & (lines[0].energies < self._axis[-1])
            seen = lines[0].weights @ inside > 0.2 * lines[0].weights.sum()
            self._columns[group] = seen * curve.reshape(-1, self._step).sum(axis=1)
        return self._columns[group]

    def near(self, energy: float, width: float, rank: int = 0) -> list[Group]:
        """The groups whose main, second or minor line (`rank` 0, 1 or 2) is at `energy`."""
        groups, energies = _lines(rank)
        return [groups[i] for i in np.flatnonzero(abs(energies - energy) < ALIKE * width)]

    def rivals(self, group: Group) -> list[Group]:
        """Other elements' groups with the same main peak, the commonest first."""
        if group not in self._rivals:
            energy = atoms.main_energy(group)
            width = shapes.FWHM_PER_SIGMA * float(shapes.sigma(self.model.resolution, energy))
            near = sorted(self.near(energy, width), key=rarity)
            self._rivals[group] = [g for g in near if g.z != group.z and self.column(g).any()]
        return self._rivals[group]

    def is_scatter(self, energy: np.ndarray, width: np.ndarray) -> np.ndarray:
        """Whether a line of the beam may scatter to each `energy`, at whatever angle."""
        lines = self._scattered[:, None]
        lowest = lines / (1 + 2 * lines / shapes.ELECTRON_KEV)
        return ((lowest - width < energy) & (energy < lines + 2 * width)).any(axis=0)

    def lacks_deeper_shell(self, group: Group, amount: float, fit: Fit, names: list[str]) -> bool:
        """Whether `amount` of a group's column would show in a deeper shell, and does not.

        `names` are those of the fit's components.
        """
        if group.shell == "K" or self.beam is None:
            return False
        deeper = Group(group.symbol, _DEEPER[group.shell])
        if not (column := self.column(deeper)).any():
            return False
        own = [
            i for i, name in enumerate(names) if name.startswith(str(deeper)) and "+" not in name
        ]
        if own:
            most = (fit.amounts + 3 * fit.sigma)[own].sum() / column.sum()
        else:
            found, sigma, _ = fit.added(column[None])
            most = max(found[0], 0) + 3 * sigma[0]
        return bool(most < _LEAST_SEEN * amount)


@cache
def rarity(group: Group) -> int:
    """How rare an element is in samples: 0 if common, 1 if occasional and 2 if rare."""
    return 2 if is_rare(group) else 0 if is_common(group) else 1


def unlisted(
    fit: Fit, names: list[str], groups: Groups, stands_out: np.ndarray, in_sum: np.ndarray
) -> dict[str, list[str]]:
    """For each significant component, name the groups outside the fit that could take its place.

    Unless a component shows `in_sum`, the spectrum says nothing, and a rarer group is no rival.
    """
    single = [(i, parts(n)) for i, n in enumerate(names[: len(in_sum)]) if n in groups.model.lines]
    own = {index: group for index, (group, *more) in single if not more}
    shown = {(group.symbol, group.shell) for index, group in own.items() if stands_out[index]}
    taken = {*names, *(f"{group.symbol}_{group.shell}" for group in own.values())}
    pairs = [
        (index, rival)
        for index, group in own.items()
        # An element's K or L lines bear out its L or M lines.
        if stands_out[index] and (group.symbol, _DEEPER.get(group.shell)) not in shown
        for rival in groups.rivals(group)
        if rarity(rival) <= rarity(group) + in_sum[index] and str(rival) not in taken
    ]
    found: dict[str, list[str]] = {}
    if not pairs:
        return found
    columns = np.array([groups.column(rival) for _, rival in pairs])
    for (index, rival), amount, sigma, replaced in zip(pairs, *fit.added(columns), strict=True):
        share, whole = replaced[index], fit.amounts[index]
        if share <= 0:
            continue
        needed = _OUTLASTS[rarity(rival) > rarity(own[index])]
        gives_way = whole - amount * share < needed * math.hypot(fit.sigma[index], sigma * share)
        if not gives_way and rival.shell != "K" and abs(amount) > needed * sigma:
            gives_way = displaced(fit, fit.plus(groups.column(rival), rival.shell))[index]
        if gives_way and not groups.lacks_deeper_shell(rival, whole / share, fit, names):
            found.setdefault(names[index], []).append(str(rival))
    return found


def displaced(before: Fit, after: Fit) -> np.ndarray:
    """Which components lose their peak to the one more that `after` has.

    Measured L and M lines differ from the tables. Unlike `Fit.added`, a new fit allows for that.
    """
    lost = before.amounts - after.amounts[:-1]
    is_most = lost > (1 - _LEFT_OVER) * before.amounts
    return is_most & (before.amounts > 3 * before.sigma) & (after.amounts[-1] > lost / 2)


def at_main_peaks(peaks: np.ndarray) -> np.ndarray:
    """For each (component, other): whether the other has a strong line at its main peak."""
    alike = peaks[peaks.argmax(axis=0)] > peaks.max(axis=0) / 2
    np.fill_diagonal(alike, False)
    return alike


def deviations_without(fit: Fit, index: int, others: np.ndarray) -> float:
    """The amount of component `index` in standard deviations, were the `others` not fitted."""
    shared = fit.covariance[index, others]
    slopes = np.linalg.solve(fit.covariance[np.ix_(others, others)], shared)
    variance = max(fit.covariance[index, index] - slopes @ shared, 1e-300)
    return float((fit.amounts[index] - slopes @ fit.amounts[others]) / np.sqrt(variance))


@cache
def _lines(rank: int) -> tuple[list[Group], np.ndarray]:
    groups, energies = [], []
    for shell, (lightest, *lines) in _SHELLS.items():
        for symbol in SYMBOLS[SYMBOLS.index(lightest) : SYMBOLS.index("U") + 1]:
            if symbol not in ("Tc", "Pm", "Po", "At", "Rn", "Fr", "Ra", "Ac", "Pa"):
                for line in lines[rank].split():
                    groups.append(group := Group(symbol, shell))
                    energies.append(_energy(group.z, line))
    return groups, np.array(energies)


def _energy(z: int, line: str) -> float:
    try:
        return xraylib.LineEnergy(z, getattr(xraylib, f"{line}_LINE"))
    except ValueError:
        return np.nan
