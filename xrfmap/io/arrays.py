"""Arrays that the caller holds: numpy, dask or xarray."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np

from xrfmap.errors import InputError
from xrfmap.fields import CUBE, IMAGE, STACK, Coordinate, Field
from xrfmap.grid import Shape, Window
from xrfmap.io.options import ReadOptions
from xrfmap.io.source import Source

_DIGEST_BYTES_AT_ONCE = 16_000_000


class ArraySource(Source):
    """A map in memory. It is never pickled whole: each task is sent the `part` that it reads.

    Parameters
    ----------
    array
        The pixels from `origin` on, with the field's dims.
    nan_is_gap
        Whether a pixel that is NaN throughout counts as not measured, as in a step's output.
    """

    def __init__(
        self, array: Any, field: Field, origin: Shape = (0, 0), nan_is_gap: bool = False
    ) -> None:
        self.array = array
        self.field = field
        self.origin = origin
        self.nan_is_gap = nan_is_gap
        sizes = dict(zip(field.dims, getattr(array, "chunksize", ()), strict=False))
        self.chunks = (sizes["y"], sizes["x"]) if sizes else (1, field.map_shape[1])

    def part(self, window: Window) -> Any:
        return self.array[self.field.index(window.shifted(-self.origin[0], -self.origin[1]))]

    def holding(self, part: np.ndarray | None, origin: Shape = (0, 0)) -> "ArraySource":
        """The same map with only `part` of it at hand."""
        return ArraySource(part, self.field, origin, self.nan_is_gap)

    def read(self, window: Window, out: np.ndarray) -> np.ndarray | None:
        out[0] = np.asarray(self.part(window))
        return not_all_nan(out[0], self.field) if self.nan_is_gap else None


def not_all_nan(values: np.ndarray, field: Field) -> np.ndarray | None:
    """Which pixels hold any number at all; None for a dtype that has no NaN."""
    if values.dtype.kind != "f":
        return None
    depth = tuple(axis for axis, dim in enumerate(field.dims) if dim not in IMAGE)
    return ~np.isnan(values).all(axis=depth)


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def open_array(array: Any, options: ReadOptions | None = None) -> ArraySource:
    """Describe a numpy or dask array, or an xarray.DataArray with its names and coordinates."""
    options = options or ReadOptions()
    for key, value in options:
        if key != "axes" and value != ReadOptions.model_fields[key].default:
            raise InputError(f"{key} applies to files; index or reshape an array before the call")
    axes, coords = options.axes, {}
    if hasattr(array, "dims") and hasattr(array, "coords"):
        if axes is None and set(array.dims) <= {*CUBE, *STACK}:
            axes = tuple(array.dims)
            coords = {
                str(name): Coordinate(c.dims[0], np.asarray(c), str(c.attrs.get("units", "")))
                for name, c in array.coords.items()
                if c.ndim == 1
            }
        array = array.data
    if isinstance(array, np.ma.MaskedArray):
        raise InputError("a masked array is not read as one; pass its data, and `mask` beside it")
    if not isinstance(array, np.ndarray) and not hasattr(array, "dask"):
        kind = f"{type(array).__module__}.{type(array).__name__}"
        raise InputError(f"cannot read a {kind}; pass a numpy or dask array, or the file's path")
    array, dims = _in_standard_order(array, axes)
    field = Field(dims, tuple(array.shape), _delivered_dtype(array), coords)
    if dims == STACK and "component" not in coords:
        names = np.arange(array.shape[0]).astype(str)
        field = replace(field, coords={**coords, "component": Coordinate("component", names)})
    source = ArraySource(array, field)
    source.identity = {"array": _digest(array), "shape": field.shape, "dtype": field.dtype.name}
    return source


def _in_standard_order(array: Any, axes: tuple[str, ...] | None) -> tuple[Any, tuple[str, ...]]:
    if array.ndim not in (2, 3):
        raise InputError(
            f"the array has shape {array.shape}; a map has 2 dimensions (y, x) or 3 (y, x, channel)"
        )
    if any(size != size for size in array.shape):
        raise InputError("the dask array's shape is unknown; call its compute_chunk_sizes() first")
    if 0 in array.shape:
        raise InputError(f"the map is empty: the array has shape {array.shape}")
    axes = axes or CUBE[: array.ndim]
    for dims in (IMAGE, CUBE, STACK):
        if sorted(dims) == sorted(axes) and len(dims) == array.ndim:
            return array.transpose([axes.index(dim) for dim in dims]), dims
    raise InputError(
        f"axes {list(axes)} do not describe an array of shape {array.shape}: "
        "name y, x and, for a third dimension, channel or component"
    )


def _delivered_dtype(array: Any) -> np.dtype:
    dtype = np.dtype(array.dtype)
    if dtype.kind not in "biuf":
        raise InputError(f"the array holds {dtype}; a map holds integers or floats")
    return np.dtype(np.float64) if dtype.itemsize > 8 else dtype.newbyteorder("=")


def _digest(array: Any) -> str:
    if not isinstance(array, np.ndarray):
        # Dask names an array after its inputs and the operations on them.
        return str(array.name)
    digest = hashlib.sha256()
    flags: Any = ["external_loop", "buffered"]
    step = _DIGEST_BYTES_AT_ONCE // array.itemsize
    for values in np.nditer(array, flags, order="C", buffersize=step):
        digest.update(np.ascontiguousarray(values).view(np.uint8).data)
    return digest.hexdigest()
