"""The `export` command: write a result for other programs."""

import sys
from typing import Annotated

from typer import Option

from xrfmap.cli.report import ResultStore, names


def export(
    result: ResultStore,
    output: Annotated[
        str,
        Option("--output", "-o", metavar="PATH", help="A folder for tiff and csv, or one file."),
    ],
    format: Annotated[
        str | None, Option(metavar="tiff|csv|nexus", help="By default, what PATH ends in.")
    ] = None,
    steps: Annotated[
        str | None, Option(metavar="A,B,...", help="The steps to write; all by default.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace files of the same names.")
    ] = False,
) -> None:
    """Write a result as TIFF images, CSV tables or a NeXus file."""
    from xrfmap.api.result import Result

    files = Result(result).export(output, format, steps=names(steps), overwrite=overwrite)
    written = f"{len(files):,} files in {output}" if files[1:] else files[0]
    print(f"Wrote {written}", file=sys.stderr)
