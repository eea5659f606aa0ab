"""Open items: effects that only their owner can put right."""

from backstay.core.undoing import ItemStatus
from backstay.store.transaction import Transaction

# An item whose effect has since been compensated needs nobody.
_FROM = """FROM open_items o CROSS JOIN intents e
    WHERE o.agent = :agent AND e.agent = o.agent AND e.id = o.effect AND e.compensated_by IS NULL"""


def put(tx: Transaction, effect_id: str, owner: str | None, status: ItemStatus) -> None:
    tx.execute(
        """INSERT INTO open_items (agent, effect, owner, status) VALUES (:agent, :effect, :owner, :status)
        ON CONFLICT (agent, effect) DO UPDATE SET status = excluded.status""",
        effect=effect_id,
        owner=owner,
        status=status,
    )


def count_open(tx: Transaction) -> int:
    return int(tx.value(f"SELECT count(*) {_FROM} AND o.status = 'open'"))


def page(
    tx: Transaction, status: ItemStatus, release: str | None, owner: str | None, beyond: str | None, limit: int
) -> list[str]:
    """The effects' ids, oldest first."""
    conditions = " AND e.release = :release" * bool(release) + " AND o.owner = :owner" * bool(owner)
    sql = f"""SELECT o.effect {_FROM} AND o.status = :status AND o.effect > :beyond{conditions}
        ORDER BY o.effect LIMIT :limit"""
    rows = tx.rows(sql, status=status, release=release, owner=owner, beyond=beyond or "", limit=limit)
    return [effect_id for (effect_id,) in rows]
