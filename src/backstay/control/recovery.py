"""Puts the effects that a restored store lacks back on its ledger, from a newer export.

Each then holds its business key again, and can be undone.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from backstay.control.budgets import count_after
from backstay.control.compensation.plan import mark_items
from backstay.control.exports import DAMAGED_EXPORT_HINT, ExportChecker, ExportLine, WriteIdentity, read_export
from backstay.control.halting import LEFT_OUT
from backstay.control.verification import RECOVERED, IntentFacts, fits_payload
from backstay.core.budgets import meters_of
from backstay.core.calls import UNSETTLED, IntentRow, Outcome
from backstay.core.errors import InvalidInput
from backstay.core.events import AGENT_SUBJECT
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.runs import RunStatus
from backstay.core.values import checked_name, to_text
from backstay.engine.catalog import Catalog
from backstay.engine.effects import find_intent
from backstay.engine.settlement import SETTLED, record_outcome
from backstay.store import (
    Store,
    agents,
    backups,
    budgets,
    compensations,
    events,
    intents,
    ledger,
    pruning,
    releases,
    runs,
    webhooks,
)
from backstay.store.transaction import Transaction

MAY_STAND = (Outcome.SUCCEEDED, *UNSETTLED)
_ERASED = "the export shows that it was erased"
_LINES_A_LOOKUP = 500
_DECISIONS_ON_AN_EFFECT = ("rejected", "resolved", "erased", "key_freed", "compensated", "item_closed")
_HELD = "the restored store has forgotten some of its effects, and would send them again"


class _Authority(Record, frozen=True, omit_defaults=True):
    """What allowed an effect, read from the event that cleared it."""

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
    """An effect can't be put back. The message says why, and what to do about it."""


class Recovery:
    """Puts one agent's effects back, in one transaction. `creations` are the export's `release_created` events."""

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
        """Settles an unknown effect with the answer that came after the backup, or after an earlier export's end."""
        outcome = chain[-1].facts.get("outcome")
        if self._remembers_until is not None and outcome in SETTLED:
            receipt = to_text({"receipt": payload["receipt"]}) if "receipt" in payload else None
            self._conclude(unknown, chain, Outcome(outcome), receipt)

    def close_item(self, chain: list[ExportLine]) -> None:
        """Closes an effect's item if the export shows that it was closed.

        It may have been undone by hand, and must not be compensated as well.
        """
        closed = next((line for line in chain if line.kind == "item_closed"), None)
        if closed is None or self._remembers_until is None:
            return
        if any(position.item != "closed" for position in compensations.among(self._tx, (closed.subject,))):
            note = str((closed.payload or {}).get("note", ""))
            payload = to_text({"note": note}) if note and not _was_erased(chain) else None
            mark_items(self._tx, self._catalog, [find_intent(self._tx, closed.subject)], "closed", payload)

    def put_back(self, chain: list[ExportLine], outcome: Outcome, payload: dict[str, Any]) -> str | None:
        """Puts an effect back, or returns why it can't. Give them oldest first, as a compensation needs its effect."""
        try:
            self._put_back(chain, Outcome.UNKNOWN if outcome in UNSETTLED else outcome, payload)
        except _LeftOut as why:
            return str(why)
        return None

    def finish(self) -> None:
        """Records an erasure if any effect was erased.

        A plan of compensations looks for erased effects only on a ledger that has an erasure.
        """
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
        """Checks a line's `write` against the event's arguments.

        No event's hash covers a `write`, and in an export of 0.2.0 it has none of its own.
        """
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
        """Frees the fingerprint for this effect and returns it, unless a newer effect that stands holds it.

        That happens when this one had to wait for its release to be created again.
        """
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
            record_outcome(tx, row, RECOVERED, outcome, facts=facts, payload=payload, **changes)
            return
        row = record_outcome(tx, row, RECOVERED, outcome, facts=facts, **changes)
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


class LostEffect(Record, frozen=True):
    """An effect that stands, or may, and that the restored store lacked. A compensation counts, and has no run."""

    agent: str
    id: str
    at: float
    run: str | None
    release: str | None
    tool: str | None
    outcome: Outcome
    key: str | None
    args: Any
    receipt: Any
    left_out: str | None = None
    """Why it is not back on the ledger, so that its business key is free."""


