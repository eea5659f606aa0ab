"""What the store holds for chats."""

import msgspec

from backstay.core.intents import IntentRow
from backstay.core.marks import KeptMark
from backstay.core.values import to_text
from backstay.store.transaction import Transaction, columns


def mark(tx: Transaction, run: str) -> KeptMark | None:
    text = tx.value("SELECT mark FROM chat_marks WHERE agent = :agent AND run = :run", run=run)
    return msgspec.json.decode(text, type=KeptMark) if text else None


def set_mark(tx: Transaction, kept: KeptMark) -> None:
    tx.execute(
        """INSERT INTO chat_marks (agent, run, mark) VALUES (:agent, :run, :mark)
        ON CONFLICT (agent, run) DO UPDATE SET mark = excluded.mark""",
        run=kept.mark.run,
        mark=to_text(kept),
    )


def approvals(tx: Transaction, run: str, turn: int, tool: str, digest: str) -> list[IntentRow]:
    """The intents that asked for this call to be approved, newest first."""
    sql = f"""SELECT {columns(IntentRow)} FROM intents
        WHERE agent = :agent AND run = :run AND turn = :turn AND tool = :tool AND digest = :digest
            AND approval IS NOT NULL
        ORDER BY created_at DESC, id DESC"""
    return tx.all(IntentRow, sql, run=run, turn=turn, tool=tool, digest=digest)
