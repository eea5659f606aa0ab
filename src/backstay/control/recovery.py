"""Putting a forgotten effect back on a restored store's ledger, so that it holds its key and can be undone."""

from typing import Any

import msgspec

from backstay.control.exports import Line
from backstay.core.calls import UNSETTLED, Outcome
from backstay.core.intents import IntentRow
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.values import checked_name, to_text
from backstay.engine.catalog import Catalog
from backstay.engine.effects import find_intent
from backstay.engine.settlement import conclude
from backstay.store import events, intents, releases, restores
from backstay.store.restores import Identity
from backstay.store.transaction import Transaction

RECOVERED = "recovered"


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
    """Of one agent, in one transaction. `created` has the digest of each release that the store has forgotten."""

    def __init__(self, tx: Transaction, catalog: Catalog, created: dict[str, str]) -> None:
        self._tx = tx
        self._catalog = catalog
        self._created = created
        self._remembers_until = restores.remembers_until(tx)

    def put_back(self, chain: list[Line], outcome: Outcome, payload: dict[str, Any]) -> str | None:
        """Says why not, if it can't. Effects must come oldest first, as a later one takes an earlier one's key."""
        try:
            self._put_back(chain, Outcome.UNKNOWN if outcome in UNSETTLED else outcome, payload)
        except _LeftOut as why:
            return str(why)
        return None

    def _put_back(self, chain: list[Line], outcome: Outcome, payload: dict[str, Any]) -> None:
        tx, kinds = self._tx, {line.kind for line in chain}
        if self._remembers_until is None:
            raise _LeftOut(f"{tx.agent} is not halted by a restore")
        cleared = next((line for line in chain if line.write), None)
        if cleared is None or cleared.write is None:
            raise _LeftOut("the export doesn't say how they were cleared, or an earlier Backstay wrote it")
        write = cleared.write
        kept = None if "erased" in kinds else to_text(msgspec.convert(payload, _Payload))
        # The store knows a plan that was sent after the backup.
        row = intents.get(tx, cleared.subject) or self._insert(cleared, write, kept)
        holds = write.fingerprint and "key_freed" not in kinds and (write.keyed or outcome == Outcome.UNKNOWN)
        hold = checked_name(write.fingerprint or "", "a fingerprint") if holds else None
        if hold and (earlier := intents.by_hold(tx, hold)):
            intents.update(tx, earlier.id, hold=None)
        row = conclude(
            tx,
            row,
            RECOVERED,
            outcome,
            facts={"exported_head": chain[-1].hash},
            payload=kept,
            hold=hold,
            attempts=1,
            idempotency_key=checked_name(write.idempotency_key, "an idempotency key"),
            first_sent_at=cleared.at / 1e6,
            returned_at=tx.now,
        )
        if kept is None:
            intents.advance(tx, row, "erased", facts={"reason": "the export shows that it was erased"})

    def _insert(self, cleared: Line, write: Identity, payload: str | None) -> IntentRow:
        tx, authority = self._tx, msgspec.convert(cleared.facts, _Authority)
        for text in (cleared.subject, authority.policy, authority.run, authority.approver, write.tenant, write.digest):
            checked_name(text or "-", f"a name in event {cleared.id} of the export")
        release = self._release_of(authority)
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

    def _release_of(self, authority: _Authority) -> Release:
        release = self._same_release(authority.release)
        if authority.compensates:
            undone = intents.get(self._tx, checked_name(authority.compensates, "an effect's id"))
            if undone is None:
                raise _LeftOut("the effects that they undo are left out")
            # Whatever release's code sent it, leaving it out would have the effect undone twice.
            release = release or self._catalog.release(self._tx, undone.release)
        if release is None or authority.tool not in release.spec.tools:
            digest = f" ({self._created[authority.release]})" if authority.release in self._created else ""
            raise _LeftOut(f"the store lacks {authority.release}{digest}; create it again, and repeat this")
        return release

    def _same_release(self, name: str) -> Release | None:
        """An id that was given out after the backup may now name another release."""
        digest = self._created.get(name)
        row = releases.find(self._tx, checked_name(digest or name, "a release"))
        if row is None or (digest is None and row.created_at > (self._remembers_until or 0)):
            return None
        return self._catalog.release(self._tx, row.id)
