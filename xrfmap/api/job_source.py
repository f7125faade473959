"""Turn what a caller passes as the source of a job into a path or a map that the engine opens."""

from collections.abc import Mapping
from typing import Any

from xrfmap.sources.arrays import is_array


class OpenedSource:
    """The base of `Scan`: a source, and the keys of `input` that it was opened with."""

    _source: Any
    _keys: Mapping[str, Any]


def job_source(source: Any, keys: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the source and the keys of `input`, with a `Scan` replaced by what it opened."""
    given = {key: value for key, value in keys.items() if value is not None}
    if isinstance(source, OpenedSource):
        return source._source, {**source._keys, **given}
    return source, given


def is_spectrum(source: Any) -> bool:
    """Whether a source is an array that holds one spectrum."""
    return is_array(source) and len(source.shape) == 1


def as_map(spectrum: Any) -> Any:
    """A spectrum as a map of one pixel. A DataArray keeps its energies."""
    if not hasattr(spectrum, "expand_dims"):
        return spectrum[None, None]
    bare = spectrum.drop_vars(["y", "x"], errors="ignore")
    return bare.swap_dims({bare.dims[0]: "channel"}).expand_dims(["y", "x"])
