"""What a newer export of the ledger knows and a restored store doesn't."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import msgspec

from backstay.core.calls import UNSETTLED, Outcome
from backstay.core.errors import InvalidInput
from backstay.core.events import AGENT_SUBJECT
from backstay.core.record import Record
from backstay.core.runs import RunStatus
from backstay.core.values import checked_name
from backstay.engine.catalog import Catalog
from backstay.store import Store, agents, events, intents, releases, restores, runs
from backstay.store.transaction import Transaction

_LINES_A_LOOKUP = 500
_LONGEST_LINE = 32 << 20
_DECISIONS_ON_AN_EFFECT = ("rejected", "resolved", "erased", "key_freed", "compensated")
_HELD = "the restored store has forgotten some of its effects, and would send them again"


class ForgottenEffect(Record, frozen=True):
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


class ForgottenAction(Record, frozen=True):
    agent: str
    at: float
    actor: str
    kind: str
    facts: dict[str, Any]


class Forgotten(Record, frozen=True):
    effects: list[ForgottenEffect]
    actions: list[ForgottenAction]
    held_runs: int
    cancelled_runs: int
    known_until: float | None
    """The export's last event. Nothing is known of what came later."""


class _Line(msgspec.Struct):
    id: Annotated[int, msgspec.Meta(ge=0, le=2**53)]
    agent: str
    subject: str
    kind: str
    at: Annotated[int, msgspec.Meta(ge=0, le=2**53)]
    actor: str
    facts: dict[str, Any]
    hash: str
    payload: dict[str, Any] | None = None


def take_in_exports(store: Store, paths: list[Path], actor: str) -> Forgotten:
    """Lists what was forgotten, and keeps the runs that made those effects from making them again."""
    chains: dict[str, dict[str, list[_Line]]] = {}
    actions, last_at = [], 0
    for line, is_known in _compared(store, paths):
        last_at = max(last_at, line.at)
        if is_known:
            continue
        if line.subject != AGENT_SUBJECT:
            chains.setdefault(line.agent, {}).setdefault(line.subject, []).append(line)
        if line.subject == AGENT_SUBJECT or line.kind in _DECISIONS_ON_AN_EFFECT:
            facts = ({"effect": line.subject} if line.subject else {}) | line.facts
            actions.append(ForgottenAction(line.agent, line.at / 1e6, line.actor, line.kind, facts))

    effects, held, cancelled = [], 0, 0
    for agent, of_agent in chains.items():
        with store.read(checked_name(agent, "an agent")) as tx:
            catalog = Catalog()
            found = [effect for chain in of_agent.values() if (effect := _effect_of(tx, catalog, chain))]
        effects += found
        with store.write(agent, actor) as tx:
            counts = _fence_runs(tx, {effect.run for effect in found if effect.run})
        held, cancelled = held + counts[0], cancelled + counts[1]
    with store.write("", actor) as tx:
        for action in actions:
            if action.kind == "token_revoked":
                restores.end_suspension(tx, str(action.facts.get("token")), trusted=False)
    return Forgotten(effects, actions, held, cancelled, last_at / 1e6 or None)


def _compared(store: Store, paths: list[Path]) -> Iterator[tuple[_Line, bool]]:
    """Each event with whether it is known: to the store, or from an export that overlaps this one."""
    lines, listed = (line for path in paths for line in _read(path)), set()
    while page := list(islice(lines, _LINES_A_LOOKUP)):
        with store.read("") as tx:
            stored = restores.event_hashes(tx, (line.id for line in page))
        for line in page:
            yield line, line.hash in stored or line.hash in listed
            if line.hash not in stored:
                listed.add(line.hash)


def _read(path: Path) -> Iterator[_Line]:
    decode, number = msgspec.json.Decoder(_Line).decode, 1
    try:
        with path.open(encoding="utf-8-sig") as file:
            while text := file.readline(_LONGEST_LINE):
                if text.strip():
                    yield decode(text)
                number += 1
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInput(
            f"{path}, line {number}, is not an event in UTF-8: {error}",
            hint="Give it the lines of `backstay ledger export`, without --json. Remove a last line that was cut off.",
        ) from None


def _effect_of(tx: Transaction, catalog: Catalog, chain: list[_Line]) -> ForgottenEffect | None:
    chain.sort(key=lambda line: line.id)
    known = intents.get(tx, chain[0].subject)
    if known and (known.outcome == Outcome.SUCCEEDED or known.outcome in UNSETTLED):
        return None
    facts: dict[str, Any] = {"run": known.run, "release": known.release, "tool": known.tool} if known else {}
    payload: dict[str, Any] = {}
    for line in chain:
        facts |= line.facts
        payload |= line.payload or {}
    if facts.get("outcome") not in (Outcome.SUCCEEDED, *UNSETTLED):
        return None
    fields = {name: facts.get(name) for name in ("run", "release", "tool", "outcome")}
    fields |= {name: payload.get(name) for name in ("key", "args", "receipt")}
    try:
        effect = msgspec.convert(
            fields | {"agent": tx.agent, "id": chain[0].subject, "at": chain[0].at / 1e6}, ForgottenEffect
        )
    except msgspec.ValidationError as error:
        raise InvalidInput(f"event {chain[0].id} of the export is malformed: {error}") from None
    if effect.release and effect.tool and releases.find(tx, effect.release):
        tool = catalog.release(tx, effect.release).spec.tools.get(effect.tool)
        if tool and tool.effect == "read":
            return None
    return effect


def _fence_runs(tx: Transaction, ids: set[str]) -> tuple[int, int]:
    """How many it held, and how many of those that the store never knew it entered as cancelled."""
    every, epoch = releases.every(tx), agents.get(tx).epoch
    held = cancelled = 0
    for run_id in ids if every else ():
        run = runs.get(tx, checked_name(run_id, "a run id"))
        if run is None:
            runs.insert(tx, run_id, None, every[-1].id, epoch)
            runs.update(tx, run_id, status=RunStatus.CANCELLED)
            cancelled += 1
        elif run.status != RunStatus.CANCELLED and run.blocked != _HELD:
            runs.update(tx, run_id, blocked=_HELD, blocked_by=None)
            held += 1
    if held or cancelled:
        events.record(tx, "forgotten_runs_fenced", held=held, cancelled=cancelled)
    return held, cancelled
