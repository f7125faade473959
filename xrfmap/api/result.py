"""Open a finished result store, to read, plot, report or export it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xrfmap.errors import InputError, XrfmapError, unknown
from xrfmap.settings import absolute_path
from xrfmap.store.damage import damage
from xrfmap.store.reading import DamagedRecord, finished_record, open_group, read_record
from xrfmap.store.record import METADATA
from xrfmap.store.storage import storage_at

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure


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
        self.path = absolute_path(path)
        self.attrs: dict[str, Any] = read_record(self.path)

    def dataset(self, step: str) -> "xarray.Dataset":
        """Return all the arrays of a step, with its attributes.

        Parameters
        ----------
        step
            The step's name.

        Returns
        -------
        xarray.Dataset
        """
        if step not in self.attrs["workflow"]["steps"]:
            raise KeyError(unknown("step", step, self))
        return open_group(self.path, step)

    def plot(
        self, name: str | None = None, components: Sequence[str] | str | None = None
    ) -> "Figure":
        """Draw a step with pyplot. A large map is averaged down first.

        Parameters
        ----------
        name
            A step, or an array of one, such as ``"elements/chi2"``; ``"elements/sum_spectrum"``
            shows a fit. By default the element maps.
        components
            The components to draw; all by default. ``"Fe"`` names ``"Fe_K"`` if no other fits.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from xrfmap.report.plot import plot

        return plot(self.path, name, components)

    def report(
        self, path: str | os.PathLike, *, rgb: Sequence[str] | None = None, overwrite: bool = False
    ) -> Path:
        """Write one self-contained HTML file that shows every step, and return its path.

        Parameters
        ----------
        path
            The file.
        rgb
            The components to show as red, green and blue. By default, three that differ most.
        overwrite
            Replace a file at `path`.
        """
        from xrfmap.report.page import write_report

        return write_report(self.path, path, rgb, overwrite)

    def export(
        self,
        path: str | os.PathLike,
        format: str | None = None,
        *,
        steps: Iterable[str] | str | None = None,
        overwrite: bool = False,
    ) -> list[Path]:
        """Write the result for other programs, and return the paths of the files.

        Parameters
        ----------
        path
            A folder for "tiff" and "csv", or a file for "nexus" and for a single table or image.
        format
            "tiff", "csv" or "nexus". By default, what the suffix of `path` says.
        steps
            The steps to write; all by default.
        overwrite
            Replace files of the same names. Other files in the folder are left alone.
        """
        from xrfmap.report.exports import export

        return export(self.path, path, format, steps, overwrite)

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
        from xrfmap.report.contents import as_text

        try:
            return as_text(self.path)
        except XrfmapError as error:
            return f"<xrfmap.Result: {error}>"

    def _repr_html_(self) -> str | None:
        from xrfmap.report.contents import as_html

        try:
            return as_html(self.path)
        except XrfmapError:
            # A notebook then shows the repr, which has the cause.
            return None


def open(path: str | os.PathLike) -> Result:
    """Open a result store.

    Parameters
    ----------
    path
        The zarr store that a job wrote.

    Returns
    -------
    Result

    Raises
    ------
    InputError
        If `path` is not an xrfmap store, or its job has not finished.

    Examples
    --------
    >>> result = xrfmap.open("scan.zarr")
    >>> result["elements"].sel(component="Fe_K").plot()
    >>> result.report("scan.html", rgb=["Fe", "Ca", "K"])
    """
    return Result(path)


def verify(path: str | os.PathLike) -> list[str]:
    """Read every chunk of a finished result and check it, as after a copy.

    Parameters
    ----------
    path
        The store.

    Returns
    -------
    list of str
        A sentence for each object that is missing or damaged. It is empty if all are intact.

    Raises
    ------
    InputError
        There is no result at `path`, or it is unfinished or cannot be read.

    Examples
    --------
    >>> xrfmap.verify("scan.zarr")
    []
    """
    store = absolute_path(path)
    try:
        return list(damage(storage_at(store), finished_record(store)))
    except DamagedRecord:
        return [f"{METADATA} is missing or damaged"]
    except OSError as error:
        raise InputError(f"cannot read {error.filename or store}: {error.strerror}") from None
