"""Turning a caller's arguments into a call: the values that the tool will receive, and what makes two calls equal."""

from collections.abc import Container
from contextlib import suppress
from typing import Any

from backstay.core.calls import CallForm, Identity, fingerprint_of, short_digest, within_run
from backstay.core.errors import InvalidInput
from backstay.core.keys import context_fields, key_of, read_context, render_key
from backstay.core.redaction import Redactor, refuse_redacted_settings
from backstay.core.release import Tool
from backstay.core.schemas import ANY_VALUE, defaults_of, digest_of
from backstay.core.values import MAX_ARGUMENTS_BYTES, canonical, checked_json, checked_name, decode, encode
from backstay.manifest.tool_types import ToolTypes, as_json


def identify_call(
    name: str,
    tool: Tool | None,
    args: Any,
    step: str | None,
    run: str,
    tenant: str | None,
    secrets: Redactor,
    types: ToolTypes | None = None,
    context: Any = None,
    earlier: Container[str] = (),
) -> CallForm:
    """Converts a call's arguments, and works out its digest, fingerprint and key from the converted values.

    `earlier` has the fingerprints of the run's earlier calls. A problem is carried, not raised: the fence must first
    say whether the call is stale.
    """
    types = types or ToolTypes(None, tool.schema if tool else ANY_VALUE)
    values = redacted = key = recorded = None
    digest = ""
    try:
        given_text = _as_text(args, types)
        given = decode(given_text)
        values = types.converted(given)
        redacted = _redacted(secrets, given_text if values is given else _as_text(values, types))
        refuse_redacted_settings(given_text)
        digest = given_digest = short_digest(canonical(given_text))
        if (normal := types.shape.identity(values)) is not given:
            digest = digest_of(normal)
        if tool is None or tool.effect == "read":
            return CallForm(values, digest, fingerprint_of(tenant, name, digest), None, redacted)
        identity: str | list[str] = digest
        given_identity: str | list[str] = given_digest
        # The manifest's key outranks a step, which would narrow it to one run.
        if tool.key:
            recorded = _recorded_context(tool, context)
            key, identity = key_of(tool, values, run, tenant, recorded)
            given_identity = identity
            if not recorded and (normal is not given or types.shape.has_spellings):
                with suppress(InvalidInput):
                    given_identity = render_key(tool.key, defaults_of(tool.schema) | given, run, tenant)[1]
        elif step is not None:
            checked_name(step := str(step), "a step")
            key = f"{run}:{step}"
            identity = given_identity = ["step", run, step]
    except InvalidInput as error:
        return CallForm(values, digest, "", None, redacted, secrets.text(error.message))

    # The context may say whom a call is for, so equal arguments in another run don't make it the same effect.
    is_within_run = key is None and tenant is None and (types.takes_context or context is not None)
    if is_within_run:
        identity = within_run(run, digest)
    fingerprint = fingerprint_of(tenant, name, identity)
    as_given = None
    if digest != given_digest or identity != given_identity:
        # Backstay 0.2, or a release with other types, recorded this call as it was spelt.
        as_given = Identity(given_digest, fingerprint_of(tenant, name, given_identity))
        if (f"{as_given.fingerprint}:{given_digest}" if key else as_given.fingerprint) in earlier:
            values, redacted, key = given, _redacted(secrets, given_text), "".join(given_identity) if tool.key else key
            digest, fingerprint, as_given = given_digest, as_given.fingerprint, None
        elif is_within_run:
            as_given = None
    if recorded and (safe := _redacted(secrets, encode(recorded))):
        # Marked as redacted, so that no plan is sent, and no `Absent` believed, on what the ledger kept.
        recorded, redacted = safe, values if redacted is None else redacted
    return CallForm(values, digest, fingerprint, key and secrets.known().data(key), redacted, None, recorded, as_given)


def _as_text(args: Any, types: ToolTypes) -> bytes:
    if not isinstance(args, dict):
        raise InvalidInput(f"arguments are a dict of names to values, not a {type(args).__name__}")
    try:
        return checked_json(args, "the arguments", MAX_ARGUMENTS_BYTES)
    except InvalidInput:
        return checked_json(types.from_python(args), "the arguments", MAX_ARGUMENTS_BYTES)


def _redacted(secrets: Redactor, text: bytes) -> Any:
    """What the ledger keeps in place of a value that holds a secret, or None if it holds none."""
    return None if (safe := secrets.json(text)) is text else decode(safe)


def _recorded_context(tool: Tool, context: Any) -> dict[str, Any] | None:
    """The fields of the context that the tool's key names, as JSON."""
    if not (paths := context_fields(tool.key, tool.schema)):
        return None
    fields = read_context(context, paths)
    with suppress(TypeError, ValueError):
        fields = as_json(fields)
    recorded: dict[str, Any] = decode(checked_json(fields, "the context that the key names", MAX_ARGUMENTS_BYTES))
    return recorded
