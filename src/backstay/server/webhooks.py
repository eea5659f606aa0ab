"""Signed webhooks, as the Standard Webhooks specification has them: from the ledger, in order, at least once."""

import base64
import hmac
import time
from collections.abc import Callable
from datetime import UTC, datetime
from hashlib import sha256

import httpx

from backstay.client.wire import checked_url, is_loopback
from backstay.control.notifications import facts_of
from backstay.core.errors import BackstayError, InvalidInput
from backstay.core.values import encode
from backstay.engine.operations import Context, new_id
from backstay.server.background import BackgroundTask
from backstay.store import Store, webhooks
from backstay.store.webhooks import Notable

SECRET = "BACKSTAY_WEBHOOK_SECRET"

_TYPES = {
    "approval_wanted": "approval.wanted",
    "settled": "effect.unknown",
    "expired": "effect.unknown",
    "canary_verdict": "canary.verdict",
    "rolled_back": "release.rolled_back",
    "health_verdict": "health.verdict",
    "health_accepted": "health.accepted",
    "budget_exhausted": "budget.exhausted",
    "drift": "drift.found",
    "drift_ended": "drift.ended",
    "halted": "agent.halted",
    "resumed": "agent.resumed",
}
_POLL_SECONDS = 1.0
_TIMEOUT = 15.0
_HOLD_SECONDS = 60.0
_LONGEST_PAUSE = 300.0


def signing_keys(secrets: str) -> list[bytes]:
    """Returns the keys of secrets that are separated by spaces. All of them sign, so that a secret can be rotated."""
    try:
        keys = [base64.b64decode(secret.removeprefix("whsec_"), validate=True) for secret in secrets.split()]
    except ValueError:
        keys = []
    if not keys or not all(24 <= len(key) <= 64 for key in keys):
        raise InvalidInput(
            f"webhooks need {SECRET}: `whsec_`, then 24 to 64 random bytes in base64",
            hint=f'export {SECRET}="whsec_$(openssl rand -base64 32)", and give the receiver the same.',
        )
    return keys


class Webhook:
    """One receiver of webhooks. The store keeps how far each agent's events have been delivered to it."""

    def __init__(self, store: Store, url: str, keys: list[bytes]) -> None:
        self._host = checked_url(url, "a webhook's URL").hostname or ""
        self._url, self._keys = url, keys
        # Many such URLs are secrets themselves, so neither the store nor the log gets one.
        self._endpoint = sha256(url.encode()).hexdigest()
        self._replica = new_id()
        self._pauses: dict[str, float] = {}
        # A row with an empty agent marks when the webhook was first set up. Earlier events are not delivered.
        with store.write("", "") as tx:
            webhooks.start(tx, self._endpoint, webhooks.last_event(tx))
            self._first = webhooks.delivered(tx, self._endpoint) or 0

    def task(self) -> BackgroundTask:
        """Returns the background task that delivers to it."""
        return BackgroundTask("webhooks", _POLL_SECONDS, self.step)

    def step(self, context: Context, stopping: Callable[[], bool]) -> None:
        """Delivers what is new for one agent, unless another replica is doing so."""
        after = self._claim(context)
        if after is None:
            return
        pause = 0.0
        try:
            last = context.store.last_settled_event(context.agent)
            with httpx.Client(timeout=_TIMEOUT, trust_env=not is_loopback(self._host)) as client:
                while messages := _messages(context, after, last):
                    for event, body in messages:
                        if stopping() or not self._hold(context, after, _HOLD_SECONDS):
                            return
                        self._deliver(client, event, body)
                        after = event.id
            after = max(after, last)
        except BackstayError:
            pause = min(self._pauses.get(context.agent, 0.0) * 2 or 1.0, _LONGEST_PAUSE)
            raise
        finally:
            # Holding the cursor through the pause makes every replica wait.
            self._pauses[context.agent] = pause
            self._hold(context, after, pause)

    def _claim(self, context: Context) -> int | None:
        """Takes and returns the agent's cursor, or None if there is nothing to do or another replica has it."""
        with context.read() as tx:
            after, last = webhooks.delivered(tx, self._endpoint) or self._first, webhooks.last_event(tx)
            if last - after < webhooks.QUIET_EVENTS and not webhooks.notable(tx, after, last):
                return None
        with context.write() as tx:
            webhooks.start(tx, self._endpoint, self._first)
            return webhooks.claim(tx, self._endpoint, self._replica, _HOLD_SECONDS)

    def _hold(self, context: Context, after: int, seconds: float) -> bool:
        """Saves the cursor and keeps it for `seconds`. Returns False if another replica has taken it."""
        with context.write() as tx:
            return webhooks.advance(tx, self._endpoint, self._replica, after, seconds)

    def _deliver(self, client: httpx.Client, event: Notable, body: bytes) -> None:
        message_id, sent_at = f"msg_{event.hash[:32]}", str(int(time.time()))
        signed = f"{message_id}.{sent_at}.".encode() + body
        signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in self._keys)
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": sent_at,
            "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
        }
        try:
            with client.stream("POST", self._url, content=body, headers=headers) as response:
                if response.is_success:
                    return
                cause = f"it answered {response.status_code}"
        except httpx.HTTPError as error:
            cause = type(error).__name__
        raise BackstayError(f"the webhook at {self._host} did not take event {event.id} ({cause}); it will be retried")


def _messages(context: Context, after: int, last: int) -> list[tuple[Notable, bytes]]:
    """Returns events with their messages. These hold only ids and facts, and never arguments, receipts or errors."""
    messages = []
    with context.read() as tx:
        for event in webhooks.notable(tx, after, last):
            message = {
                "type": _TYPES[event.kind],
                "timestamp": datetime.fromtimestamp(event.at / 1e6, UTC),
                "data": facts_of(tx, event) | {"agent": context.agent, "event": event.id, "actor": event.actor},
            }
            messages.append((event, encode(message)))
    return messages
