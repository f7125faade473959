"""Taking hold of an output path without harming what is there."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from xrfmap.errors import InputError
from xrfmap.store.checkpoint import FOLDER, Checkpoint, write_atomically
from xrfmap.store.record import RECORD_KEY, check_format, find_record

_LOCK = "lock"
_PYRAMID = "integer pyramid"
_WHAT_DIFFERS = {
    "source": "another input, or the input has changed since or is read with other options",
    "mask": "another mask",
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
    # A run that was killed in its first instant leaves only its bookkeeping.
    if path.exists() and not (path.is_dir() and all(p.name == FOLDER for p in path.iterdir())):
        raise InputError(
            f"{path} exists and is not an xrfmap result, so it is never replaced; "
            "choose another output"
        )


def _ops_in(path: Path, record: dict[str, Any]) -> set[str]:
    ops = {step["op"] for step in record["workflow"]["steps"].values()}
    levels = (json.loads(level.read_bytes()) for level in path.glob("*/1/data/zarr.json"))
    return ops | {_PYRAMID for level in levels if "int" in level["data_type"]}


def _check_same_job(path: Path, found: dict[str, Any], record: dict[str, Any]) -> None:
    check_format(path, found)
    changes = _CHANGED_SINCE.get(found["version"], {}) if found["complete"] else {}
    if changed := [why for op, why in changes.items() if op in _ops_in(path, found)]:
        raise InputError(
            f"{path} was made by xrfmap {found['version']}, and this release would give other "
            f"values: {'; '.join(changed)}. See CHANGELOG.md. The store still opens; choose "
            "another output or replace it with --overwrite"
        )
    for key, cause in _WHAT_DIFFERS.items():
        if found.get(key) != record[key]:
            raise InputError(
                f"{path} was made from {cause}; choose another output, or replace it "
                "with --overwrite"
            )
    if not found["complete"] and found["version"] != record["version"]:
        raise InputError(
            f"{path} was begun by xrfmap {found['version']}; finish it with that release, "
            "or start again with --overwrite"
        )


@contextlib.contextmanager
def locked(path: Path, record: dict[str, Any], overwrite: bool) -> Iterator[Checkpoint | None]:
    """Hold the store against other writers. Yields None if this job is already done there.

    The lock dies with its process, so a killed run never blocks the next one.
    """
    if check_output(path, record, overwrite):
        yield None
        return
    existed = path.exists()
    lock = filelock.FileLock(path / FOLDER / _LOCK, timeout=0, thread_local=False, mode=0o666)
    try:
        (path / FOLDER).mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"{path} is being written by another job") from None
    except (OSError, NotImplementedError) as error:
        if not existed:
            shutil.rmtree(path, ignore_errors=True)
        raise InputError(f"cannot write {path}: {error}") from None
    checkpoint = None
    try:
        # Another job may have come and gone between the first look and the lock.
        if not check_output(path, record, overwrite):
            checkpoint = _begin(path, record, overwrite)
        yield checkpoint
    finally:
        finished = (find_record(path) or {}).get("complete")
        never_laid_out = not finished and not (checkpoint and checkpoint.block_shapes())
        if checkpoint:
            checkpoint.end()
        if finished:
            _empty(path / FOLDER, keep={_LOCK})
        lock.release()
        if finished or (never_laid_out and not existed):
            shutil.rmtree(path / FOLDER if finished else path, ignore_errors=True)


def _begin(path: Path, record: dict[str, Any], overwrite: bool) -> Checkpoint:
    try:
        checkpoint = Checkpoint.begin(path)
        if overwrite or checkpoint.block_shapes() is None:
            # In this order, a kill at any point leaves an unfinished store that starts afresh.
            (path / FOLDER / "blocks.json").unlink(missing_ok=True)
            write_root(path, record)
            _empty(path, keep={FOLDER, "zarr.json"})
            _empty(path / FOLDER, keep={_LOCK, "run"})
        else:
            for half_written in path.rglob("*.partial"):
                if half_written.is_file():
                    half_written.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return checkpoint


def write_root(path: Path, record: dict[str, Any], **metadata: Any) -> None:
    """Replace the root's metadata in one step."""
    root = {"zarr_format": 3, "node_type": "group", "attributes": {RECORD_KEY: record}, **metadata}
    staged = path / FOLDER / "root.json"
    write_atomically(staged, json.dumps(root, allow_nan=False).encode())
    staged.replace(path / "zarr.json")


def _empty(folder: Path, keep: set[str]) -> None:
    for entry in folder.iterdir():
        if entry.name in keep:
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
