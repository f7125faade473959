"""Recognise I0, live time, real time and dead-time factor among scalers, by name and units."""

import re

DWELL_NAMES = (
    "dwell", "dwelltime", "counttime", "countingtime", "integrationtime", "exposuretime",
    "acquiretime", "acquisitiontime", "acqtime", "exptime", "pixeltime", "timerdelta",
)  # fmt: skip
# These may be each pixel's duration, or the readings of a clock.
CLOCK_NAMES = ("elapsedtime", "seconds", "sec")
# The names that files give to the values that steps ask for, the likeliest first.
ROLES = {
    "i0": ("i0", "usic", "sclri0", "sclr1i0"),
    "live_time": ("livetime", "elapsedlivetime", "elt", "elt1", "live", "outputlivetime"),
    "real_time": (
        "realtime", "elapsedrealtime", "elapsedtime", "ert", "ert1", "real", *DWELL_NAMES,
        "seconds", "sec",
    ),
    "dead_time_factor": ("deadtimefactor", "dtfactor"),
}  # fmt: skip
DETECTOR_ROLES = ("live_time", "real_time", "dead_time_factor")

_COUNTS = r"(counts?|cts?|cnts?|photons?|ph|events?|pulses?)"
_COUNT_RATE = re.compile(rf"({_COUNTS}|c|1)((/|per)s(ec(ond)?)?|[.*]?s\^?-1)|s\^?-1|k?cps|[km]?hz")
_ELECTRICAL = re.compile(r"[fpnuμm]?[av]|(pico|nano|micro|milli)?(amp|ampere|volt)s?")
_COUNTED = re.compile(rf"{_COUNTS}|[pnuμ]c")


def plain(name: str) -> str:
    """The spelling under which the names of scalers are compared."""
    return re.sub(r"[\s_-]", "", name.casefold())


def role_named(name: str) -> str | None:
    """The key of ROLES that a scaler of this name stands for, or None."""
    return next((role for role, names in ROLES.items() if plain(name) in names), None)


def _spelt(units: str) -> str:
    return "".join(units.casefold().split())


def i0_kind(units: str) -> str:
    """Whether an I0 in these units is a "rate" or is "counted" over the pixel; empty if unclear."""
    if _COUNT_RATE.fullmatch(_spelt(units)) or _ELECTRICAL.fullmatch(_spelt(units)):
        return "rate"
    return "counted" if _COUNTED.fullmatch(_spelt(units)) else ""


def implied_by(units: str) -> tuple[str, ...]:
    """The roles that spectra in these units have been normalised by."""
    return ("live_time",) if _COUNT_RATE.fullmatch(_spelt(units)) else ()
