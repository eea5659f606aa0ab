"""The compare-and-swap statements as PostgreSQL functions.

A commit is then one statement, which is planned once for each server connection.
"""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any, NamedTuple
from zlib import crc32

from psycopg.pq import Format

from backstay.core.values import decode, encode
from backstay.store.cas_statements import (
    ADMIT_AND_SPEND,
    HAS_ROOM,
    ITS_INTENT,
    NUMERIC_PARAMETERS,
    PARAMETER,
    SPEND,
    STATEMENTS,
    Answer,
    BoundStatement,
    Statement,
    by_statement,
)
from backstay.store.dialect import LOCK_TIMEOUT

NOW = "date_part('epoch', clock_timestamp())"

_CHARGES = "jsonb_array_elements(CAST(:charges AS jsonb))"
# A commit with more counters takes one lock that covers all, so that it can't fill PostgreSQL's table of locks.
_MOST_COUNTER_LOCKS = 32
_VARIABLES = """locked text; counter_lock int; moment float8; caller record; answer json;
    noted json[] := '{}'; missed int[];"""

# A statement must see what was committed while it waited for the lock, and be on disk when it is answered.
_CHECK_SETTINGS = """
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'Backstay needs default_transaction_isolation = read committed for its role';
    END IF;
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;"""


class Function(NamedTuple):
    """A PostgreSQL function that makes one commit."""

    name: bytes
    """It comes from the function's text, so workers of different versions each use their own."""
    create: str
    call: bytes
    formats: list[int]


class Functions:
    """A function for each statement, which takes one caller's parameters, and another for a whole batch."""

    def __init__(self, schema: str, lock_space: int) -> None:
        self._schema = schema
        self._lock_space = lock_space
        self._for_one = {statement: self._one(statement) for statement in STATEMENTS}
        self._for_many = self._many()

    def __iter__(self) -> Iterator[Function]:
        return iter([*self._for_one.values(), self._for_many])

    def invocation(self, batch: Sequence[BoundStatement]) -> tuple[Function, list[bytes | None]]:
        """Returns the function that commits this batch, and its arguments."""
        if len(batch) == 1:
            statement, params = batch[0]
            values = [None if value is None else str(value).encode() for value in statement.values_of(params)]
            if statement.spends:
                values.append(_locks_for(decode(params["charges"])))
            return self._for_one[statement], values
        groups = by_statement(batch)
        agents = sorted({params["agent"] for _, params in batch})
        charges = _summed(params for statement, group in groups.items() if statement.spends for params in group)
        # The sums can be spent as they are only if all are of calls that one agent is about to send.
        is_summable = len(agents) == 1 and all(
            statement is ADMIT_AND_SPEND and all(params["attempts"] for params in group)
            for statement, group in groups.items()
            if statement.spends
        )
        sums = encode(charges) if charges and is_summable else None
        rows = (encode(groups[statement]) if statement in groups else None for statement in STATEMENTS)
        return self._for_many, [encode(agents), _locks_for(charges), sums, *rows]

    def _one(self, statement: Statement) -> Function:
        arguments = {f"given_{name}": _type_of(name) for name in statement.parameters}
        body = f"locked := {self._lock_agent(':agent')};"
        if statement.spends:
            arguments["counter_locks"] = "int[]"
            body += self._lock_counters()
        body += f"{_steps(statement)} RETURN answer;"
        return self._function(statement.name, arguments, PARAMETER.sub(r"given_\1", body))

    def _many(self) -> Function:
        body = f"PERFORM {self._lock_agent('agent')} FROM json_array_elements_text(agent_names) AS agent;"
        body += self._lock_counters()
        for statement in STATEMENTS:
            apply = _spending_sums if statement is ADMIT_AND_SPEND else _as_a_set if statement.together else _one_by_one
            body += f"IF {statement.name} IS NOT NULL THEN {apply(statement)} END IF;"
        arguments = {"agent_names": "json", "counter_locks": "int[]", "sums": "jsonb"}
        arguments |= {statement.name: "json" for statement in STATEMENTS}
        return self._function("many", arguments, f"{body} RETURN to_json(noted);")

    def _lock_agent(self, agent: str) -> str:
        return f"pg_advisory_xact_lock_shared({self._lock_space}, hashtext({agent}))"

    def _lock_counters(self) -> str:
        """Returns steps that take `counter_locks`, or the lock that covers all counters if that is null."""
        space = -1 - self._lock_space
        return f"""IF counter_locks IS NULL THEN locked := pg_advisory_xact_lock({space}, -1);
            ELSIF counter_locks <> '{{}}' THEN
                locked := pg_advisory_xact_lock_shared({space}, -1);
                FOREACH counter_lock IN ARRAY counter_locks LOOP
                    locked := pg_advisory_xact_lock({space}, counter_lock);
                END LOOP;
            END IF;"""

    def _function(self, purpose: str, arguments: dict[str, str], body: str) -> Function:
        definition = f"""({", ".join(f"{name} {kind}" for name, kind in arguments.items())})
            RETURNS json LANGUAGE plpgsql SET search_path = {self._schema} SET lock_timeout = '{LOCK_TIMEOUT:g}s'
            SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off
            AS $$ DECLARE {_VARIABLES} BEGIN {_CHECK_SETTINGS} {body} END $$"""
        name = f"commit_{purpose}_{sha256(definition.encode()).hexdigest()[:16]}"
        places = ", ".join(f"${number + 1}" for number in range(len(arguments)))
        return Function(
            name.encode(),
            f"CREATE FUNCTION {self._schema}.{name}{definition}",
            f"SELECT {self._schema}.{name}({places})".encode(),
            # As text, a value would be cut short at a NUL, where it must be refused.
            [Format.BINARY if kind == "text" else Format.TEXT for kind in arguments.values()],
        )


