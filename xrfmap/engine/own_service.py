"""Find the certificates with which an account's own services let in only that account."""

import ipaddress
import os
import socket
import time
from pathlib import Path

import psutil
from distributed.comm import get_address_host_port
from distributed.security import Security

from xrfmap.engine.tls import load_security, own_folder
from xrfmap.errors import InputError

_GREETING_SECONDS = 5
_TLS_ALERT = b"\x15\x03"


def port_record(port: int) -> Path:
    """The file which says that a service of this account has listened at `port`."""
    return own_folder().with_name("ports") / str(port)


def discovered(
    address: str, security: Security | None, patience: float = 0
) -> tuple[str, Security | None]:
    """What `secured` returned, with the account's own certificates unless the scheduler is plain.

    A scheduler that does not listen yet is given `patience` seconds.
    """
    if not address.startswith("tcp://") or not os.access(own_folder(), os.F_OK):
        return address, security
    if (peer := plain_scheduler(address, patience)) is None:
        return address.replace("tcp", "tls", 1), load_security(own_folder())
    # A client runs what its scheduler sends, and anyone can take the port of a stopped service.
    if (record := port_record(peer[1])).exists() and is_another_accounts(peer):
        raise InputError(
            f"{address} was your service's, but now another account listens there, without TLS. "
            f"If you trust it, remove {record}"
        )
    return address, security


def plain_scheduler(address: str, patience: float = 0) -> tuple[str, int] | None:
    """The IP address and port at which Dask answers without TLS; None if it does not.

    Without TLS, Dask speaks first. With it, it waits for us, and hangs up when we do.
    """
    place, deadline = get_address_host_port(address), time.monotonic() + patience
    while True:
        try:
            with socket.create_connection(place, _GREETING_SECONDS) as connection:
                peer = connection.getpeername()[:2]
                connection.shutdown(socket.SHUT_WR)
                return None if connection.recv(2) in (b"", _TLS_ALERT) else peer
        except (OSError, UnicodeError) as error:
            if not isinstance(error, ConnectionRefusedError) or time.monotonic() >= deadline:
                return None
        time.sleep(0.1)


def is_another_accounts(peer: tuple[str, int]) -> bool:
    """Whether `peer` is on loopback, and not known to be a process of this account."""
    if not ipaddress.ip_address(peer[0]).is_loopback:
        return False
    try:
        owners = {
            psutil.Process(found.pid).uids().effective if found.pid else None
            for found in psutil.net_connections("tcp")
            if found.status == psutil.CONN_LISTEN and found.laddr[1:] == peer[1:]
        }
    except psutil.Error:
        return True
    return owners != {os.geteuid()}
