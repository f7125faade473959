"""Open HDF5 files and follow their links, also while another program has them open."""

import contextlib
import os
from pathlib import Path
from typing import Any

import h5py

from xrfmap.readers.native.hdf5_options import open_marked_file

_MOST_LINKS = 16


def open_file(path: Path) -> h5py.File:
    """Open for reading, also while a scan is being written. Raises OSError."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        # HDF5 insists on the settings with which this process, or a live writer, opened it.
        if not any(word in str(error) for word in ("locking", "already open", "SWMR")):
            raise
        first_error = error
    for settings in ({}, {"locking": True}, {"swmr": True, "locking": False}, {"swmr": True}):
        try:
            file = h5py.File(path, "r", **settings)
        except OSError:
            continue
        if file.mode != "r":
            # What the caller has written so far may still be in HDF5's buffers only.
            file.flush()
        return file
    with contextlib.suppress(OSError, AttributeError):
        return open_marked_file(path)
    raise first_error


def reach(group: h5py.Group, name: str, held: contextlib.ExitStack, links: int = 0) -> Any:
    """Return the object at `name`, or None. It and its files stay open as long as `held`."""
    try:
        node = group[name]
    except (KeyError, OSError, RuntimeError):
        pass
    else:
        # Closing a file does not close what was reached through its external links.
        held.callback(lambda: node.id.valid and node.id.close())
        return node
    # HDF5 opens a link's file with the settings of this one, which may not do.
    above, _, last = name.rstrip("/").rpartition("/")
    if above or name.startswith("/"):
        group = reach(group, above or "/", held, links)
    if not isinstance(group, h5py.Group) or links == _MOST_LINKS:
        return None
    link = group.get(last, getlink=True)
    if isinstance(link, h5py.SoftLink):
        return reach(group, link.path, held, links + 1)
    if isinstance(link, h5py.ExternalLink):
        with contextlib.suppress(OSError):
            path = locate(link.filename, Path(group.file.filename), "HDF5_EXT_PREFIX")
            return reach(held.enter_context(open_file(path)), link.path, held, links + 1)
    return None


def locate(name: str, referrer: Path, prefix_variable: str, beside: bool = True) -> Path:
    """Look for a file that `referrer` names where HDF5 does, in its order. Raises OSError."""
    given = Path(name)
    relative = Path(given.name) if given.is_absolute() and beside else given
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", str(referrer.parent))
    places = [given] if given.is_absolute() else []
    places += [Path(prefix) / relative for prefix in prefixes.split(os.pathsep) if prefix]
    if beside:
        places += [referrer.parent / relative, relative, referrer.resolve().parent / relative]
    for place in (*places, given):
        if place.is_file():
            return place.absolute()
    raise OSError(f"its data is in the file {name}, which is missing")
