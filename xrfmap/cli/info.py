"""xrfmap info"""

import json
import math
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from xrfmap.cli import options
from xrfmap.cli.batch import escaped

_LABEL_WIDTH = 13
_LINE_WIDTH = 100
_KINDS = {"counted": "counted over the pixel", "rate": "a rate"}


def info(
    input: options.Input,
    as_json: options.AsJson = False,
    dataset: options.Dataset = None,
    axes: options.Axes = None,
    shape: options.MapShape = None,
    snake: options.Snake = None,
    detectors: options.Detectors = None,
    pixel_size: options.PixelSize = None,
    position_unit: options.PositionUnit = None,
) -> None:
    """Show what xrfmap finds in a file, and where."""
    from xrfmap.formats.description import Undecided
    from xrfmap.formats.options import ReadOptions
    from xrfmap.sources.info import describe
    from xrfmap.sources.opening import open_source

    keys = options.input_keys(
        dataset, axes, shape, snake, detectors, False, pixel_size, position_unit
    )
    try:
        found = describe(open_source(input, ReadOptions(**keys)))
    except Undecided as error:
        if as_json:
            print(json.dumps({"error": str(error), "candidates": error.candidates}, indent=2))
        raise
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        for label, lines in _sections(found):
            for number, line in enumerate(lines):
                print(f"{f'{label}:' * (number == 0):{_LABEL_WIDTH}}{_printable(line)}")
    for warning in found["warnings"]:
        print(f"Warning: {_printable(warning)}", file=sys.stderr)


def _sections(found: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    from dask.utils import format_bytes
    from numpy import dtype

    def origin(key: str) -> str:
        return f"  from {found['origins'][key]}" if key in found["origins"] else ""

    size = (
        math.prod(found["shape"]) * dtype(found["dtype"]).itemsize * max(len(found["detectors"]), 1)
    )
    extent = f"{_sized(found['axes'], found['shape'])} {found['dtype']}, {format_bytes(size)}"
    yield "File", [found["file"]]
    yield "Layout", [found["layout"]]
    yield "Dataset", _wrapped(found["datasets"])
    yield "Map", [extent + origin("shape")]
    yield (
        "Stored as",
        [_sized(found["stored_axes"], found["stored_shape"]) + ", a snake scan" * found["snake"]],
    )
    yield "Chunks", [str(tuple(found["chunks"])) if found["chunks"] else "contiguous"]
    yield "Compression", [found["compression"] or "none"]
    yield "Components", _wrapped(found["components"])
    yield "Detectors", _detectors(found)
    if "channel" in found["axes"]:
        energy = found["incident_energy"]
        differ = len({str(each["calibration"]) for each in found["detectors"]}) > 1
        mean = ", the detectors' mean" * differ
        yield "Calibration", [_formula(found["calibration"]) + mean + origin("calibration")]
        yield (
            "Beam energy",
            [(f"{energy:g} keV" if energy else "not in the file") + origin("incident_energy")],
        )
    yield "Positions", [_position(dim, found) for dim in ("y", "x")]
    yield "Scalers", _scalers(found["scalers"], found["exposure"]) or ["none found"]
    yield "Corrected", [f"already, by {role}" for role in found["normalized_by"]]


def _sized(axes: list[str], shape: list[int]) -> str:
    return f"({', '.join(f'{axis} {size}' for axis, size in zip(axes, shape, strict=True))})"


def _wrapped(names: list[str]) -> list[str]:
    width = _LINE_WIDTH - _LABEL_WIDTH
    return textwrap.wrap(", ".join(names), width, break_long_words=False, break_on_hyphens=False)


def _formula(calibration: dict[str, float] | None) -> str:
    if calibration is None:
        return "not in the file"
    quadratic = f" {calibration['quadratic']:+.6g} ch^2" if calibration["quadratic"] else ""
    return f"{calibration['offset']:.6g} + {calibration['gain']:.6g} ch{quadratic} keV"


def _detectors(found: dict[str, Any]) -> list[str]:
    if len(parts := found["summed_detectors"]) > 1:
        return [f"the stored sum of {len(parts)}; --detectors reads them apart"]
    lines = [
        f"{each['index']}"
        + (f"  {each['name']}" if each["name"] != str(each["index"]) else "")
        + (f"  {_formula(each['calibration'])}" if each["calibration"] else "")
        for each in found["detectors"]
    ]
    if len(lines) < 2:
        return lines
    if all(line.isdigit() for line in lines):
        lines = _wrapped(lines)
    return [f"{len(found['detectors'])}, summed; choose with --detectors", *lines]


def _position(dim: str, found: dict[str, Any]) -> str:
    origin = "pixel_size" if found["pixel_size"] else found["scalers"].get(f"position_{dim}")
    if (coord := found["coordinates"].get(dim)) is None:
        return f"{dim} in pixels" + (f"; those of {origin} do not run one way" if origin else "")
    count = found["shape"][found["axes"].index(dim)]
    step = f", step {(coord['last'] - coord['first']) / (count - 1):.4g}" if count > 1 else ""
    span = f"{coord['first']:.6g} to {coord['last']:.6g} {coord['units']}".strip()
    return f"{dim} {span}{step}" + (f"  from {origin}" if origin not in (None, dim) else "")


def _scalers(scalers: dict[str, str], exposure: dict[str, dict[str, Any]]) -> list[str]:
    shown = {scalers.get(name) for name in (*exposure, "position_y", "position_x")}
    others = [name for name, origin in scalers.items() if origin not in shown]
    lines = []
    for role, told in exposure.items():
        gain = f"gain {told['gain']:g}" if "gain" in told else ""
        notes = ", ".join(filter(None, (told.get("units"), _KINDS.get(told.get("kind", "")), gain)))
        if "unusable" in told:
            lines.append(f"{role}  unusable: {told['unusable']}")
        else:
            lines.append(f"{role}  from {scalers[role]}" + f"  ({notes})" * bool(notes))
    return lines + _wrapped(others)


def _printable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return escaped(text).encode(encoding, "backslashreplace").decode(encoding)
