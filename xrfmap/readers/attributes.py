"""Attributes as writers store them: bytes or text, bare or in an array of one."""

from collections.abc import Mapping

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


def unapplied_encoding(label: str, dtype: np.dtype, attributes: Mapping) -> tuple[str, ...]:
    """A warning if netCDF's or NeXus's attributes say that the stored values are not the data."""
    neutral = {"scale_factor": 1, "scaling_factor": 1, "add_offset": 0}
    if dtype.kind in "iu":
        neutral["_FillValue"] = 0
    keys = [
        key for key, usual in neutral.items() if number(attributes.get(key)) not in (None, usual)
    ]
    if not keys:
        return ()
    return (
        f"{label} is read as stored, without its {' and '.join(keys)}; to apply that, open it "
        "with xarray and pass the array",
    )
