"""What the store holds for chats."""

import msgspec

from backstay.core.checkpoints import KeptCheckpoint
from backstay.core.intents import IntentRow
from backstay.store.transaction import Transaction, columns


def chat_checkpoint(tx: Transaction, run: str) -> KeptCheckpoint | None:
    text = tx.value("SELECT mark FROM chat_marks WHERE agent = :agent AND run = :run", run=run)
    return msgspec.json.decode(text, type=KeptCheckpoint) if text else None


def note_message(tx: Transaction, run: str, message: str, turn: int) -> list[int]:
    """Records that a turn took a message. Returns the turns that took it before, which may include that one."""
    before = turns_of_message(tx, run, message)
    sql = """INSERT INTO chat_messages (agent, run, message, turn, again) VALUES (:agent, :run, :message, :turn, :again)
        ON CONFLICT (agent, run, message, turn) DO UPDATE SET again = 1"""
    tx.execute(sql, run=run, message=message, turn=turn, again=int(bool(before)))
    return before


def turns_of_message(tx: Transaction, run: str, message: str) -> list[int]:
    sql = "SELECT turn FROM chat_messages WHERE agent = :agent AND run = :run AND message = :message"
    return [turn for (turn,) in tx.rows(sql, run=run, message=message)]


def message_deliveries(tx: Transaction, run: str) -> list[tuple[str, int, int]]:
    """Message, turn and whether it had come before, in the order of turns."""
    sql = "SELECT message, turn, again FROM chat_messages WHERE agent = :agent AND run = :run ORDER BY turn"
    return tx.rows(sql, run=run)


def approvals(tx: Transaction, run: str, turn: int, tool: str, digest: str) -> list[IntentRow]:
    """The intents that asked for this call to be approved, newest first."""
    sql = f"""SELECT {columns(IntentRow)} FROM intents
        WHERE agent = :agent AND run = :run AND tool = :tool AND digest = :digest AND approval IS NOT NULL
            AND turn <= :turn AND coalesce(carried_to, turn) >= :turn
        ORDER BY created_at DESC, id DESC"""
    return tx.all(IntentRow, sql, run=run, turn=turn, tool=tool, digest=digest)
