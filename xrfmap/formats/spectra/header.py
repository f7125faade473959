"""Read the numbers in the header and the data of a file that a program wrote."""

import re

import numpy as np

from xrfmap.errors import InputError

# No count or energy has more digits, and so none overflows.
NUMBER = r"[-+]?(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40})(?:[eE](?:-\d{1,3}|\+?0?\d{1,2}))?"
_IS_NUMBER = re.compile(NUMBER).fullmatch


def rows(text: str, start: int = 0, stop: int | None = None) -> dict[int, list[float]]:
    """The numbers of each line of `text[start:stop]` that is not blank, by the line's number."""
    found = {}
    for line, row in enumerate(text[start:stop].split("\n"), text.count("\n", 0, start) + 1):
        words = re.findall(r"[^\s,;\\]+", row)
        if wrong := next((word for word in words if not _IS_NUMBER(word)), None):
            raise InputError(f"line {line}: {wrong[:30]!r} is not a number")
        if words:
            found[line] = [float(word) for word in words]
    return found


def numbers(text: str, start: int = 0, stop: int | None = None) -> np.ndarray:
    """All the numbers of `text[start:stop]`, which must hold nothing else."""
    return np.array([value for row in rows(text, start, stop).values() for value in row])


def leading(value: str, key: str, count: int | None = None) -> list[float]:
    """The numbers before any remark in a header's value: `count` of them, or none if it is blank.

    A single number stands for all `count`.
    """
    words = value.replace(";", " ").split()
    # A comma alone may part the numbers; then there is no room for a decimal comma.
    if count is None or count == 1 or not value.count(",") or re.search(r"\d\s+[-+\d]", value):
        words = [re.sub(r"^([-+]?\d+),(\d+(?:[eE][-+]?\d+)?)$", r"\1.\2", word) for word in words]
    found: list[float] = []
    for word in " ".join(words).replace(",", " ").split():
        if not _IS_NUMBER(word):
            if not found or word[0] in "+-.0123456789":
                raise InputError(f"{key}: {word[:30]!r} is not a number")
            break
        found.append(float(word))
    if count is None or len(found) in (0, count):
        return found
    if len(found) > 1:
        raise InputError(f"{key} has {len(found)} values, where {count} should be")
    return found * count
