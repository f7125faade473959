"""Fingerprint files by path, size and time, to notice a change without reading them."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_ZARR_METADATA = ("zarr.json", ".zarray")


def fingerprints(files: Iterable[Path]) -> list[dict[str, Any]]:
    return [_fingerprint(file) for file in dict.fromkeys(file.resolve() for file in files)]


def _fingerprint(file: Path) -> dict[str, Any]:
    if file.is_dir():
        return {"path": str(file)}
    members: Iterable[str | Path] = [file]
    # A zarr array's metadata stays as it is when its chunks are rewritten.
    if file.name in _ZARR_METADATA:
        members = (f"{top}/{name}" for top, _, names in os.walk(file.parent) for name in names)
    size = modified = 0
    for status in map(os.stat, members):
        size, modified = size + status.st_size, max(modified, status.st_mtime_ns)
    return {"path": str(file), "size": size, "modified_ns": modified}