def answers_in(result: bytes, count: int) -> list[Answer]:
    """Reads a function's result. The one for a batch returns positions and answers, and leaves out each `true`."""
    if count == 1:
        return [decode(result)]
    answers: list[Answer] = [True] * count
    for position, answer in decode(result):
        answers[position] = answer
    return answers


def _summed(callers: Iterable[dict[str, Any]]) -> list[list[Any]]:
    """Returns one charge for each counter, with the sum of the callers' units and the lowest of their limits."""
    sums: dict[str, list[Any]] = {}
    for params in callers:
        for charge in decode(params["charges"]):
            if (total := sums.setdefault(charge[0], charge)) is not charge:
                total[3] = min(total[3], charge[3])
                # Any sum over the limit has no room, and this one fits a 64-bit integer.
                total[2] = min(total[2] + charge[2], total[3] + 1)
    return list(sums.values())


def _locks_for(charges: list[list[Any]]) -> bytes | None:
    """Returns the counters' locks, as an array. A commit takes them first and in order, so that two can't deadlock."""
    if len(charges) > _MOST_COUNTER_LOCKS:
        return None
    locks = sorted(crc32(charge[0].encode()) >> 1 for charge in charges)
    return b"{%b}" % encode(locks)[1:-1]


def _type_of(parameter: str) -> str:
    return NUMERIC_PARAMETERS.get(parameter, "text")


def _rows(statement: Statement) -> str:
    """Returns a table of the parameters that a batch has for a statement."""
    columns = "".join(f', "{name}" {_type_of(name)}' for name in statement.parameters)
    return f"json_to_recordset({statement.name}) AS given (position int{columns})"


def _filled(sql: str, applied: str = "FOUND", from_batch: str = "") -> str:
    return sql.format(
        now="moment", applied=applied, from_batch=from_batch, json_array="json_build_array", charges=_CHARGES
    )


def _steps(statement: Statement) -> str:
    """Returns the steps for one caller, which leave its answer in `answer`."""
    steps = "".join(f"{step};" for step in (statement.sql, *statement.then))
    answer = f"coalesce(({statement.answer}), 'true')" if statement.answer else "'true'"
    return _filled(f"moment := {NOW}; {steps} IF FOUND THEN answer := {answer}; ELSE answer := 'false'; END IF;")


def _for_each_caller(statement: Statement, steps: str) -> str:
    return PARAMETER.sub(r'caller."\1"', f"FOR caller IN SELECT * FROM {_rows(statement)} LOOP {steps} END LOOP;")


def _one_by_one(statement: Statement) -> str:
    note = "IF answer::text <> 'true' THEN noted := noted || json_build_array(:position, answer); END IF;"
    return _for_each_caller(statement, _steps(statement) + note)


def _as_a_set(statement: Statement) -> str:
    """Returns steps that apply all callers at once, less any spending, and leave the positions that miss in `missed`.

    The table's indexes are then opened once. A row is found by a subquery, which no plan can turn into a scan.
    """
    change = statement.sql.replace(ITS_INTENT, f"intents.ctid = (SELECT ctid FROM intents WHERE {ITS_INTENT})")
    change = change.replace(HAS_ROOM, "TRUE")
    # Renamed, so that no parameter has a column's name.
    columns = ", ".join(f'"{name}" AS given_{name}' for name in ("position", *statement.parameters))
    sql = f"""moment := {NOW};
        WITH batch AS (SELECT {columns} FROM {_rows(statement)}),
            changed AS ({change} RETURNING head), logged AS ({statement.then[-1]})
        SELECT array_agg(:position), noted || array_agg(json_build_array(:position, false)) INTO missed, noted
        FROM batch WHERE NOT {{applied}};"""
    return PARAMETER.sub(r"given_\1", _filled(sql, "(:hash IN (SELECT head FROM changed) IS TRUE)", "FROM batch"))


def _spending_sums(statement: Statement) -> str:
    """Returns steps that charge each counter once if all have room for their sums, and otherwise go one by one."""
    of_all = {"agent": "(agent_names ->> 0)", "charges": "sums", "attempts": "1"}
    has_room, spend = (PARAMETER.sub(lambda name: of_all[name[1]], _filled(sql, "TRUE")) for sql in (HAS_ROOM, SPEND))
    spend_for_each = _for_each_caller(statement, _filled(f"{SPEND};", ":position <> ALL (missed)"))
    return f"""
        IF sums IS NOT NULL AND {has_room} THEN
            {_as_a_set(statement)}
            IF missed IS NULL THEN {spend}; ELSE {spend_for_each} END IF;
        ELSE {_one_by_one(statement)} END IF;"""
