"""Putting a forgotten effect back on a restored store's ledger, so that it holds its key and can be undone."""

from typing import Any

import msgspec

from backstay.control.compensation.items import mark_items
from backstay.control.exports import ExportLine, WriteIdentity
from backstay.control.verification.exports import DAMAGED_EXPORT_HINT
from backstay.control.verification.intents import RECOVERED, IntentFacts, fits_payload
from backstay.core.calls import UNSETTLED, Outcome
from backstay.core.errors import InvalidInput
from backstay.core.intents import IntentRow
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.values import checked_name, to_text
from backstay.engine.catalog import Catalog
from backstay.engine.effects import find_intent
from backstay.engine.settlement import SETTLED, conclude
from backstay.store import backups, compensations, events, intents, ledger, releases
from backstay.store.transaction import Transaction

MAY_STAND = (Outcome.SUCCEEDED, *UNSETTLED)
_ERASED = "the export shows that it was erased"


class _Authority(Record, frozen=True, omit_defaults=True):
    """From the event that cleared it."""

    run: str | None
    tool: str
    release: str
    policy: str
    epoch: int
    approver: str | None = None
    compensates: str | None = None


class _Payload(Record, frozen=True, omit_defaults=True):
    args: dict[str, Any] | None = None
    defaults: dict[str, Any] | None = None
    key: str | None = None
    redacted: bool = False
    receipt: Any = None


class _LeftOut(Exception):
    """Why, and what to do about it."""


