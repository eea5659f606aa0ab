"""The compare-and-swap statements of a run's usual life, which concurrent callers commit together.

Each assumes the usual case, and changes nothing if that is wrong. Its operation then decides under the agent's lock.
`:subject` is an intent's id, and `:hash` that of the event that the statement appends.

Each dialect compiles the statements its own way, and fills in these:

- `{now}`: the store's clock, which stands still during a statement and its further steps.
- `{applied}`: whether the step before changed a row.
- `{from_batch}`: a FROM clause that joins in many callers' parameters, or nothing for one caller.
- `{json_array}`: the function that makes a JSON array.
- `{charges}`: a table with a JSON `value` for each item of the parameter `:charges`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

from backstay.core.budgets import SLICES

PARAMETER = re.compile(r"(?<![:\w]):([a-z_]\w*)")

UNDELIVERED_SECONDS = 24 * 3600
"""How long a success that nobody has seen is kept ready for its retry."""

_PORTION_LENGTH = 2**20


@dataclass(frozen=True, eq=False)
class Statement:
    """One conditional change to the store, in SQL that both dialects can compile."""

    name: str
    sql: str
    then: tuple[str, ...] = ()
    """Further steps, each with `{applied}` in its WHERE. The statement takes effect if its last step changes a row."""
    answer: str | None = None
    """A query for a `{json_array}`, which is made if the statement takes effect."""
    together: bool = False
    """Whether many may be applied as a set. Each must set an intent's head, and append its event as its last step."""

    @cached_property
    def spends(self) -> bool:
        """Whether it reads and adds to budgets' counters, which no other commit may change meanwhile."""
        return "{charges}" in self.sql

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """The names of its parameters, sorted."""
        return tuple(sorted(set(PARAMETER.findall(" ".join((self.sql, *self.then, self.answer or ""))))))

    @cached_property
    def values_of(self) -> Callable[[dict[str, Any]], tuple[Any, ...]]:
        """A function that picks its parameters' values from a dict, in the order of `parameters`."""
        return itemgetter(*self.parameters)


BoundStatement = tuple[Statement, dict[str, Any]]
"""A statement and one caller's parameters for it."""

Answer = bool | list[Any]
"""Whether a statement took effect. If it did and its `answer` found a row, that row's array."""


def commit_in_portions(
    commit: Callable[[Sequence[BoundStatement]], list[Answer]], batch: Sequence[BoundStatement]
) -> list[Answer]:
    """Splits a batch that has long values. It travels as one JSON text, which a database refuses if it is too long."""
    if len(batch) == 1:
        return commit(batch)
    answers: list[Answer] = []
    start = total = 0
    for position, (_, params) in enumerate(batch):
        length = len(params.get("payload") or params.get("body") or "")
        total += length
        if total > _PORTION_LENGTH and position > start:
            answers += commit(batch[start:position])
            start, total = position, length
    return answers + commit(batch[start:])


def by_statement(batch: Sequence[BoundStatement]) -> dict[Statement, list[dict[str, Any]]]:
    """Groups a batch's parameters, and adds each one's `position`. Callers are concurrent, so any order is right."""
    groups: dict[Statement, list[dict[str, Any]]] = {}
    for position, (statement, params) in enumerate(batch):
        params["position"] = position
        groups.setdefault(statement, []).append(params)
    return groups


# SQLite uses a partial index only for a query that repeats its condition word for word, as these three do. `|| ''`
# keeps the planner off the primary key, by which it would read the whole ledger.
OPEN = "(outcome IN ('AUTHORIZED', 'AWAITING_APPROVAL') OR outcome IN ('SENDING', 'UNKNOWN'))"

EQUAL_AND_MAYBE_UNDELIVERED = (
    "agent || '' = :agent AND digest = :digest AND (was_unknown = 1 OR heard = 0 OR approval IS NOT NULL)"
)

SUCCEEDED_UNSEEN = f"""agent || '' = :agent AND run = :run AND was_unknown = 1 AND heard IS NULL
    AND outcome || '' = 'SUCCEEDED' AND slot || '' <> '' AND created_at > {{now}} - {UNDELIVERED_SECONDS}"""
"""A run's writes that were unknown when their caller last heard of them."""

ITS_INTENT = "agent = :agent AND id = :subject"
"""How a statement that goes `together` finds the row that it updates."""

