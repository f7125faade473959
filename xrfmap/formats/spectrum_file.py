"""Read a file that holds one spectrum: .spe, SPEC's .mca, or columns of text."""

import re
from pathlib import Path

import numpy as np

from xrfmap.errors import InputError
from xrfmap.fields import Calibration
from xrfmap.settings import read_text

SUFFIXES = (".spe", ".mca", ".txt", ".csv", ".dat", ".xy")
_MOST_CHANNELS = 1 << 17
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def holds_spectrum(path: Path) -> bool:
    """Whether a file is named like a spectrum, and is neither HDF5 nor .npy."""
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return not file.read(4).startswith((b"\x89HDF", b"\x93NUM"))
    except OSError:
        return False


def read_spectrum(path: Path) -> tuple[np.ndarray, Calibration | None]:
    """Read the counts from channel 0 on, and the calibration if the file has one."""
    text = read_text(path, "spectrum")
    try:
        if re.search(r"^\s*\$DATA:", text, re.IGNORECASE | re.MULTILINE):
            return _spe(text)
        if re.search(r"^@A", text, re.MULTILINE):
            return _spec(text)
        return _columns(text)
    except InputError as error:
        raise InputError(f"cannot read a spectrum from {path}: {error}") from None


def _numbers(text: str) -> np.ndarray:
    words = re.findall(r"[^\s,;\\]+", text)
    if wrong := next((word for word in words if not re.fullmatch(_NUMBER, word)), None):
        raise InputError(f"{wrong[:30]!r} is not a number")
    return np.array(words, dtype=float)


def _scale(offset: float, gain: float, quadratic: float = 0.0) -> Calibration | None:
    """The calibration with these terms, in eV if the gain is above 1; None for a gain of 0 or 1."""
    if gain <= 0 or gain == 1:
        return None
    unit = 1000 if gain > 1 else 1
    return Calibration(float(offset / unit), float(gain / unit), float(quadratic / unit))


def _from_zero(counts: np.ndarray, first: float) -> np.ndarray:
    """Pad counts that start at the channel `first`, so that they start at channel 0."""
    if not 0 <= first <= _MOST_CHANNELS - len(counts):
        raise InputError(f"its channels must lie between 0 and {_MOST_CHANNELS}")
    return np.pad(counts, (int(first), 0))


def _spe(text: str) -> tuple[np.ndarray, Calibration | None]:
    _, *parts = re.split(r"^\s*\$(\w+):", text, flags=re.MULTILINE)
    sections = dict(zip(map(str.upper, parts[::2]), parts[1::2], strict=True))
    numbers = _numbers(sections["DATA"])
    if len(numbers) < 3 or len(numbers) - 2 != numbers[1] - numbers[0] + 1:
        raise InputError("$DATA must give the first and last channel, and then a count for each")
    fit = [float(word) for word in re.findall(_NUMBER, sections.get("ENER_FIT", ""))]
    return _from_zero(numbers[2:], numbers[0]), _scale(*fit[:3]) if len(fit) > 1 else None


def _spec(text: str) -> tuple[np.ndarray, Calibration | None]:
    spectra = re.findall(r"^@A((?:.*\\[ \t]*\n)*.*)", text, re.MULTILINE)
    if len(spectra) > 1:
        raise InputError(f"it holds {len(spectra)} spectra, not one")
    scale = _numbers("".join(re.findall(r"^#@CALIB(.*)", text, re.MULTILINE)[:1]))
    channels = _numbers("".join(re.findall(r"^#@CHANN(.*)", text, re.MULTILINE)[:1]))
    counts = _from_zero(_numbers(spectra[0]), channels[1] if len(channels) > 1 else 0)
    return counts, _scale(*scale[:3]) if len(scale) > 1 else None


def _columns(text: str) -> tuple[np.ndarray, Calibration | None]:
    """Read a column of counts, alone or after one of channels or energies. Headings are skipped."""
    text = re.sub(f'"({_NUMBER})"', r"\1", text)
    rows = [_numbers(row) for row in text.split("\n") if re.match(rf"\s*{_NUMBER}([\s,;]|$)", row)]
    if len(rows) < 2 or {len(row) for row in rows} not in ({1}, {2}):
        raise InputError(
            "expected a column of counts, alone or after channels or energies, with decimal "
            "points and no commas in the numbers"
        )
    *axis, counts = np.array(rows).T
    if not axis:
        return _from_zero(counts, 0), None
    gain, offset = np.polyfit(np.arange(len(counts)), axis[0], 1)
    if not np.allclose(axis[0], offset + gain * np.arange(len(counts)), rtol=0, atol=abs(gain)):
        raise InputError("its first column does not rise in even steps")
    if np.all(np.diff(axis[0]) == 1):
        return _from_zero(counts, axis[0][0]), None
    return _from_zero(counts, 0), _scale(offset, gain)
