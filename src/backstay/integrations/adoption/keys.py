"""Proposing business keys. A wrong key would hold honest calls, so the user decides on each."""

import re
from collections.abc import Iterable

from backstay.core.release import Tool

# Verbs for what usually happens to a thing at most once. One such as `update` may rightly be repeated.
_ONCE = re.compile(
    "accept|approve|archive|block|cancel|capture|charge|close|decline|delete|exchange|fulfill?|merge|pay|redeem|refund"
    "|reject|remove|return|revoke|settle|ship|terminate|void"
)
_REQUEST_IDS = ("idempotency_key", "idempotency_token", "request_id", "client_token", "dedupe_key")
_ID_WORDS = ("id", "number", "no", "ref", "reference", "uuid")
_THINGS = ("order", "invoice", "ticket", "booking", "reservation", "payment", "charge", "subscription")


def propose_key(name: str, tool: Tool, context_fields: Iterable[str] = ()) -> str | None:
    """Returns a key template for a write whose name and required arguments suggest one."""
    if tool.effect != "write" or tool.key:
        return None
    required = [each for each in tool.schema.get("required", ()) if each.isidentifier()]
    if given := [each for each in required if "_".join(_words(each)) in _REQUEST_IDS]:
        return f"{{{given[0]}}}"
    words = _words(name)
    # A prefix may name the service, as in `stripe_refund`.
    if not any(map(_ONCE.fullmatch, words[:2])) or words[0] in ("get", "list", "find", "check", "update", "set"):
        return None
    ids = [each for each in required if _is_id(each)] or [f"context.{each}" for each in context_fields if _is_id(each)]
    of_its_object = [each for each in ids if _words(each.removeprefix("context."))[0] in words]
    return ":".join(f"{{{each}}}" for each in of_its_object or ids) or None


def _is_id(name: str) -> bool:
    words = _words(name)
    return bool(words) and (words[-1] in _ID_WORDS or name in _THINGS)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", name)] or [name]