# Plans are cached while the tables are still small, so the planner is left no choice. `|| ''` keeps it on the primary
# key and off a partial index, and `(SELECT 1 …) = 1` is looked up by key where EXISTS might become a join.
_EPOCH_IS_CURRENT = "(SELECT 1 FROM agents WHERE agent = :agent AND epoch = :epoch) = 1"
_HELD_RUN = "FROM runs WHERE agent = :agent AND id = :run AND holder = :holder AND status || '' = 'RUNNING'"
_MAY_CALL = f"{_EPOCH_IS_CURRENT} AND (SELECT 1 {_HELD_RUN} AND release = :release AND blocked IS NULL) = 1"
_HAS_OPEN_INTENTS = f"EXISTS (SELECT 1 FROM intents WHERE agent = :agent AND run = :run AND {OPEN})"

APPEND_EVENT = """
    INSERT INTO events (agent, subject, kind, at, actor, facts, hash, salt, payload)
    SELECT :agent, :subject, :kind, :at, :actor, :facts, :hash, :salt, :payload"""
_LOG_IT = (f"{APPEND_EVENT} {{from_batch}} WHERE {{applied}}",)

_INTENT_COLUMNS = """
        agent, id, run, tenant, turn, slot, hold, digest, keyed, is_write, tool, release, policy, epoch, outcome,
        head, token, worker, idempotency_key, checkpoint, attempts, timeout, created_at, first_sent_at, deadline"""
_INTENT_VALUES = """
        :agent, :subject, :run, :tenant, :turn, :slot, :hold, :digest, :keyed, :is_write, :tool, :release, :policy,
        :epoch, :outcome, :hash, :subject, :worker, :subject, :checkpoint, :attempts, :timeout, {now}, {now},
        {now} + :timeout"""
INSERT_INTENT = f"INSERT INTO intents ({_INTENT_COLUMNS}) SELECT {_INTENT_VALUES}"

# A charge is `[counter, window, units, limit]`, and `store/budgets.py` describes the counters. A plan has made no
# attempt, so it needs room and takes none.
_WINDOW, _UNITS, _LIMIT = (f"CAST(value ->> {index} AS BIGINT)" for index in (1, 2, 3))
HAS_ROOM = f"""NOT EXISTS (SELECT 1 FROM {{charges}} AS charge WHERE {_LIMIT} - {_UNITS} < coalesce(
    (SELECT units FROM budget_counters WHERE agent = :agent AND counter = value ->> 0 AND frees_at = 0), 0))"""
_FREES_AT = f"(CAST(floor({{now}} * {SLICES}) AS BIGINT) / {_WINDOW} + {SLICES + 1}) * {_WINDOW}"
SPEND = f"""
    INSERT INTO budget_counters (agent, counter, frees_at, units)
    SELECT :agent, value ->> 0, 0, {_UNITS} * :attempts FROM {{charges}} AS charge WHERE {{applied}}
    UNION ALL SELECT :agent, value ->> 0, {_FREES_AT}, {_UNITS} * :attempts
        FROM {{charges}} AS charge WHERE {{applied}} AND {_WINDOW} > 0
    ON CONFLICT (agent, counter, frees_at) DO UPDATE SET units = budget_counters.units + excluded.units"""

ADMIT = Statement(
    "admit",
    f"{INSERT_INTENT} {{from_batch}} WHERE {_MAY_CALL} ON CONFLICT DO NOTHING",
    then=_LOG_IT,
    together=True,
)

ADMIT_UNLESS_HELD = Statement(
    "admit_unless_held",
    f"""{INSERT_INTENT} {{from_batch}}
    WHERE {_MAY_CALL} AND (SELECT 1 FROM intents WHERE hold = :other_hold AND agent || '' = :agent) IS NULL
    ON CONFLICT DO NOTHING""",
    then=_LOG_IT,
    together=True,
)
"""For a call that has a second fingerprint, which an older effect may hold."""

ADMIT_IF_NEW = Statement(
    "admit_if_new",
    f"""{INSERT_INTENT}
    WHERE {_MAY_CALL} AND NOT EXISTS (SELECT 1 FROM intents WHERE {EQUAL_AND_MAYBE_UNDELIVERED})
    ON CONFLICT DO NOTHING""",
    then=_LOG_IT,
)
"""For the MCP gateway, whose client may still be waiting for the answer of an equal call."""

_INSERT_WITHIN_BUDGETS = f"""INSERT INTO intents ({_INTENT_COLUMNS}, charges, amounts)
    SELECT {_INTENT_VALUES}, CASE WHEN :attempts = 1 THEN :charges END, :amounts {{from_batch}}
    WHERE {_MAY_CALL} AND {HAS_ROOM}"""

