"""The keys that say how to read a file."""

from pydantic import NonNegativeInt, PositiveInt

from xrfmap.settings import Settings


class ReadOptions(Settings):
    """Each key overrides what the file says; None leaves it to the file."""

    dataset: str | None = None
    axes: tuple[str, ...] | None = None
    shape: tuple[PositiveInt, PositiveInt] | None = None
    snake: bool | None = None
    detectors: tuple[NonNegativeInt, ...] | None = None
