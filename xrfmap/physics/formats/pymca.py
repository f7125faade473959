"""Read PyMca's fit configuration (.cfg): an INI file whose values are lists."""

import configparser
import math
import re
from typing import Any

from xrfmap.errors import InputError
from xrfmap.physics.groups import SYMBOLS, parse_group

PROGRAM = "PyMca"

_SHORT_TAIL, _LONG_TAIL, _STEP = 2, 4, 8  # bits of hypermetflag
_DEEPEST_MATERIAL = 8
_SENSOR_DENSITY = {"Si": 2.33, "Ge": 5.32}
# By section and key: the value with which PyMca does as we do, and what any other asks for.
_UNUSED = {
    ("fit", "stripflag"): (0, "its stripped background"),
    ("fit", "continuum"): (0, "its polynomial continuum"),
    ("fit", "sumflag"): (0, "pile-up, for which `xrfmap calibrate` adds columns"),
    ("fit", "fitfunction"): (0, "pseudo-Voigt peaks"),
    ("fit", "strategyflag"): (0, "the matrix iteration"),
    ("fit", "fitweight"): (1, "a fit without weights"),
    ("fit", "linearfitflag"): (1, "refining the scale and shapes, as `xrfmap calibrate` does"),
    ("fit", "deltaonepeak"): (0.01, "merging close lines"),
    ("detector", "ethreshold"): (0.02, "merging close escape peaks"),
    ("detector", "ithreshold"): (1e-7, "dropping weak escape peaks"),
    ("detector", "nthreshold"): (4, "the number of escape peaks"),
}


def recognises(text: str) -> bool:
    return bool(re.search(r"^\s*\[\s*(detector|peaks|fit)\s*\]\s*$", text, re.I | re.MULTILINE))


class _Config:
    """The file's values by section and key, in lower case, as lists of words."""

    def __init__(self, text: str) -> None:
        parser = configparser.ConfigParser(
            interpolation=None, strict=False, delimiters="=", inline_comment_prefixes=("#", ";")
        )
        try:
            # An indented line would be read as the rest of the value above it.
            parser.read_string("\n".join(line.strip() for line in text.splitlines()))
        except configparser.Error as error:
            line = getattr(error, "lineno", None) or getattr(error, "errors", [("?",)])[0][0]
            raise InputError(f"line {line}: expected `[section]` or `key = value`") from None
        self.sections = {
            name.strip().casefold(): {
                key: [word.strip(" \t'\"") for word in value.strip("[]").split(",")]
                for key, value in parser[name].items()
            }
            for name in parser.sections()
        }

    def words(self, section: str, key: str) -> list[str]:
        return self.sections.get(section, {}).get(key, [])

    def numbers(self, section: str, key: str) -> list[float]:
        return [_number(word, key) for word in self.words(section, key) if word]

    def number(self, section: str, key: str, default: float | None = None) -> float:
        found = self.numbers(section, key)
        if len(found) > 1:
            raise InputError(f"{key} in [{section}] must be one number, with a decimal point")
        if found:
            return found[0]
        if default is None:
            raise InputError(f"the key {key!r} is required in [{section}]")
        return default


def _number(word: str, key: str) -> float:
    try:
        return {"none": 0.0, "false": 0.0, "true": 1.0}[word.casefold()]
    except KeyError:
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", word):
            return float(word)
        raise InputError(f"{key}: {word!r} is not a number") from None


def translate(text: str) -> tuple[list[dict[str, Any]], list[str]]:
    config = _Config(text)
    ignored = [
        f"{key} ({what})"
        for (section, key), (ours, what) in _UNUSED.items()
        if config.number(section, key, ours) != ours
    ]
    keys: dict[str, Any] = {
        "calibration": {
            "offset": config.number("detector", "zero"),
            "gain": config.number("detector", "gain"),
        },
        "resolution": {key: config.number("detector", key) for key in ("noise", "fano")},
        "lines": _lines(config, ignored),
        "shape": _shape(config, ignored),
        "escape": bool(config.number("fit", "escapeflag", 0)),
        "sensor": {"material": (config.words("detector", "detele") or ["Si"])[0]},
        "compton": {"angle": _scattering_angle(config)},
        **_beam(config),
    }
    if config.number("fit", "use_limit", 0):
        first, last = (int(config.number("fit", key)) for key in ("xmin", "xmax"))
        keys["channels"] = (max(first, 0), last + 1)
    _add_attenuators(keys, config, ignored)
    return [keys], ignored


def _lines(config: _Config, ignored: list[str]) -> list[str]:
    groups = [
        parse_group(f"{symbol} {family}")
        for symbol, families in config.sections.get("peaks", {}).items()
        for family in families
        if family
    ]
    whole = {(group.symbol, group.family) for group in groups}
    doubled = [g for g in groups if g.family != g.shell and (g.symbol, g.shell) in whole]
    if doubled:
        ignored.append(f"{', '.join(map(str, doubled))} (their whole shells are listed too)")
    return [str(g) for g in sorted(groups, key=lambda g: (g.z, g.family)) if g not in doubled]


def _shape(config: _Config, ignored: list[str]) -> dict[str, float]:
    flags = int(config.number("fit", "hypermetflag", 1))
    if config.number("fit", "fitfunction", 0):
        return {}
    if not flags:
        ignored.append("hypermetflag = 0 (pseudo-Voigt peaks)")
    shape = {}
    for bit, ours, theirs in ((_SHORT_TAIL, "tail", "st"), (_LONG_TAIL, "long_tail", "lt")):
        if flags & bit and (area := config.number("peakshape", f"{theirs}_arearatio")):
            shape[ours] = area
            shape[f"{ours}_slope"] = config.number("peakshape", f"{theirs}_sloperatio")
    if flags & _STEP:
        shape["step"] = config.number("peakshape", "step_heightratio")
    return shape