class LostAction(Record, frozen=True):
    """Something that an operator did, and that the restored store lacks."""

    agent: str
    at: float
    actor: str
    kind: str
    facts: dict[str, Any]


class RecoveryReport(Record, frozen=True):
    """What the exports knew and the restored store did not."""

    effects: list[LostEffect]
    actions: list[LostAction]
    held_runs: int
    cancelled_runs: int
    known_until: float | None
    """The export's last event. Nothing is known of what came later."""
    has_gap: bool = False
    """Events are missing between the store's last and the export's first, so effects may be too."""


def recover_from_exports(store: Store, paths: list[Path], actor: str, *, accept_damage: bool = False) -> RecoveryReport:
    """Checks the exports, puts the lost effects back, and stops their runs from repeating them."""
    checker = None if accept_damage else ExportChecker(store)
    chains: dict[str, dict[str, list[ExportLine]]] = {}
    creations: dict[str, list[ExportLine]] = {}
    actions, last_at = [], 0
    for line, is_known in _compared(store, paths, checker):
        last_at = max(last_at, line.at)
        if line.kind == "release_created":
            creations.setdefault(line.agent, []).append(line)
        if is_known:
            continue
        if line.subject != AGENT_SUBJECT:
            chains.setdefault(line.agent, {}).setdefault(line.subject, []).append(line)
        if line.subject == AGENT_SUBJECT or line.kind in _DECISIONS_ON_AN_EFFECT:
            facts = ({"effect": line.subject} if line.subject else {}) | line.facts
            actions.append(LostAction(line.agent, line.at / 1e6, line.actor, line.kind, facts))

    for agent, created in creations.items():
        with store.read(checked_name(agent, "an agent")) as tx:
            _check_is_of_this_store(tx, created, last_at / 1e6)

    has_gap = checker.finish() if checker else False

    effects, held, cancelled = [], 0, 0
    for agent, of_agent in chains.items():
        with store.write(checked_name(agent, "an agent"), actor) as tx:
            before, catalog = webhooks.last_event(tx), Catalog()
            found, tenants = _recover_chains(tx, list(of_agent.values()), creations.get(agent, []), accept_damage)
            count_after(tx, catalog, meters_of(catalog.snapshot(tx).policy, budgets.meter_ids(tx)), before)
            newly_held, newly_cancelled = _fence_runs(tx, tenants)
        effects += found
        held, cancelled = held + newly_held, cancelled + newly_cancelled
    with store.write("", actor) as tx:
        for action in actions:
            if action.kind == "token_revoked":
                backups.end_suspension(tx, str(action.facts.get("token")), trusted=False)
    return RecoveryReport(effects, actions, held, cancelled, last_at / 1e6 or None, has_gap)


def _compared(store: Store, paths: list[Path], checker: ExportChecker | None) -> Iterator[tuple[ExportLine, bool]]:
    """Yields each event with whether it is known: to the store, or from an export that overlaps this one."""
    lines, listed = (line for path in paths for line in read_export(path)), set()
    while page := list(islice(lines, _LINES_A_LOOKUP)):
        with store.read("") as tx:
            stored = backups.stored_events(tx, (line.id for _, line, _ in page))
            pruned = pruning.pruned_among(tx, (line.id for _, line, _ in page))
        for place, line, written in page:
            if pruned.get(line.id) == line.hash:
                continue
            same_id = stored.get(line.id)
            if checker:
                checker.see(place, line, written, same_id)
            is_stored = same_id is not None and same_id.hash == line.hash
            yield line, is_stored or line.hash in listed
            if not is_stored:
                listed.add(line.hash)


def _check_is_of_this_store(tx: Transaction, creations: list[ExportLine], exported_until: float) -> None:
    """Refuses the export of another store.

    Another store's effects, such as those of staging, would hold their keys here and never be sent.
    """
    every = releases.every(tx)
    # An agent that is newer than the backup is created again only after the export's end.
    if not every or every[0].created_at > exported_until:
        return
    theirs = [line for line in creations if line.facts.get("release") == every[0].id]
    if theirs and backups.event_hashes(tx, (line.id for line in theirs)).isdisjoint(line.hash for line in theirs):
        raise InvalidInput(
            f"the export is of another store, which created its own {every[0].id} of {tx.agent}",
            hint="Give it the export of the store that was lost.",
        )


