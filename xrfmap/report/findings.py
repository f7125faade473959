"""Put into words what a fit found and what it corrected."""

from collections.abc import Mapping
from typing import Any

from xrfmap.report.wording import counted, listed, number
from xrfmap.store.verdicts import DOUBTFUL, NOT_DETECTED, Verdict, is_element

_UNEXPLAINED_BY_A_GOOD_FIT = 0.05
_MOST_NAMED = 8


def agreement(attrs: Mapping[str, Any], has_counts: bool) -> tuple[str, str]:
    """How well the model fits: a CSS class (good, fair or bad) and a sentence."""
    if not has_counts:
        return "bad", "There are no counts in the fit range."
    peaks = unfitted(attrs)
    peaks = peaks and f" It leaves out {peaks}."
    if not attrs["agrees"]:
        return "bad", f"The model does not match the sum spectrum.{peaks}"
    if attrs["unexplained"] > _UNEXPLAINED_BY_A_GOOD_FIT:
        left = f"{attrs['unexplained']:.0%} of the counts in peaks are unexplained"
        return "fair", f"The model matches the sum spectrum only roughly: {left}.{peaks}"
    if peaks:
        return "fair", f"The model matches the main peaks of the sum spectrum.{peaks}"
    return "good", "The model matches the sum spectrum."


def unfitted(attrs: Mapping[str, Any]) -> str:
    """Name the peaks that a fit leaves out, as in `the peak at 8.04 keV (Cu_K?)`; or return ""."""
    peaks = [
        f"{peak['energy']:.2f} keV" + "".join(f" ({name}?)" for name in peak["candidates"][:1])
        for peak in attrs.get("unfitted_peaks", ())
    ]
    return f"the peak{'s' * (len(peaks) > 1)} at {listed(peaks, 3)}" if peaks else ""


def doubts(verdicts: Mapping[str, Verdict]) -> dict[str, str]:
    """The elements that are not detected and those that are doubtful, as text by verdict."""
    named: dict[str, list[str]] = {NOT_DETECTED: [], DOUBTFUL: []}
    for name, verdict in verdicts.items():
        if verdict.word in named and is_element(name):
            alike = f" (may be {' or '.join(verdict.look_alikes)})" if verdict.look_alikes else ""
            named[verdict.word].append(name + alike)
    return {word: listed(names, _MOST_NAMED) for word, names in named.items() if names}


def corrections(attrs: Mapping[str, Any]) -> dict[str, str]:
    """A line for each thing that a fit corrected, left out or flagged."""
    exposure, unit = attrs.get("exposure") or {}, attrs.get("count_unit")
    not_used = exposure.get("not_used", {}).items()
    flagged = {meaning: n for meaning, n in attrs.get("flagged", {}).items() if n}
    lines = {
        "Exposure": _exposure(exposure),
        "Not used": "; ".join(f"{_scaler(name)} {why}" for name, why in not_used),
        "Dead detectors": ", ".join(map(str, exposure.get("dead_detectors", ()))),
        "Drift": attrs.get("drift") and f"followed by up to {number(1000 * attrs['drift'], 2)} eV",
        "One count": unit not in (None, 1) and f"{number(unit, 4)} in the spectra",
        "Flagged": ", ".join(
            f"{counted(n, 'pixel')} for {flag_label(meaning)}" for meaning, n in flagged.items()
        ),
    }
    return {title: line for title, line in lines.items() if line}


def flag_label(meaning: str) -> str:
    return meaning.replace("_", " ")


def _exposure(exposure: Mapping[str, Any]) -> str:
    """Describe the exposure correction, as in `corrected for I0 (to 800)`."""
    typical = [
        f"{_scaler(r)} (to {number(exposure[r])})" for r in exposure.get("corrected_for", ())
    ]
    divisors = list(map(_scaler, exposure.get("divided_by", ())))
    done = {"corrected for": typical, "spectra already normalised by": divisors}
    return "; ".join(f"{how} {listed(names)}" for how, names in done.items() if names)


def _scaler(role: str) -> str:
    return role.replace("_", " ").replace("i0", "I0")
