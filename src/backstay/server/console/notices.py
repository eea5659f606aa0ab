"""The line that says how an action went. It is shown only for as long as it is true."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress

import msgspec

from backstay.control.effects import why
from backstay.core.errors import BackstayError
from backstay.server.console.text import brief
from backstay.server.console.visit import Done, Visit


def state_of(visit: Visit, effect: str | None) -> str:
    """Returns a value that changes whenever the agent's epoch does, or something happens to the effect."""
    with suppress(BackstayError):
        events = visit.backend.call(why, effect).events if effect else []
        return f"{visit.status.epoch}.{events[-1].id if events else 0}"
    return ""


def to_cookie(done: Done) -> str:
    """Returns an action's message as a cookie's value."""
    return (
        urlsafe_b64encode(msgspec.json.encode(done._replace(url="", message=brief(done.message, 400))))
        .decode()
        .rstrip("=")
    )


def from_cookie(visit: Visit, cookie: str) -> Done | None:
    """Returns the notice in a cookie, unless things have moved on since it was made."""
    with suppress(ValueError, msgspec.DecodeError):
        notice = msgspec.json.decode(urlsafe_b64decode(cookie + "=="), type=Done)
        return notice if notice.state == state_of(visit, notice.effect) else None
    return None
