"""The agent's row: its epoch, its halt and its policy."""

from contextlib import suppress

import msgspec

from backstay.core.canonical import digest_value
from backstay.core.errors import Damaged
from backstay.core.policy import DEFAULT_POLICY_ID, Policy
from backstay.core.record import Record
from backstay.core.values import to_text
from backstay.store import events
from backstay.store.transaction import Transaction, assignments, columns


class AgentRow(Record, frozen=True):
    epoch: int = 0
    halted: str | None = None
    policy: str = DEFAULT_POLICY_ID
    policy_epoch: int = 0
    """The epoch at which the policy came into force."""
    head: str = ""
    queued_at_most: int = 0
    saves_wait_until: float = 0


class Drift(Record, frozen=True):
    release: str
    source: str
    detail: str
    created_at: float


def get(tx: Transaction) -> AgentRow:
    return tx.one(AgentRow, f"SELECT {columns(AgentRow)} FROM agents WHERE agent = :agent") or AgentRow()


def names(tx: Transaction) -> list[str]:
    return [name for (name,) in tx.rows("SELECT agent FROM agents ORDER BY agent")]


def raise_epoch(tx: Transaction) -> int:
    """Every change of what may run calls this, which fails the swaps of all cached snapshots."""
    return int(
        tx.value(
            """INSERT INTO agents (agent, epoch) VALUES (:agent, 1)
            ON CONFLICT (agent) DO UPDATE SET epoch = agents.epoch + 1 RETURNING epoch"""
        )
    )


def update(tx: Transaction, **changes: object) -> None:
    tx.execute(f"UPDATE agents SET {assignments(changes)} WHERE agent = :agent", **changes)


def halt(tx: Transaction, reason: str) -> None:
    """Stops all writes, on the record."""
    epoch = raise_epoch(tx)
    update(tx, halted=reason)
    events.record(tx, "halted", reason=reason, epoch=epoch)


def resume(tx: Transaction, reason: str | None) -> None:
    """Lifts a halt, on the record."""
    epoch = raise_epoch(tx)
    update(tx, halted=None)
    events.record(tx, "resumed", reason=reason, epoch=epoch)


def policy(tx: Transaction, policy_id: str) -> Policy | None:
    """None if there is no such policy. Raises `Damaged` if it doesn't match its digest."""
    if policy_id == DEFAULT_POLICY_ID:
        return Policy()
    for body, digest in tx.rows("SELECT body, digest FROM policies WHERE agent = :agent AND id = :id", id=policy_id):
        with suppress(msgspec.DecodeError):
            if digest_value(rules := msgspec.json.decode(body, type=Policy)) == digest:
                return rules
        raise Damaged(f"policy {policy_id} no longer matches its digest", hint="Run `backstay policy set FILE`.")
    return None


def policy_with_digest(tx: Transaction, digest: str) -> str | None:
    """The id of the stored policy that has this digest."""
    found: str | None = tx.value("SELECT id FROM policies WHERE agent = :agent AND digest = :digest", digest=digest)
    return found


def store_policy(tx: Transaction, rules: Policy, digest: str) -> str:
    """The same rules keep the same id. They are written again, which mends a damaged copy."""
    if rules == Policy():
        return DEFAULT_POLICY_ID
    if known := policy_with_digest(tx, digest):
        tx.execute("UPDATE policies SET body = :body WHERE agent = :agent AND id = :id", id=known, body=to_text(rules))
        return known
    policy_id = f"p{tx.value('SELECT count(*) + 1 FROM policies WHERE agent = :agent')}"
    tx.execute(
        """INSERT INTO policies (agent, id, digest, creator, created_at, body)
        VALUES (:agent, :id, :digest, :creator, {now}, :body)""",
        id=policy_id,
        digest=digest,
        creator=tx.actor,
        body=to_text(rules),
    )
    return policy_id


def set_scratch_policy(tx: Transaction, rules: Policy) -> None:
    """Puts a policy in force in a test's own store, unchecked. Budgets are left out: they bound production."""
    rules = msgspec.structs.replace(rules, budgets=[])
    update(tx, policy=store_policy(tx, rules, digest_value(rules)))


def drift(tx: Transaction) -> list[Drift]:
    return tx.all(Drift, f"SELECT {columns(Drift)} FROM drift WHERE agent = :agent ORDER BY release, source")


def set_drift(tx: Transaction, release: str, source: str, detail: str | None) -> None:
    tx.execute(
        "DELETE FROM drift WHERE agent = :agent AND release = :release AND source = :source",
        release=release,
        source=source,
    )
    if detail is not None:
        tx.execute(
            "INSERT INTO drift VALUES (:agent, :release, :source, :detail, {now})",
            release=release,
            source=source,
            detail=detail,
        )
