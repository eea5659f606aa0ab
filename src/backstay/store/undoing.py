"""Effects that may stand, each beside its latest compensation and its open item."""

from backstay.core.undoing import HOLD_PREFIX, Position, Selection
from backstay.store.transaction import Transaction, as_records

_FROM = f"""FROM intents e
    LEFT JOIN intents c ON c.agent = e.agent AND c.hold = '{HOLD_PREFIX}' || e.id
    LEFT JOIN open_items o ON o.agent = e.agent AND o.effect = e.id
    WHERE e.agent = :agent AND e.is_write = 1 AND e.compensates IS NULL
        AND e.outcome || '' IN ('SUCCEEDED', 'UNKNOWN', 'SENDING')"""
_ERASED = """CASE WHEN EXISTS (
    SELECT 1 FROM events v WHERE v.agent = e.agent AND v.subject = e.id AND v.kind = 'erased') THEN 1 ELSE 0 END"""
_FACTS = "e.release, e.tool, e.outcome, CASE WHEN e.compensated_by IS NULL THEN 0 ELSE 1 END, c.outcome, o.status"
_SELECT = f"SELECT {_FACTS}, {_ERASED}, 1, e.id, c.id {_FROM}"


def counted(tx: Transaction, selection: Selection) -> list[Position]:
    if selection.release is None:
        return among(tx, selection.ids)
    # Most ledgers have no erasure, which saves a look-up for each effect.
    any_erased = tx.rows("SELECT 1 FROM events WHERE agent = :agent AND subject = '' AND kind = 'erasure' LIMIT 1")
    sql = f"""SELECT {_FACTS}, {_ERASED if any_erased else 0}, count(*), '', NULL {_FROM} AND e.release = :release
        GROUP BY 1, 2, 3, 4, 5, 6, 7"""
    return tx.all(Position, sql, release=selection.release)


def among(tx: Transaction, ids: tuple[str, ...]) -> list[Position]:
    """Newest first."""
    found = as_records(Position, list(tx.rows_among(f"{_SELECT} AND e.id IN ({{values}})", set(ids))))
    return sorted(found, key=lambda position: position.id, reverse=True)


def not_undone(tx: Transaction, selection: Selection, beyond: str | None, limit: int) -> list[Position]:
    """A page, newest first. `beyond` is the last id of the page before."""
    if selection.release is None:
        ids = tuple(effect_id for effect_id in selection.ids if beyond is None or effect_id < beyond)
        return [position for position in among(tx, ids) if not position.undone][:limit]
    sql = f"""{_SELECT} AND e.release = :release AND e.compensated_by IS NULL {"AND e.id < :beyond" * bool(beyond)}
        ORDER BY e.id DESC LIMIT :limit"""
    return tx.all(Position, sql, release=selection.release, beyond=beyond, limit=limit)