ADMIT_AND_SPEND = Statement(
    "admit_and_spend", f"{_INSERT_WITHIN_BUDGETS} ON CONFLICT DO NOTHING", then=(SPEND, *_LOG_IT), together=True
)
"""`ADMIT`, for a call that counts against budgets."""

CHECK_ADMIT_AND_SPEND = Statement(
    "check_admit_and_spend",
    f"""{_INSERT_WITHIN_BUDGETS}
        AND (:other_hold IS NULL OR (SELECT 1 FROM intents WHERE hold = :other_hold AND agent || '' = :agent) IS NULL)
        AND (:only_if_new = 0 OR NOT EXISTS (SELECT 1 FROM intents WHERE {EQUAL_AND_MAYBE_UNDELIVERED}))
    ON CONFLICT DO NOTHING""",
    then=(SPEND, *_LOG_IT),
)
"""`ADMIT_UNLESS_HELD` or `ADMIT_IF_NEW`, for such a call."""

_CLEAR = """UPDATE intents
    SET outcome = 'SENDING', head = :hash, hold = :hold, token = :token, worker = :worker, checkpoint = :checkpoint,
        attempts = 1, first_sent_at = {now}, deadline = {now} + timeout"""
_UNTOUCHED_PLAN = f"""{ITS_INTENT} AND head = :previous AND outcome || '' = 'AUTHORIZED'
        AND run || '' = :run AND turn = :turn AND slot || '' = :slot AND tool || '' = :tool AND digest = :digest
        AND approval IS NULL AND idempotency_key = id AND {_MAY_CALL}
        AND NOT EXISTS (SELECT 1 FROM intents WHERE hold = :hold AND agent || '' = :agent)"""

CLEAR_PLAN = Statement(
    "clear_plan",
    f"{_CLEAR} WHERE {_UNTOUCHED_PLAN}",
    then=_LOG_IT,
    answer=f"SELECT {{json_array}}(created_at) FROM intents WHERE {ITS_INTENT}",
)
"""Only a plan that nothing has happened to, that needed no approval and that inherits no idempotency key."""

CLEAR_PLAN_AND_SPEND = Statement(
    "clear_plan_and_spend",
    f"{_CLEAR}, charges = :charges, amounts = :amounts WHERE {_UNTOUCHED_PLAN} AND {HAS_ROOM}",
    then=(SPEND, *_LOG_IT),
    answer=CLEAR_PLAN.answer,
)

SETTLE = Statement(
    "settle",
    f"""
    UPDATE intents
    SET outcome = :outcome, head = :hash, returned_at = {{now}}, hold = CASE WHEN keyed = 1 THEN hold END {{from_batch}}
    WHERE {ITS_INTENT} AND head = :previous AND token = :token AND attempts = 1
        AND outcome || '' = 'SENDING' AND compensates IS NULL AND (charges IS NULL OR :outcome = 'SUCCEEDED')""",
    then=_LOG_IT,
    together=True,
)
"""What a call was charged is given back under the lock."""

QUEUE_RUN = Statement(
    "queue_run",
    """
    UPDATE agents SET queued_at_most = queued_at_most + 1
    WHERE agent = :agent AND epoch = :epoch AND queued_at_most < :most_queued AND saves_wait_until <= {now}""",
    then=(
        """
        INSERT INTO runs (
            agent, id, tenant, release, status, bound_epoch, payload_release, payload_version, created_at, updated_at)
        SELECT :agent, :run, :tenant, :release, 'QUEUED', :epoch, :release, :payload_version, {now}, {now}
        WHERE {applied} ON CONFLICT DO NOTHING""",
        """
        INSERT INTO payloads (agent, run, body) SELECT :agent, :run, :body WHERE {applied}
        ON CONFLICT (agent, run) DO UPDATE SET body = excluded.body""",
    ),
)
"""It misses if the run exists. The count has then gone up all the same, which an upper bound may."""

