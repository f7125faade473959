"""Where the service may listen. Whoever reaches a Dask port can run code as its user."""

import ipaddress
import logging
import socket

from distributed.comm import get_address_host_port, unparse_host_port

from xrfmap.engine.cluster import LOOPBACK
from xrfmap.errors import InputError

_EVERY_INTERFACE = {"0.0.0.0": LOOPBACK, "::": "::1"}

logger = logging.getLogger(__name__)


def numeric(host: str) -> str:
    """The address that `host` stands for, so that what is judged is also what is bound."""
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
    if tls or is_loopback(host):
        return
    if not insecure:
        raise InputError(
            f"{what} {host} is open to other machines, and whoever reaches a Dask port can run "
            "code on it. Give --tls-dir (`xrfmap certs` makes one), or else --insecure"
        )
    logger.warning("%s %s is open to other machines without TLS", what, host)


def reachable(address: str) -> str:
    """Where a process on this machine finds what listens at `address`."""
    host, port = get_address_host_port(address)
    scheme = address.partition("://")[0]
    return f"{scheme}://{host_and_port(host, port)}"


def host_and_port(host: str, port: int) -> str:
    return unparse_host_port(_EVERY_INTERFACE.get(host, host), port)
