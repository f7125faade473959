"""The layout of the stacks that PyMca exports: a group for each detector, with flat times."""

import math

from xrfmap.fields import CUBE, IMAGE, Coordinate, Detector
from xrfmap.formats.axes import CHANNELS_FIRST
from xrfmap.formats.description import Scaler, ScanDescription
from xrfmap.formats.layouts.channels import channels_of, with_channels
from xrfmap.formats.layouts.detectors import shared_members
from xrfmap.formats.layouts.quantities import in_seconds, scaler
from xrfmap.formats.layouts.tree import Tree, leaf
from xrfmap.readers.attributes import text


def find(tree: Tree) -> list[ScanDescription]:
    alike: dict[tuple, list[str]] = {}
    for entry in tree.entries():
        for group in tree.children(f"{entry}/instrument", r"detector_\d\d"):
            name = f"{group}/data"
            meaning, shape = text(tree.attr(name, "interpretation")), tree.shape(name) or ()
            if len(shape) == 3 and meaning and tree.shape(f"{group}/calibration"):
                axes = CHANNELS_FIRST if meaning == "image" else CUBE
                first = channels_of(tree, name, shape[axes.index("channel")]).first
                alike.setdefault((entry, axes, shape, first), []).append(group)
    return [_scan(tree, entry, groups, axes) for (entry, axes, *_), groups in alike.items()]


def _scan(tree: Tree, entry: str, groups: list[str], axes: tuple[str, ...]) -> ScanDescription:
    arrays = tuple(tree.array(f"{group}/data") for group in groups)
    pixels = tuple(arrays[0].shape[axes.index(dim)] for dim in IMAGE)
    scalers: dict[str, Scaler] = shared_members(tree, groups, 1) | shared_members(tree, groups, 2)
    for name in tree.children(f"{entry}/instrument/positioners"):
        if tree.shape(name) in (pixels, (math.prod(pixels),)):
            scalers.setdefault(leaf(name), scaler(tree, name))
    coords = {}
    for dim in IMAGE:
        name = f"{groups[0]}/map/dim{axes.index(dim)}"
        if tree.rank(name) == 1 and (values := tree.values(name)) is not None:
            coords[dim] = Coordinate(dim, values, tree.units(name))
    scan = ScanDescription(
        "PyMca",
        arrays,
        axes,
        snake=False,
        detectors=tuple(Detector(leaf(group)) for group in groups),
        scalers=in_seconds(scalers),
        coords=coords,
    )
    return with_channels(tree, scan)
