"""The clients' errors, and what they remember during one run of a tool."""

import threading
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

import httpx

from backstay.core.calls import Effect, Outcome
from backstay.core.errors import Failed, NotSent, Withheld
from backstay.core.outcomes import judge
from backstay.core.release import USUAL_KEY_LIFETIME, Tool
from backstay.engine.current import SENDING, current
from backstay.engine.outgoing import WATCH, Watch


class ProviderError(Exception):
    def __init__(self, message: str, response: httpx.Response | None = None) -> None:
        super().__init__(message)
        self.response = response
        self.status = None if response is None else response.status_code


class Unsent(ProviderError, NotSent):
    """No write of this effect has left."""


class Rejected(ProviderError, Failed):
    """The provider refused, and nothing of this effect was applied."""


class Uncertain(ProviderError):
    """Some write of this effect may have been applied."""


class _Forbidden(Unsent, Withheld):
    """The request was not sent, and must not be retried."""


class Attempt:
    """One run of a tool, which may use any number of clients, threads and tasks."""

    def __init__(self, effect: Effect, tool: Tool, timeout: float) -> None:
        self.effect = effect
        self.tool = tool
        self.timeout = timeout
        self.lock = threading.Lock()
        # A read and a reconciler have no watch of their own.
        self.watch = WATCH.get() or Watch(tool, None)
        self.forbidden: str | None = None
        """Why a request of it was not let out."""
        self._unanswered: dict[object, str] = {}
        self._keys_given = 0

    def key_for(self, signature: object) -> str:
        """Each write has a key of its own, but one that got no verdict keeps it if the tool sends it again."""
        with self.lock:
            if signature not in self._unanswered:
                self._keys_given += 1
                suffix = f"-{self._keys_given}" if self._keys_given > 1 else ""
                self._unanswered[signature] = self.effect.idempotency_key + suffix
            return self._unanswered[signature]

    def answered(self, signature: object) -> None:
        with self.lock:
            self._unanswered.pop(signature, None)

    def error(self, cause: str, response: httpx.Response | None, *, is_refusal: bool) -> ProviderError:
        """Returns the error that is true of the whole effect, whichever clients the tool has used."""
        verdict = judge(self.watch.actions, "raised")
        if verdict.outcome == Outcome.UNKNOWN:
            return Uncertain(cause, response)
        # A provider may keep a refusal under its key, and only FAILED gives the next attempt a new one.
        if is_refusal or (verdict.outcome == Outcome.FAILED and verdict.cause):
            return Rejected(cause, response)
        return (_Forbidden if self.forbidden else Unsent)(cause, response)


_attempts: "WeakKeyDictionary[Callable[[], Effect], Attempt]" = WeakKeyDictionary()
_attempts_lock = threading.Lock()


def current_attempt() -> Attempt:
    effect, sending = current(), SENDING.get()
    assert sending is not None
    with _attempts_lock:
        if sending.effect not in _attempts:
            spec = sending.spec
            _attempts[sending.effect] = Attempt(effect, spec.tools[effect.tool], spec.timeout_of(effect.tool))
        return _attempts[sending.effect]


def key_is_live() -> bool:
    """Whether the provider still remembers this effect's key. If not, failing to find the key proves nothing."""
    attempt = current_attempt()
    lifetime = attempt.tool.key_lifetime or USUAL_KEY_LIFETIME
    return time.time() < attempt.effect.created_at + lifetime