class Recovery:
    """Of one agent, in one transaction. `creations` are the export's events that created its releases."""

    def __init__(self, tx: Transaction, catalog: Catalog, creations: list[ExportLine], accept_damage: bool) -> None:
        self._accept_damage = accept_damage
        self._tx = tx
        self._catalog = catalog
        self._creations: dict[str, list[ExportLine]] = {}
        for line in sorted(creations, key=lambda line: line.id):
            self._creations.setdefault(str(line.facts.get("release")), []).append(line)
        self._remembers_until = backups.remembers_until(tx)
        self._erased = 0

    def settle(self, unknown: IntentRow, chain: list[ExportLine], payload: dict[str, Any]) -> None:
        """With the answer that came after the backup, or after an earlier export's end."""
        outcome = chain[-1].facts.get("outcome")
        if self._remembers_until is not None and outcome in SETTLED:
            receipt = to_text({"receipt": payload["receipt"]}) if "receipt" in payload else None
            self._conclude(unknown, chain, Outcome(outcome), receipt)

    def close_item(self, chain: list[ExportLine]) -> None:
        """It may have been undone by hand, and must not be compensated as well."""
        closed = next((line for line in chain if line.kind == "item_closed"), None)
        if closed is None or self._remembers_until is None:
            return
        if any(position.item != "closed" for position in compensations.among(self._tx, (closed.subject,))):
            note = str((closed.payload or {}).get("note", ""))
            payload = to_text({"note": note}) if note and not _was_erased(chain) else None
            mark_items(self._tx, self._catalog, [find_intent(self._tx, closed.subject)], "closed", payload)

    def put_back(self, chain: list[ExportLine], outcome: Outcome, payload: dict[str, Any]) -> str | None:
        """Says why not, if it can't. Effects must come oldest first, as a compensation needs its effect."""
        try:
            self._put_back(chain, Outcome.UNKNOWN if outcome in UNSETTLED else outcome, payload)
        except _LeftOut as why:
            return str(why)
        return None

    def finish(self) -> None:
        """A plan of compensations looks for erased effects only on a ledger that has an erasure."""
        if self._erased:
            events.record(self._tx, "erasure", intents=self._erased, runs=0, evals=0, reason=_ERASED)

    def _put_back(self, chain: list[ExportLine], outcome: Outcome, payload: dict[str, Any]) -> None:
        tx = self._tx
        if self._remembers_until is None:
            raise _LeftOut(f"{tx.agent} is not halted by a restore")
        cleared = next((line for line in chain if line.write), None)
        if cleared is None or cleared.write is None:
            raise _LeftOut("the export doesn't say how they were cleared, or an earlier Backstay wrote it")
        write = cleared.write
        kept = None if _was_erased(chain) else to_text(msgspec.convert(payload, _Payload))
        # The store knows a plan that was sent after the backup.
        row = intents.get(tx, cleared.subject) or self._insert(cleared, write, kept)
        if not self._accept_damage:
            self._check_write(row, chain, cleared, write)
        was_freed = any(line.kind == "key_freed" for line in chain)
        holds = write.fingerprint and not was_freed and (write.keyed or outcome == Outcome.UNKNOWN)
        self._conclude(
            row,
            chain,
            outcome,
            kept,
            hold=self._take_hold(write.fingerprint, cleared) if holds else None,
            attempts=1,
            idempotency_key=checked_name(write.idempotency_key, "an idempotency key"),
            first_sent_at=cleared.at / 1e6,
            returned_at=tx.now,
        )

    def _check_write(self, row: IntentRow, chain: list[ExportLine], cleared: ExportLine, write: WriteIdentity) -> None:
        """No event's hash covers a `write`, and in an export of 0.2.0 it has none of its own."""
        tool = self._catalog.release(self._tx, row.release).spec.tools.get(row.tool)
        if write.hash or tool is None or row.compensates:
            return
        facts = msgspec.convert(cleared.facts, IntentFacts)
        has_own_key = write.idempotency_key == row.id or any("follows" in line.facts for line in chain)
        identity = write.tenant, write.digest, write.keyed, write.fingerprint
        if not (has_own_key and fits_payload(chain[0].payload, tool, facts, *identity)):
            message = f"the `write` of event {cleared.id} of the export doesn't follow from the event's arguments"
            raise InvalidInput(message, hint=DAMAGED_EXPORT_HINT)

    def _take_hold(self, fingerprint: str | None, cleared: ExportLine) -> str | None:
        """Not from a newer effect that stands, as when this one had to wait for its release to be created again."""
        hold = checked_name(fingerprint, "a fingerprint")
        if holder := intents.by_hold(self._tx, hold):
            if holder.outcome in MAY_STAND and not holder.compensated_by and holder.first_sent_at > cleared.at / 1e6:
                return None
            intents.update(self._tx, holder.id, hold=None)
        return hold

    def _conclude(
        self, row: IntentRow, chain: list[ExportLine], outcome: Outcome, payload: str | None, **changes: Any
    ) -> None:
        tx, facts = self._tx, {"exported_head": chain[-1].hash}
        if not _was_erased(chain):
            conclude(tx, row, RECOVERED, outcome, facts=facts, payload=payload, **changes)
            return
        row = conclude(tx, row, RECOVERED, outcome, facts=facts, **changes)
        # The backup may hold its arguments.
        ledger.erase_payloads(tx, [row])
        intents.advance(tx, row, "erased", facts={"reason": _ERASED})
        self._erased += 1

    def _insert(self, cleared: ExportLine, write: WriteIdentity, payload: str | None) -> IntentRow:
        tx, authority = self._tx, msgspec.convert(cleared.facts, _Authority)
        for text in (cleared.subject, authority.policy, authority.run, authority.approver, write.tenant, write.digest):
            checked_name(text or "-", f"a name in event {cleared.id} of the export")
        release = self._release_of(authority, cleared.id)
        facts = msgspec.to_builtins(authority) | {"outcome": Outcome.SENDING.value, "release": release.id}
        event = events.new_event(tx.agent, tx.actor, cleared.subject, "", RECOVERED, to_text(facts), payload)
        # With no request key: its run is held or cancelled, and replays nothing.
        identity = {"tenant": write.tenant, "slot": None, "hold": None, "digest": write.digest, "keyed": write.keyed}
        sent = {"is_write": 1, "turn": 0, "checkpoint": 0, "attempts": 1, "worker": None}
        intents.insert(
            tx,
            event | facts | identity | sent | {"timeout": release.spec.timeout_of(authority.tool)},
            created_at=cleared.at / 1e6,
            compensates=authority.compensates,
            approval="approved" if authority.approver else None,
            approver=authority.approver,
        )
        return find_intent(tx, cleared.subject)

    def _release_of(self, authority: _Authority, cleared: int) -> Release:
        # After each restore an id may come to name another release.
        created = [line for line in self._creations.get(authority.release, ()) if line.id < cleared]
        digest = str(created[-1].facts.get("digest")) if created else None
        release = self._same_release(authority.release, digest)
        if authority.compensates:
            undone = intents.get(self._tx, checked_name(authority.compensates, "an effect's id"))
            if undone is None:
                raise _LeftOut("the effects that they undo are left out")
            # Whatever release's code sent it, leaving it out would have the effect undone twice.
            release = release or self._catalog.release(self._tx, undone.release)
        if release is None or authority.tool not in release.spec.tools:
            lacked = f"{authority.release} ({digest})" if digest else authority.release
            raise _LeftOut(f"the store lacks {lacked}; create it again, and repeat this")
        return release

    def _same_release(self, name: str, digest: str | None) -> Release | None:
        row = releases.find(self._tx, checked_name(digest or name, "a release"))
        if row is None or (digest is None and row.created_at > (self._remembers_until or 0)):
            return None
        return self._catalog.release(self._tx, row.id)


def _was_erased(chain: list[ExportLine]) -> bool:
    return any(line.kind == "erased" for line in chain)
