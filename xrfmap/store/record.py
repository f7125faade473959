"""The record of a result: what its root's metadata says about the job that made it."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xrfmap.errors import InputError
from xrfmap.store.storage import Storage, storage_at

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
RECORD_KEY = "xrfmap"
METADATA = "zarr.json"


def find_record(path: Path) -> dict[str, Any] | None:
    """Return the record of the store at `path`, or None if there is no xrfmap store there."""
    try:
        record = json.loads(storage_at(path).get(METADATA) or b"")["attributes"][RECORD_KEY]
    except (ValueError, KeyError, TypeError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return record if isinstance(record, dict) and "format" in record else None


def write_record(storage: Storage, record: dict[str, Any], **metadata: Any) -> None:
    """Replace the root's metadata in one step."""
    root = {"zarr_format": 3, "node_type": "group", "attributes": {RECORD_KEY: record}, **metadata}
    storage.put(METADATA, json.dumps(root, allow_nan=False).encode())


def read_metadata(storage: Storage, node: str) -> dict[str, Any]:
    """Return the zarr metadata of a group or an array."""
    if (content := storage.get(f"{node}/{METADATA}")) is None:
        raise FileNotFoundError(f"{storage}/{node}/{METADATA} is missing")
    return json.loads(content)


def check_format(path: Path, record: dict[str, Any]) -> None:
    if record["format"] != FORMAT_VERSION:
        raise InputError(
            f"{path} has store format {record['format']}, written by xrfmap "
            f"{record.get('version')}; this release reads format {FORMAT_VERSION}. Upgrade xrfmap"
        )


def read_record(location: str | os.PathLike) -> dict[str, Any]:
    """Return the record of a finished store. Raises InputError for anything else."""
    path = Path(location)
    record = find_record(path)
    if record is None:
        cause = "it is not an xrfmap result" if path.exists() else "no such file or folder"
        raise InputError(f"cannot open {path}: {cause}")
    check_format(path, record)
    if not record["complete"]:
        raise InputError(
            f"{path} is unfinished: its job is still running or was interrupted. "
            "Run the same job again to complete it"
        )
    return record


def open_group(location: str | os.PathLike, group: str) -> "xarray.Dataset":
    """Open a step's arrays lazily. `step/1`, `step/2`... are the levels of its pyramid."""
    import xarray

    from xrfmap.store.zarr_store import ZarrStore

    store = ZarrStore(storage_at(location))
    return xarray.open_zarr(store, group=group, decode_times=False, decode_timedelta=False)
