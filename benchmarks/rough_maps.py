"""Bias and error bars on maps with the faults of measured ones, beside PyXRF and PyMca.

    python benchmarks/accuracy.py --tables rough

The maps are made from xraylib's tables, with none of xrfmap's code. Each program gets the list of
lines and a nominal energy scale, refines scale and shapes on the sum spectrum, and fits the pixels.
"""

import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import xraylib
import yaml
from scipy import ndimage, stats

import xrfmap
from xrfmap import ops

SIDE, CHANNELS = 64, 1400
NOMINAL_GAIN, GAIN, OFFSET = 0.01, 0.01002, -0.005
BEAM_KEV, TUBE_KV = 12.0, 28.0
DWELL, I0 = 0.1, 1e6  # the exposure that the truth stands for: seconds, and counts in that time
DEAD_SECONDS = 1.2e-6  # after each photon
LINES = ("Ca_K", "Ti_K", "Mn_K", "Fe_K", "Ni_K", "Cu_K", "Zn_K", "Co_K", "Ba_L")
# Counts in a pixel, in the order of LINES; then those of the continuum, and its slope in keV.
PHASES = np.array(
    [
        (2500, 2000, 150, 9000, 60, 100, 1800, 0, 0, 4000, 8),
        (9000, 0, 300, 200, 0, 0, 40, 0, 0, 9000, 25),
        (100, 14000, 600, 22000, 100, 0, 0, 0, 0, 2000, 5),
        (0, 0, 0, 5000, 200, 6000, 16000, 0, 0, 3000, 6),
    ]
)
MAJOR = 0.1  # of the counts in a pixel's peaks
FAULTS = ("drift", "dead time", "falling beam", "tails", "phases", "diffraction")
MAPS = {"none": (), **{fault: (fault,) for fault in FAULTS}, "all six": FAULTS}

Fitted = tuple[np.ndarray, np.ndarray | None]  # values and sigma, (line, y, x)


@dataclass(frozen=True)
class Scan:
    """`counts` is (y, x, detector, channel) and `truth` (line, y, x).

    `parts` numbers the sets of pixels in which a fault would bias the fit in one way.
    """

    counts: np.ndarray
    live_time: np.ndarray
    i0: np.ndarray
    tube: bool
    truth: np.ndarray
    parts: np.ndarray

    @property
    def exposure(self) -> np.ndarray:
        return self.live_time.mean(axis=2) / DWELL * self.i0 / I0


def peak(edges: np.ndarray, kev: float, tails: bool = False, broadening: float = 1) -> np.ndarray:
    """The share of a line in each channel. Its tail varies with energy, unlike any model's."""
    sigma = broadening * np.sqrt(0.045**2 + 0.00042 * kev)
    below = stats.norm.cdf(edges, kev, sigma)
    if tails:
        share = 0.3 / kev
        below = (1 - share) * below + share * stats.exponnorm.sf(-edges, 2.5, -kev, sigma)
    return np.diff(below)


def k_lines(edges: np.ndarray, symbol: str, tails: bool) -> np.ndarray:
    z = xraylib.SymbolToAtomicNumber(symbol)
    lines = (xraylib.KL3_LINE, xraylib.KL2_LINE, xraylib.KM3_LINE, xraylib.KM2_LINE)
    total = sum(xraylib.RadRate(z, n) * peak(edges, xraylib.LineEnergy(z, n), tails) for n in lines)
    return total / total.sum()


def background(edges: np.ndarray, slope: float, tube: bool) -> np.ndarray:
    """A continuum of one count, and as much again in the scatter peaks of a single energy."""
    kev = np.maximum(edges[1:], 1e-3)
    smooth = np.exp(-kev / slope - (1.2 / kev) ** 3)
    if tube:
        return smooth / smooth.sum()
    smooth *= stats.norm.sf(kev, BEAM_KEV, 0.3) + 1e-3
    compton = peak(edges, xraylib.ComptonEnergy(BEAM_KEV, np.pi / 2), tails=True, broadening=1.8)
    return smooth / smooth.sum() + 0.6 * compton + 0.4 * peak(edges, BEAM_KEV)


def grains(random: np.random.Generator, side: int) -> np.ndarray:
    """Four kinds of patch, 0 to 3, of equal area."""
    smooth = ndimage.gaussian_filter(random.normal(size=(side, side)), 3)
    return np.digitize(smooth, np.quantile(smooth, [0.25, 0.5, 0.75]))


