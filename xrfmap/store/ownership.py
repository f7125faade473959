"""Check and lock an output path before a job writes to it."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xrfmap.atomic import PARTIAL_SUFFIX
from xrfmap.errors import InputError
from xrfmap.readers.same_input import other_input
from xrfmap.store.checkpoint import BLOCKS, FOLDER, RUN, Checkpoint
from xrfmap.store.lock import OWNER, Lock
from xrfmap.store.record import (
    METADATA,
    check_format,
    find_record,
    read_metadata,
    write_record,
)
from xrfmap.store.storage import Storage, names_in, storage_at

_PYRAMID = "integer pyramid"
_WHAT_DIFFERS = {
    "workflow": "another workflow",
    "resolved": "another model, basis or function",
}
# By release, the ops whose results have changed since.
_CHANGED_SINCE = {
    "0.1.0": {
        "fit": "`fit` now corrects for exposure, drift and diffraction, takes the scan's beam "
        "energy, and gives verdicts",
        "quantify": "`quantify` now brings sample and standard to one exposure",
        "normalize": "`normalize` never applies a scaler twice, and reads some times otherwise",
        _PYRAMID: "a pyramid of integers now keeps its mean",
    }
}


def check_output(path: Path, record: dict[str, Any], overwrite: bool) -> bool:
    """Refuse a path that this job may not write. Returns whether the job is already done there."""
    try:
        found = find_record(path)
        if found is None:
            _check_free(path)
        elif not overwrite:
            _check_same_job(path, found, record)
            if found["complete"]:
                return True
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    if not nearest.is_dir():
        raise InputError(f"cannot write {path}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: no permission to write in {nearest}")
    return False


def _check_free(path: Path) -> None:
    if path.is_file() or not all(map(_is_left_by_a_killed_job, storage_at(path).list())):
        raise InputError(
            f"{path} exists and is not an xrfmap result, so it is never replaced; "
            "choose another output"
        )


def _is_left_by_a_killed_job(key: str) -> bool:
    """Return whether a job may have written this key before its record."""
    return key.startswith(f"{FOLDER}/") or bool(re.fullmatch(rf"\.\w{{32}}\{PARTIAL_SUFFIX}", key))


def _ops_in(path: Path, record: dict[str, Any]) -> set[str]:
    ops = {step["op"] for step in record["workflow"]["steps"].values()}
    storage = storage_at(path)
    keys = (key for key in storage.list() if key.endswith(f"/1/data/{METADATA}"))
    levels = (read_metadata(storage, key.rpartition("/")[0]) for key in keys)
    return ops | {_PYRAMID for level in levels if "int" in level["data_type"]}


def _check_same_job(path: Path, found: dict[str, Any], record: dict[str, Any]) -> None:
    check_format(path, found)
    changes = _CHANGED_SINCE.get(found["version"], {}) if found["complete"] else {}
    ops = _ops_in(path, found) if changes else set()
    if changed := [why for op, why in changes.items() if op in ops]:
        raise InputError(
            f"{path} was made by xrfmap {found['version']}, and this release would give other "
            f"values: {'; '.join(changed)}. See CHANGELOG.md. The store still opens; choose "
            "another output or replace it with --overwrite"
        )
    others = (cause for key, cause in _WHAT_DIFFERS.items() if found.get(key) != record[key])
    if cause := other_input(found, record, path / METADATA) or next(others, None):
        raise InputError(
            f"{path} was made from {cause}; choose another output, or replace it with --overwrite"
        )
    if not found["complete"] and found["version"] != record["version"]:
        raise InputError(
            f"{path} was begun by xrfmap {found['version']}; finish it with that release, "
            "or start again with --overwrite"
        )


@contextlib.contextmanager
def locked(path: Path, record: dict[str, Any], overwrite: bool) -> Iterator[Checkpoint | None]:
    """Hold the store against other writers, and yield its checkpoint; None if the job is done."""
    if check_output(path, record, overwrite):
        yield None
        return
    storage, is_new, checkpoint = storage_at(path), not path.exists(), None
    lock = Lock(storage)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock.held())
        except OSError as error:
            with contextlib.suppress(OSError):
                if is_new and storage.get(OWNER) is None:
                    storage.delete("")
            raise InputError(f"cannot write {path}: {error.strerror or error}") from None
        try:
            # Another job may have come and gone between the first look and the lock.
            if not check_output(path, record, overwrite):
                checkpoint = _begin(storage, record, overwrite)
            yield checkpoint
        finally:
            with contextlib.suppress(OSError):
                if lock.is_ours():
                    _tidy(storage, path, is_new)


def _begin(storage: Storage, record: dict[str, Any], overwrite: bool) -> Checkpoint:
    try:
        checkpoint = Checkpoint.begin(storage)
        if overwrite or checkpoint.block_shapes() is None:
            # In this order, a kill at any point leaves an unfinished store that starts afresh.
            storage.delete(BLOCKS)
            write_record(storage, record)
            for name in names_in(storage) - {FOLDER, METADATA}:
                storage.delete(name)
            _delete_checkpoint(storage, keep=RUN)
        else:
            for key in [key for key in storage.list() if key.endswith(PARTIAL_SUFFIX)]:
                storage.delete(key)
    except OSError as error:
        raise InputError(f"cannot write {storage}: {error.strerror}") from None
    return checkpoint


def _tidy(storage: Storage, path: Path, is_new: bool) -> None:
    """End the run. Delete a finished store's checkpoint, and a new store that has no arrays yet."""
    storage.delete(RUN)
    if (find_record(path) or {}).get("complete"):
        _delete_checkpoint(storage)
    elif is_new and storage.get(BLOCKS) is None:
        storage.delete("")


def _delete_checkpoint(storage: Storage, keep: str = "") -> None:
    for name in names_in(storage, FOLDER):
        if not (key := f"{FOLDER}/{name}").startswith(OWNER) and key != keep:
            storage.delete(key)
