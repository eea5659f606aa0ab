"""The compare-and-swap statements of the hot path, which concurrent callers commit together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from backstay.core.values import encode

PARAMETER = re.compile(r"(?<![:\w]):([a-z_]\w*)")


@dataclass(frozen=True, eq=False)
class Statement:
    name: str
    sql: str
    logged: bool = False
    """If it takes effect, its event is appended too."""


Swap = tuple[Statement, dict[str, Any]]


def as_json(swaps: Sequence[Swap]) -> bytes:
    for statement, params in swaps:
        params["statement"] = statement.name
    return encode([params for _, params in swaps])


OPEN = "outcome IN ('AUTHORIZED', 'AWAITING_APPROVAL', 'SENDING', 'UNKNOWN')"
"""Spelt as in the index, or SQLite won't use it."""

EQUAL_AND_MAYBE_OWED = (
    "agent || '' = :agent AND digest = :digest AND (was_unknown = 1 OR heard = 0 OR approval IS NOT NULL)"
)
"""Spelt as in its index too. The concatenation keeps the planner off the primary key, which reads the whole ledger."""

# Here and below, `|| ''` keeps the planner on the primary key and off a partial index.
_EPOCH_IS_CURRENT = "EXISTS (SELECT 1 FROM agents WHERE agent = :agent AND epoch = :epoch)"
_HELD_RUN = "FROM runs WHERE agent = :agent AND id = :run AND holder = :holder AND status || '' = 'RUNNING'"

APPEND_EVENT = """
    INSERT INTO events (agent, subject, kind, at, actor, facts, hash, salt, payload)
    SELECT :agent, :subject, :kind, :at, :actor, :facts, :hash, :salt, :payload"""

INSERT_INTENT = """
    INSERT INTO intents (
        agent, id, run, tenant, turn, slot, hold, digest, keyed, is_write, tool, release, policy, epoch, outcome,
        head, token, worker, idempotency_key, checkpoint, attempts, timeout, created_at, first_sent_at, deadline)
    SELECT
        :agent, :subject, :run, :tenant, :turn, :slot, :hold, :digest, :keyed, :is_write, :tool, :release, :policy,
        :epoch, :outcome, :hash, :subject, :worker, :subject, :checkpoint, :attempts, :timeout, {now}, {now},
        {now} + :timeout"""

_MAY_ADMIT = f"{_EPOCH_IS_CURRENT} AND EXISTS (SELECT 1 {_HELD_RUN} AND release = :release AND blocked IS NULL)"

ADMIT = Statement("admit", f"{INSERT_INTENT} WHERE {_MAY_ADMIT} ON CONFLICT DO NOTHING", logged=True)

ADMIT_IF_NEW = Statement(
    "admit_if_new",
    f"""{INSERT_INTENT}
    WHERE {_MAY_ADMIT} AND NOT EXISTS (SELECT 1 FROM intents WHERE {EQUAL_AND_MAYBE_OWED})
    ON CONFLICT DO NOTHING""",
    logged=True,
)

SETTLE = Statement(
    "settle",
    """
    UPDATE intents
    SET outcome = :outcome, head = :hash, returned_at = {now}, hold = CASE WHEN keyed = 1 THEN hold END
    WHERE agent = :agent AND id = :subject AND head = :previous AND token = :token AND attempts = 1
        AND outcome || '' = 'SENDING' AND compensates IS NULL""",
    logged=True,
)

OPEN_RUN = Statement(
    "open_run",
    f"""
    INSERT INTO runs (agent, id, tenant, release, status, holder, worker, bound_epoch, created_at, updated_at)
    SELECT :agent, :run, :tenant, :release, 'RUNNING', :holder, :worker, :epoch, {{now}}, {{now}}
    WHERE {_EPOCH_IS_CURRENT}
    ON CONFLICT DO NOTHING""",
)

LEAVE_RUN = Statement(
    "leave_run",
    f"""
    UPDATE runs
    SET holder = NULL, updated_at = {{now}}, failed = CASE WHEN :failed = 1 THEN 1 ELSE failed END, status = CASE
        WHEN status <> 'RUNNING' THEN status
        WHEN :stale = 1 THEN 'REPLAN_REQUIRED'
        WHEN :raised = 1 THEN 'INTERRUPTED'
        WHEN EXISTS (SELECT 1 FROM intents WHERE agent = :agent AND run = :run AND {OPEN}) THEN 'WAITING'
        ELSE 'FINISHED' END
    WHERE agent = :agent AND id = :run AND holder = :holder""",
)

SAVE_STATE = Statement(
    "save_state",
    f"""
    INSERT INTO states (agent, run, release, version, revision, saved_at, unseen, body)
    SELECT :agent, :run, release, :version, :revision, {{now}}, :unseen, :body {_HELD_RUN}
        AND NOT EXISTS (SELECT 1 FROM agents WHERE agent = :agent AND saves_wait_until > {{now}})
    ON CONFLICT (agent, run) DO UPDATE SET
        release = excluded.release, version = excluded.version, revision = excluded.revision,
        saved_at = excluded.saved_at, unseen = excluded.unseen, body = excluded.body
    WHERE states.revision <= excluded.revision""",
)

KEEP_MARK = Statement(
    "keep_mark",
    """
    INSERT INTO chat_marks (agent, run, mark)
    SELECT :agent, :run, :body FROM runs WHERE agent = :agent AND id = :run AND status || '' <> 'FINISHED'
    ON CONFLICT (agent, run) DO UPDATE SET mark = excluded.mark""",
)

NOTE_NEW_MESSAGE = Statement(
    "note_new_message",
    """
    INSERT INTO chat_messages (agent, run, message, turn)
    SELECT :agent, :run, :body, :turn
    WHERE NOT EXISTS (SELECT 1 FROM chat_messages WHERE agent = :agent AND run = :run AND message = :body)
    ON CONFLICT DO NOTHING""",
)

STATEMENTS = (ADMIT, ADMIT_IF_NEW, SETTLE, OPEN_RUN, LEAVE_RUN, SAVE_STATE, KEEP_MARK, NOTE_NEW_MESSAGE)

NUMERIC_PARAMETERS = dict.fromkeys(
    (
        "at",
        "attempts",
        "checkpoint",
        "epoch",
        "failed",
        "is_write",
        "keyed",
        "raised",
        "revision",
        "stale",
        "turn",
        "version",
    ),
    "bigint",
) | {"timeout": "float8"}