def make(faults: tuple[str, ...], side: int = SIDE) -> Scan:
    random = np.random.default_rng(0)
    tube, kinds = "diffraction" in faults, grains(random, side)
    elapsed = np.arange(side**2).reshape(side, side) / side**2
    phase = kinds * ("phases" in faults)
    amounts = PHASES[phase, :-1] * random.normal(1, 0.1, (side, side, len(LINES) + 1))
    if "dead time" in faults:
        amounts *= np.array([0.5, 1, 1.5, 2.5])[kinds, None]

    expected = np.zeros((side, side, 1 + tube, CHANNELS))
    diffracting = tube & (random.random((side, side)) < 0.05)
    for y, done in enumerate(elapsed[:, 0]):
        edges = OFFSET + GAIN * (np.arange(CHANNELS + 1) - 0.5)
        if "drift" in faults:
            edges = edges * (1 + 0.008 * (done - 0.5)) + 0.015 * (done > 0.6)
        shapes = np.array([k_lines(edges, name[:-2], "tails" in faults) for name in LINES[:-1]])
        under = np.array([background(edges, slope, tube) for slope in PHASES[:, -1]])
        row = amounts[y, :, : len(shapes)] @ shapes + amounts[y, :, -1:] * under[phase[y]]
        expected[y] = row[:, None] / (1 + tube)
        for x in np.flatnonzero(diffracting[y]):
            bragg = random.uniform(500, 4000) * peak(edges, random.uniform(3, 10))
            expected[y, x, random.integers(2)] += bragg

    beam = 1 - 0.4 * elapsed * ("falling beam" in faults)
    expected *= beam[..., None, None]
    live = 1 / (1 + expected.sum(axis=3) / DWELL * DEAD_SECONDS * ("dead time" in faults))
    parts = (4 * elapsed).astype(int)
    if {"dead time", "phases"} & set(faults):
        parts = 2 * kinds + parts // 2
    return Scan(
        counts=random.poisson(expected * live[..., None]).astype(np.uint16),
        live_time=DWELL * live,
        i0=random.poisson(I0 * beam),
        tube=tube,
        truth=np.moveaxis(amounts[..., :-1], -1, 0),
        parts=np.where(diffracting, -1, parts),
    )


def with_xrfmap(scan: Scan) -> Fitted:
    """`calibrate`, then `fit`, with their defaults."""
    beam = (
        {"tube": {"anode": "Rh", "voltage": TUBE_KV}}
        if scan.tube
        else {"incident_energy": BEAM_KEV}
    )
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.simplefilter("ignore", xrfmap.XrfmapWarning)
        path, start = Path(name, "scan.h5"), Path(name, "model.yaml")
        with h5py.File(path, "w") as file:
            file["data"], file["live_time"] = scan.counts.squeeze(), scan.live_time.squeeze()
            file["real_time"], file["i0"] = np.full(scan.i0.shape, DWELL), scan.i0
        start.write_text(
            yaml.safe_dump({"calibration": {"gain": NOMINAL_GAIN}, "lines": list(LINES), **beam})
        )
        keys = {"dataset": "data", "axes": ["y", "x", "detector", "channel"]} if scan.tube else {}
        steps = {"elements": ops.Fit(xrfmap.calibrate(path, model=start, **keys).model)}
        result = xrfmap.run(
            path, steps, Path(name, "maps.zarr"), device="cpu", progress=False, **keys
        )
        maps = result.dataset("elements").sel(component=list(LINES)).load()
    # The maps stand for the scan's typical exposure, and the truth for the nominal one.
    typical = maps.attrs.get("exposure", {})
    scale = DWELL / (typical.get("live_time") or DWELL) * I0 / (typical.get("i0") or I0)
    return scale * maps["data"].values, scale * maps["sigma"].values


def with_peer(fit: Callable[..., Fitted], scan: Scan) -> Fitted:
    """Fit the detectors' sum, then divide by live time and I0."""
    spectra = scan.counts.sum(axis=2, dtype=float)
    values, sigma = fit(spectra, LINES, NOMINAL_GAIN, TUBE_KV if scan.tube else BEAM_KEV)
    return values / scan.exposure, None if sigma is None else sigma / scan.exposure


@dataclass(frozen=True)
class Errors:
    """Each is (part, line), but `sigma`, which is a line's quoted error over its real scatter."""

    truth: np.ndarray
    bias: np.ndarray
    scatter: np.ndarray
    sigma: np.ndarray | None


def errors(scan: Scan, values: np.ndarray, sigma: np.ndarray | None) -> Errors:
    parts = [scan.parts == part for part in np.unique(scan.parts)]
    error = values - scan.truth

    def by_part(statistic: Callable[..., np.ndarray], maps: np.ndarray) -> np.ndarray:
        return np.array([statistic(maps[:, part], axis=1) for part in parts])

    scatter = by_part(np.std, error)
    if sigma is not None:
        real = np.average(scatter**2, axis=0, weights=[part.sum() for part in parts])
        sigma = np.sqrt((sigma**2).mean(axis=(1, 2)) / real)
    return Errors(by_part(np.mean, scan.truth), by_part(np.mean, error), scatter, sigma)


def cells(found: Errors) -> tuple[str, ...]:
    def worst(values: np.ndarray, form: str) -> str:
        part, line = np.unravel_index(np.abs(values).argmax(), values.shape)
        return f"{values[part, line]:{form}} ({LINES[line][:-2]})"

    major = found.truth > MAJOR * found.truth.sum(axis=1, keepdims=True)
    return (
        worst(found.bias / np.where(major, found.truth, np.inf), "+.1%"),
        worst(found.bias * (found.truth == 0), "+.0f"),
        # A program that allows no negative values may give a whole part 0.
        worst(found.bias / np.where(found.scatter > 0, found.scatter, np.inf), "+.2f"),
        "" if found.sigma is None else f"{found.sigma.min():.2f} to {found.sigma.max():.2f}",
    )


def rows(name: str) -> list[tuple[str, ...]]:
    from peers import installed

    scan = make(MAPS[name])
    fits = {"xrfmap": with_xrfmap(scan)}
    fits |= {program: with_peer(fit, scan) for program, fit in installed().items()}
    return [(name, program, *cells(errors(scan, *fit))) for program, fit in fits.items()]


def table(processes: int) -> None:
    from measuring import print_table

    header = ("Bias of a major element", "Counts of an absent one", "Bias / scatter")
    with ProcessPoolExecutor(processes) as pool:
        found = [row for some in pool.map(rows, MAPS) for row in some]
    print_table(("Fault", "Program", *header, "Sigma / scatter"), found)
