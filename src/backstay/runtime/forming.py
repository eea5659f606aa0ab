"""Turning a caller's arguments into a call: its identity, and what the ledger may keep of it."""

from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.intents import Form, fingerprint_of, short_digest
from backstay.core.keys import render_key
from backstay.core.redaction import Redactor, refuse_redacted_settings
from backstay.core.release import Tool
from backstay.core.schemas import defaults_of
from backstay.core.values import MAX_ARGUMENTS_BYTES, canonical, checked_json, checked_name, decode, encode


def form_call(
    name: str, tool: Tool | None, args: Any, step: str | None, run: str, tenant: str | None, secrets: Redactor
) -> Form:
    """A problem is carried, not raised: the fence must first say whether the call is stale."""
    copy = redacted = None
    try:
        if not isinstance(args, dict):
            raise InvalidInput(f"arguments are a dict of names to values, not a {type(args).__name__}")
        text = checked_json(args, "the arguments", MAX_ARGUMENTS_BYTES)
        copy = decode(text)
        if (safe := secrets.json(text)) is not text:
            redacted = decode(safe)
        refuse_redacted_settings(text)
        digest = short_digest(canonical(text))
        key, identity = _business_key(tool, copy, step, run, tenant) or (None, digest)
    except InvalidInput as error:
        return Form(copy, "", "", None, redacted, secrets.text(error.message))
    return Form(copy, digest, fingerprint_of(tenant, name, identity), key and secrets.known().data(key), redacted)


def _business_key(
    tool: Tool | None, args: dict[str, Any], step: str | None, run: str, tenant: str | None
) -> tuple[str, str | list[str]] | None:
    if tool is None or tool.effect == "read":
        return None
    # The manifest's key outranks a step, which would narrow it to one run.
    if tool.key:
        return render_key(tool.key, decode(canonical(encode(defaults_of(tool.schema) | args))), run, tenant)
    if step is not None:
        checked_name(step := str(step), "a step")
        return f"{run}:{step}", ["step", run, step]
    return None
