"""Tell I0, the times, the calibration and the beam's energy among the PVs of an .mda file."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np

from xrfmap.fields import Calibration
from xrfmap.formats.description import Scaler
from xrfmap.formats.energies import beam_energy, calibration
from xrfmap.formats.roles import plain, role_named
from xrfmap.readers.attributes import number
from xrfmap.readers.mda import Column
from xrfmap.readers.views import Computed

ExtraPVs = dict[Column, str | float]

# A file does not say which counter is I0. These are the upstream ion chambers of the APS's
# microprobes, as XRF-Maps is set up: in counts/s for step scans, and for fly scans in counts, with
# the counter of a clock and its frequency.
_STEP_I0 = (
    "2xfm:scaler3_cts1.B", "2xfm:scaler1_cts1.B", "2idd:scaler1_cts1.C",
    "8bmb:3820:scaler1_cts1.B", "21:D3:scaler1_cts2.B",
)  # fmt: skip
_FLY_I0 = {
    "2xfm:mcs:mca2.VAL": ("2xfm:mcs:mca1.VAL", 25e6),
    "8bmb:3820:mca2.VAL": ("8bmb:3820:mca1.VAL", 50e6),
    "21:D3:scaler1:mca6.VAL": ("21:D3:scaler1:mca1.VAL", 50e6),
}
_AMPLIFIERS = {"2xfm": "2xfm:A1"}
_AMPERES = {"pA/V": 1e-12, "nA/V": 1e-9, "uA/V": 1e-6, "mA/V": 1e-3}
# An undulator has an energy too, which is not the beam's.
_BEAM = re.compile(r"BraggE(Rdbk)?AO|(mono|dcm).*energy", re.IGNORECASE)


def find_beam(saved: ExtraPVs) -> tuple[float | None, str]:
    """The monochromator's energy in keV, or None, and its PV."""
    for column, value in saved.items():
        is_beam = _BEAM.search(column.pv) or _BEAM.search(column.description)
        is_energy = column.units.casefold() in ("kev", "ev")
        if is_beam and is_energy and (energy := beam_energy(value, column.units)):
            return energy, column.pv
    return None, ""


def calibration_of(spectrum: str, saved: ExtraPVs) -> Calibration | None:
    record = spectrum.partition(".")[0]
    return calibration(*(_value(saved, f"{record}.{key}") for key in ("CALO", "CALS", "CALQ")))


def _value(saved: ExtraPVs, pv: str) -> str | float | None:
    return next((value for column, value in saved.items() if column.pv == pv), None)


def with_roles(
    scalers: dict[str, Scaler], detectors: Sequence[Column], spectra: list[str], saved: ExtraPVs
) -> dict[str, Scaler]:
    """Add the scalers that steps ask for by role to those that are named by their PVs."""
    roles = {
        role: scalers[each.pv]
        for each in reversed(detectors)
        if (role := role_named(each.description) or role_named(each.pv.rpartition(":")[2]))
    }
    roles |= _ion_chamber(scalers, saved) if "i0" not in roles else {}
    return roles | _times(scalers, spectra) | scalers


def _ion_chamber(scalers: dict[str, Scaler], saved: ExtraPVs) -> dict[str, Scaler]:
    found = next(({"i0": scalers[pv]} for pv in _STEP_I0 if pv in scalers), {})
    for pv, (clock, hertz) in _FLY_I0.items():
        if pv in scalers and clock in scalers:
            seconds = Computed(scalers[clock].arrays, functools.partial(np.multiply, 1 / hertz))
            found["real_time"] = Scaler((seconds,), clock, units="s")
            # The clock may run longer than the detector, as it does in the first column.
            rate = Computed([*scalers[pv].arrays, seconds], np.divide)
            found["i0"] = Scaler((rate,), f"{pv} / {clock}")
    if i0 := found.get("i0"):
        gain = _gain(_AMPLIFIERS.get(i0.origin.partition(":")[0], ""), saved)
        found["i0"] = dataclasses.replace(i0, kind="rate", gain=gain)
    return found


def _gain(amplifier: str, saved: ExtraPVs) -> float | None:
    """An amplifier's gain in V/A, from its sensitivity."""
    size = number(_value(saved, f"{amplifier}sens_num.VAL"))
    unit = _AMPERES.get(str(_value(saved, f"{amplifier}sens_unit.VAL")))
    return 1 / (size * unit) if size and size > 0 and unit else None


def _times(scalers: dict[str, Scaler], spectra: list[str]) -> dict[str, Scaler]:
    """Each detector's times, from the fields of its MCA record and the rates of its DXP."""
    from xrfmap.formats.layouts.dead_time import factor_from_rates, with_live_time

    records = [pv.partition(".")[0] for pv in spectra]
    dxps = [re.sub(r"mca(\d+)$", r"dxp\1", record) for record in records]
    wanted = {
        "live_time": [f"{record}.ELTM" for record in records],
        "real_time": [f"{record}.ERTM" for record in records],
        "icr": [f"{dxp}:InputCountRate" for dxp in dxps],
        "ocr": [f"{dxp}:OutputCountRate" for dxp in dxps],
    }
    by_plain = {plain(pv): each for pv, each in scalers.items()}
    times = {}
    for name, pvs in wanted.items():
        found = [by_plain[plain(pv)] for pv in pvs if plain(pv) in by_plain]
        # Many scans record the times of one detector only, which then stand for all.
        if found := found if len(found) == len(pvs) else found[:1]:
            arrays = tuple(each.arrays[0] for each in found)
            origin = found[0].origin + f" and {len(found) - 1} more" * (len(found) > 1)
            times[name] = Scaler(arrays, origin, units="s" * name.endswith("time"))
    if factor := factor_from_rates(times):
        times = with_live_time(
            times | {"dead_time_factor": factor}, "real_time", "dead_time_factor"
        )
    return times
