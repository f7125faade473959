"""The line groups that a spectrum might hold, and how much evidence each needs."""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from xrfmap.physics import atoms
from xrfmap.physics.emission import Emission, of_entry
from xrfmap.physics.excitation import Beam
from xrfmap.physics.groups import SYMBOLS, Group, parts
from xrfmap.physics.model import Model

_COMMON = "Al Si P S Cl Ar K Ca Ti Cr Mn Fe Ni Cu Zn Sr Pb"
_OCCASIONAL = "Mg V Co Ga Ge As Se Br Rb Y Zr Nb Mo Ag Cd Sn Sb I Ba La Ce W Pt Au Hg Bi Th U"
_NEVER = "Tc Pm Po At Rn Fr Ra Ac Pa"
_LOWEST_KEV = 0.9
# Below this, an L or M group is one peak that looks just like the K lines of Na to P.
_CROWDED_KEV = 2.1
# Light elements' L lines and light metals' M lines are too faint and crowded to identify.
_FIRST = {"K": "Na", "L": "Ni", "M": "Hf"}

# What each must take off chi-squared to be accepted.
LISTED, COMMON, EXPECTED, OCCASIONAL, RARE = 0.0, 12.0, 15.0, 24.0, 45.0


@dataclass(frozen=True)
class Candidate:
    """`needs` names the group of a deeper shell that would show too if this one were real."""

    emission: Emission
    cost: float
    needs: str | None = None

    @property
    def name(self) -> str:
        return self.emission.name

    def variants(self) -> list[Emission]:
        """The group as absorption might leave it: with its higher lines weaker, or stronger."""
        above = np.log(self.emission.energies / self.emission.main_energy).clip(-0.15, 0.25)
        return [self.emission.scaled(1 + tilt * above) for tilt in (-2.5, 5)]


def elements(model: Model, beam: Beam | None, highest: float) -> list[Candidate]:
    """The model's lines, and every other group whose main line lies below `highest` keV."""
    listed = [of_entry(name, model, beam) for name in model.lines]
    found = [Candidate(emission, LISTED) for emission in listed if emission.weights.sum() > 0]
    single = [groups[0] for groups in map(parts, model.lines) if len(groups) == 1]
    taken = {(group.symbol, group.shell): str(group) for group in single}
    for z, symbol in enumerate(SYMBOLS[: SYMBOLS.index("U") + 1]):
        if symbol in _NEVER.split():
            continue
        deeper = None
        for shell, first in _FIRST.items():
            group = Group(symbol, shell)
            if z < SYMBOLS.index(first) or (beam and atoms.lowest_edge(group) >= beam.highest):
                continue
            if (symbol, shell) in taken:
                deeper = deeper or taken[symbol, shell]
                continue
            emission = of_entry(str(group), model, beam)
            if emission.weights.sum() > 0 and _LOWEST_KEV < emission.main_energy < highest:
                cost = EXPECTED if deeper else _cost(group, emission.main_energy)
                found.append(Candidate(emission, cost, deeper))
                deeper = deeper or str(group)
    return found


def _cost(group: Group, energy: float) -> float:
    if group.shell != "K" and energy < _CROWDED_KEV:
        return 2 * RARE
    if group.shell == "M":
        return RARE
    if is_common(group):
        return COMMON
    return RARE if is_rare(group) else OCCASIONAL


def is_common(group: Group) -> bool:
    return group.symbol in _COMMON.split()


def is_rare(group: Group) -> bool:
    return group.symbol not in f"{_COMMON} {_OCCASIONAL}".split()


def pileups(strongest: list[str], model: Model, beam: Beam | None) -> list[Candidate]:
    """The sums of two photons of the strongest groups."""
    named = {frozenset(map(str, parts(name))) for name in model.pileup}
    pairs = [p for p in combinations_with_replacement(strongest, 2) if frozenset(p) not in named]
    return [Candidate(of_entry(name, model, beam), LISTED) for name in model.pileup] + [
        Candidate(of_entry("+".join(pair), model, beam).pruned(1e-3), EXPECTED) for pair in pairs
    ]
