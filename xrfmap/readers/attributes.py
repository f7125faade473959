"""Attributes as writers store them: bytes or text, bare or in an array of one."""

import numpy as np


def text(value: object) -> str:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return "" if value is None else str(value).strip("\0 \t\r\n")


def number(value: object) -> float | None:
    try:
        parsed = float(text(value))
    except ValueError:
        return None
    return parsed if np.isfinite(parsed) else None
