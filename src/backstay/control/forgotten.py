"""What a newer export of the ledger knows and a restored store doesn't."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from backstay.control.budgets.counting import count_after
from backstay.control.exports import ExportLine, read_export
from backstay.control.halting import LEFT_OUT
from backstay.control.recovery import MAY_STAND, Recovery
from backstay.control.verification.exports import ExportChecker
from backstay.control.verification.intents import RECOVERED
from backstay.core.budgets import meters_of
from backstay.core.calls import Outcome
from backstay.core.errors import InvalidInput
from backstay.core.events import AGENT_SUBJECT
from backstay.core.intents import IntentRow
from backstay.core.record import Record
from backstay.core.runs import RunStatus
from backstay.core.values import checked_name
from backstay.engine.catalog import Catalog
from backstay.store import Store, agents, backups, budgets, events, intents, pruning, releases, runs, webhooks
from backstay.store.transaction import Transaction

_LINES_A_LOOKUP = 500
_DECISIONS_ON_AN_EFFECT = ("rejected", "resolved", "erased", "key_freed", "compensated", "item_closed")
_HELD = "the restored store has forgotten some of its effects, and would send them again"


class LostEffect(Record, frozen=True):
    """It stands, or may. Compensations count, and have no run."""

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
    agent: str
    at: float
    actor: str
    kind: str
    facts: dict[str, Any]


class RecoveryReport(Record, frozen=True):
    effects: list[LostEffect]
    actions: list[LostAction]
    held_runs: int
    cancelled_runs: int
    known_until: float | None
    """The export's last event. Nothing is known of what came later."""
    has_gap: bool = False
    """Events are missing between the store's last and the export's first, so effects may be too."""


def recover_from_exports(store: Store, paths: list[Path], actor: str, *, accept_damage: bool = False) -> RecoveryReport:
    """Checks the exports, lists what was forgotten, puts those effects back, and stops their runs repeating them."""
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
    """Each event with whether it is known: to the store, or from an export that overlaps this one."""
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
    """Another store's effects, such as those of staging, would hold their keys here and never be sent."""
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
    """The effects among one agent's forgotten chains, and by run of theirs its tenant."""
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
    """None unless it is a write that may stand, and the store doesn't know that."""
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
    """How many of these runs it held, and how many that the store never knew it entered as cancelled."""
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
