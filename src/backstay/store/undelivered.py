"""Successes whose answer has not reached a caller."""

from backstay.core.intents import IntentRow
from backstay.store.swaps import EQUAL_AND_MAYBE_OWED
from backstay.store.transaction import Transaction, columns


def undelivered_equal_to(tx: Transaction, tool: str, digest: str, seconds: float) -> list[IntentRow]:
    """Those that succeeded undelivered within `seconds`, and those that wait for an approval or to be sent with one."""
    # The concatenation keeps the planner off the index of open intents.
    sql = f"""SELECT {columns(IntentRow)} FROM intents
        WHERE {EQUAL_AND_MAYBE_OWED} AND tool = :tool AND (
            outcome || '' IN ('AWAITING_APPROVAL', 'AUTHORIZED')
            OR outcome = 'SUCCEEDED' AND is_write = 1 AND created_at > {{now}} - :seconds
                AND compensates IS NULL AND compensated_by IS NULL AND coalesce(heard, 1 - was_unknown) = 0)"""
    return sorted(tx.all(IntentRow, sql, tool=tool, digest=digest, seconds=seconds), key=lambda row: row.id)


def set_delivered(tx: Transaction, intent_id: str, delivered: bool) -> None:
    tx.execute(
        "UPDATE intents SET heard = :heard WHERE agent = :agent AND id = :id", id=intent_id, heard=int(delivered)
    )


def deliver_to(tx: Transaction, intent_id: str, call: str) -> None:
    """Records that the answer to this `begin_call` shows a success."""
    sql = "UPDATE intents SET heard = 1, delivered_to = :call WHERE agent = :agent AND id = :id"
    tx.execute(sql, id=intent_id, call=call)


def undo_delivery(tx: Transaction, call: str) -> None:
    """Undoes `give_to`, because that answer was lost. The successes then count in their run's next call."""
    sql = """UPDATE intents SET heard = 0, delivered_to = NULL, carried_to = (
            SELECT CASE status WHEN 'FINISHED' THEN turn + 1 ELSE turn END FROM runs
            WHERE runs.agent = :agent AND runs.id = intents.run)
        WHERE agent || '' = :agent AND delivered_to = :call"""
    tx.execute(sql, call=call)
