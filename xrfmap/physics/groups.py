"""Parse the names of line groups: `Fe_K`, `Fe_Kb`, `W_L3`, and pile-ups such as `Fe_K+Cr_K`."""

import re
from dataclasses import dataclass
from functools import lru_cache

from xrfmap.errors import InputError, unknown

# Kept here so that a model can be checked without loading xraylib.
SYMBOLS = re.findall(
    "[A-Z][a-z]?",
    "HHeLiBeBCNOFNeNaMgAlSiPSClArKCaScTiVCrMnFeCoNiCuZnGaGeAsSeBrKrRbSrYZrNbMoTcRuRhPdAgCdInSnSbTeI"
    "XeCsBaLaCePrNdPmSmEuGdTbDyHoErTmYbLuHfTaWReOsIrPtAuHgTlPbBiPoAtRnFrRaAcThPaUNpPuAmCmBkCf",
)

# The families of lines that can be a group, as patterns of IUPAC names.
FAMILIES = {
    "K": "K",
    "Ka": "KL",
    "Kb": "K[M-Q]",
    "L": "L",
    "L1": "L1",
    "L2": "L2",
    "L3": "L3",
    "M": "M",
    **{f"M{level}": f"M{level}" for level in range(1, 6)},
}

# The lines that have a name of their own. They are all the lines that PyXRF knows.
SIEGBAHN = {
    **{"Ka1": "KL3", "Ka2": "KL2", "Ka3": "KL1"},
    **{"Kb1": "KM3", "Kb2": "KN3", "Kb3": "KM2", "Kb4": "KN5", "Kb5": "KM5"},
    **{"La1": "L3M5", "La2": "L3M4", "Ll": "L3M1", "Ln": "L2M1"},
    **{"Lb1": "L2M4", "Lb2": "L3N5", "Lb3": "L1M3", "Lb4": "L1M2", "Lb5": "L3O45"},
    **{"Lg1": "L2N4", "Lg2": "L1N2", "Lg3": "L1N3", "Lg4": "L1O3"},
    **{"Ma1": "M5N7", "Ma2": "M5N6", "Mb": "M4N6", "Mg": "M3N5"},
}

# From here on the K edge lies above 37 keV, and a bare symbol means the L lines.
_FIRST_L_ELEMENT = SYMBOLS.index("Ba")
_PILEUP_SIGN = re.compile(r"\s*([+-])\s*")


@dataclass(frozen=True)
class Group:
    """A group of one element's lines. `family` is a key of FAMILIES or of SIEGBAHN."""

    symbol: str
    family: str

    @property
    def z(self) -> int:
        return SYMBOLS.index(self.symbol) + 1

    @property
    def shell(self) -> str:
        return self.family[0]

    def __str__(self) -> str:
        return f"{self.symbol}_{self.family}"


def element_symbol(text: str) -> str:
    """A chemical symbol in its proper letter case."""
    symbol = text.strip().capitalize()
    if symbol not in SYMBOLS:
        raise InputError(unknown("element", text, SYMBOLS))
    return symbol


def parse_group(text: str) -> Group:
    """Read `Fe_K`, `fe k`, `Fe-K` or `Fe`."""
    element, *rest = re.split(r"[\s_-]+", text.strip(), maxsplit=1)
    symbol = element_symbol(element)
    if not rest:
        return Group(symbol, "K" if SYMBOLS.index(symbol) < _FIRST_L_ELEMENT else "L")
    family = rest[0].replace("α", "a").replace("β", "b").capitalize()
    if family not in FAMILIES and family not in SIEGBAHN:
        raise InputError(f"{text!r}: {unknown('family of lines', rest[0], FAMILIES)}")
    return Group(symbol, family)


@lru_cache(maxsize=1024)
def parts(name: str) -> tuple[Group, ...]:
    """The groups whose photons add up in an entry of `lines`: one, unless it is a pile-up."""
    # A hyphen joins a pile-up as PyXRF writes it (Fe_Ka1-Fe_Ka1), and a family otherwise (Fe-K).
    if "+" in name or name.count("_") > 1:
        return tuple(parse_group(part) for part in _PILEUP_SIGN.split(name)[::2])
    return (parse_group(name),)


def canonical(name: str) -> str:
    """The spelling of an entry of `lines` that results are labelled with."""
    return ("+" if "+" in name else "-").join(map(str, parts(name)))
