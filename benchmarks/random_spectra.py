"""Sum spectra of random samples, made from xraylib's tables without any of xrfmap's physics.

They hold what the fitted model lacks: Lorentzian wings, tails that change with energy, absorption
in the sample, line strengths off the tables, satellites, a bent energy scale, a noise peak and a
threshold.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import xraylib
from scipy import ndimage, special, stats

COMMON = "Al Si P S Cl Ar K Ca Ti Cr Mn Fe Ni Cu Zn Sr Pb"
OCCASIONAL = "Na Mg V Co Ga Ge As Se Br Rb Y Zr Nb Mo Ag Cd Sn Sb I Ba La Ce W Pt Au Hg Bi Th U"
RARE = "Sc Ru Pd In Te Cs Nd Sm Eu Gd Dy Er Yb Hf Ta Re Os Ir Tl"
_SHARES = {COMMON: 0.72, OCCASIONAL: 0.22, RARE: 0.06}
_LINES = [
    (getattr(xraylib, name), match[1])
    for name in dir(xraylib)
    if (match := re.fullmatch(r"(K|L[123]|M[1-5](?!M))[L-P]\d_LINE", name))
]
_SILICON_KA, _SILICON_EDGE = 1.74, 1.839

Photons = tuple[np.ndarray, np.ndarray]  # keV, and how many


@dataclass(frozen=True)
class Sample:
    """`beam` has the keys of a model. `stated` is the offset and gain that a file might hold.

    `significance` is the counts of each element's clearest shell over their standard error, in a
    fit that knew which elements there are, and all the shapes.
    """

    spectrum: np.ndarray
    beam: dict[str, Any]
    gain: float
    stated: tuple[float, float] | None
    significance: dict[str, float]


class Detector:
    """A silicon drift detector behind a window and some air."""

    def __init__(self, random: np.random.Generator, highest: float) -> None:
        channels = np.arange(random.choice([1024, 2048, 4096], p=[0.2, 0.5, 0.3]))
        self.gain = max(random.uniform(1.15, 2.2) * highest / len(channels), 0.008)
        self.offset = random.normal(0, 0.025) - 0.48 * (random.random() < 0.1)
        straight = self.offset + self.gain * channels
        self.axis = straight + random.normal(0, 0.004) * (straight / highest) ** 2
        self.noise, self.fano = random.uniform(0.06, 0.15), random.uniform(0.1, 0.13)
        self.tail, self.slope = log_uniform(random, 0.005, 0.05), random.uniform(1, 3)
        self.shelf, self.escape = log_uniform(random, 0.002, 0.02), random.uniform(0.92, 1.08)
        self.air, self.threshold = log_uniform(random, 0.05, 3), random.uniform(0.3, 0.9)

    def sigma(self, energy: np.ndarray) -> np.ndarray:
        return np.sqrt((self.noise / 2.355) ** 2 + 0.00365 * self.fano * energy)

    def seen(self, energy: np.ndarray) -> np.ndarray:
        window = 0.0023 * _attenuation("Be", energy)
        air = 0.0012 * self.air * _attenuation("N78O21Ar0.5", energy)
        return np.exp(-window - air) * -np.expm1(-0.105 * _attenuation("Si", energy))

    def response(self, energy: np.ndarray, photons: np.ndarray) -> np.ndarray:
        depth = _attenuation("Si", np.array([_SILICON_KA])) / _attenuation("Si", energy)
        lost = self.escape * 0.0225 * (1 - depth * np.log1p(1 / depth)) * (energy > _SILICON_EDGE)
        photons = np.concatenate([photons * (1 - lost), (photons * lost)[lost > 0]])
        energy = np.concatenate([energy, energy[lost > 0] - _SILICON_KA])[:, None]
        sigma, away = self.sigma(energy), self.axis - energy
        # Soft photons stop near the contact, where more of their charge is lost.
        tail, shelf = np.multiply.outer([self.tail, self.shelf], np.minimum(6 / energy, 4) ** 0.7)
        peak = special.voigt_profile(away, sigma, 1.5e-4 * energy)
        below = stats.exponnorm.pdf(-away, self.slope, scale=sigma)
        flat = special.ndtr(-away / sigma) / np.maximum(energy, 1)
        return self.gain * photons @ ((1 - tail - shelf) * peak + tail * below + shelf * flat)


def sample(seed: int) -> Sample:
    """Three to twelve elements over three and a half decades, and 10⁵ to 3 · 10⁷ counts."""
    random = np.random.default_rng(seed)
    tube = random.random() < 0.25
    highest = float(random.choice([30, 40, 50])) if tube else round(random.uniform(7.5, 21), 2)
    detector = Detector(random, highest)
    beam, sharp = rhodium_tube(highest) if tube else ((np.array([highest]), np.ones(1)),) * 2
    thickness = log_uniform(random, 1e-5, 1e-1)  # g/cm²

    elements: dict[str, np.ndarray] = {}  # (shell, channel)
    symbols = " ".join(_SHARES).split()
    odds = [share / len(some.split()) for some, share in _SHARES.items() for _ in some.split()]
    wanted = random.integers(3, 13)
    for symbol in random.choice(symbols, len(symbols), replace=False, p=odds):
        energy, photons, shells = fluorescence(symbol, beam, thickness, random)
        # An element must have a line that a beamline would choose this beam for.
        if len(elements) < wanted and (energy > (1.0 if symbol in "Na Mg Al Si" else 2)).any():
            seen = photons * detector.seen(energy)
            each = [shells == shell for shell in np.unique(shells)]
            curves = np.array([detector.response(energy[one], seen[one]) for one in each])
            level = log_uniform(random, 3e-4 if len(elements) > 1 else 0.1, 1)
            elements[str(symbol)] = level * curves / curves.sum()

    lines = np.vstack([*elements.values()]).sum(axis=0)
    scatter = scatter_of(detector, sharp, random) * lines.sum() * log_uniform(random, 0.003, 1)
    continuum = continuum_of(detector, highest, tube) * lines.sum()
    single = lines + scatter.sum(axis=0) + continuum * log_uniform(random, 0.01, 0.3)
    sums = np.convolve(single, single) / single.sum() * log_uniform(random, 2e-4, 0.02)
    piled = np.interp(
        detector.axis, 2 * detector.offset + detector.gain * np.arange(len(sums)), sums
    )
    noise_peak = np.exp(-0.5 * (detector.axis / random.uniform(0.1, 0.3)) ** 2) * single.max()
    passed = special.ndtr((detector.axis - detector.threshold) / random.uniform(0.03, 0.12))
    scale = passed * log_uniform(random, 1e5, 3e7) / single.sum()
    expected = (single + piled + noise_peak * log_uniform(random, 1e-3, 3)) * scale

    known = np.vstack([*elements.values(), *scatter, piled]) * scale
    of_shells = iter(_significance(known, expected, detector.axis, highest).tolist())
    stated = (detector.offset + random.normal(0, 0.01), detector.gain * random.normal(1, 0.003))
    return Sample(
        random.poisson(expected),
        {"tube": {"anode": "Rh", "voltage": highest}} if tube else {"incident_energy": highest},
        detector.gain,
        stated if random.random() < 0.5 else None,
        {symbol: max(next(of_shells) for _ in curves) for symbol, curves in elements.items()},
    )


def log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def _attenuation(formula: str, energies: np.ndarray) -> np.ndarray:
    return np.array([xraylib.CS_Total_CP(formula, energy) for energy in energies])


def rhodium_tube(voltage: float) -> tuple[Photons, Photons]:
    """All its photons, by Kramers's law with the anode's lines, and those lines alone."""
    smooth = np.linspace(2, voltage, 24, endpoint=False)
    photons = (voltage / smooth - 1) * np.exp(-0.03 * _attenuation("Be", smooth))
    energy = np.array([2.697, 2.834, 3.001, 20.074, 20.216, 22.724])
    lines = np.array([0.15, 0.07, 0.01, 0.03, 0.06, 0.016]) * photons.sum()
    return (np.append(smooth, energy), np.append(photons, lines)), (energy, lines)


def fluorescence(
    symbol: str, beam: Photons, thickness: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The keV, photons and shells of what leaves a sample of silica. Subshells are a tenth off."""
    z, rows = xraylib.SymbolToAtomicNumber(symbol), []
    off = {shell: random.lognormal(0, 0.1) for shell in sorted({shell for _, shell in _LINES})}
    entering = _attenuation("SiO2", beam[0])
    for line, shell in _LINES:
        try:
            energy = xraylib.LineEnergy(z, line)
            above = beam[0] > xraylib.EdgeEnergy(z, getattr(xraylib, f"{shell}_SHELL")) + 0.05
            made = [xraylib.CS_FluorLine_Kissel(z, line, one) for one in beam[0][above]]
        except ValueError:  # the element has no such line
            continue
        if energy > 0.5:
            depth = 1.4 * thickness * (entering[above] + xraylib.CS_Total_CP("SiO2", energy))
            photons = (made * beam[1][above]) @ (-np.expm1(-depth) / depth)
            rows.append(
                (energy, photons * off[shell] * random.lognormal(0, 0.03), "KLM".index(shell[0]))
            )
    energy, photons, shells = np.reshape(rows, (-1, 3)).T
    # Radiative Auger lines lie below Kb, and the lines of twice ionised atoms above L and M lines.
    kb = (shells == 0) & (energy > 1.04 * energy[shells == 0].min(initial=99) + 0.1)
    shift = np.where(kb, -random.uniform(0.05, 0.13), random.uniform(0.02, 0.06))
    share = np.where(kb, random.uniform(0.01, 0.05), (shells > 0) * random.uniform(0, 0.05))
    energy, photons = np.append(energy, energy + shift), np.append(photons, share * photons)
    shells = np.tile(shells, 2)
    strong = photons > 2e-4 * photons.sum()
    return energy[strong], photons[strong], shells[strong]