def _recover_chains(
    tx: Transaction, chains: list[list[ExportLine]], creations: list[ExportLine], accept_damage: bool
) -> tuple[list[LostEffect], dict[str, str | None]]:
    """Puts one agent's lost effects back. Returns them, and the tenant of each of their runs."""
    catalog = Catalog()
    recovery = Recovery(tx, catalog, creations, accept_damage)
    effects, tenants = [], {}
    for chain in sorted((sorted(chain, key=lambda line: line.id) for chain in chains), key=_when_sent):
        payload = {name: value for line in chain for name, value in (line.payload or {}).items()}
        known = intents.get(tx, checked_name(chain[0].subject, "an effect's id"))
        try:
            if known and known.outcome == Outcome.UNKNOWN:
                recovery.settle(known, chain, payload)
            elif effect := _effect_of(tx, catalog, known, chain, payload):
                effects.append(replace(effect, left_out=recovery.put_back(chain, effect.outcome, payload)))
                if effect.run:
                    tenants[effect.run] = next((line.write.tenant for line in chain if line.write), None)
        except msgspec.ValidationError as error:
            raise InvalidInput(f"event {chain[0].id} of the export is malformed: {error}") from None
        recovery.close_item(chain)
    recovery.finish()
    keyed = {chain[0].subject for chain in chains if any(line.write and line.write.keyed for line in chain)}
    left_out = [effect.id for effect in effects if effect.left_out and (effect.key or effect.id in keyed)]
    if left_out and backups.remembers_until(tx) is not None:
        events.record(tx, LEFT_OUT, effects=left_out)
    return effects, tenants


def _when_sent(chain: list[ExportLine]) -> int:
    return next((line.id for line in chain if line.kind == "cleared"), chain[0].id)


def _effect_of(
    tx: Transaction, catalog: Catalog, known: IntentRow | None, chain: list[ExportLine], payload: dict[str, Any]
) -> LostEffect | None:
    """Returns a chain's effect if it is a write that may stand and the store doesn't know that."""
    if known and (known.outcome in MAY_STAND or _was_recovered(tx, known.id)):
        return None
    facts: dict[str, Any] = {"run": known.run, "release": known.release, "tool": known.tool} if known else {}
    for line in chain:
        facts |= line.facts
    if facts.get("outcome") not in MAY_STAND:
        return None
    fields = {name: facts.get(name) for name in ("run", "release", "tool", "outcome")}
    fields |= {name: payload.get(name) for name in ("key", "args", "receipt")}
    fields |= {"agent": tx.agent, "id": chain[0].subject, "at": chain[0].at / 1e6}
    effect = msgspec.convert(fields, LostEffect)
    if effect.release and effect.tool and releases.find(tx, effect.release) and not any(line.write for line in chain):
        tool = catalog.release(tx, effect.release).spec.tools.get(effect.tool)
        if tool and tool.effect == "read":
            return None
    return effect


def _was_recovered(tx: Transaction, effect_id: str) -> bool:
    return any(event.kind == RECOVERED for event in events.of_subjects(tx, [effect_id])[effect_id])


def _fence_runs(tx: Transaction, tenants: dict[str, str | None]) -> tuple[int, int]:
    """Holds these runs, or enters them as cancelled if the store never knew them. Returns both counts."""
    every, epoch = releases.every(tx), agents.get(tx).epoch
    held = cancelled = 0
    for run_id, tenant in tenants.items() if every else ():
        run = runs.get(tx, checked_name(run_id, "a run id"))
        if run is None:
            runs.insert(tx, run_id, tenant and checked_name(tenant, "a tenant"), every[-1].id, epoch)
            runs.update(tx, run_id, status=RunStatus.CANCELLED)
            cancelled += 1
        elif run.status != RunStatus.CANCELLED and run.blocked != _HELD:
            runs.update(tx, run_id, blocked=_HELD, blocked_by=None)
            held += 1
    if held or cancelled:
        events.record(tx, "forgotten_runs_fenced", held=held, cancelled=cancelled)
    return held, cancelled
