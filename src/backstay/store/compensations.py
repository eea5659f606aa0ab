"""Effects that may stand, with the latest compensation and the open item of each."""

from collections import Counter

from backstay.core.calls import Outcome
from backstay.core.undoing import HOLD_PREFIX, ItemStatus, Selection, UndoFacts
from backstay.store.cas_statements import OPEN
from backstay.store.rehearsals import standing_by_tool
from backstay.store.transaction import Transaction, as_records

_EFFECTS = """SELECT id, release, tool, outcome, compensated_by FROM intents
    WHERE agent = :agent AND is_write = 1 AND compensates IS NULL
        AND outcome NOT IN ('AUTHORIZED', 'AWAITING_APPROVAL', 'FAILED', 'NOT_SENT', 'STALE', 'BLOCKED')"""
_JOINS = f"""LEFT JOIN intents c ON c.agent = :agent AND c.hold = '{HOLD_PREFIX}' || e.id
    LEFT JOIN open_items o ON o.agent = :agent AND o.effect = e.id"""
# A count, since PostgreSQL would answer EXISTS by reading every event, once for each page.
_ERASED = """CASE WHEN 0 < (
    SELECT count(*) FROM events v WHERE v.agent = :agent AND v.subject = e.id
        AND (v.kind = 'erased' OR v.seal IS NOT NULL)
) THEN 1 ELSE 0 END"""
_FACTS = "e.release, e.tool, e.outcome, CASE WHEN e.compensated_by IS NULL THEN 0 ELSE 1 END, c.outcome, o.status"
_TOUCHED = f"""SELECT id FROM intents WHERE agent || '' = :agent AND {OPEN}
    UNION SELECT coalesce(compensates, id) FROM intents
        WHERE agent || '' = :agent AND (compensates IS NOT NULL OR compensated_by IS NOT NULL)
    UNION SELECT effect FROM open_items WHERE agent = :agent"""

# An item whose effect has since been compensated needs nobody. It is a subquery, because a planner with no statistics
# would turn a join into a scan for each item.
_RELEASE_IF_STANDING = """(SELECT release FROM intents e
    WHERE e.agent = o.agent AND e.id = o.effect AND e.compensated_by IS NULL)"""
_FROM = f"FROM open_items o WHERE o.agent = :agent AND {_RELEASE_IF_STANDING} IS NOT NULL"


def _positions(conditions: str) -> str:
    return f"SELECT {_FACTS}, {_ERASED}, 1, e.id, c.id FROM ({_EFFECTS} AND {conditions}) e {_JOINS} ORDER BY e.id DESC"


def counted(tx: Transaction, selection: Selection) -> list[UndoFacts]:
    """Returns the selection's effects. Those of a whole release are counted in groups that have the same facts."""
    if selection.release is None:
        return among(tx, selection.ids)
    # Most ledgers have no erasure, which saves a look-up for each effect.
    any_erased = tx.rows(
        "SELECT 1 FROM events WHERE agent = :agent AND subject = '' AND kind IN ('erasure', 'payloads_pruned') LIMIT 1"
    )
    # Without one, only effects that are open, or that someone has begun to undo, need looking at one by one.
    which = "release = :release" if any_erased else f"release || '' = :release AND id IN ({_TOUCHED})"
    sql = f"""SELECT {_FACTS}, {_ERASED if any_erased else 0}, count(*), '', NULL
        FROM ({_EFFECTS} AND {which}) e {_JOINS} GROUP BY 1, 2, 3, 4, 5, 6, 7"""
    found = tx.all(UndoFacts, sql, release=selection.release)
    rest = Counter({} if any_erased else standing_by_tool(tx, selection.release))
    for position in found:
        if position.outcome == Outcome.SUCCEEDED and not position.undone:
            rest[position.tool] -= position.count
    return found + [
        UndoFacts(selection.release, tool, Outcome.SUCCEEDED, False, None, None, False, count)
        for tool, count in (+rest).items()
    ]


def among(tx: Transaction, ids: tuple[str, ...]) -> list[UndoFacts]:
    """Returns these effects, newest first."""
    found = as_records(UndoFacts, list(tx.rows_among(_positions("id IN ({values})"), set(ids))))
    return sorted(found, key=lambda position: position.id, reverse=True)


def not_undone(tx: Transaction, selection: Selection, beyond: str | None, limit: int) -> list[UndoFacts]:
    """Returns a page of the effects that still stand, newest first. `beyond` is the last id of the page before."""
    if selection.release is None:
        ids = tuple(effect_id for effect_id in selection.ids if beyond is None or effect_id < beyond)
        return [position for position in among(tx, ids) if not position.undone][:limit]
    older = "AND id < :beyond" * bool(beyond)
    sql = _positions(f"release = :release AND compensated_by IS NULL {older} ORDER BY id DESC LIMIT :limit")
    return tx.all(UndoFacts, sql, release=selection.release, beyond=beyond, limit=limit)


def put_items(tx: Transaction, owners: dict[str, str | None], status: ItemStatus) -> None:
    """Opens an item for each effect, or sets its status. `owners` maps each effect to its owner."""
    tx.execute_many(
        """INSERT INTO open_items (agent, effect, owner, status) VALUES (:agent, :effect, :owner, :status)
        ON CONFLICT (agent, effect) DO UPDATE SET status = excluded.status""",
        ({"effect": effect, "owner": owner, "status": status} for effect, owner in owners.items()),
    )


def count_open_items(tx: Transaction) -> int:
    """Returns how many items are open and still need their owner."""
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
    """Returns the ids of the effects of a page of items."""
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
