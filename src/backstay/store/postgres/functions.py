"""The swaps as PostgreSQL functions, so that a commit is one statement, planned once for each server connection."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from psycopg.pq import Format

from backstay.core.values import decode, encode
from backstay.store.cas_statements import (
    ITS_INTENT,
    NUMERIC_PARAMETERS,
    PARAMETER,
    STATEMENTS,
    Answer,
    Statement,
    Swap,
    by_statement,
)
from backstay.store.dialect import LOCK_TIMEOUT

NOW = "date_part('epoch', clock_timestamp())"

_CHARGES = "json_array_elements(CAST(:charges AS json))"
# Counters share this many locks, so that a large commit can't fill PostgreSQL's table of locks.
_COUNTER_LOCKS = 512

# A swap must see what was committed while it waited for the lock, and be on disk when it is answered.
_CHECK_SETTINGS = """
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'Backstay needs default_transaction_isolation = read committed for its role';
    END IF;
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;"""


class Function(NamedTuple):
    name: bytes
    """It comes from the function's text, so workers of different versions each use their own."""
    create: str
    call: bytes
    formats: list[int]


class Invocation(NamedTuple):
    function: Function
    arguments: list[bytes | None]


class Functions:
    """One for each statement, which takes a lone swap's parameters, and one for many swaps."""

    def __init__(self, schema: str, lock_space: int) -> None:
        self._schema = schema
        self._lock_space = lock_space
        self._for_one = {statement: self._one(statement) for statement in STATEMENTS}
        self._for_many = self._many()

    def __iter__(self) -> Iterator[Function]:
        return iter([*self._for_one.values(), self._for_many])

    def invocation(self, swaps: Sequence[Swap]) -> Invocation:
        if len(swaps) == 1:
            statement, params = swaps[0]
            values = [None if value is None else str(value).encode() for value in statement.values_of(params)]
            return Invocation(self._for_one[statement], values)
        groups = by_statement(swaps)
        agents = sorted({params["agent"] for _, params in swaps})
        rows = (encode(groups[statement]) if statement in groups else None for statement in STATEMENTS)
        return Invocation(self._for_many, [encode(agents), *rows])

    def _one(self, statement: Statement) -> Function:
        counters = self._lock_counters(_CHARGES) if statement.spends else ""
        body = f"locked := {self._lock(':agent')}; {counters} {_steps(statement)} RETURN answer;"
        arguments = {f"swap_{name}": _type_of(name) for name in statement.parameters}
        return self._function(statement.name, arguments, PARAMETER.sub(r"swap_\1", body))

    def _many(self) -> Function:
        body = f"PERFORM {self._lock('agent')} FROM json_array_elements_text(swap_agents) AS agent;"
        spending = [statement.name for statement in STATEMENTS if statement.spends]
        swaps = " UNION ALL ".join(
            f"SELECT charges FROM json_to_recordset({name}) AS (charges text)" for name in spending
        )
        counters = self._lock_counters(f"({swaps}) AS given, json_array_elements(CAST(charges AS json))")
        body += f"IF coalesce({', '.join(spending)}) IS NOT NULL THEN {counters} END IF;"
        for statement in STATEMENTS:
            columns = "".join(f', "{name}" {_type_of(name)}' for name in statement.parameters)
            rows = f"json_to_recordset({statement.name}) AS given (position int{columns})"
            steps = _as_a_set(statement, rows) if statement.together else _one_by_one(statement, rows)
            body += f"IF {statement.name} IS NOT NULL THEN {steps} END IF;"
        arguments = dict.fromkeys(["swap_agents", *(statement.name for statement in STATEMENTS)], "json")
        return self._function("many", arguments, f"{body} RETURN to_json(noted);")

    def _lock(self, agent: str) -> str:
        return f"pg_advisory_xact_lock_shared({self._lock_space}, hashtext({agent}))"

    def _lock_counters(self, charges: str) -> str:
        """All of a commit's counters are locked first, and in order, so that two commits can't deadlock on them."""
        locks = f"SELECT hashtext(value ->> 0) & {_COUNTER_LOCKS - 1} AS number FROM {charges} ORDER BY 1"
        return f"PERFORM pg_advisory_xact_lock({-1 - self._lock_space}, number) FROM ({locks}) AS locks;"

    def _function(self, purpose: str, arguments: dict[str, str], body: str) -> Function:
        definition = f"""({", ".join(f"{name} {kind}" for name, kind in arguments.items())})
            RETURNS json LANGUAGE plpgsql SET search_path = {self._schema} SET lock_timeout = '{LOCK_TIMEOUT:g}s'
            SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan SET jit = off
            AS $$ DECLARE locked text; swap record; answer json; noted json[] := '{{}}';
            BEGIN {_CHECK_SETTINGS} {body} END $$"""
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
    """The function for many returns positions and answers, but leaves out each plain `true`."""
    if count == 1:
        return [decode(result)]
    answers: list[Answer] = [True] * count
    for position, answer in decode(result):
        answers[position] = answer
    return answers


def _type_of(parameter: str) -> str:
    return NUMERIC_PARAMETERS.get(parameter, "text")


def _steps(statement: Statement) -> str:
    """They leave the swap's answer in `answer`."""
    steps = "".join(f"{step};" for step in (statement.sql, *statement.then))
    answer = f"coalesce(({statement.answer}), 'true')" if statement.answer else "'true'"
    steps += f"IF FOUND THEN answer := {answer}; ELSE answer := 'false'; END IF;"
    return steps.format(now=NOW, applied="FOUND", from_swaps="", json_array="json_build_array", charges=_CHARGES)


def _one_by_one(statement: Statement, rows: str) -> str:
    steps = PARAMETER.sub(r'swap."\1"', _steps(statement))
    note = "IF answer::text <> 'true' THEN noted := noted || json_build_array(swap.position, answer); END IF;"
    return f"FOR swap IN SELECT * FROM {rows} LOOP {steps} {note} END LOOP;"


def _as_a_set(statement: Statement, rows: str) -> str:
    """The table's indexes are then opened once. Its row is found by a subquery, which no plan can turn into a scan."""
    [append_event] = statement.then
    change = statement.sql.replace(ITS_INTENT, f"intents.ctid = (SELECT ctid FROM intents WHERE {ITS_INTENT})")
    sql = f"""
        WITH swaps AS (SELECT {{columns}} FROM {rows}), changed AS ({change} RETURNING head), logged AS ({append_event})
        SELECT noted || array_agg(json_build_array(:position, false)) INTO noted FROM swaps WHERE NOT {{applied}};"""
    # Renamed, so that no parameter has a column's name.
    columns = ", ".join(f'"{name}" AS swap_{name}' for name in ("position", *statement.parameters))
    applied = "(:hash IN (SELECT head FROM changed) IS TRUE)"
    return PARAMETER.sub(r"swap_\1", sql.format(now=NOW, columns=columns, from_swaps="FROM swaps", applied=applied))
