"""How often a fit's verdicts are wrong each way, on random rough maps whose truth is known.

    python benchmarks/verdict_rates.py [--samples 200] [--processes 2]

The spectra are those of random_spectra.py, made without xrfmap's physics. The maps have phases and
single particles, a drifting gain, and peaks that move, widen and pile up with the count rate. The
model is not refined: its scale and widths are a little off, and it has no tails. It also lists
absent groups, half of them beside the strongest peaks, and every third one leaves an element out.
"""

import argparse
import multiprocessing
import tempfile
import warnings
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import random_spectra as spectra
import xraylib
from measuring import print_table
from scipy import ndimage

import xrfmap
from xrfmap import ops

SIDE, ABSENT, CLEAR = 24, 6, 10.0
# A group that is left out must be named from this share of the counts in peaks.
LARGE = 0.01
MAIN_LINES = {"K": xraylib.KL3_LINE, "L": xraylib.L3M5_LINE, "M": xraylib.M5N7_LINE}
EDGES = {"K": xraylib.K_SHELL, "L": xraylib.L3_SHELL, "M": xraylib.M5_SHELL}
SYMBOLS = f"{spectra.COMMON} {spectra.OCCASIONAL}".split()
LOWEST_KEV = 1.1


@dataclass(frozen=True)
class Sample:
    """`truth` has a map of counts for each group that is there, even the one `left_out`."""

    counts: np.ndarray
    model: dict[str, Any]
    truth: dict[str, np.ndarray]
    left_out: str | None


def main_lines(highest: float) -> dict[str, float]:
    """The keV of each group that a beam excites within the fit range."""
    found = {}
    for symbol in SYMBOLS:
        z = xraylib.SymbolToAtomicNumber(symbol)
        for shell, first in {"K": 11, "L": 33, "M": 73}.items():
            if z >= first and xraylib.EdgeEnergy(z, EDGES[shell]) < min(highest - 0.3, 21):
                found[f"{symbol}_{shell}"] = xraylib.LineEnergy(z, MAIN_LINES[shell])
    return {name: energy for name, energy in found.items() if energy > LOWEST_KEV + 0.1}


def pattern(random: np.random.Generator, particles: bool) -> np.ndarray:
    """A map with a mean of 1: even, a phase, or up to three particles of one pixel each."""
    values = np.zeros((SIDE, SIDE))
    if particles:
        values[tuple(random.integers(SIDE, size=(2, random.integers(1, 4))))] = 1
    elif random.random() < 0.3:
        values += 1
    else:
        field = ndimage.gaussian_filter(random.normal(size=values.shape), 3)
        values += 0.05 + (field > np.quantile(field, random.uniform(0.3, 0.9)))
    return values / values.mean()


