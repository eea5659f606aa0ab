"""Matching a connection to a declared destination."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def is_declared(destinations: Iterable[str], host: str, port: int | None = None) -> bool:
    """A destination is a host or a pattern, and may name a port. A lookup has no port yet, so it fits any."""
    host = host.lower().strip("[]").rstrip(".")
    return any(
        fnmatchcase(host, pattern) and (port is None or wanted in (None, port))
        for pattern, wanted in map(split_destination, destinations)
    )


def split_destination(destination: str) -> tuple[str, int | None]:
    address = destination.lower().rpartition("://")[2].partition("/")[0]
    host, _, port = address.rpartition(":")
    if port.isdecimal() and (":" not in host or host.endswith("]")):
        return host.strip("[]"), int(port)
    return address.strip("[]"), None