def scatter_of(detector: Detector, sharp: Photons, random: np.random.Generator) -> np.ndarray:
    """The elastic peaks, and the Compton peaks over a spread of angles and electrons' momenta."""
    energy, photons = sharp[0], sharp[1] * detector.seen(sharp[0])
    angle = np.radians(random.uniform(85, 145) + random.normal(0, 6, 40))
    shifted = energy[:, None] / (1 + energy[:, None] / 511 * (1 - np.cos(angle)))
    moved = stats.exponnorm.ppf((np.arange(40) + 0.5) / 40, random.uniform(0.5, 2))
    doppler = shifted * (1 - random.uniform(0.004, 0.008) * (moved - np.median(moved)))
    inelastic = np.repeat(photons * np.minimum(energy / 10, 1) ** 2, 40) / 40
    compton = detector.response(doppler.ravel(), inelastic * log_uniform(random, 0.3, 4))
    # No fit knows how a tube's L lines compare with its K lines.
    elastic = [detector.response(energy, photons * part) for part in (energy < 5, energy >= 5)]
    curves = np.array([*elastic, ndimage.gaussian_filter1d(compton, 4)])
    return curves / curves.sum()


def continuum_of(detector: Detector, highest: float, tube: bool) -> np.ndarray:
    """A tube's scattered bremsstrahlung, or that of the photoelectrons in the sample."""
    energy = np.maximum(detector.axis, 0.3)
    coarse = np.geomspace(0.3, energy[-1], 200)
    seen = np.interp(energy, coarse, detector.seen(coarse))
    shape = np.maximum(highest - energy, 0) * (-np.expm1(-((energy / 6) ** 3)) / energy) ** tube
    smooth = ndimage.gaussian_filter1d(shape * seen, 0.08 / detector.gain)
    return smooth / smooth.sum()


def _significance(
    known: np.ndarray, expected: np.ndarray, axis: np.ndarray, highest: float
) -> np.ndarray:
    """Of each curve, beside the others and a background that is free at every 1.5 keV."""
    used = (axis > 0.9) & (axis < highest + 0.4)
    knots = np.arange(0, highest + 2, 1.5)
    background = np.maximum(1 - np.abs(axis - knots[:, None]) / 1.5, 0)
    weighted = np.vstack([known, background])[:, used] / np.sqrt(expected[used] + 1)
    information = weighted @ weighted.T
    return np.diag(np.linalg.inv(information + 1e-9 * np.eye(len(weighted))))[: len(known)] ** -0.5
