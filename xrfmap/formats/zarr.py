"""Read zarr stores: plain arrays, xarray's datasets, OME-Zarr images and xrfmap's own results."""

import dataclasses
import functools
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from xrfmap.boxes import whole
from xrfmap.errors import InputError, unknown
from xrfmap.fields import CUBE, IMAGE, STACK, Coordinate
from xrfmap.formats.axes import guess_axes
from xrfmap.formats.description import Scaler, ScanDescription, undecided
from xrfmap.formats.energies import calibration_from_axis
from xrfmap.formats.options import ReadOptions
from xrfmap.readers import limits
from xrfmap.readers.base import Array, DamagedChunks
from xrfmap.readers.packing import unpacked
from xrfmap.readers.views import Picked
from xrfmap.store.reading import read_record
from xrfmap.store.record import find_record

NAME = "zarr"
_MARKS = ("zarr.json", ".zarray", ".zgroup")
_MAX_DEPTH = 8


def recognises(path: Path, start: bytes) -> bool:
    return not start and any((path / mark).is_file() for mark in _MARKS)


def find_scan(path: Path, options: ReadOptions, is_row: bool) -> ScanDescription:
    name = posixpath.normpath("/" + (options.dataset or "").lstrip("/"))
    result = next(
        (folder for folder in (path, *path.resolve().parents[:3]) if _is_result(folder)), None
    )
    if result:
        read_record(result)
    try:
        name = _chosen(path, name, options)
        scan = _scan(path, name, options, is_row)
        if result:
            scan = _as_result(scan, path, name)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, DamagedChunks) as error:
        raise InputError(f"{path} is a damaged or unsupported zarr store: {error}") from None
    return dataclasses.replace(scan, lookup=functools.partial(_array, path))


def _as_result(scan: ScanDescription, root: Path, name: str) -> ScanDescription:
    """Add to a scan the attributes and the other maps that an xrfmap result stores with it."""
    attrs = dict(_node(root, name).attrs)
    # The store writes this one anew from the coordinates.
    attrs.pop("coordinates", None)
    folder = root / name.lstrip("/")
    return dataclasses.replace(
        scan,
        layout="xrfmap result",
        nan_is_gap=scan.arrays[0].dtype.kind == "f",
        attrs=attrs,
        beside=functools.partial(_other_maps, folder.parent) if folder.name == "data" else dict,
    )


def _other_maps(step: Path) -> dict[str, ScanDescription]:
    """The arrays of a step that lie on the same pixels as its `data`."""

    def pixels(name: str) -> list[int] | None:
        node = _node(step, name)
        dims = tuple(getattr(node.metadata, "dimension_names", None) or ())
        is_map = dims in (IMAGE, STACK, CUBE)
        return [node.shape[dims.index(dim)] for dim in IMAGE] if is_map else None

    own = pixels("/data")
    return {
        name.lstrip("/"): find_scan(step, ReadOptions(dataset=name), False)
        for name in _members(step, "/")
        if name != "/data" and own and pixels(name) == own
    }


def _is_result(folder: Path) -> bool:
    return recognises(folder, b"") and find_record(folder) is not None


def _node(root: Path, name: str) -> Any:
    from xrfmap.readers.zarr import open_node

    if not recognises(root / name.lstrip("/"), b""):
        raise InputError(f"{root}: {unknown('dataset', name, _images(root, '/'))}")
    return open_node(root, name)


def _array(root: Path, name: str) -> Array:
    from xrfmap.readers.zarr import ZarrArray, packing_of

    name = posixpath.normpath("/" + name.lstrip("/"))
    if not hasattr(node := _node(root, name), "shape"):
        raise InputError(f"{root}::{name} is a group, not an array")
    return unpacked(ZarrArray(root, name, node), packing_of(node))


def _members(root: Path, group: str) -> Iterator[str]:
    for folder in sorted((root / group.lstrip("/")).iterdir()):
        if recognises(folder, b""):
            yield posixpath.join(group, folder.name)


def _multiscale(node: Any) -> dict[str, Any] | None:
    attributes = dict(node.attrs)
    return next(iter(attributes.get("ome", attributes).get("multiscales") or ()), None)


def _images(root: Path, name: str) -> dict[str, str]:
    """The possible maps under `name`, as {the path that people use: the path of its array}."""
    node = _node(root, name)
    if hasattr(node, "shape"):
        return {name: name} if node.ndim > 1 and node.dtype.kind in "biuf" else {}
    if multiscale := _multiscale(node):
        return {name: posixpath.normpath(posixpath.join(name, multiscale["datasets"][0]["path"]))}
    data = posixpath.join(name, "data")
    if name != "/" and _is_result(root) and recognises(root / data.lstrip("/"), b""):
        return {name: data} if _images(root, data) else {}
    members = _members(root, name) if name.count("/") < _MAX_DEPTH else ()
    return {key: path for member in members for key, path in _images(root, member).items()}


