"""A finished result store."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xrfmap.errors import unknown
from xrfmap.io.store import open_group, read_record

if TYPE_CHECKING:
    import xarray


class Result(Mapping[str, "xarray.DataArray"]):
    """The steps of a finished job, by name. Values are read only when they are used.

    ``result["elements"]`` is a step's `data`, and ``result["elements/sigma"]`` an array beside it.

    Attributes
    ----------
    path
        The zarr store.
    attrs
        How it was made: `version`, `device`, `source`, `workflow`, `resolved` and `warnings`.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.attrs: dict[str, Any] = read_record(self.path)

    def dataset(self, step: str) -> "xarray.Dataset":
        """All the arrays of a step, and its attributes."""
        if step not in self.attrs["workflow"]["steps"]:
            raise KeyError(unknown("step", step, self))
        return open_group(self.path, step)

    def __getitem__(self, name: str) -> "xarray.DataArray":
        step, _, array = str(name).partition("/")
        dataset = self.dataset(step)
        if (array or "data") not in dataset:
            raise KeyError(unknown("array", name, (f"{step}/{other}" for other in dataset)))
        return dataset[array or "data"].rename(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.attrs["workflow"]["steps"])

    def __len__(self) -> int:
        return len(self.attrs["workflow"]["steps"])

    # A mapping compares its values, which here would load whole maps.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<xrfmap.Result {self.path}: {', '.join(self)}>"


def open(path: str | os.PathLike) -> Result:
    """Open a result store.

    Raises
    ------
    InputError
        If `path` is not an xrfmap store, or its job has not finished.
    """
    return Result(path)
