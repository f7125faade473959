"""Derive live times and dead-time factors from the counts, rates and times that files hold."""

from collections.abc import Callable, Mapping

import numpy as np

from xrfmap.formats.description import Scaler, by_detector
from xrfmap.formats.roles import plain, role_named
from xrfmap.readers.views import Computed

# Counts or rates. "ouput" is how MAPS spells it.
_ARRIVED = ("icr", "inputcounts", "inputcountrate", "triggercountrate")
_KEPT = ("ocr", "outputcounts", "ouputcounts", "outputcountrate", "eventcountrate")


def factor_from_rates(scalers: Mapping[str, Scaler]) -> Scaler | None:
    """The dead-time factor as input counts over output counts, if the scalers have both."""
    by_plain = {plain(name): each for name, each in scalers.items()}
    for arrived in _ARRIVED:
        # Counts are never divided by a rate.
        alike = [name for name in _KEPT if name.endswith("counts") == arrived.endswith("counts")]
        if arrived in by_plain and (kept := next((k for k in alike if k in by_plain), None)):
            return _divided(_factor, by_plain[arrived], by_plain[kept], "")
    return None


def with_dead_time(scalers: Mapping[str, Scaler]) -> dict[str, Scaler]:
    """Add `factor_from_rates` to the scalers, unless they have a live time or a factor already."""
    told = {"live_time", "dead_time_factor"}.intersection(map(role_named, scalers))
    factor = None if told else factor_from_rates(scalers)
    return {**scalers, **({"dead_time_factor": factor} if factor else {})}


def with_live_time(scalers: Mapping[str, Scaler], real: str, factor: str) -> dict[str, Scaler]:
    """Add a `live_time` to the scalers: the one named `real` divided by the one named `factor`."""
    live = None
    if real in scalers and factor in scalers:
        live = _divided(_live_time, scalers[real], scalers[factor], scalers[real].units)
    return {**scalers, **({"live_time": live} if live else {})}


def _divided(
    quotient: Callable[..., np.ndarray], above: Scaler, below: Scaler, units: str
) -> Scaler | None:
    tops, bottoms = by_detector(above), by_detector(below)
    if [len(a.shape) for a in tops] != [len(a.shape) for a in bottoms]:
        return None
    arrays = tuple(Computed(pair, quotient) for pair in zip(tops, bottoms, strict=True))
    divisor = f"({below.origin})" if " / " in below.origin else below.origin
    return Scaler(arrays, f"{above.origin} / {divisor}", units=units)


def _factor(arrived: np.ndarray, kept: np.ndarray) -> np.ndarray:
    # A pixel without counts has lost none.
    return np.where((arrived == 0) | (kept == 0), 1.0, arrived / kept)


def _live_time(real: np.ndarray, factor: np.ndarray) -> np.ndarray:
    return np.where(factor == 0, real, real / factor)
