"""Finds the effect that holds a call although it was recorded under another identity.

A call's identity follows from its tool's schema, which says what is a decimal, a UUID, a time or a default. So Backstay
0.2, and a release with another schema, may have given the same call another one.
"""

from contextlib import suppress

from msgspec.structs import replace

from backstay.core.calls import UNSETTLED, Call, Identity, IntentRow, Outcome, fingerprint_of
from backstay.core.errors import InvalidInput
from backstay.core.keys import key_of
from backstay.core.release import Tool
from backstay.core.schemas import digest_of, shape_of
from backstay.engine.catalog import Catalog
from backstay.engine.settlement import expire_if_overdue
from backstay.store import intents
from backstay.store.transaction import Transaction


def other_identities(catalog: Catalog, call: Call) -> list[Identity]:
    """Returns what other releases would have recorded a write as, unless that is its own identity or its spelling."""
    versions = catalog.tool_versions.get((call.release, call.tool))
    if not versions or call.slot is None or call.problem:
        return []
    found = []
    covered = [call.args, shape_of(versions[0].schema).identity(call.args)]
    for tool in versions[1:]:
        if (normal := shape_of(tool.schema).identity(call.args)) not in covered:
            covered.append(normal)
            found.append(_identity_under(tool, call))
    return [identity for identity in found if identity]


def _identity_under(tool: Tool, call: Call) -> Identity | None:
    digest = digest_of(shape_of(tool.schema).identity(call.args))
    if call.key is None:
        return Identity(digest, fingerprint_of(call.tenant, call.tool, digest))
    if tool.key is None:
        return Identity(digest, call.fingerprint)  # Its key is a step.
    with suppress(InvalidInput):
        parts = key_of(tool, call.args, call.run, call.tenant, call.context)[1]
        return Identity(digest, fingerprint_of(call.tenant, call.tool, parts))
    return None


def holder_of(tx: Transaction, catalog: Catalog, call: Call) -> IntentRow | None:
    """Returns the intent that holds a write, with the call's own digest if their arguments are equal."""

    def by_hold(fingerprint: str) -> IntentRow | None:
        return expire_if_overdue(tx, intents.by_hold(tx, fingerprint))

    def stands(row: IntentRow | None) -> bool:
        if row is None or (row.compensated_by and row.run != call.run):
            return False
        return row.outcome == Outcome.SUCCEEDED or row.outcome in UNSETTLED

    def as_recorded_by(row: IntentRow) -> Identity | None:
        tool = catalog.release(tx, row.release).spec.tools.get(call.tool)
        return _identity_under(tool, call) if tool else None

    holder, given, others = by_hold(call.fingerprint), call.as_given, other_identities(catalog, call)
    if given and not stands(holder) and stands(row := by_hold(given.fingerprint)):
        holder = row
    for other in others:
        # Under a third schema, the same fingerprint may stand for other values.
        if not stands(holder) and (row := by_hold(other.fingerprint)) and stands(row):
            recorded = as_recorded_by(row)
            holder = row if recorded and recorded.fingerprint == other.fingerprint else holder
    # The caller's word is enough for a replay or a hold, but not for a resend under an approval of other arguments.
    if holder is None or (holder.run == call.run and holder.outcome in UNSETTLED):
        return holder
    equals = (given, as_recorded_by(holder) if others else None)
    return (
        replace(holder, digest=call.digest) if any(each and each.digest == holder.digest for each in equals) else holder
    )
