"""The line groups that a beam can excite, and those that explain a fitted peak as well."""

from functools import cache

import numpy as np
import xraylib

from xrfmap.physics import shapes
from xrfmap.physics.calibration.candidates import is_common, is_rare
from xrfmap.physics.emission import of_entry
from xrfmap.physics.excitation import beam_of
from xrfmap.physics.groups import SYMBOLS, Group, parts
from xrfmap.physics.misfit import Fit
from xrfmap.physics.model import Model

# Main lines within this many FWHM of each other are one peak.
ALIKE = 0.45
# The lightest element of each shell, and the shell's two strongest lines.
_SHELLS = {"K": ("Na", "KL3", "KM3"), "L": ("Ni", "L3M5", "L2M4"), "M": ("Hf", "M5N7", "M4N6")}
# Absorption favours a deeper shell's lines, but a thin detector may miss all but this share.
_LEAST_SEEN = 0.2
# The deviations by which a component must outlast a look-alike that is no rarer, or a rank rarer.
_OUTLASTS = (3.0, 2.0)


class Groups:
    """The groups' columns in a spectrum's bins, which hold `step` channels of `axis` keV each."""

    def __init__(self, model: Model, axis: np.ndarray, step: int) -> None:
        self.model, self._axis, self._step = model, axis, step
        self.beam = beam_of(model, None)
        self._columns: dict[Group, np.ndarray] = {}

    def column(self, group: Group) -> np.ndarray:
        """In proportion to the counts for equal masses; all 0 if the beam cannot excite it."""
        if group not in self._columns:
            model = self.model
            lines = [of_entry(str(group), model, self.beam)]
            curve = shapes.render(lines, self._axis, model.resolution, model.shape, model.compton)
            inside = (self._axis[0] < lines[0].energies) & (lines[0].energies < self._axis[-1])
            seen = lines[0].weights @ inside > 0.2 * lines[0].weights.sum()
            self._columns[group] = seen * curve.reshape(-1, self._step).sum(axis=1)
        return self._columns[group]

    def near(self, energy: float, width: float, line: int = 0) -> list[Group]:
        """The groups whose strongest line, or `line` 1, makes one peak with `energy`."""
        groups, energies = _strongest_lines()
        return [groups[i] for i in np.flatnonzero(abs(energies[:, line] - energy) < ALIKE * width)]

    def lacks_deeper_shell(self, group: Group, amount: float, fit: Fit, names: list[str]) -> bool:
        """Whether `amount` of a group's column would show in a deeper shell, and does not.

        `names` are those of the fit's components.
        """
        if group.shell == "K" or self.beam is None:
            return False
        deeper = Group(group.symbol, "K" if group.shell == "L" else "L")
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


def rarity(group: Group) -> int:
    """0 for an element that samples commonly hold, 2 for one that they rarely do."""
    return 2 if is_rare(group) else 0 if is_common(group) else 1


def unlisted(fit: Fit, names: list[str], index: int, groups: Groups, in_sum: bool) -> list[str]:
    """The groups outside the fit with which its component `index` would not be needed.

    Unless the component shows `in_sum`, the spectrum says nothing, and a rarer group is no rival.
    """
    if names[index] not in groups.model.lines or len(parts(names[index])) > 1:
        return []
    (own,), (energy, width) = parts(names[index]), fit.main_peaks[:, index]
    rivals = [
        group
        for group in sorted(groups.near(energy, width), key=rarity)
        if group.symbol != own.symbol
        and rarity(group) <= rarity(own) + in_sum
        and not any(name.startswith(str(group)) for name in names)
        and groups.column(group).any()
    ]
    if not rivals:
        return []
    amounts, sigma, replaced = fit.added(np.array([groups.column(group) for group in rivals]))
    replaced = replaced[:, index]
    left = (fit.amounts[index] - amounts * replaced) / np.hypot(fit.sigma[index], sigma * replaced)
    return [
        str(group)
        for group, deviations, share in zip(rivals, left, replaced, strict=True)
        if share > 0
        and deviations < _OUTLASTS[rarity(group) > rarity(own)]
        and not groups.lacks_deeper_shell(group, fit.amounts[index] / share, fit, names)
    ]


def fitted(fit: Fit, index: int, unsure: np.ndarray, needed: float) -> list[int]:
    """The `unsure` components without which component `index` has `needed` deviations."""
    energies, widths = fit.main_peaks
    alike = unsure & (np.abs(energies - energies[index]) < ALIKE * widths[index])
    alike[index] = False
    if not alike.any():
        return []
    shared = fit.covariance[index, alike]
    slopes = np.linalg.solve(fit.covariance[np.ix_(alike, alike)], shared)
    alone = fit.amounts[index] - slopes @ fit.amounts[alike]
    variance = max(fit.covariance[index, index] - slopes @ shared, 0)
    return np.flatnonzero(alike).tolist() if alone > needed * np.sqrt(variance) else []


@cache
def _strongest_lines() -> tuple[list[Group], np.ndarray]:
    groups, energies = [], []
    for shell, (lightest, *lines) in _SHELLS.items():
        for symbol in SYMBOLS[SYMBOLS.index(lightest) : SYMBOLS.index("U") + 1]:
            if symbol not in ("Tc", "Pm", "Po", "At", "Rn", "Fr", "Ra", "Ac", "Pa"):
                groups.append(group := Group(symbol, shell))
                energies.append([_energy(group.z, line) for line in lines])
    return groups, np.array(energies)


def _energy(z: int, line: str) -> float:
    try:
        return xraylib.LineEnergy(z, getattr(xraylib, f"{line}_LINE"))
    except ValueError:
        return np.nan
