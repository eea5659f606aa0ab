"""The backend for procedures that start a release's code: rehearsing, reconciling and compensating."""

from collections.abc import Awaitable
from typing import Any

from backstay.control.history import history
from backstay.core.errors import Refused
from backstay.core.release import Release
from backstay.engine.io import Io, P, T
from backstay.engine.operations import HotOperation, Operation, Request
from backstay.engine.releases import get_bundle, get_release
from backstay.server.access import CheckedBackend

_ELSEWHERE = "Use the `backstay` command for this, on a machine of your own."


class PromotedCode:
    """Code runs only from a bundle, and this hands out no bundle that an operator has not put into service."""

    def __init__(self, backend: CheckedBackend, *, allowed: bool) -> None:
        self._backend = backend
        self._allowed = allowed
        self.agent = backend.agent

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        if operation.name == get_bundle.name:
            release: Any = args[0]
            self._check(self._backend.call(get_release, release))
        return self._backend.call(operation, *args, **kwargs)

    def _check(self, release: Release) -> None:
        if not self._allowed:
            raise Refused("this server was told to run no release's code", hint=_ELSEWHERE)
        before = None
        while events := self._backend.call(history, ("promoted", "rolled_back"), 1000, before):
            if any(event.facts["release"] == release.id for event in events):
                return
            before = events[-1].id
        raise Refused(f"{release.id} was never promoted, and the server runs no candidate's code", hint=_ELSEWHERE)

    def perform(self, io: Io, operation: HotOperation[Request, T], request: Request) -> Awaitable[T]:
        return self._backend.perform(io, operation, request)

    def close(self) -> None:
        """The store is the server's."""
