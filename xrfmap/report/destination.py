"""Writing files so that they appear whole or not at all, and replace nothing unasked."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from xrfmap.errors import InputError, RunError


def target_path(path: str | os.PathLike, inputs: Iterable[Path] = ()) -> Path:
    """Where the user wants the output. `inputs` are never written, even when that is asked for."""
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
    """Yield a temporary path for each of `paths`. None is put in place before all are written."""
    # Following links keeps them, and keeps the renaming within one file system.
    finals = [Path(os.path.realpath(path)) for path in paths]
    name = paths[0] if len(paths) == 1 else os.path.commonpath(paths) or "."
    try:
        _check_free(paths, overwrite)
        shared = Path(os.path.commonpath([final.parent for final in finals]))
        scratch = Path(tempfile.mkdtemp(".partial", ".xrfmap-", _nearest_existing(shared)))
    except OSError as error:
        raise InputError(f"cannot write {name}: {error.strerror}") from None
    try:
        temporaries = [scratch / f"{index}{path.suffix[:8]}" for index, path in enumerate(paths)]
        yield temporaries
        _check_free(paths, overwrite)
        for temporary, final in zip(temporaries, finals, strict=True):
            final.parent.mkdir(parents=True, exist_ok=True)
            temporary.replace(final)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise RunError(f"cannot write {name}: {cause}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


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
