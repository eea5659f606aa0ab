"""The server's log, and what a caller is told of a bug."""

import logging

from backstay.client.wire import ServerFault
from backstay.core.errors import BackstayError

log = logging.getLogger("backstay.server")


def explained(error: Exception) -> BackstayError:
    """Only the log gets a bug's message, which can hold anything."""
    if isinstance(error, BackstayError):
        return error
    log.error("a request failed", exc_info=error)
    return ServerFault(
        f"the server failed with {type(error).__name__}; its log has the details",
        hint="`backstay status` shows where things stand.",
    )
