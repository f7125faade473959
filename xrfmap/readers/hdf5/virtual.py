"""Find and check the sources of virtual datasets. HDF5 would read a lost one as zeros."""

import contextlib
import itertools
import math
import operator
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np

from xrfmap.boxes import Box, extent, whole
from xrfmap.readers.base import Array
from xrfmap.readers.hdf5.files import locate, open_file, reach
from xrfmap.readers.hdf5.filters import load_filters
from xrfmap.readers.mosaic import Mosaic, Patch

_MAX_NESTING = 8


def _source_names(dataset: h5py.Dataset) -> list[tuple[str, str]]:
    properties = dataset.id.get_create_plist()
    return [
        (properties.get_virtual_filename(index), properties.get_virtual_dsetname(index))
        for index in range(properties.get_virtual_count())
    ]


@contextlib.contextmanager
def _source(own: Path, file_name: str, name: str) -> Iterator[tuple[Path, str, h5py.Dataset]]:
    # A numbered series ends at its first missing member, so only the first must exist.
    file_name, name = (text.replace("%b", "0").replace("%%", "%") for text in (file_name, name))
    path = own if file_name == "." else locate(file_name, own, "HDF5_VDS_PREFIX")
    try:
        with open_file(path) as file, contextlib.ExitStack() as held:
            if not isinstance(source := reach(file, name, held), h5py.Dataset):
                raise OSError(f"it has no dataset {name}")
            yield path, name, source
    except OSError as error:
        raise OSError(f"its data is in {path}, but {error}") from None


def sources_of(dataset: h5py.Dataset) -> Iterator[tuple[Path, str, h5py.Dataset]]:
    """Yield each source with its file and name, and so every member of a numbered series."""
    own = Path(dataset.file.filename).absolute()
    for names in sorted(set(_source_names(dataset))):
        for number in itertools.count() if "%b" in "".join(names).replace("%%", "") else (0,):
            try:
                with _source(own, *(text.replace("%b", str(number)) for text in names)) as found:
                    yield found
            except OSError:
                if not number:
                    raise
                break


def files_behind(dataset: h5py.Dataset, depth: int = 0) -> list[Path]:
    """List a dataset's files and load their filters. Raises OSError if a file is lost."""
    own = Path(dataset.file.filename).absolute()
    load_filters(dataset)
    files = [own]
    for name, _, _ in dataset.external or ():
        files.append(locate(name, own, "HDF5_EXTFILE_PREFIX", beside=False))
    if not dataset.is_virtual:
        return files
    if depth == _MAX_NESTING:
        raise OSError("it is a virtual dataset that refers to itself")
    for path, _, source in sources_of(dataset):
        try:
            files += [path, *files_behind(source, depth + 1)]
        except OSError as error:
            raise OSError(f"its data is in {path}, but {error}") from None
    return list(dict.fromkeys(files))


def shortfall(dataset: h5py.Dataset) -> str:
    """Say which part of a virtual dataset has no values behind it; empty if none is known."""
    own, properties = Path(dataset.file.filename).absolute(), dataset.id.get_create_plist()
    shapes: dict[tuple[str, str], tuple[int, ...]] = {}
    mapped = 0.0
    for index, names in enumerate(_source_names(dataset)):
        if names not in shapes:
            with _source(own, *names) as (_, _, source):
                shapes[names] = source.shape
        place, taken = properties.get_virtual_vspace(index), properties.get_virtual_srcspace(index)
        if _is_unlimited(place):
            mapped = math.inf
            continue
        mapped += place.get_select_npoints()
        if taken.get_select_type() == h5py.h5s.SEL_ALL:
            short = math.prod(shapes[names]) < place.get_select_npoints()
        else:
            last = taken.get_select_bounds()
            short = bool(last) and any(map(operator.ge, last[1], shapes[names]))
        if short:
            return f"the values that {names[0]} lacks"
    return f"{dataset.size - int(mapped):,} values" if mapped < dataset.size else ""


def _is_unlimited(space: h5py.h5s.SpaceID) -> bool:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    return any(h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab())


def refuse_if_hdf5_cannot_open(dataset: h5py.Dataset, sources: list[Path]) -> None:
    """Raise OSError unless HDF5 can open each source with the settings of the dataset's file."""
    file = dataset.file.id
    flags = file.get_intent() & h5py.h5f.ACC_SWMR_READ
    for path in sources:
        try:
            h5py.h5f.open(os.fsencode(path), flags, file.get_access_plist()).close()
        except OSError as error:
            raise OSError(f"its data is in {path}, which is open elsewhere: {error}") from None


def as_mosaic(
    dataset: h5py.Dataset, like: Array, describe: Callable[[Path, str, h5py.Dataset], Array]
) -> Mosaic | None:
    """Describe a virtual dataset as boxes of its sources side by side; None if it is not."""
    own, properties = Path(dataset.file.filename).absolute(), dataset.id.get_create_plist()
    arrays: dict[tuple[str, str], Array] = {}
    patches = []
    for index, names in enumerate(_source_names(dataset)):
        if names not in arrays:
            with _source(own, *names) as found:
                arrays[names] = describe(*found)
        source = arrays[names]
        place = _box(properties.get_virtual_vspace(index), dataset.shape)
        taken = _box(properties.get_virtual_srcspace(index), source.shape)
        if place is None or taken is None or source.dtype != like.dtype:
            return None
        if [n for n in extent(place) if n != 1] != [n for n in extent(taken) if n != 1]:
            return None
        patches.append(Patch(place, source, taken))
    return Mosaic(like, patches, dataset.fillvalue)


def _box(space: h5py.h5s.SpaceID, shape: tuple[int, ...]) -> Box | None:
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return whole(shape)
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    start, stride, count, block = map(np.array, space.get_regular_hyperslab())
    if len(start) != len(shape) or _is_unlimited(space):
        return None
    stop = start + count * block
    if ((count > 1) & (stride != block)).any() or (stop > shape).any():
        return None
    return tuple(map(slice, start.tolist(), stop.tolist()))
