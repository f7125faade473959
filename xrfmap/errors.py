"""The errors and the warning that xrfmap raises."""

import difflib
from collections.abc import Iterable

_MOST_CHOICES_LISTED = 30


class XrfmapError(Exception):
    """Base of the errors whose message is written for the user."""


class InputError(XrfmapError, ValueError):
    """A request was refused before any work was done. The command line exits with 2."""


class RunError(XrfmapError, RuntimeError):
    """A job failed while it ran. The command line exits with 1."""


class XrfmapWarning(UserWarning):
    """The job goes on, but its result may not be what the user expects."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> str:
    """Word the message for a name that is not among `choices`, with a "did you mean"."""
    by_folded = {choice.casefold(): choice for choice in choices}
    message = f"unknown {kind} {name!r}"
    if close := difflib.get_close_matches(str(name).casefold(), by_folded, n=1):
        return f"{message}; did you mean {by_folded[close[0]]!r}?"
    if 0 < len(by_folded) <= _MOST_CHOICES_LISTED:
        return f"{message}; choose from {', '.join(by_folded.values())}"
    return message
