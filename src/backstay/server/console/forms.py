"""Carrying out each form once, and the notice that says how it went for as long as that is true."""

import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from contextlib import suppress

import msgspec

from backstay.control.effects import why
from backstay.control.tokens import digest_of
from backstay.core.errors import BackstayError, Refused, StoreUnavailable
from backstay.core.values import to_text
from backstay.server.console.sessions import NO_AGENT, SESSION_SECONDS
from backstay.server.console.text import brief
from backstay.server.console.visit import FormResult, Visit
from backstay.store import Store, console

_WAIT_SECONDS = 45.0
_POLL_SECONDS = 0.05


def once(store: Store, visit: Visit, address: str, act: Callable[[], FormResult]) -> FormResult:
    """Carries out a form, or returns the answer that it has had already. A form that was refused can be sent again.

    Each form on a page has a random `nonce`, so an equal form from a reloaded page counts as a new one.
    """
    if "nonce" not in visit.form:
        return act()
    key, actor = digest_of(f"{address}\n{visit.form}"), visit.session.token.actor
    give_up_at = time.monotonic() + _WAIT_SECONDS
    while True:
        with store.read(NO_AGENT) as tx:
            answer = console.answer_to_form(tx, key)
        if answer:
            return msgspec.json.decode(answer, type=FormResult)
        if answer is None:
            with store.write(NO_AGENT, actor) as tx:
                if console.begin_form(tx, key, SESSION_SECONDS):
                    break
        if time.monotonic() > give_up_at:
            raise Refused("this form was sent before, and that has not ended", hint="Reload to see how things stand.")
        time.sleep(_POLL_SECONDS)
    done = None
    try:
        done = act()
        return done
    finally:
        # What was done must be reported as done, even if its answer can't be kept.
        with suppress(StoreUnavailable), store.write(NO_AGENT, actor) as tx:
            console.end_form(tx, key, to_text(done) if done else None)


def state_of(visit: Visit, effect: str | None) -> str:
    """Returns a value that changes whenever the agent's epoch does, or something happens to the effect."""
    with suppress(BackstayError):
        events = visit.backend.call(why, effect).events if effect else []
        return f"{visit.status.epoch}.{events[-1].id if events else 0}"
    return ""


def to_cookie(done: FormResult) -> str:
    """Returns an action's message as a cookie's value."""
    notice = done._replace(url="", message=brief(done.message, 400))
    return urlsafe_b64encode(msgspec.json.encode(notice)).decode().rstrip("=")


def from_cookie(visit: Visit, cookie: str) -> FormResult | None:
    """Returns the notice in a cookie, unless things have moved on since it was made."""
    with suppress(ValueError, msgspec.DecodeError):
        notice = msgspec.json.decode(urlsafe_b64decode(cookie + "=="), type=FormResult)
        return notice if notice.state == state_of(visit, notice.effect) else None
    return None