# A run that exists is taken only if it has no holder to displace, no intent to end and no record to hand over.
# During a rollout, or beside a canary with other code, it may come from the `:other` release.
OPEN_RUN = Statement(
    "open_run",
    f"""
    INSERT INTO runs (agent, id, tenant, release, status, holder, worker, bound_epoch, created_at, updated_at)
    SELECT :agent, :run, :tenant, :release, 'RUNNING', :holder, :worker, :epoch, {{now}}, {{now}}
    WHERE {_EPOCH_IS_CURRENT}
    ON CONFLICT (agent, id) DO UPDATE SET
        status = 'RUNNING', holder = :holder, worker = :worker, updated_at = {{now}},
        turn = CASE runs.status WHEN 'FINISHED' THEN runs.turn + 1 ELSE runs.turn END, release = :release,
        bound_epoch = CASE runs.release WHEN :release THEN runs.bound_epoch ELSE :epoch END,
        score = CASE runs.release WHEN :release THEN runs.score END
    WHERE (runs.status = 'QUEUED' OR runs.status = 'FINISHED' AND :continues = 1)
        AND (runs.release = :release
            OR runs.release = :other AND runs.failed = 0 AND (runs.status = 'FINISHED' OR :takes_queued = 1))
        AND runs.blocked IS NULL AND runs.pruned_turn IS NULL
        AND (:tenant IS NULL OR runs.tenant = :tenant)
        AND (runs.payload_version IS NULL
            OR runs.payload_release = :release AND runs.payload_version = :payload_version
            OR runs.payload_release = :other AND runs.payload_version = :other_payload_version)
        AND NOT EXISTS (SELECT 1 FROM states WHERE agent = :agent AND run = :run
            AND version IS DISTINCT FROM CASE release WHEN :release THEN :version WHEN :other THEN :other_version END)
        AND NOT EXISTS (SELECT 1 FROM repeated_entries WHERE agent = :agent AND holder = :holder)
        AND NOT EXISTS (SELECT 1 FROM intents WHERE {SUCCEEDED_UNSEEN})
        AND NOT {_HAS_OPEN_INTENTS}""",
    # A long payload is left out, as '': PostgreSQL holds the commit's locks until the whole answer has been read.
    # A run with no earlier turn and no payload is new, and gets a plain `true`.
    answer="""
    SELECT {json_array}(
        tenant, turn,
        coalesce((SELECT revision FROM states WHERE agent = :agent AND run = :run), 0),
        (SELECT CASE WHEN octet_length(body) <= 16384 THEN body ELSE '' END
            FROM payloads WHERE agent = :agent AND run = :run AND payload_version IS NOT NULL))
    FROM runs WHERE agent = :agent AND id = :run AND (turn + 0 > 0 OR payload_release IS NOT NULL)""",
)

NOTE_TURN_END = (
    """uncounted = coalesce(uncounted, '') || '["' || release || '",' || bound_epoch || ',' || :ending || ','"""
)
"""Appends a `TurnEnd` to a run's row, for health to count later. `:ending` is its JSON from the third field on."""

LEAVE_RUN = Statement(
    "leave_run",
    f"""
    UPDATE runs
    SET holder = NULL, updated_at = {{now}}, failed = CASE WHEN :failed = 1 THEN 1 ELSE failed END, status = CASE
        WHEN status <> 'RUNNING' THEN status
        WHEN :stale = 1 THEN 'REPLAN_REQUIRED'
        WHEN :raised = 1 THEN 'INTERRUPTED'
        WHEN {_HAS_OPEN_INTENTS} THEN 'WAITING'
        ELSE 'FINISHED' END, {NOTE_TURN_END}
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
    INSERT INTO chat_messages (agent, run, message, turn, again)
    SELECT :agent, :run, :body, :turn, 0
    WHERE NOT EXISTS (SELECT 1 FROM chat_messages WHERE agent = :agent AND run = :run AND message = :body)
    ON CONFLICT DO NOTHING""",
)

STATEMENTS = (
    QUEUE_RUN,
    OPEN_RUN,
    NOTE_NEW_MESSAGE,
    ADMIT,
    ADMIT_UNLESS_HELD,
    ADMIT_IF_NEW,
    ADMIT_AND_SPEND,
    CHECK_ADMIT_AND_SPEND,
    CLEAR_PLAN,
    CLEAR_PLAN_AND_SPEND,
    SETTLE,
    SAVE_STATE,
    KEEP_MARK,
    LEAVE_RUN,
)
"""In the order of a run's life, which is the order within a commit."""

NUMERIC_PARAMETERS = {"timeout": "float8"} | dict.fromkeys(
    (
        *("at", "attempts", "checkpoint", "epoch", "most_queued", "payload_version", "revision", "turn", "version"),
        *("continues", "failed", "is_write", "keyed", "only_if_new", "raised", "stale"),
        *("other_payload_version", "other_version", "takes_queued"),
    ),
    "bigint",
)
