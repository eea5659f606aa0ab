"""Open items: effects that only their owner can put right."""

from backstay.core.undoing import ItemStatus
from backstay.store.transaction import Transaction

# An item whose effect has since been compensated needs nobody. It is a subquery, because a planner with no statistics
# would turn a join into a scan for each item.
_RELEASE_IF_STANDING = """(SELECT release FROM intents e
    WHERE e.agent = o.agent AND e.id = o.effect AND e.compensated_by IS NULL)"""
_FROM = f"FROM open_items o WHERE o.agent = :agent AND {_RELEASE_IF_STANDING} IS NOT NULL"


def put_items(tx: Transaction, owners: dict[str, str | None], status: ItemStatus) -> None:
    """`owners` is by effect."""
    tx.execute_many(
        """INSERT INTO open_items (agent, effect, owner, status) VALUES (:agent, :effect, :owner, :status)
        ON CONFLICT (agent, effect) DO UPDATE SET status = excluded.status""",
        ({"effect": effect, "owner": owner, "status": status} for effect, owner in owners.items()),
    )


def count_open_items(tx: Transaction) -> int:
    return int(tx.value(f"SELECT count(*) {_FROM} AND o.status = 'open'"))


def page_of_items(
    tx: Transaction,
    status: ItemStatus,
    release: str | None,
    owner: str | None,
    limit: int,
    newest_first: bool = False,
    beyond: str | None = None,
) -> list[str]:
    """The effects' ids."""
    further, direction = ("<", "DESC") if newest_first else (">", "ASC")
    conditions = {
        f"{_RELEASE_IF_STANDING} = :release": release,
        "o.owner = :owner": owner,
        f"o.effect {further} :beyond": beyond,
    }
    where = "".join(f" AND {condition}" for condition, applies in conditions.items() if applies)
    sql = f"SELECT o.effect {_FROM} AND o.status = :status{where} ORDER BY o.effect {direction} LIMIT :limit"
    rows = tx.rows(sql, status=status, release=release, owner=owner, beyond=beyond, limit=limit)
    return [effect_id for (effect_id,) in rows]
