"""Arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from xrfmap.grid import parse_shape

WorkflowFile = Annotated[Path, Argument(metavar="WORKFLOW", help="A workflow's YAML file.")]
Input = Annotated[str, Argument(metavar="INPUT", help="A map: FILE, or FILE::/dataset.")]
Inputs = Annotated[
    list[str],
    Argument(metavar="INPUT...", help="Files, folders or globs; each may end in ::/dataset."),
]
Output = Annotated[
    str, Option("--output", "-o", metavar="OUT", help="The result store, or a folder for a batch.")
]
Shard = Annotated[str | None, Option(metavar="I/N", help="Do every Nth map only; I is 1 to N.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

Device = Annotated[str, Option(metavar="auto|cpu|gpu", help="auto takes a GPU if there is one.")]
Block = Annotated[str | None, Option(metavar="NYxNX", help="Pixels of one task.")]
Workers = Annotated[
    int | None, Option(metavar="N", help="GPUs or, on the CPU, threads to use; all by default.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDR", help="Use this Dask scheduler.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result.")]

Dataset = Annotated[str | None, Option(metavar="PATH", help="The dataset that holds the map.")]
Axes = Annotated[
    str | None,
    Option(
        metavar="A,B,...", help="The stored axes, of y, x, point, detector, channel, component."
    ),
]
MapShape = Annotated[
    str | None, Option(metavar="NYxNX", help="The rows and columns of a flat list of points.")
]
Snake = Annotated[bool | None, Option("--snake/--no-snake", help="Every other row runs backwards.")]
Detectors = Annotated[
    str | None,
    Option(metavar="0,1,...|all", help="The detectors to sum, in place of any stored sum."),
]
SkipBadChunks = Annotated[
    bool, Option("--skip-bad-chunks", help="Make the pixels of a corrupt chunk NaN, and go on.")
]
PixelSize = Annotated[
    str | None, Option(metavar="SIZE", help="A pixel's size: 0.5um, or 2x0.5um along y and x.")
]
PositionUnit = Annotated[
    str | None, Option(metavar="mm|um|nm", help="The positions' unit, if the file does not say.")
]


def listed(text: str | None) -> list[str] | None:
    """The items of an option such as `Fe,Cu`."""
    return None if text is None else re.findall(r"[^\s,;\[\]]+", text)


def input_keys(
    dataset: str | None,
    axes: str | None,
    shape: str | None,
    snake: bool | None,
    detectors: str | None,
    skip_bad_chunks: bool = False,
    pixel_size: str | None = None,
    position_unit: str | None = None,
) -> dict[str, Any]:
    """The keys of a workflow's `input` section that flags have set."""
    keys = {
        "dataset": dataset,
        "axes": axes,
        "shape": None if shape is None else parse_shape(shape, "--shape"),
        "snake": snake,
        "detectors": detectors,
        "skip_bad_chunks": skip_bad_chunks or None,
        "pixel_size": pixel_size,
        "position_unit": position_unit,
    }
    return {key: value for key, value in keys.items() if value is not None}
