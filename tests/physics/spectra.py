"""Sum spectra made straight from xraylib, without any of the code under test."""

import re

import numpy as np
import xraylib


def lines_of(name, beam, halved_below=0.0):
    symbol, shell = name.split("_")
    z, found = xraylib.SymbolToAtomicNumber(symbol), []
    for line in (
        getattr(xraylib, n) for n in dir(xraylib) if re.fullmatch(rf"{shell}\d?[L-P]\d+_LINE", n)
    ):
        try:
            found.append((xraylib.LineEnergy(z, line), xraylib.CS_FluorLine_Kissel(z, line, beam)))
        except ValueError:
            continue
    energies, strengths = np.array(found).T
    strengths[strengths < halved_below * strengths.sum()] *= 0.5
    return energies, strengths / strengths.sum()


def escape_fraction(crystal, energy):
    z = xraylib.SymbolToAtomicNumber(crystal)
    if energy <= xraylib.EdgeEnergy(z, xraylib.K_SHELL):
        return 0.0
    ratio = xraylib.CS_Total(z, xraylib.LineEnergy(z, xraylib.KA_LINE)) / xraylib.CS_Total(
        z, energy
    )
    return {"Si": 0.0225, "Ge": 0.24}[crystal] * (1 - ratio * np.log(1 + 1 / ratio))


def sum_spectrum(
    counts, beam, gain, *, offset=0.0, noise=0.11, channels=2048, crystal="Si", pileup=0.0,
    scatter=0.05, continuum=0.1, kb=1.0, halved_below=0.0, seed=0,
):  # fmt: skip
    """`counts` by group; `pileup`, `scatter` and `continuum` are fractions of their total.

    Lines with less than `halved_below` of their group's counts are half as strong as tabulated.
    """
    axis, total = offset + gain * np.arange(channels), sum(counts.values())

    def peak(centre, area, broadening=1.0):
        sigma = broadening * np.sqrt((noise / 2.3548) ** 2 + 0.00385 * 0.114 * centre)
        return (
            area
            * gain
            / (sigma * np.sqrt(2 * np.pi))
            * np.exp(-0.5 * ((axis - centre) / sigma) ** 2)
        )

    photons = [
        (beam, 0.4 * scatter * total, 1),
        (beam / (1 + beam / 511), 0.6 * scatter * total, 2),
    ]
    for name, count in counts.items():
        energies, shares = lines_of(name, beam, halved_below)
        shares = shares * np.where(energies > 1.05 * energies[shares.argmax()], kb, 1)
        photons += [(e, count * s / shares.sum(), 1) for e, s in zip(energies, shares, strict=True)]
    expected = np.zeros(channels)
    for energy, area, broadening in photons:
        lost = escape_fraction(crystal, energy) if crystal else 0
        expected += peak(energy, area * (1 - lost), broadening)
        for loss, share in (
            {"Si": [(1.74, 1)], "Ge": [(9.876, 0.87), (10.98, 0.13)]}[crystal] if lost else []
        ):
            expected += peak(energy - loss, area * lost * share, broadening)
    doubled = np.convolve(expected, expected)
    expected += (
        pileup / total * np.interp(axis, 2 * offset + gain * np.arange(len(doubled)), doubled)
    )
    smooth = (
        np.exp(-axis / beam)
        / (1 + np.exp(np.minimum((axis - beam - 0.5) / 0.4, 50)))
        * np.clip(axis, 0, 1)
    )
    expected += continuum * total * smooth / smooth.sum()
    return np.random.default_rng(seed).poisson(expected)
