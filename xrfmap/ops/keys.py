"""Helpers for declaring an op's keys: its Python signature, and sizes given in pixels."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

from pydantic import AfterValidator, BeforeValidator

from xrfmap.errors import InputError
from xrfmap.grid import Shape
from xrfmap.settings import Settings

_Init = TypeVar("_Init", bound=Callable[..., None])


def signature_only(init: _Init) -> _Init:
    """Decorate an op's empty `__init__`, which shows its keys to `help()` and to editors.

    The signature has the types that a user may pass, and says which keys go by position. The
    op's fields still check and convert the values, so a wrong key raises the same InputError as
    in a workflow file.
    """
    _, *keys = inspect.signature(init).parameters.values()
    positional = [key.name for key in keys if key.kind is not key.KEYWORD_ONLY]

    @functools.wraps(init)
    def checked(self: Settings, /, *values: Any, **named: Any) -> None:
        given = dict(zip(positional, values, strict=False))
        if len(values) > len(given) or given.keys() & named.keys():
            allowed = ", ".join(positional) or "nothing"
            raise InputError(f"{type(self).__name__} takes {allowed} by position, and only once")
        Settings.__init__(self, **given, **named)

    # Or help() would show pydantic's text.
    checked.__doc__ = "Check the keys, and raise InputError if one is wrong."
    return cast(_Init, checked)


def for_both_axes(value: Any) -> Any:
    """Let one number stand for [y, x], and "3x5" for [3, 5]."""
    if isinstance(value, str) and len(sides := re.split(r"[x×,]", value.lower())) > 1:
        return [side.strip() for side in sides]
    return value if isinstance(value, list | tuple) else (value, value)


def lengths_for_both_axes(value: Any) -> Any:
    """As `for_both_axes`, for numbers that need not be whole, in which a comma may be decimal."""
    if isinstance(value, str) and re.fullmatch(r"\s*\d+,\d+\s*", value):
        raise ValueError(f"{value!r} may be one number or two; write a decimal point, or [y, x]")
    return for_both_axes(value)


def _odd(size: Shape) -> Shape:
    for side in size:
        if side < 1 or side % 2 == 0:
            raise ValueError(f"a window must be odd and positive, to have a centre, not {side}")
    return size


OddSize = Annotated[Shape, BeforeValidator(for_both_axes), AfterValidator(_odd)]
