"""The option --verbose, which prints the INFO records of xrfmap's logger."""

import logging
from typing import Annotated

import typer

from xrfmap.api.terminal import say


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


def _show_records(context: typer.Context, asked: bool) -> bool:
    if asked:
        logger, handler = logging.getLogger("xrfmap"), _AboveProgressBars()
        level, root = logger.level, context.find_root()
        root.call_on_close(lambda: logger.removeHandler(handler))
        root.call_on_close(lambda: logger.setLevel(level))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    return asked


Verbose = Annotated[
    bool,
    typer.Option(
        "--verbose", "-v", help="Say how the scan is read, and why.", callback=_show_records
    ),
]
