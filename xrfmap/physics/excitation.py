"""The beam on the sample: one energy, a list of them, or an X-ray tube's spectrum."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import xraylib

from xrfmap.errors import InputError
from xrfmap.physics import absorption, atoms
from xrfmap.physics.groups import SYMBOLS, Group
from xrfmap.physics.model import Layer, Model, Tube

_CONTINUUM_STEPS = 100
_LOWEST_TUBE_KEV = 1.0
# Ebel's constant, times the shell's electrons and its Bethe parameter. The L shell's eight
# electrons are shared out between its three levels.
_IONISATION = {"K": 5e13 * 2 * 0.35} | {
    shell: 6.9e13 * electrons * 0.25 for shell, electrons in {"L1": 2, "L2": 2, "L3": 4}.items()
}


@dataclass(frozen=True, eq=False)
class Beam:
    """The beam's energies in keV, and the share of its photons at each.

    `sharp` holds the energies and photons of the parts that scatter into peaks. Its keys are the
    endings of the columns' names, such as the `_L` of `elastic_L`.
    """

    energies: np.ndarray
    photons: np.ndarray
    sharp: dict[str, tuple[np.ndarray, np.ndarray]]

    @property
    def highest(self) -> float:
        return float(self.energies.max())


def beam_of(model: Model, incident_energy: float | None) -> Beam | None:
    """The model's beam, or else one of `incident_energy`; None if neither is known."""
    if model.tube is not None:
        energies, photons, sharp = _tube_spectrum(model.tube)
    elif model.beam or model.incident_energy or incident_energy:
        listed = model.beam or [(model.incident_energy or incident_energy, 1.0)]
        energies, photons = np.array(listed, dtype=float).T
        sharp = {"": np.ones(len(energies), dtype=bool)}
    else:
        return None
    photons = photons * absorption.transmission(model.beam_filters, energies)
    if not photons.sum() > 0:
        raise InputError("nothing of the beam passes the beam_filters; thicknesses are in cm")
    peaks = {ending: (energies[at], photons[at]) for ending, at in sharp.items() if at.any()}
    if isinstance(model.scatter, tuple):
        peaks = {
            f"_{index + 1}" if index else "": (np.array([energy]), np.ones(1))
            for index, energy in enumerate(model.scatter)
        }
    peaks = {ending: (at + model.scatter_shift, part) for ending, (at, part) in peaks.items()}
    return Beam(energies, photons / photons.sum(), peaks if model.scatter else {})


@lru_cache(maxsize=8)
def _tube_spectrum(tube: Tube) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """A tube's bremsstrahlung and anode lines, after Ebel (X-Ray Spectrometry 28, 255)."""
    z, kv = SYMBOLS.index(tube.anode) + 1, tube.voltage
    if kv <= _LOWEST_TUBE_KEV:
        raise InputError(f"tube: a voltage of {kv:g} kV makes no X-rays that leave the tube")
    edges = np.linspace(_LOWEST_TUBE_KEV, kv, _CONTINUUM_STEPS + 1)
    middles = (edges[:-1] + edges[1:]) / 2
    exponent = 1.109 - 0.00435 * z + 0.00175 * kv
    smooth = 1.35e9 * z * (kv / middles - 1) ** exponent * np.diff(edges)
    rows = [(energy, count, kv / energy, "") for energy, count in zip(middles, smooth, strict=True)]
    for family in "KL":
        for line in atoms.transitions(Group(tube.anode, family)):
            edge = atoms.edge(z, line.shell)
            if edge < kv and line.energy > _LOWEST_TUBE_KEV and line.rate > 1e-3:
                emitted = atoms.fluorescence_yield(z, line.shell) * line.rate
                count = _IONISATION[line.shell] * _vacancies(z, kv, edge) * emitted
                rows.append((line.energy, count, kv / edge, family))
    energies, photons, overvoltage, families = map(np.array, zip(*rows, strict=True))
    window = Layer(material="Be", thickness=tube.window)
    photons *= _leaving_anode(tube, z, energies, overvoltage)
    photons *= absorption.transmission((window,), energies)
    return energies, photons, {"": families == "K", "_L": families == "L"}


def _vacancies(z: int, kv: float, edge: float) -> float:
    """The stopping and backscatter factors of an electron that can ionise a shell."""
    u = kv / edge
    slowing = u * np.log(u) + 1 - u
    slowing += 16.05 * np.sqrt(0.0135 * z / edge) * (np.sqrt(u) * np.log(u) + 2 - 2 * np.sqrt(u))
    staying = 1 - 0.0081517 * z + 3.613e-5 * z**2 + 0.009583 * z * np.exp(-u) + 0.001141 * kv
    return slowing / z * staying


def _leaving_anode(tube: Tube, z: int, energies: np.ndarray, overvoltage: np.ndarray) -> np.ndarray:
    """The fraction of the photons made in the anode that leave it."""
    kv, log_z, log_u = tube.voltage, np.log(z), np.log(overvoltage)
    back = kv ** (0.1382 - 0.9211 / np.sqrt(z))
    back *= 0.1904 - 0.2236 * log_z + 0.1292 * log_z**2 - 0.0149 * log_z**3
    reach = 0.787e-5 * np.sqrt(0.0135 * z) * kv**1.5 + 0.735e-6 * kv**2
    reach *= xraylib.AtomicWeight(z) / z
    mean_depth = reach * (0.49269 - 1.0987 * back + 0.78557 * back**2) * log_u
    mean_depth /= 0.70256 - 1.09865 * back + 1.0046 * back**2 + log_u
    slant = np.sin(np.radians(tube.incidence)) / np.sin(np.radians(tube.takeoff))
    depth = 2 * mean_depth * slant * absorption.attenuation(tube.anode, energies)
    return -np.expm1(-depth) / depth