def sample(seed: int) -> Sample:
    """Three to ten elements over four decades, and 100 to 100,000 counts in a pixel."""
    random = np.random.default_rng(seed)
    tube = random.random() < 0.25
    highest = 30.0 if tube else round(random.uniform(7.5, 21), 2)
    detector, energies = spectra.Detector(random, highest), main_lines(highest)
    beam, sharp = (
        spectra.rhodium_tube(highest) if tube else ((np.array([highest]), np.ones(1)),) * 2
    )
    thickness = spectra.log_uniform(random, 1e-5, 1e-1)
    symbols = sorted({name.split("_")[0] for name in energies})
    odds = np.array([4 if symbol in spectra.COMMON.split() else 1 for symbol in symbols])
    present = random.choice(symbols, random.integers(3, 11), replace=False, p=odds / odds.sum())

    curves, truth = {}, {}
    for index, symbol in enumerate(present):
        energy, photons, shells = spectra.fluorescence(symbol, beam, thickness, random)
        photons = photons * detector.seen(energy)
        particles = index > 1 and random.random() < 0.25
        level = spectra.log_uniform(random, *((1e-4, 1) if index > 1 else (0.1, 1)))
        amounts = level * (0.003 if particles else 1) * pattern(random, particles) / photons.sum()
        for number, shell in enumerate("KLM"):
            if (own := shells == number).any():
                curve = detector.response(energy[own], photons[own])
                curves[f"{symbol}_{shell}"] = curve / curve.sum()
                truth[f"{symbol}_{shell}"] = amounts * curve.sum()

    lines = np.tensordot([*truth.values()], [*curves.values()], (0, 0))
    mean = lines.sum(axis=2).mean()
    scatter = spectra.scatter_of(detector, sharp, random).sum(axis=0)
    under = scatter * spectra.log_uniform(random, 0.003, 1)
    under += spectra.continuum_of(detector, highest, tube) * spectra.log_uniform(random, 0.01, 0.3)
    expected = lines + mean * (0.5 + 0.5 * pattern(random, False))[..., None] * under
    scale = spectra.log_uniform(random, 1e2, 1e5) / expected.sum(axis=2).mean()
    counts = random.poisson(scale * _as_measured(expected, detector.axis, random))

    listed = [name for name in truth if name in energies]
    strong = np.array([energies[n] for n in sorted(listed, key=lambda n: -truth[n].sum())[:3]])
    absent = [name for name in energies if name.split("_")[0] not in present and name[-1] != "M"]
    random.shuffle(absent)
    near = [name for name in absent if np.abs(strong - energies[name] + 0.2).min() < 0.6]
    absent = [*dict.fromkeys(near[: ABSENT // 2] + absent)][:ABSENT]
    left_out = None
    if seed % 3 == 0:
        symbol = random.choice(present[1:])
        own = [name for name in listed if name.startswith(f"{symbol}_")]
        left_out = max(own, key=lambda name: truth[name].sum(), default=None)
        listed = [name for name in listed if name not in own]
    model = {
        "calibration": {
            "offset": detector.offset + random.normal(0, 0.002),
            "gain": detector.gain * random.normal(1, 3e-4),
        },
        "resolution": {"noise": detector.noise * random.normal(1.02, 0.03), "fano": 0.11},
        **({"tube": {"anode": "Rh", "voltage": highest}} if tube else {"incident_energy": highest}),
        "range": [LOWEST_KEV, min(highest + 0.4, 24)],
        "lines": listed + absent,
        "escape": True,
        "compton": {"angle": 115},
    }
    truth = {name: scale * counts for name, counts in truth.items()}
    return Sample(counts.astype(np.uint32), model, truth, left_out)


def _as_measured(expected: np.ndarray, axis: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """With a gain that drifts down the rows, and with what the count rate does to a spectrum."""
    totals = expected.sum(axis=2, keepdims=True)
    rate = np.minimum(totals / totals.mean(), 4)
    drift = np.linspace(-1, 1, SIDE)[:, None, None] * random.normal(0, 1e-3)
    shift = axis * (drift + (rate - 1) * random.normal(0, 2e-4))
    slope = np.gradient(expected, axis, axis=2)
    broadening = rate * random.uniform(0, 0.008) ** 2 / 2 * np.gradient(slope, axis, axis=2)
    doubled = np.fft.irfft(np.fft.rfft(expected, 2 * len(axis)) ** 2)
    at = np.round((axis - 2 * axis[0]) / (axis[1] - axis[0])).astype(int).clip(0)
    piled = doubled[..., at] / totals * rate * spectra.log_uniform(random, 2e-4, 0.01)
    return (expected - shift * slope + broadening + piled).clip(0)


def outcomes(
    made: Sample, sigma: Mapping[str, np.ndarray], attrs: Mapping
) -> list[tuple[str, ...]]:
    """For each question that the sample asks: the table's row, the answer, and the group."""
    found = []
    for name in made.model["lines"]:
        if name not in sigma:
            continue
        if (counts := made.truth.get(name)) is None:
            found.append(("absent", attrs["verdicts"][name], name))
        elif counts.sum() > CLEAR * np.sqrt((sigma[name] ** 2).sum()):
            found.append(("in the mean", attrs["verdicts"][name], name))
        elif counts.max() > 50 * counts.mean() and (counts > CLEAR * sigma[name]).any():
            found.append(("in a particle", attrs["verdicts"][name], name))
    agrees = "agrees" if attrs["agrees"] else "does not agree"
    if made.left_out is None:
        found.append(("complete", agrees, ""))
    elif made.truth[made.left_out].sum() > LARGE * np.sum([*made.truth.values()]):
        named = any(made.left_out in peak["candidates"] for peak in attrs["unfitted_peaks"])
        found += [("incomplete", agrees, made.left_out), ("left out", str(named), made.left_out)]
    return found


def judged(seed: int) -> list[tuple[str, ...]]:
    made = sample(seed)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", xrfmap.XrfmapWarning)
        steps, store = {"fit": ops.Fit(model=made.model)}, Path(folder, "fit.zarr")
        fit = xrfmap.run(made.counts, steps, store, device="cpu", progress=False).dataset("fit")
        sigma = dict(zip(fit["component"].values, fit["sigma"].values, strict=True))
    return outcomes(made, sigma, fit.attrs)


def print_rates(found: list[tuple[str, ...]]) -> None:
    def cells(row: str, *answers: str) -> list[object]:
        given = [answer for one, answer, _ in found if one == row]
        return [len(given), *(f"{given.count(one) / max(len(given), 1):.1%}" for one in answers)]

    verdicts = ("detected", "doubtful", "not detected")
    groups = {
        "absent": "absent",
        "in the mean": f"there, at {CLEAR:g} σ or more in the map's mean",
        "in a particle": f"there, at {CLEAR:g} σ or more in one pixel only",
    }
    rows = [[title, *cells(row, *verdicts)] for row, title in groups.items()]
    print_table(["A listed group that is", "Groups", *verdicts], rows)
    print()
    rows = [
        ["lists every element", *cells("complete", "agrees"), ""],
        [
            f"leaves out {LARGE:.0%} of the counts or more",
            *cells("incomplete", "agrees"),
            cells("left out", "True")[1],
        ],
    ]
    print_table(["A model that", "Samples", "agrees", "the group is named"], rows)


def table(samples: int, processes: int) -> None:
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        print_rates([one for found in pool.map(judged, range(samples)) for one in found])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--processes", type=int, default=2)
    table(**vars(parser.parse_args()))
