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
    """An agent's row. The defaults stand for an agent that has none yet."""

    epoch: int = 0
    halted: str | None = None
    policy: str = DEFAULT_POLICY_ID
    policy_epoch: int = 0
    """The epoch at which the policy came into force."""
    head: str = ""
    queued_at_most: int = 0
    saves_wait_until: float = 0


class Drift(Record, frozen=True):
    """One source's report that what runs differs from a release."""

    release: str
    source: str
    detail: str
    created_at: float


def get(tx: Transaction) -> AgentRow:
    """Returns the agent's row."""
    return tx.one(AgentRow, f"SELECT {columns(AgentRow)} FROM agents WHERE agent = :agent") or AgentRow()


def names(tx: Transaction) -> list[str]:
    """Returns the names of all the store's agents."""
    return [name for (name,) in tx.rows("SELECT agent FROM agents ORDER BY agent")]


def raise_epoch(tx: Transaction) -> int:
    """Raises the epoch and returns it, so that no cached snapshot clears a call. Call it when what may run changes."""
    return int(
        tx.value(
            """INSERT INTO agents (agent, epoch) VALUES (:agent, 1)
            ON CONFLICT (agent) DO UPDATE SET epoch = agents.epoch + 1 RETURNING epoch"""
        )
    )


def update(tx: Transaction, **changes: object) -> None:
    """Sets columns of the agent's row."""
    tx.execute(f"UPDATE agents SET {assignments(changes)} WHERE agent = :agent", **changes)


def halt(tx: Transaction, reason: str) -> None:
    """Stops all writes, and records that."""
    epoch = raise_epoch(tx)
    update(tx, halted=reason)
    events.record(tx, "halted", reason=reason, epoch=epoch)


def resume(tx: Transaction, reason: str | None) -> None:
    """Lifts a halt, and records that."""
    epoch = raise_epoch(tx)
    update(tx, halted=None)
    events.record(tx, "resumed", reason=reason, epoch=epoch)


def policy(tx: Transaction, policy_id: str) -> Policy | None:
    """Returns a stored policy, or None. Raises `Damaged` if it doesn't match its digest."""
    if policy_id == DEFAULT_POLICY_ID:
        return Policy()
    for body, digest in tx.rows("SELECT body, digest FROM policies WHERE agent = :agent AND id = :id", id=policy_id):
        with suppress(msgspec.DecodeError):
            if digest_value(rules := msgspec.json.decode(body, type=Policy)) == digest:
                return rules
        raise Damaged(f"policy {policy_id} no longer matches its digest", hint="Run `backstay policy set FILE`.")
    return None


def policy_with_digest(tx: Transaction, digest: str) -> str | None:
    """Returns the id of the stored policy that has this digest."""
    found: str | None = tx.value("SELECT id FROM policies WHERE agent = :agent AND digest = :digest", digest=digest)
    return found


def store_policy(tx: Transaction, rules: Policy, digest: str) -> str:
    """Stores a policy and returns its id. Known rules keep their id and are rewritten, which mends a damaged copy."""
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
    """Returns all the drift that is reported now."""
    return tx.all(Drift, f"SELECT {columns(Drift)} FROM drift WHERE agent = :agent ORDER BY release, source")


def set_drift(tx: Transaction, release: str, source: str, detail: str | None) -> None:
    """Replaces what one source reports of a release. None withdraws the report."""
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
