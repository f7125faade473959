"""Make and keep what a service asks of its visitors: certificates, and the dashboard's token."""

import contextlib
import functools
import os
import re
import secrets
import tempfile
from pathlib import Path

from distributed.security import Security

from xrfmap.atomic import replacing
from xrfmap.engine.own_service import port_record
from xrfmap.engine.tls import KEY, load_security, own_folder
from xrfmap.errors import InputError

_TOKEN = re.compile(rb"[\w.~-]{16,512}")


def own_security() -> Security | None:
    """Load the certificates of all this account's services. The first to start makes them."""
    folder = own_folder()
    try:
        if not folder.exists():
            _make_once(folder)
        key = (folder / KEY).stat()
    except OSError as error:
        raise InputError(
            f"cannot keep the service's certificates in {folder}: {error.strerror}. "
            "Set XDG_CONFIG_HOME to another folder, or give --tls-dir"
        ) from None
    if key.st_mode & 0o077:
        raise InputError(
            f"other accounts may read {folder / KEY}, and so run code as you. "
            f"Remove {folder} to get new certificates"
        )
    return load_security(folder)


def _make_once(folder: Path) -> None:
    from xrfmap.service.certificates import LONGEST_DAYS, make_certificates

    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as aside:
        make_certificates(made := Path(aside, folder.name), LONGEST_DAYS)
        try:
            made.rename(folder)
        except OSError:
            if not folder.exists():  # or else a service that started with this one was first
                raise


def record_port(port: int) -> None:
    """Note the service's port, so that its clients will not take a stranger there for it."""
    with contextlib.suppress(OSError):
        port_record(port).parent.mkdir(exist_ok=True)
        port_record(port).touch()


def read_token(path: Path) -> str:
    try:
        token = path.read_bytes().strip()
    except OSError as error:
        raise InputError(f"cannot read the token in {path}: {error.strerror}") from None
    if not _TOKEN.fullmatch(token):
        raise InputError(f"{path} must hold a token of 16 to 512 letters, digits or -_.~")
    return token.decode()


def kept_token(path: Path) -> str:
    """The token in `path`, made if there is none, so that bookmarks outlast a restart."""
    if path.exists():
        return read_token(path)
    token = secrets.token_hex(24)
    with contextlib.suppress(OSError):  # on a full disk, jobs can still be watched and finished
        write_privately(path, token)
    return token


def write_privately(path: Path, text: str) -> None:
    """Replace `path` with a file that only its owner can read."""
    with replacing(path) as partial:
        opener = functools.partial(os.open, mode=0o600)
        with open(partial, "x", opener=opener) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
