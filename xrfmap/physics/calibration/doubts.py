"""The warnings that tell the user what to check in a calibration."""

import numpy as np

from xrfmap.fields import Calibration
from xrfmap.physics import atoms
from xrfmap.physics.calibration import candidates
from xrfmap.physics.calibration.refine import Values
from xrfmap.physics.groups import Group, parts
from xrfmap.physics.model import Model

_MOVED = 0.02  # the change of a given gain that the user is told of
_WORTH_NAMING = 0.003  # of all the lines' counts
_POOR_FIT = 0.1  # of the counts, in the wrong channels beyond what noise explains
# Gain and offset can put any two peaks on two lines, so it takes a third to confirm them.
_FEWEST_STRONG = 3
_STRONG_SHARE, _STRONG_COUNTS = 0.01, 100
_RARE_SHARE = 0.2
_SCATTER = ("elastic", "compton")


def about_scale(
    gain: float,
    given: list[Calibration],
    rival: Values | None,
    guessed: dict[str, float] | None,
) -> list[str]:
    """Warn of an energy scale that differs from the given one, or that is not certain.

    `guessed` is the counts of the model's columns, or None if the user named its lines.
    """
    doubts = []
    confirmed = bool(given) and abs(gain / given[0].gain - 1) <= _MOVED
    if given and not confirmed:
        doubts.append(
            f"the peaks call for {gain * 1000:.4g} eV a channel, not the "
            f"{given[0].gain * 1000:.4g} that was given; the calibration was replaced"
        )
    if rival is not None:
        reason = (
            f"a gain of {rival['calibration.gain'] * 1000:.4g} eV a channel with other elements "
            "fits nearly as well"
        )
    else:
        reason = "" if confirmed or guessed is None else _why_unconfirmed(guessed)
    advice = "check the plot, and name elements you are sure of with --lines"
    return doubts + [f"{reason}; {advice}"] * bool(reason)


def _strong(counts: dict[str, float]) -> dict[str, Group]:
    least = max(_STRONG_SHARE * sum(counts.values()), _STRONG_COUNTS)
    names = [n for n, count in counts.items() if count > least and not n.startswith(_SCATTER)]
    return {name: parts(name)[0] for name in names if len(parts(name)) == 1}


def _shows(kinds: str | tuple[str, ...], counts: dict[str, float]) -> bool:
    found = sum(count for name, count in counts.items() if name.startswith(kinds))
    return bool(found > max(_WORTH_NAMING * sum(counts.values()), _STRONG_COUNTS))


def _why_unconfirmed(counts: dict[str, float]) -> str:
    """Why the strong peaks do not confirm the energy scale; empty if they do."""
    strong = _strong(counts)
    evidence = [*strong, *["the scatter"] * _shows("elastic", counts)]
    if len(evidence) < _FEWEST_STRONG:
        return (
            f"the energy scale rests on {' and '.join(evidence) or 'weak peaks'} alone, and "
            "neighbouring elements at another gain could fit as well"
        )
    rare = [name for name, group in strong.items() if candidates.is_rare(group)]
    if sum(counts[name] for name in rare) > _RARE_SHARE * sum(counts.values()):
        return f"much of the spectrum is put down to {', '.join(rare)}, as a wrong gain would do"
    return ""


def about_beam(energy: float, guessed: dict[str, float]) -> list[str]:
    """Warn if unusual elements may be the scatter of a beam of less energy than was given."""
    suspects = [
        name
        for name, group in _strong(guessed).items()
        if not candidates.is_common(group) and atoms.main_energy(group) > energy / 2
    ]
    if not suspects or _shows(_SCATTER, guessed):
        return []
    return [
        f"no scatter shows at {energy:g} keV; if the beam's energy is lower, "
        f"{', '.join(suspects)} may be its scatter"
    ]


def about_lines(model: Model, shown: dict[str, float]) -> list[str]:
    """Warn of groups that the spectrum shows and the model lacks."""
    least = _WORTH_NAMING * sum(shown.values())
    lacking = [name for name, count in shown.items() if name not in model.groups and count > least]
    if not lacking:
        return []
    notice = f"the spectrum also shows {', '.join(lacking)}, which the model lacks"
    if model.incident_energy or model.tube or model.beam:
        return [notice]
    return [f"{notice}; without the beam's energy, some of these may be scatter"]


def about_fit(measured: np.ndarray, fitted: np.ndarray) -> list[str]:
    """Warn if the fit misses much of the spectrum."""
    misplaced = (np.abs(measured - fitted).sum() - np.sqrt(np.abs(fitted)).sum()) / measured.sum()
    if misplaced <= _POOR_FIT:
        return []
    return [
        f"the model misses {misplaced:.0%} of the sum spectrum; check the plot, the beam's energy "
        "and the lines"
    ]