def _chosen(root: Path, name: str, options: ReadOptions) -> str:
    """The path of the one array under `name` that is the map."""
    if hasattr(_node(root, name), "shape"):
        return name
    images = _images(root, name)
    shapes = {key: _node(root, path).shape for key, path in images.items()}
    if not shapes:
        raise InputError(f"{root} holds no map under {name}")
    # Images beside a plain array of spectra are its scalers; in a result, they are its equals.
    cubes = [key for key, shape in shapes.items() if len(shape) > 2]
    if len(cubes) == 1 and images[cubes[0]] == cubes[0] and not _is_result(root):
        return cubes[0]
    if len(shapes) > 1:
        raise undecided(root, "holds several datasets that could be the map", shapes)
    return next(iter(images.values()))


def _scan(root: Path, name: str, options: ReadOptions, is_row: bool) -> ScanDescription:
    node, array = _node(root, name), _array(root, name)
    limits.refuse_beyond(
        limits.MAX_PIXELS, max(array.shape, default=0), "values along one axis", array.label
    )
    group = posixpath.dirname(name)
    dims = list(
        getattr(node.metadata, "dimension_names", None) or node.attrs.get("_ARRAY_DIMENSIONS") or ()
    )
    multiscale = _multiscale(_node(root, group)) if name != "/" else None
    levels = {
        posixpath.join(group, level["path"]): level
        for level in (multiscale or {}).get("datasets", ())
    }
    beside = {} if name == "/" else {posixpath.basename(m): m for m in _members(root, group)}
    beside = {key: path for key, path in beside.items() if hasattr(_node(root, path), "shape")}
    if multiscale and name in levels and not {*dims} & {*beside} and not _is_result(root):
        return _ome_scan(array, _node(root, group), multiscale, levels[name], options)
    layout = f"zarr v{node.metadata.zarr_format}"
    scan = ScanDescription(layout, (array,), *guess_axes(array.shape, options.shape, is_row, dims))
    axes = options.axes or scan.axes
    if axes is None or len(axes) != len(array.shape):
        return scan
    coords = {}
    for dim, axis in zip(dims, axes, strict=False):
        if axis in (*IMAGE, "component") and (found := _labels(root, beside.get(dim))):
            values = found[0].tolist()
            if axis == "component" or found[0].dtype.kind in "iuf":
                coords[axis] = Coordinate(
                    axis, np.array(values, str if axis == "component" else None), found[1]
                )
    energy = _labels(root, beside.get("energy"))
    pixels = tuple(
        size for axis, size in zip(axes, array.shape, strict=True) if axis in (*IMAGE, "point")
    )
    return dataclasses.replace(
        scan,
        coords=coords,
        calibration=calibration_from_axis(*energy) if energy else None,
        origins={"calibration": beside.get("energy", "")},
        scalers={
            key: Scaler((plane := _array(root, path),), path, units=plane.units)
            for key, path in beside.items()
            if path != name and _node(root, path).shape == pixels
        },
    )


def _labels(root: Path, name: str | None) -> tuple[np.ndarray, str] | None:
    """The values and units of a coordinate."""
    if name is None or len((array := _array(root, name)).shape) != 1:
        return None
    size = max(*array.shape, *(array.chunks or ())) * array.dtype.itemsize
    if size > limits.MAX_METADATA_BYTES:
        return None
    array.check()
    return array.take(whole(array.shape)), str(_node(root, name).attrs.get("units", ""))


def _ome_scan(
    array: Array,
    group: Any,
    multiscale: dict[str, Any],
    level: dict[str, Any],
    options: ReadOptions,
) -> ScanDescription:
    described = multiscale.get("axes") or list("tczyx"[-len(array.shape) :])
    described = [axis if isinstance(axis, dict) else {"name": axis} for axis in described]
    scale, shift = np.ones(len(described)), np.zeros(len(described))
    for each in (level, multiscale):
        for transform in each.get("coordinateTransformations") or ():
            factor = np.array(transform.get("scale", 1.0))
            scale, shift = scale * factor, shift * factor + transform.get("translation", 0.0)
    coords = {}
    roles = [
        axis["name"].lower() if axis["name"].lower() in IMAGE else "component" for axis in described
    ]
    if not set(IMAGE) <= set(roles):
        roles = ["component"] * (len(roles) - 2) + list(IMAGE)
    for index, role in enumerate(roles):
        if (
            role in IMAGE
            and array.shape[index] <= limits.MAX_SIDE
            and (described[index].get("unit") or scale[index] != 1)
        ):
            values = shift[index] + scale[index] * np.arange(array.shape[index])
            coords[role] = Coordinate(role, values, described[index].get("unit", ""))
    attributes = dict(group.attrs)
    channels = (attributes.get("ome", attributes).get("omero") or {}).get("channels", ())
    if len(labels := {channel.get("label") for channel in channels} - {None}) == len(channels):
        labels = [str(channel["label"]) for channel in channels]  # type: ignore[assignment]
        coords["component"] = Coordinate("component", np.array(labels, dtype=str))
    for index in reversed(range(len(roles))):
        spare = len(roles) > len(options.axes or IMAGE)
        if roles[index] == "component" and array.shape[index] == 1 and spare:
            array = Picked(array, index, 0)
            del roles[index]
    if len(roles) > 3:
        doubt = "a map has at most one axis besides y and x, and this image has several"
        return ScanDescription("OME-Zarr", (array,), None, doubt, coords=coords)
    return ScanDescription("OME-Zarr", (array,), tuple(roles), coords=coords)
