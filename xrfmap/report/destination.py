"""Write a file outside the store whole or not at all, and without replacing one unasked."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from xrfmap.atomic import flush, replacing
from xrfmap.errors import InputError, RunError


def target_path(path: str | os.PathLike, inputs: Iterable[Path] = ()) -> Path:
    """Check an output's path and expand `~`. A path in or at one of `inputs` is refused."""
    if not os.fspath(path):
        raise InputError("the output's name is empty")
    if "\0" in os.fspath(path):
        raise InputError(f"the output's name {os.fspath(path)!r} holds a NUL character")
    if "://" in os.fspath(path):
        raise InputError(f"cannot write {path}: the output must be on a mounted file system")
    target = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib would raise on ~old.html)
    for kept in inputs:
        if Path(os.path.realpath(target)).is_relative_to(os.path.realpath(kept)):
            raise InputError(f"the output {target} would overwrite {kept}; choose another")
    return target


@contextlib.contextmanager
def new_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path, whose file becomes `path` if all goes well."""
    with new_files([path], overwrite) as (temporary,):
        yield temporary


@contextlib.contextmanager
def new_files(paths: Sequence[Path], overwrite: bool) -> Iterator[list[Path]]:
    """Yield a temporary path for each of `paths`.

    None is put in place before all are on the disk, and their names are on it too at the end.
    """
    # Resolve links, so that a link is not replaced and the rename stays in one file system.
    finals = [Path(os.path.realpath(path)) for path in paths]
    name = " and ".join(map(str, paths)) if len(paths) <= 2 else os.path.commonpath(paths) or "."
    failure: type[InputError | RunError] = InputError
    try:
        _check_free(paths, overwrite)
        new_folders = sorted({up for final in finals for up in final.parents if not up.exists()})
        with contextlib.ExitStack() as stack:
            # New folders are made last, so that a failure leaves none behind.
            temporaries = [
                stack.enter_context(replacing(final, _nearest_existing(final.parent)))
                for final in finals
            ]
            for temporary in temporaries:
                temporary.touch()
            failure = RunError  # the output can be written, so what fails now is not the user's
            yield temporaries
            # A network file system may tell of a full disk only now.
            for temporary in temporaries:
                flush(temporary)
            _check_free(paths, overwrite)
            for folder in new_folders:
                folder.mkdir(exist_ok=True)
        for folder in {path.parent for path in (*finals, *new_folders)}:
            flush(folder)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise failure(f"cannot write {name}: {cause}") from None


def _check_free(paths: Sequence[Path], overwrite: bool) -> None:
    for path in paths:
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "not a plain file"
            raise InputError(f"cannot write {path}: it is {kind}; name a file")
        if path.exists() and not overwrite:
            raise InputError(
                f"{path} exists; choose another output, or replace it with --overwrite"
            )
        if not (nearest := _nearest_existing(path.absolute().parent)).is_dir():
            raise InputError(f"cannot write {path}: {nearest} is not a folder")


def _nearest_existing(folder: Path) -> Path:
    return next(candidate for candidate in (folder, *folder.parents) if candidate.exists())
