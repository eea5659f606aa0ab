"""One agent's view of one transaction."""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import msgspec

from backstay.store.dialect import Connection, Params

R = TypeVar("R", bound=msgspec.Struct)

_LIST_SIZE = 500


def columns(record: type[msgspec.Struct]) -> str:
    """Returns a record's field names, as the list of a SELECT."""
    return ", ".join(record.__struct_fields__)


def assignments(names: Iterable[str]) -> str:
    """Returns the list of an UPDATE that sets each column to the parameter of its name."""
    return ", ".join(f"{name} = :{name}" for name in names)


class Transaction:
    """A transaction that binds `:agent` in every statement. The events that it appends name `actor`."""

    def __init__(self, connection: Connection, agent: str, actor: str) -> None:
        self._connection = connection
        self.agent = agent
        self.actor = actor

    @cached_property
    def now(self) -> float:
        """The store's clock, when this transaction first asked."""
        return float(self.value("SELECT {now}"))

    def execute(self, sql: str, /, **params: Any) -> int:
        """Runs a statement, and returns the number of rows that it changed."""
        return self._connection.execute(sql, self._bind(params))

    def execute_many(self, sql: str, rows: Iterable[Params]) -> None:
        """Runs a statement once for each row of parameters."""
        if bound := [self._bind(row) for row in rows]:
            self._connection.execute_many(sql, bound)

    def rows(self, sql: str, /, **params: Any) -> list[Any]:
        """Returns the rows of a query."""
        return self._connection.query(sql, self._bind(params))

    def page(self, sql: str, /, **params: Any) -> list[Any]:
        """Returns the first rows of a query that an index puts in order."""
        return self._connection.query_by_index(sql, self._bind(params), in_order=True)

    def by_index(self, sql: str, /, **params: Any) -> list[Any]:
        """Returns the rows of a query that must use indexes, whatever the planner's statistics say."""
        return self._connection.query_by_index(sql, self._bind(params), in_order=False)

    def value(self, sql: str, /, **params: Any) -> Any:
        """Returns the first column of the first row, or None if there is no row."""
        rows = self.rows(sql, **params)
        return rows[0][0] if rows else None

    def all(self, record: type[R], sql: str, /, **params: Any) -> list[R]:
        """Returns the rows as records. The statement selects `columns(record)`."""
        return as_records(record, self.rows(sql, **params))

    def one(self, record: type[R], sql: str, /, **params: Any) -> R | None:
        """Returns the first row as a record, or None."""
        return next(iter(self.all(record, sql, **params)), None)

    def rows_among(self, sql: str, values: Iterable[Any], /, **params: Any) -> Iterator[Any]:
        """Yields the rows of a query that has `IN ({values})`, asking for a few hundred values at a time."""
        remaining = iter(values)
        while chunk := list(islice(remaining, _LIST_SIZE)):
            named = {f"value_{index}": value for index, value in enumerate(chunk)}
            listed = sql.replace("{values}", ", ".join(f":{name}" for name in named))
            yield from self._connection.query_by_index(listed, self._bind(named | params), in_order=False)

    def execute_among(self, sql: str, values: Iterable[Any], /, **params: Any) -> int:
        """Runs a change that has `IN ({values})`, and returns the number of rows that it changed."""
        return sum(1 for _ in self.rows_among(f"{sql} RETURNING 1", values, **params))

    def _bind(self, params: Params) -> dict[str, Any]:
        return {"agent": self.agent} | {name: _plain(value) for name, value in params.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    return int(value) if isinstance(value, bool) else value


def as_records(record: type[R], rows: Sequence[Any]) -> list[R]:
    """Converts rows to records, column by field."""
    if record.__struct_config__.array_like:
        return [msgspec.convert(row, record, strict=False) for row in rows]
    fields = record.__struct_fields__
    return [msgspec.convert(dict(zip(fields, row, strict=True)), record, strict=False) for row in rows]