def _beam(config: _Config) -> dict[str, Any]:
    energies = config.numbers("fit", "energy")

    def beside(key: str, default: list[float]) -> list[float]:
        return [*(config.numbers("fit", key) or default), *[0.0] * len(energies)]

    everywhere = [1.0] * len(energies)
    weights, flags = beside("energyweight", everywhere), beside("energyflag", everywhere)
    scatters = beside("energyscatter", [1.0])
    used = [i for i, energy in enumerate(energies) if energy and weights[i] and flags[i]]
    # An energy without weight excites nothing, and is how people add a scatter peak.
    scattered = [
        energy
        for i, energy in enumerate(energies)
        if energy and flags[i] and scatters[i] and config.number("fit", "scatterflag", 0)
    ]
    if len(used) > 1:
        return {"beam": [(energies[i], weights[i]) for i in used], "scatter": scattered or False}
    if used:
        energy = energies[used[0]]
        return {"incident_energy": energy, "scatter": scattered == [energy] or scattered or False}
    return {"scatter": bool(config.number("fit", "scatterflag", 0))}


def _scattering_angle(config: _Config) -> float:
    """The angle from `Matrix = flag, material, density, thickness, in, out, flag, angle`.

    It counts even if the matrix is switched off.
    """
    angles = [_number(word, "Matrix") for word in config.words("attenuators", "matrix")[4:] if word]
    way_in, way_out = [*angles, 45.0, 45.0][:2]
    angle = angles[3] if len(angles) == 4 and angles[2] else way_in + way_out
    return abs(math.remainder(angle, 360))


def _add_attenuators(keys: dict[str, Any], config: _Config, ignored: list[str]) -> None:
    for name, words in config.sections.get("attenuators", {}).items():
        if (layer := _layer(config, name, words)) is None:
            continue
        if name == "matrix":
            keys["matrix"] = _matrix(config, layer, words, ignored)
        elif name == "detector":
            crystal = keys["sensor"]["material"].capitalize()
            if layer["material"] == crystal and crystal in _SENSOR_DENSITY:
                # Only the product counts in PyMca, so some give g/cm² at a density of 1.
                packing = round(layer["density"] / _SENSOR_DENSITY[crystal], 2)
                keys["sensor"]["thickness"] = layer["thickness"] * packing
            else:
                ignored.append(f"the efficiency of a detector of {words[1]}")
        else:
            place = "beam_filters" if name.startswith("beamfilter") else "absorbers"
            keys.setdefault(place, []).append(layer)
            if len(words) > 4 and _number(words[4], name) != 1:
                ignored.append(f"the hole in {name}")
    for section in config.sections:
        if section.startswith("userattenuators.") and config.number(section, "use", 0):
            ignored.append(f"the transmission table [{section}]")


def _layer(config: _Config, name: str, words: list[str]) -> dict[str, Any] | None:
    """Read `flag, material, density, thickness`; None if it is switched off or absorbs nothing."""
    if len(words) < 4:
        raise InputError(f"{name}: expected `flag, material, density, thickness`")
    if not _number(words[0], name) or words[1] == "-":
        return None
    density, thickness = (_number(word, name) for word in words[2:4])
    if name != "matrix" and not density * thickness:
        return None
    mixture = _mixture(config, words[1])
    material = next(iter(mixture)) if len(mixture) == 1 else mixture
    if not density * thickness:  # which in PyMca is a thick sample
        return {"material": material}
    return {"material": material, "density": density, "thickness": thickness}


def _matrix(
    config: _Config, layer: dict[str, Any], words: list[str], ignored: list[str]
) -> dict[str, Any] | None:
    if words[1].upper() == "MULTILAYER":
        stack = sorted(config.sections.get("multilayer", {}).items())
        layers = [found for name, one in stack if (found := _layer(config, name, one))]
        if not layers:
            return None
        if len(layers) > 1:
            ignored.append("the layers of the sample below the first")
        layer = layers[0]
    angles = [_number(word, "Matrix") for word in words[4:6]]
    if math.prod(angles) < 0:
        ignored.append("the sign of an angle of Matrix (a sample that is seen from behind)")
    glancing = [min(abs(angle), 180 - abs(angle)) for angle in angles]
    return layer | dict(zip(("incidence", "takeoff"), glancing, strict=False))


def _without_count(formula: str) -> str:
    """Turn Si1, as PyMca writes a pure element, into Si."""
    symbol = formula.removesuffix("1").capitalize()
    return symbol if formula.endswith("1") and symbol in SYMBOLS else formula


def _mixture(config: _Config, name: str, depth: int = 0) -> dict[str, float]:
    """A material as mass fractions of formulas; its parts may be materials themselves."""
    section = f"materials.{name.casefold()}"
    compounds = config.words(section, "compoundlist")
    if not compounds or (depth and name in compounds):
        return {_without_count(name): 1.0}
    fractions = config.numbers(section, "compoundfraction")
    if len(fractions) != len(compounds) or sum(fractions) <= 0:
        raise InputError(f"the material {name} needs one CompoundFraction for each compound")
    if depth > _DEEPEST_MATERIAL:
        raise InputError(f"the material {name} is defined by itself")
    mixture: dict[str, float] = {}
    for compound, fraction in zip(compounds, fractions, strict=True):
        for formula, share in _mixture(config, compound, depth + 1).items():
            mixture[formula] = mixture.get(formula, 0.0) + share * fraction / sum(fractions)
    return {formula: float(f"{share:.6g}") for formula, share in mixture.items()}
