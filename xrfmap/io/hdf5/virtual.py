"""The files behind a dataset that is stored elsewhere. HDF5 reads a missing one as zeros."""

import os
from pathlib import Path

import h5py

from xrfmap.io.hdf5.files import open_file
from xrfmap.io.hdf5.filters import load_filters

_MAX_NESTING = 8


def files_behind(dataset: h5py.Dataset, depth: int = 0) -> list[Path]:
    """The files that hold its values, with their filters loaded. OSError if one is lost."""
    own = Path(dataset.file.filename).absolute()
    load_filters(dataset)
    files = [own]
    for name, _, _ in dataset.external or ():
        files.append(_found(name, own, "HDF5_EXTFILE_PREFIX", beside=False))
    if not dataset.is_virtual:
        return files
    if depth == _MAX_NESTING:
        raise OSError("it is a virtual dataset that refers to itself")
    properties = dataset.id.get_create_plist()
    sources = {
        (properties.get_virtual_filename(index), properties.get_virtual_dsetname(index))
        for index in range(properties.get_virtual_count())
    }
    for file_name, name in sorted(sources):
        # A numbered series ends at its first missing member, so only the first must exist.
        file_name, name = (text.replace("%b", "0").replace("%%", "%") for text in (file_name, name))
        path = own if file_name == "." else _found(file_name, own, "HDF5_VDS_PREFIX", beside=True)
        try:
            with open_file(path) as file:
                if not isinstance(source := file.get(name), h5py.Dataset):
                    raise OSError(f"it has no dataset {name}")
                files += files_behind(source, depth + 1)
        except OSError as error:
            raise OSError(f"its data is in {path}, but {error}") from None
    return list(dict.fromkeys(files))


def _found(name: str, own: Path, prefix_variable: str, beside: bool) -> Path:
    """Look where HDF5 does, in its order."""
    given = Path(name)
    relative = Path(given.name) if given.is_absolute() and beside else given
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", str(own.parent))
    places = [given] if given.is_absolute() else []
    places += [Path(prefix) / relative for prefix in prefixes.split(os.pathsep) if prefix]
    places += (
        [own.parent / relative, relative, own.resolve().parent / relative] if beside else [given]
    )
    for place in places:
        if place.is_file():
            return place.absolute()
    raise OSError(f"its data is in the file {name}, which is missing")
