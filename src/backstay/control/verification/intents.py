"""Whether an intent's row says what its events say. The fence reads the row, and only the events are hashed."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from backstay.core.calls import UNSETTLED, Outcome
from backstay.core.errors import InvalidInput
from backstay.core.intents import fingerprint_of
from backstay.core.keys import key_of, render_key
from backstay.core.record import Record
from backstay.core.release import Tool
from backstay.core.schemas import defaults_of
from backstay.core.shapes import is_digest_of
from backstay.core.undoing import HOLD_PREFIX
from backstay.core.values import canonical, decode, encode
from backstay.store.ledger import StoredIntent

RECOVERED = "recovered"
_MAY_STAND = {Outcome.SUCCEEDED, *UNSETTLED}
_IN_USE = {Outcome.AUTHORIZED, Outcome.AWAITING_APPROVAL, *_MAY_STAND}
_PLAIN_PAYLOAD = {"args", "key", "defaults", "observed", "context", "reason"}


class IntentFacts(Record, frozen=True):
    """The facts of an event that bear on its intent's row."""

    outcome: str | None = None
    release: str | None = None
    policy: str | None = None
    tool: str | None = None
    run: str | None = None
    approver: str | None = None
    follows: str | None = None
    compensates: str | None = None
    by: str | None = None


class _ChainEvent(NamedTuple):
    """One event of an intent."""

    kind: str
    actor: str
    facts: IntentFacts


def row_problems(row: StoredIntent, steps: list[_ChainEvent], payload: Any, tool: Tool | None) -> Iterator[str]:
    """How a row differs from its events. `payload` is that of the first, or None once it is erased."""
    first, last = steps[0].facts, steps[-1].facts
    if last.outcome != row.outcome:
        yield f"it is {row.outcome}, and its events say {last.outcome}"
    if (first.release, first.policy, first.tool, first.run) != (row.release, row.policy, row.tool, row.run):
        yield "its release, policy, tool or run is not that of its events"
        return
    approval = "approved" if first.approver else None
    approver, undone_by = first.approver, None
    for kind, actor, facts in steps:
        if kind == "approval_wanted":
            approval = "wanted"
        elif kind == "approval_withdrawn":
            approval, approver = "wanted", None
        elif kind in ("approved", "rejected"):
            approval, approver = kind, actor
        elif kind in ("compensated", "reinstated"):
            undone_by = facts.by if kind == "compensated" else None
    if (approval, approver) != (row.approval, row.approver):
        yield "its approval is not that of its events"
    if (first.compensates, undone_by) != (row.compensates, row.compensated_by):
        yield "what it undid, or what undid it, is not what its events say"
    if steps[0].kind not in ("refused", RECOVERED) and not _has_its_identity(row, steps, payload, tool):
        yield "its tenant, key or arguments' digest is not that of its events"


def must_hold(row: StoredIntent, steps: list[_ChainEvent]) -> bool:
    """Whether it has kept equal calls from being sent ever since it was cleared, and still has to."""
    holds = row.outcome in UNSETTLED or (row.keyed and row.outcome == Outcome.SUCCEEDED)
    return bool(holds and row.is_write and _was_never_replaced(steps))


def _was_never_replaced(steps: list[_ChainEvent]) -> bool:
    """Whether no other intent can have taken its keys, which leaves no event on this one."""
    return all(
        facts.outcome in _IN_USE and kind not in ("key_freed", "compensated", RECOVERED) for kind, _, facts in steps
    )


def _has_its_identity(row: StoredIntent, steps: list[_ChainEvent], payload: Any, tool: Tool | None) -> bool:
    if row.compensates:
        return bool(row.is_write) and row.hold in (None, HOLD_PREFIX + row.compensates)
    if row.idempotency_key != row.id and not any(step.facts.follows for step in steps):
        return False
    if tool is None:
        return True
    if bool(row.is_write) != (tool.effect == "write"):
        return False
    if row.is_write and row.slot is None and _was_never_replaced(steps):
        return False
    if row.hold and row.slot and not row.slot.startswith(row.hold):
        return False
    fingerprint = (row.slot or row.hold or "")[:32] or None
    return fits_payload(payload, tool, steps[0].facts, row.tenant, row.digest, bool(row.keyed), fingerprint)


def fits_payload(
    payload: Any, tool: Tool, facts: IntentFacts, tenant: str | None, digest: str, keyed: bool, fingerprint: str | None
) -> bool:
    """Whether a write's identity follows from its recorded arguments. True if they were erased or redacted."""
    if not isinstance(payload, dict) or not isinstance(args := payload.get("args"), dict):
        return True
    if keyed != ("key" in payload):
        return False
    if not payload.keys() <= _PLAIN_PAYLOAD:
        return True
    if not is_digest_of(digest, args, tool.schema):
        return False
    if fingerprint is None:
        return True
    name, run = facts.tool or "", facts.run or ""
    if not keyed:
        return fingerprint == fingerprint_of(tenant, name, digest) or fingerprint == fingerprint_of(
            None, name, ["run", run, digest]
        )
    found = False
    for text, parts in _keys(tool, payload, run, tenant):
        if text == payload["key"]:
            if fingerprint == fingerprint_of(tenant, name, parts):
                return True
            found = True
    # A key that held a secret was redacted, and can't be compared.
    return not found and "[redacted" in payload["key"]


def _keys(tool: Tool, payload: dict[str, Any], run: str, tenant: str | None) -> Iterator[tuple[str, list[str]]]:
    args, key = payload["args"], payload["key"]
    if not tool.key:
        yield key, ["step", run, key.removeprefix(f"{run}:")]
        return
    with suppress(InvalidInput):
        yield key_of(tool, args, run, tenant, payload.get("context"))
    with suppress(InvalidInput):
        # Up to 0.2.0 a key was made of the arguments as they were spelt.
        yield render_key(tool.key, decode(canonical(encode(defaults_of(tool.schema) | args))), run, tenant)
