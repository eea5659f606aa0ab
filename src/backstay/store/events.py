"""Appending events to their chains, and reading them back."""

import os
import time
from collections.abc import Iterable
from typing import Any

from backstay.core.events import AGENT_SUBJECT, Event, hash_of, seal_of
from backstay.core.values import decode, to_text
from backstay.store.cas_statements import APPEND_EVENT
from backstay.store.transaction import Transaction

_COLUMNS = "id, subject, kind, at, actor, facts, payload, hash"

_salts: list[str] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_salts.clear)


def _new_salt() -> str:
    """Draws salts by the hundred, since each draw gives up the GIL."""
    try:
        return _salts.pop()
    except IndexError:
        salt, *others = os.urandom(16 * 100).hex(" ", 16).split()
        _salts.extend(others)
        return salt


def new_event(
    agent: str, actor: str, subject: str, previous: str, kind: str, facts: str, payload: str | None
) -> dict[str, Any]:
    """Returns the parameters of `APPEND_EVENT` for the event that follows the hash `previous`."""
    at = time.time_ns() // 1000
    salt, seal = None, ""
    if payload is not None:
        salt = _new_salt()
        seal = seal_of(salt, payload)
    return {
        "agent": agent,
        "subject": subject,
        "kind": kind,
        "at": at,
        "actor": actor,
        "facts": facts,
        "salt": salt,
        "payload": payload,
        "hash": hash_of(previous, agent, subject, kind, at, actor, facts, seal),
    }


def append(
    tx: Transaction, subject: str, previous: str, kind: str, facts: dict[str, Any], payload: str | None = None
) -> str:
    """Appends an event to a chain, and returns the chain's new head."""
    event = new_event(tx.agent, tx.actor, subject, previous, kind, to_text(facts), payload)
    tx.execute(APPEND_EVENT, **event)
    return str(event["hash"])


def record(tx: Transaction, kind: str, /, **facts: Any) -> None:
    """Appends an event to the agent's own chain."""
    tx.execute("INSERT INTO agents (agent) VALUES (:agent) ON CONFLICT DO NOTHING")
    previous = tx.value("SELECT head FROM agents WHERE agent = :agent")
    head = append(tx, AGENT_SUBJECT, previous, kind, facts)
    tx.execute("UPDATE agents SET head = :head WHERE agent = :agent", head=head)


def of_subjects(tx: Transaction, subjects: Iterable[str]) -> dict[str, list[Event]]:
    """Returns the chain of each of these subjects."""
    sql = f"SELECT {_COLUMNS} FROM events WHERE agent = :agent AND subject IN ({{values}})"
    chains: dict[str, list[Event]] = {}
    for row in sorted(tx.rows_among(sql, subjects)):
        chains.setdefault(row[1], []).append(_as_event(row))
    return chains


def cleared_after(tx: Transaction, subject: str, others: Iterable[str]) -> set[str]:
    """Returns those of the other intents that were cleared after this one was first recorded."""
    sql = "SELECT id, subject, kind FROM events WHERE agent = :agent AND subject IN ({values})"
    rows = list(tx.rows_among(sql, [subject, *others]))
    first = min(number for number, each, _ in rows if each == subject)
    return {each for number, each, kind in rows if kind == "cleared" and number > first}


def of_agent(tx: Transaction, kinds: Iterable[str]) -> list[Event]:
    """Returns the events of these kinds on the agent's own chain, oldest first."""
    sql = f"SELECT {_COLUMNS} FROM events WHERE agent = :agent AND subject = '' AND kind IN ({{values}})"
    return [_as_event(row) for row in sorted(tx.rows_among(sql, kinds))]


def latest_of_agent(tx: Transaction, kinds: Iterable[str], release: str | None = None) -> Event | None:
    """Returns the agent's latest event of these kinds. With `release`, of those whose first fact names it."""
    prefix = to_text({"release": release})[:-1] if release else ""
    # `+ 0` keeps the planner from walking the whole ledger backwards.
    sql = f"""SELECT {_COLUMNS} FROM events WHERE agent = :agent AND subject = '' AND kind IN ({{values}})
        AND substr(facts, 1, {len(prefix)}) = :prefix ORDER BY id + 0 DESC LIMIT 1"""
    return next(map(_as_event, tx.rows_among(sql, kinds, prefix=prefix)), None)


def recomputed_head(tx: Transaction, subject: str) -> str:
    """Returns the hash that a chain's events lead to, whatever hashes are stored."""
    sql = """SELECT id, kind, at, actor, facts, seal, salt, payload FROM events
        WHERE agent = :agent AND subject = :subject"""
    head = ""
    for _, kind, at, actor, facts, seal, salt, payload in sorted(tx.rows(sql, subject=subject)):
        seal = seal or "" if payload is None else seal_of(salt or "", payload)
        head = hash_of(head, tx.agent, subject, kind, at, actor, facts, seal)
    return head


def _as_event(row: Any) -> Event:
    number, subject, kind, at, actor, facts, payload, digest = row
    return Event(number, subject, kind, at / 1e6, actor, decode(facts), payload and decode(payload), digest)
