"""Apply the option `skip_points`: leave out the leading frames of a list that are no pixels."""

import dataclasses
import functools
import math
from collections.abc import Callable

from xrfmap.errors import InputError
from xrfmap.formats.axes import DETECTOR_POINTS
from xrfmap.formats.description import Scaler, ScanDescription
from xrfmap.formats.options import ReadOptions
from xrfmap.readers.base import Array
from xrfmap.readers.views import WithoutFirst


def points_axis(axes: tuple[str, ...], shape: tuple[int, ...], count: int, label: str) -> int:
    """The axis that loses its first `count` frames. Raises InputError if there is none."""
    if "point" not in axes or len(axes) != len(shape):
        raise InputError(
            f"`skip_points` applies to a list of points, and {label}, of the shape {shape}, is not "
            "read as one; set `shape` or `axes` if it is, or else use `region`"
        )
    if (frames := shape[axes.index("point")]) <= count:
        raise InputError(f"`skip_points` is {count:,}, but {label} has only {frames:,} points")
    return axes.index("point")


def without_leading_points(scan: ScanDescription, options: ReadOptions) -> ScanDescription:
    """Return the scan from the frame `options.skip_points` on, with its scalers and positions."""
    if not (count := options.skip_points or 0):
        return scan
    stored = scan.arrays[0].shape
    if (
        scan.axes is None
        and len(stored) == 3
        and stored[0] - count == math.prod(options.shape or ())
    ):
        scan = dataclasses.replace(scan, axes=DETECTOR_POINTS, doubt="")
    at = points_axis(options.axes or scan.axes or (), stored, count, scan.arrays[0].label)
    pixels = stored[at] - count

    def skipped(scaler: Scaler) -> Scaler:
        axis = int(scaler.detector_axis == 0)
        arrays = tuple(_skipped(array, axis, count, pixels) for array in scaler.arrays)
        return dataclasses.replace(scaler, arrays=arrays)

    slow, fast = (each and skipped(each) for each in scan.positions)
    apart = scan.per_detector
    return dataclasses.replace(
        scan,
        arrays=tuple(WithoutFirst(array, count, at) for array in scan.arrays),
        scalers={name: skipped(each) for name, each in scan.scalers.items()},
        positions=(slow, fast),
        per_detector=apart and without_leading_points(apart, ReadOptions(skip_points=count)),
        lookup=scan.lookup and functools.partial(_lookup, scan.lookup, count, pixels),
    )


def _skipped(array: Array, axis: int, count: int, pixels: int) -> Array:
    # With one value for each pixel, it was not recorded during the frames before them.
    if len(array.shape) <= axis or pixels in (array.shape[axis], math.prod(array.shape)):
        return array
    return WithoutFirst(array, count, axis)


def _lookup(lookup: Callable[[str], Array], count: int, pixels: int, name: str) -> Array:
    array = lookup(name)
    return _skipped(array, int(array.shape[1:] == (pixels + count,)), count, pixels)
