"""Reading a result store, and telling one from anything else."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xrfmap.errors import InputError

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
RECORD_KEY = "xrfmap"


def find_record(path: Path) -> dict[str, Any] | None:
    """What the store at `path` says about itself; None if there is no xrfmap store there."""
    try:
        record = json.loads((path / "zarr.json").read_bytes())["attributes"][RECORD_KEY]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return record if isinstance(record, dict) and "format" in record else None


def check_format(path: Path, record: dict[str, Any]) -> None:
    if record["format"] != FORMAT_VERSION:
        raise InputError(
            f"{path} has store format {record['format']}, written by xrfmap "
            f"{record.get('version')}; this release reads format {FORMAT_VERSION}. Upgrade xrfmap"
        )


def read_record(location: str | os.PathLike) -> dict[str, Any]:
    """The record of a finished store."""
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
    """A step's arrays, lazily; `step/1`, `step/2`... are the levels of its pyramid."""
    import xarray
    from zarr.storage import LocalStore

    # A store object keeps characters such as ? and # in a path from being read as a URL.
    store = LocalStore(Path(location), read_only=True)
    return xarray.open_zarr(store, group=group, decode_times=False, decode_timedelta=False)
