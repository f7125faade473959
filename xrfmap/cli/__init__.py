"""The `xrfmap` command: arguments and printing. Commands import their work only when they run."""

import atexit
import gc
import sys
import warnings
from typing import Any

from xrfmap.errors import InputError, XrfmapError, XrfmapWarning

FAILED = 1
REFUSED = 2
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        _spare_the_collector()
    from xrfmap.cli.app import app

    with warnings.catch_warnings():
        warnings.simplefilter("always", XrfmapWarning)
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="xrfmap")
        except XrfmapError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(REFUSED if isinstance(error, InputError) else FAILED)


def _spare_the_collector() -> None:
    """Searching the libraries' objects for cycles, as they load and at exit, takes a second."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)
