"""The swaps as SQLite triggers on temporary views, so that a commit is one statement and runs without the GIL.

Statement by statement, the writer would wait for the GIL at each one, holding the database's lock.
"""

from collections.abc import Callable, Sequence
from functools import cache

import apsw

from backstay.core.values import decode, to_text
from backstay.store.statement import PARAMETER, Answer, Statement, Swap, by_statement
from backstay.store.swaps import STATEMENTS

NOW = "unixepoch('subsec')"

_COMMIT_MANY = f"INSERT INTO swaps VALUES ({', '.join('?' * len(STATEMENTS))})"


class Triggers:
    """Of one connection."""

    def __init__(self, database: apsw.Connection) -> None:
        self._database = database
        self._noted: dict[int, str] = {}
        note: Callable[..., None] = self._noted.__setitem__
        database.create_scalar_function("note", note)
        database.execute(f"PRAGMA temp_store = MEMORY; {''.join(map(_view_of, STATEMENTS))} {_view_of_many()}")

    def commit(self, swaps: Sequence[Swap]) -> list[Answer]:
        """Only a swap that misses or has an answer is noted, since that takes the GIL."""
        self._noted.clear()
        if len(swaps) == 1:
            statement, params = swaps[0]
            self._database.execute(_commit_one(statement), statement.values_of(params))
        else:
            groups = by_statement(swaps)
            rows = ([(row["position"], *kind.values_of(row)) for row in groups.get(kind, ())] for kind in STATEMENTS)
            self._database.execute(_COMMIT_MANY, [to_text(of_kind) if of_kind else None for of_kind in rows])
        answers: list[Answer] = [True] * len(swaps)
        for position, answer in self._noted.items():
            answers[position] = decode(answer)
        return answers


@cache
def _commit_one(statement: Statement) -> str:
    return f"INSERT INTO {statement.name} VALUES (0{', ?' * len(statement.parameters)})"


def _view_of(statement: Statement) -> str:
    steps = [statement.sql, *statement.then, "SELECT note(:position, 'false') WHERE NOT {applied}"]
    if statement.answer:
        steps.append(
            f"WITH found (answer) AS ({statement.answer}) SELECT note(:position, answer) FROM found WHERE {{applied}}"
        )
    body = "".join(f"{step};" for step in steps).format(
        now=NOW, applied="(changes() > 0)", from_swaps="", json_array="json_array", charges="jsonb_each(:charges)"
    )
    return _view(statement.name, ("position", *statement.parameters), PARAMETER.sub(r'NEW."\1"', body))


def _view_of_many() -> str:
    """It has a column for each statement, which takes the JSON array of its swaps."""
    body = ""
    for statement in STATEMENTS:
        values = ", ".join(f"value ->> {index}" for index in range(len(statement.parameters) + 1))
        body += f"INSERT INTO {statement.name} SELECT {values} FROM jsonb_each(NEW.{statement.name});"
    return _view("swaps", [statement.name for statement in STATEMENTS], body)


def _view(name: str, columns: Sequence[str], body: str) -> str:
    nothing = ", ".join(f'NULL AS "{column}"' for column in columns)
    return f"""
        CREATE TEMP VIEW {name} AS SELECT {nothing};
        CREATE TEMP TRIGGER on_{name} INSTEAD OF INSERT ON {name} BEGIN {body} END;"""
