"""Read PyXRF's parameter file: JSON, with each number under the key `value`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from xrfmap.errors import InputError
from xrfmap.physics.groups import SIEGBAHN, canonical, parse_group
from xrfmap.physics.shapes import PAIR_ENERGY
from xrfmap.settings import fold

PROGRAM = "PyXRF"

_COMPTON = {
    "angle": "compton_angle",
    "broadening": "compton_fwhm_corr",
    "step": "compton_f_step",
    "tail": "compton_f_tail",
    "tail_slope": "compton_gamma",
    "high_tail": "compton_hi_f_tail",
    "high_tail_slope": "compton_hi_gamma",
}
_ADJUSTMENTS = {"ratio_adjust": "ratio", "delta_center": "shift", "delta_sigma": "widen"}
_ADJUSTMENT_KEY = re.compile(rf"([a-z]{{1,2}}_[klm][a-z]\d?)_({'|'.join(_ADJUSTMENTS)})")
_USER_PEAK_KEV = 5.0
_DEFAULT_EPSILON = 3.51


def recognises(text: str) -> bool:
    return bool(re.search(r'"\s*(non_fitting_values|e_linear)\s*"\s*:', text, re.IGNORECASE))


def translate(text: str) -> tuple[list[dict[str, Any]], list[str]]:
    try:
        entries = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise InputError("not a PyXRF parameter file: it is nested too deeply") from None
    values = _values(entries)
    values |= _values(values.pop("non_fitting_values", {}))

    def number(key: str, default: float | None = None) -> float:
        value = default if values.get(key) is None else values[key]
        if value is None:
            raise InputError(f"the key {key!r} is required in a PyXRF parameter file")
        try:
            return float(value)
        except (TypeError, ValueError):
            raise InputError(f"{key}: {value!r} is not a number") from None

    listed = values.get("element_list")
    if not isinstance(listed, str | list):
        raise InputError("the key 'element_list' is required in a PyXRF parameter file")
    names = [str(n).strip() for n in (listed.split(",") if isinstance(listed, str) else listed)]
    user_peaks = [name for name in names if fold(name).startswith("userpeak")]
    lines = [canonical(name) for name in names if name and name not in user_peaks]

    adjust: dict[str, dict[str, float]] = {}
    for key in values:
        if match := _ADJUSTMENT_KEY.fullmatch(key):
            line, change = str(parse_group(match[1])), _ADJUSTMENTS[match[2]]
            if line.split("_")[1] in SIEGBAHN and number(key) != (change == "ratio"):
                adjust.setdefault(line, {})[change] = number(key)
    _tie_ka2_to_ka1(adjust)

    # A pile-up's or a user peak's own changes are under its name, without a line.
    free = [key for key in values if key.startswith(("pileup_", "userpeak"))]
    ignored = [
        key
        for key in free
        if key.endswith(("delta_sigma", "delta_center"))
        and not re.fullmatch(r"userpeak\d*_delta_center", key)
        and number(key) != 0
    ]
    ignored += [
        f"the bounds of {key} (its value lies outside them, and PyXRF takes the nearer one)"
        for key, entry in entries.items()
        if _out_of_bounds(entry) and not key.endswith(("_area", "_amplitude"))
    ]
    fano = number("fwhm_fanoprime") * number("epsilon", _DEFAULT_EPSILON) / PAIR_ENERGY
    keys = {
        "calibration": {
            "offset": number("e_offset"),
            "gain": number("e_linear"),
            "quadratic": number("e_quadratic", 0.0),
        },
        "resolution": {"noise": number("fwhm_offset"), "fano": fano},
        "incident_energy": number("coherent_sct_energy"),
        "range": [number("energy_bound_low"), number("energy_bound_high")],
        "lines": [name for name in lines if "-" not in name],
        "pileup": [name for name in lines if "-" in name],
        "peaks": {
            name: _USER_PEAK_KEV + number(f"{fold(name)}_delta_center", 0.0) for name in user_peaks
        },
        "escape": number("escape_ratio", 0.0) or False,
        "compton": {ours: number(key) for ours, key in _COMPTON.items() if key in values},
        "adjust": adjust,
        "background_width": number("background_width", 0.5),
    }
    return [keys], ignored


def _out_of_bounds(entry: object) -> bool:
    match entry:
        case {
            "value": int(value) | float(value),
            "min": int(low) | float(low),
            "max": int(high) | float(high),
            "bound_type": "lo" | "hi" | "lohi" as ends,
        }:
            return ("lo" in ends and value < low) or ("hi" in ends and value > high)
    return False


def _values(entries: object) -> dict[str, Any]:
    if not isinstance(entries, Mapping):
        raise InputError("not a PyXRF parameter file: expected keys with values")
    values = {}
    for key, entry in entries.items():
        if isinstance(entry, Mapping):
            entry = next((value for name, value in entry.items() if fold(name) == "value"), entry)
        values[fold(key)] = entry
    return values


def _tie_ka2_to_ka1(adjust: dict[str, dict[str, float]]) -> None:
    for symbol in sorted({line[:-4] for line in adjust if line.endswith(("_Ka1", "_Ka2"))}):
        tied = {k: v for k, v in adjust.get(f"{symbol}_Ka1", {}).items() if k != "ratio"}
        tied |= {k: v for k, v in adjust.pop(f"{symbol}_Ka2", {}).items() if k == "ratio"}
        if tied:
            adjust[f"{symbol}_Ka2"] = tied
