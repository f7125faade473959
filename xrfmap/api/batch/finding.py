"""Find the maps among files, folders and globs."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from xrfmap.errors import InputError
from xrfmap.formats.row_files import PLACEHOLDER as ROW
from xrfmap.settings import absolute_path
from xrfmap.sources.opening import is_spectrum_file, looks_like_input, split_location
from xrfmap.store.checkpoint import FOLDER as PROGRESS_FOLDER
from xrfmap.store.record import find_record

_WILDCARD = re.compile(r"[*?]|\[.+\]")
# A file named like this is meant as a map: if it is none, it is damaged, and its job must fail.
_MAP_SUFFIX = re.compile(r"\.(h5[0-9]*|hdf5?|nxs|nx5?|npy|rpl|bcf|spd|tiff?)", re.IGNORECASE)
_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")


@dataclass(frozen=True)
class Found:
    """A map to process.

    `path` is absolute, with its links unresolved. `named` is false if a search found it.
    """

    path: Path
    dataset: str | None
    named: bool

    @property
    def source(self) -> str:
        return f"{self.path}::{self.dataset}" if self.dataset else str(self.path)


@dataclass
class Search:
    """Collects the maps that the arguments name. `roots` are the folders they start from."""

    output: Path
    maps: list[Found] = field(default_factory=list)
    passed_over: dict[Path, str] = field(default_factory=dict)
    roots: list[Path] = field(default_factory=list)

    def add(self, argument: str) -> None:
        path, dataset = _split(argument)
        if _is_pattern(path):
            root = next(folder for folder in path.parents if not _is_pattern(folder))
            self.roots.append(root)
            matches = _matches(root, path.relative_to(root))
            for match in matches:
                # Only a pattern such as *.mca asks for spectra; * would take every text file.
                if match.suffix == path.suffix and is_spectrum_file(match):
                    self.maps.append(Found(match, dataset, named=False))
                else:
                    self._consider(match, dataset, root)
            if not matches:
                # Its job fails like that of any missing file.
                self.maps.append(Found(path, dataset, named=True))
        elif _is_plain_folder(path):
            self.roots.append(path)
            self._consider(path, dataset, path)
        else:
            self.roots.append(path.parent)
            # A shell's `*` also names the results of the last run.
            if not dataset and _is_result(path):
                self.passed_over[path] = "a result of xrfmap"
            else:
                self.maps.append(Found(path, dataset, named=True))

    def _consider(self, path: Path, dataset: str | None, root: Path) -> None:
        for entry in self._walk(path, root, frozenset()):
            if _is_result(entry):
                self.passed_over[entry] = "a result of xrfmap"
            elif _may_be_map(entry):
                self.maps.append(Found(entry, dataset, named=False))
            else:
                self.passed_over[entry] = "not a map's own file"

    def _walk(self, path: Path, root: Path, above: frozenset[Path]) -> Iterator[Path]:
        place = real(path)
        if place.is_relative_to(self.output) and not real(root).is_relative_to(self.output):
            return
        if path != root and (path.name.startswith(".") or path.name == "lost+found"):
            self.passed_over[path] = "hidden"
        elif not _is_plain_folder(path):
            yield path
        elif place not in above:
            try:
                entries = sorted(path.iterdir())
            except OSError:
                # It may hold maps, so it becomes a job, which fails with the cause.
                yield path
                return
            for entry in entries:
                yield from self._walk(entry, root, above | {place})


def is_one_map(argument: str) -> bool:
    """Whether an argument is neither a folder of maps nor a glob."""
    path, _ = _split(argument)
    return not (_is_pattern(path) or _is_plain_folder(path))


def real(path: Path) -> Path:
    """The path with its links resolved. Unlike `Path.resolve`, it accepts a loop of links."""
    return Path(os.path.realpath(path))


def _split(argument: str) -> tuple[Path, str | None]:
    """An argument's path and dataset. Links stay, since the output mirrors the names as typed."""
    _, dataset = split_location(argument)
    name = argument.removesuffix(f"::{dataset}") if dataset else argument
    if not os.path.lexists(name):
        name = name.removesuffix("::")
    path = absolute_path(name)
    if ".." in path.parts:
        # What `..` means depends on the links before it.
        last = len(path.parts) - path.parts[::-1].index("..")
        path = real(Path(*path.parts[:last])).joinpath(*path.parts[last:])
    return path, dataset


def _is_pattern(path: Path) -> bool:
    """Whether a path is a glob. A name that exists is none, whatever its characters."""
    missing = (part for part in (path, *path.parents) if not os.path.lexists(part))
    return any(_WILDCARD.search(part.name) for part in missing)


def _matches(root: Path, pattern: Path) -> list[Path]:
    rows = ROW in pattern.name
    if rows and _WILDCARD.search(pattern.name):
        raise InputError(f"{root / pattern}: beside {ROW}, only folders may have wildcards")
    names = glob.glob(str(pattern).replace(ROW, "[0-9]*"), root_dir=root, recursive=True)  # noqa: PTH207
    paths = (root / name for name in names)
    return sorted({path.with_name(pattern.name) if rows else path for path in paths})


def _is_plain_folder(path: Path) -> bool:
    if not os.path.isdir(path):  # noqa: PTH112 - never raises
        return False
    marks = (*_ZARR_METADATA, PROGRESS_FOLDER)
    return not (any(os.path.lexists(path / mark) for mark in marks) or looks_like_input(path))


def _is_result(path: Path) -> bool:
    try:
        return os.path.lexists(path / PROGRESS_FOLDER) or find_record(path) is not None
    except InputError:
        return False


def _may_be_map(path: Path) -> bool:
    if os.path.isdir(path) or ROW in path.name:  # noqa: PTH112 - never raises
        return True
    return bool(_MAP_SUFFIX.fullmatch(path.suffix)) or looks_like_input(path)
