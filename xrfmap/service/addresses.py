"""Resolve and check the addresses that the service listens on.

The checks matter because whoever reaches a Dask port can run code as the service's user.
"""

import ipaddress
import logging
import socket

from distributed.comm import get_address_host_port, unparse_host_port

from xrfmap.engine.cluster import LOOPBACK
from xrfmap.errors import InputError

_EVERY_INTERFACE = {"0.0.0.0": LOOPBACK, "::": "::1"}

logger = logging.getLogger(__name__)


def numeric(host: str) -> str:
    """The IP address of `host`, so that the address that is checked is the one that is bound."""
    host = host.strip().strip("[]")
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        pass
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"{host!r} is not an address or a known host name") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(numeric(host)).is_loopback


def check_exposure(what: str, host: str, tls: bool, insecure: bool) -> None:
    """Refuse a host that other machines can reach without TLS, or only warn if `insecure`."""
    if tls or is_loopback(host):
        return
    if not insecure:
        raise InputError(
            f"{what} {host} is open to other machines, and whoever reaches a Dask port can run "
            "code on it. Give --tls-dir (`xrfmap certs` makes one), or else --insecure"
        )
    logger.warning("%s %s is open to other machines without TLS", what, host)


def reachable(address: str) -> str:
    """The address by which a process on this machine connects to a listener at `address`."""
    host, port = get_address_host_port(address)
    scheme = address.partition("://")[0]
    return f"{scheme}://{host_and_port(host, port)}"


def host_and_port(host: str, port: int) -> str:
    """`host:port` to connect to, with loopback in place of a wildcard such as 0.0.0.0."""
    return unparse_host_port(_EVERY_INTERFACE.get(host, host), port)
