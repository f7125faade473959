"""Read a mask that was drawn as a picture or typed as a table."""

import re
from pathlib import Path

import numpy as np

from xrfmap.errors import InputError
from xrfmap.settings import read_text

_PICTURES, _TABLES = (".png", ".bmp"), (".csv", ".tsv", ".txt")


def read_mask(path: Path) -> np.ndarray | None:
    """The image in a file that is named like a picture or a table; None for any other file."""
    if path.suffix.lower() in _PICTURES:
        return _picture(path)
    return _table(path) if path.suffix.lower() in _TABLES else None


def _picture(path: Path) -> np.ndarray:
    from PIL import Image

    try:
        with Image.open(path, formats=("PNG", "BMP")) as picture:
            if picture.mode in ("1", "L", "I", "I;16") and not picture.has_transparency_data:
                return np.array(picture)
            colours = np.array(picture.convert("RGBA"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the picture {path}: {error}") from None
    if (colours[..., 3] < 255).any() or (colours[..., :3] != colours[..., :1]).any():
        raise InputError(
            f"{path} has colours or transparency; save it with white to keep and black to drop"
        )
    return colours[..., 0].copy()


def _table(path: Path) -> np.ndarray:
    lines = [line.replace('"', "") for line in read_text(path, "mask").splitlines()]
    lines = [line.strip() for line in lines if line.strip(" \t,;")]
    # Beside another separator, a comma is a decimal mark.
    if any(re.search(r"[;\t]", line) for line in lines):
        lines = [line.replace(",", ".") for line in lines]
    try:
        return np.array([re.split(r" *[,;\t] *| +", line) for line in lines], float, ndmin=2)
    except ValueError as error:
        raise InputError(
            f"{path} must have a number for each pixel, a line for each row and no titles: {error}"
        ) from None
