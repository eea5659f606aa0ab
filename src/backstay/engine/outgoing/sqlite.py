"""Observes `sqlite3`, and so SQLAlchemy on it.

Its methods are in C and can't be wrapped, so a connection is given a trace callback. That costs a little on every
statement, so only connections that a write opens, or that its code refers to, get one.
"""

import gc
import re
from functools import partial, wraps
from typing import Any
from weakref import WeakValueDictionary

from backstay.core.outcomes import Action, ActionStatus
from backstay.engine.outgoing.statements import classify
from backstay.engine.outgoing.watch import WATCH, Stopped, Watch, active

_DATABASE = "SQLite"
_CHANGES_ROWS = ("INSERT", "UPDATE", "DELETE", "REPLACE", "WITH")
_MAY_ADD_NO_ROW = re.compile(r"\b(ignore|conflict|select)\b", re.IGNORECASE)
_PRAGMA_WRITES = re.compile(r"\b(user_version|application_id|schema_version)\s*[=(]", re.IGNORECASE)

_tracers: "WeakValueDictionary[int, _Tracer]" = WeakValueDictionary()
"""By the id of the connection. An entry goes when the connection does, or when its owner sets another callback."""


def _patch_sqlite(sqlite3: Any) -> None:
    original = sqlite3.connect

    @wraps(original)
    def connect(*args: Any, **options: Any) -> Any:
        connection = original(*args, **options)
        if WATCH.get() and (watch := active()) and adopt(connection):
            watch.traced = watch.traced | {id(connection)}
        return connection

    sqlite3.connect = sqlite3.dbapi2.connect = connect


def note_opened(watch: Watch, connection: Any) -> None:
    """Notes a connection that a tool opens, in case it doesn't come from the wrapped `connect`."""

    def check() -> None:
        if id(connection) not in watch.traced or not (is_watched(connection) or _changes(connection) is None):
            watch.note(Action("use", "a SQLite connection", ActionStatus.UNSEEN))

    watch.at_end.append(check)


def is_watched(connection: Any) -> bool:
    """Says whether all that the connection does from now on will be seen."""
    return id(connection) in _tracers


def adopt(connection: Any) -> bool:
    """Starts tracing a connection, unless it belongs to another thread or may have a callback of its owner's."""
    if is_watched(connection):
        return True
    # The module has no way to ask for a connection's callbacks, but the garbage collector lists them.
    own = (type(connection), connection.row_factory, connection.text_factory)
    for held in gc.get_referents(connection):
        if callable(held) and held not in own and not hasattr(held, "cache_info"):
            return False
    tracer = _Tracer(connection)
    try:
        connection.set_trace_callback(tracer)
    except connection.ProgrammingError:
        return False
    _tracers[id(connection)] = tracer
    return True


def _changes(connection: Any) -> int | None:
    """Returns how many rows the connection has changed, or None if it is closed."""
    try:
        return int(connection.total_changes)
    except connection.ProgrammingError:
        return None


class _Tracer:
    """Is told of each statement as it starts, but not of its result. The count of changed rows stands in for that."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._uncommitted: list[Action] = []
        """The writes of the open transaction. Calls may share a connection, so any of them can end it."""

    def __call__(self, sql: str) -> None:
        if self._uncommitted or WATCH.get():
            try:
                self._trace(active(), sql)
            except Stopped:
                # An exception can't get out of a trace callback.
                self._connection.interrupt()

    def _trace(self, watch: Watch | None, sql: str) -> None:
        connection = self._connection
        verb, kind = next(iter(classify(sql[:2000] if sql[:6].upper() in _CHANGES_ROWS else sql)), ("", "read"))
        if not connection.in_transaction:
            self._end(ActionStatus.ACCEPTED)
            if watch:
                watch.state["transaction", id(connection)] = True
        if kind == "rollback":
            self._end(ActionStatus.REFUSED)
        elif kind == "commit":
            if watch and self._uncommitted:
                watch.check_deadline()
            elif watch and ("transaction", id(connection)) not in watch.state:
                # The transaction is older than the call, so it may hold writes that were not seen.
                watch.begin(Action(verb, _DATABASE, ActionStatus.UNSEEN))
            self._end(ActionStatus.ACCEPTED)
        elif verb == "RELEASE":
            self._end(ActionStatus.ACCEPTED)  # Releasing the outermost savepoint commits.
        elif verb == "CREATE" and "if not exists" in sql[:60].lower():
            pass  # Tools do this as they connect, and doing it twice is harmless.
        elif watch and kind == "write" and (verb != "PRAGMA" or _PRAGMA_WRITES.search(sql)):
            self._write(watch, verb, sql)

    def _write(self, watch: Watch, verb: str, sql: str) -> None:
        connection = self._connection
        answer = ActionStatus.MADE if connection.in_transaction else ActionStatus.ACCEPTED
        # One action stands for a run of like statements, such as those of an `executemany`.
        last = watch.state.get((verb, id(connection)))
        if last and last.answer == answer:
            watch.check_deadline()
            return
        action = watch.state[verb, id(connection)] = watch.begin(Action(verb, _DATABASE, answer))
        if answer == ActionStatus.MADE:
            self._uncommitted.append(action)
        must_add_row = verb == "INSERT" and not _MAY_ADD_NO_ROW.search(sql)
        is_counted = verb in _CHANGES_ROWS
        watch.at_end.append(partial(self._conclude, action, _changes(connection) if is_counted else -1, must_add_row))

    def _end(self, answer: ActionStatus) -> None:
        ended, self._uncommitted = self._uncommitted, []
        for action in ended:
            action.answer, action.status = answer, "rolled back" if answer == ActionStatus.REFUSED else None

    def _conclude(self, action: Action, changes_before: int | None, must_add_row: bool) -> None:
        changes = _changes(self._connection)
        if action.answer == ActionStatus.MADE:
            self._uncommitted = [other for other in self._uncommitted if other is not action]
            if changes in (None, changes_before):
                action.answer, action.status = ActionStatus.REFUSED, "not committed"
        elif action.answer == ActionStatus.ACCEPTED and changes == changes_before:
            action.status = "no row changed"
            action.answer, action.is_change = (
                (ActionStatus.REFUSED, True) if must_add_row else (ActionStatus.ACCEPTED, False)
            )
