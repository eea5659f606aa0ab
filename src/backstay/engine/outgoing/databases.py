"""Observes `sqlite3`, psycopg and asyncpg, and so SQLAlchemy on any of them.

The methods of `sqlite3` are in C and can't be wrapped, so a connection is given a trace callback. That costs a little
on every statement, so only connections that a write opens, or that its code refers to, get one.
"""

import gc
import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Literal
from weakref import WeakValueDictionary

from backstay.core.outcomes import Action, ActionStatus
from backstay.engine.outgoing.patching import Steps, connecting, observe, unobserved, when_imported
from backstay.engine.outgoing.watch import WATCH, Stopped, Watch, active

Kind = Literal["read", "maybe", "write", "commit", "rollback"]
"""A `maybe` is a query that calls a function which could write."""

_QUOTED = re.compile(
    r"""\b[eE]'(?:[^'\\]|\\.|'')*+'|'[^']*+'|"[^"]*+"|--[^\n]*+|/\*.*?(?:\*/|\Z)|\$(\w*+)\$.*?(?:\$\1\$|\Z)""",
    re.DOTALL,
)
_WORD = re.compile(r"[a-z_]\w*")
_CALLED = re.compile(r"(?<![\w.])(?:pg_catalog\.)?([\w.]++)\s*+\(")
_WRITES_INSIDE = re.compile(r"\b(insert|delete|merge|into|(?<!for )(?<!key )update)\b")
_QUERIES = {"select", "with", "values", "table", "explain", "declare"}
_HARMLESS = _WORD.findall(
    "begin start savepoint release set reset show fetch move close listen unlisten discard deallocate lock"
)
# Keywords that a bracket can follow, types, and the built-in functions that lookups commonly use.
_NEVER_WRITE = _WORD.findall(
    """select from where and or not in any all some exists as on using join values over filter by when then else case
    having union intersect except distinct between like ilike limit offset lateral materialized row array group is
    cast numeric decimal varchar char timestamp timestamptz count sum min max avg coalesce nullif greatest least
    lower upper length trim substring substr concat replace position round abs floor ceil now date date_trunc date_part
    extract age to_char to_date to_timestamp array_agg string_agg json_agg jsonb_agg json_build_object
    jsonb_build_object row_to_json to_json to_jsonb unnest generate_series row_number rank bool_and bool_or version
    current_schema current_database current_setting to_regtype to_regclass pg_advisory_unlock_all"""
)

_SQLITE = "SQLite"
_CHANGES_ROWS = ("INSERT", "UPDATE", "DELETE", "REPLACE", "WITH")
_MAY_ADD_NO_ROW = re.compile(r"\b(ignore|conflict|select)\b", re.IGNORECASE)
_PRAGMA_WRITES = re.compile(r"\b(user_version|application_id|schema_version)\s*[=(]", re.IGNORECASE)
_tracers: "WeakValueDictionary[int, _Tracer]" = WeakValueDictionary()
"""By the id of the connection. An entry goes when the connection does, or when its owner sets another callback."""

Status = Literal["idle", "open", "aborted", "closed"]
"""The state of a connection's transaction."""
_POSTGRES = "PostgreSQL"
# SQLSTATEs of a lost connection, a server that is shutting down, and "statement completion unknown".
_UNDECIDED = ("08", "57P", "40003")
_uncommitted: dict[int, list[Action]] = {}
"""The writes of each open transaction, by the id of its connection.

Calls may share a connection, so a commit or a rollback counts for all of them, whoever makes it.
"""
_COMMIT: list[tuple[str, Kind]] = [("COMMIT", "commit")]
_ROLLBACK: list[tuple[str, Kind]] = [("ROLLBACK", "rollback")]
_UNREADABLE: list[tuple[str, Kind]] = [("SQL", "write")]


def install() -> None:
    """Wraps each driver that is imported, now or later."""
    when_imported("sqlite3", _patch_sqlite)
    when_imported("psycopg", _patch_psycopg)
    when_imported("asyncpg", _patch_asyncpg)


def classify(sql: str) -> list[tuple[str, Kind]]:
    """Returns the keyword and the kind of each statement in the text. What it doesn't recognise counts as a write."""
    # A quoted name becomes a word that is not known, in case it names a function.
    text = _QUOTED.sub(lambda found: "_" if found[0][0] == '"' else " ", sql).lower()
    statements = (" ".join(statement.split()) for statement in text.split(";"))
    return [_classify(word[0], statement) for statement in statements if (word := _WORD.search(statement))]


def _classify(word: str, statement: str) -> tuple[str, Kind]:
    kind: Kind = "write"
    if word in ("commit", "end") or statement.startswith("prepare transaction"):
        kind = "write" if statement.startswith("commit prepared") else "commit"
    elif word in ("rollback", "abort"):
        kind = "read" if " to " in statement else "rollback"
    elif word in _HARMLESS or (word == "copy" and " to stdout" in statement and "(" not in statement):
        kind = "read"
    elif word in _QUERIES and not _WRITES_INSIDE.search(statement):
        kind = "read" if all(name in _NEVER_WRITE for name in _CALLED.findall(statement)) else "maybe"
    return word.upper()[:20], kind


# SQLite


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
                watch.begin(Action(verb, _SQLITE, ActionStatus.UNSEEN))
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
        action = watch.state[verb, id(connection)] = watch.begin(Action(verb, _SQLITE, answer))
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


# PostgreSQL


def _run(
    watch: Watch | None,
    connection: object,
    status: Callable[[], Status],
    statements: list[tuple[str, Kind]],
    is_atomic: bool = True,
) -> Steps:
    """Observes one exchange with the server. A write counts as made until it is seen to be rolled back."""
    key, before, kinds = id(connection), status(), {kind for _, kind in statements}
    if before == "idle":
        _end(key, ActionStatus.ACCEPTED)
    # A procedure can commit as it goes, and so can a script.
    is_atomic = is_atomic and len(statements) == 1 and statements[0][0] not in ("CALL", "DO")
    action = None
    if watch and (writes := [(verb, kind) for verb, kind in statements if kind in ("write", "maybe")]):
        action = watch.begin(Action(writes[0][0], _POSTGRES, ActionStatus.IN_FLIGHT))
    elif watch and "commit" in kinds and before == "open":
        if key in _uncommitted:
            watch.check_deadline()
        elif ("transaction", key) not in watch.state:
            # The transaction is older than the call, so it may hold writes that were not seen.
            action = watch.begin(Action("COMMIT", _POSTGRES, ActionStatus.IN_FLIGHT))
    elif watch and kinds == {"read"}:
        watch.state["query"] = watch.state.get("query") or watch.note(
            Action("query", _POSTGRES, ActionStatus.MADE, False)
        )
    if watch and before == "idle":
        watch.state["transaction", key] = True

    try:
        yield
    except BaseException as error:
        code = getattr(error, "sqlstate", None)
        # With no code and a live connection, the driver itself refused the statement or its parameters.
        is_refusal = not code.startswith(_UNDECIDED) if code else _is_own_refusal(error) and status() != "closed"
        if "commit" in kinds:
            _end(key, ActionStatus.REFUSED if is_refusal and is_atomic else ActionStatus.UNANSWERED)
            is_undone = is_refusal and is_atomic
        else:
            is_undone = (is_refusal and is_atomic) or status() == "aborted" or (is_refusal and status() == "open")
            if status() == "closed" and before != "idle":
                is_undone = True
                _end(key, ActionStatus.REFUSED)
        if action:
            action.answer, action.status = ActionStatus.REFUSED if is_undone else ActionStatus.UNANSWERED, code
        raise

    is_open = status() in ("open", "aborted")
    if action:
        action.answer = ActionStatus.MADE if "write" in kinds else ActionStatus.UNSEEN
        if watch and key not in _uncommitted:
            watch.at_end.append(partial(_forget, key))
        _uncommitted.setdefault(key, []).append(action)
    if "commit" in kinds:
        # The server answers the commit of an aborted transaction with a rollback.
        _end(key, ActionStatus.REFUSED if before == "aborted" and is_atomic else ActionStatus.ACCEPTED)
    elif not is_open:
        _end(key, ActionStatus.REFUSED if kinds == {"rollback"} and before != "closed" else ActionStatus.ACCEPTED)


def _is_own_refusal(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, OSError)


def _end(key: int, answer: ActionStatus) -> None:
    for action in _uncommitted.pop(key, ()):
        if action.answer == ActionStatus.MADE:
            action.answer, action.status = answer, "rolled back" if answer == ActionStatus.REFUSED else None
        elif answer == ActionStatus.REFUSED:
            # A query that was rolled back changed nothing, and was most likely never meant to.
            action.answer, action.is_change = ActionStatus.MADE, False
        elif answer == ActionStatus.UNANSWERED:
            action.answer = answer


def _forget(key: int) -> None:
    """Stops following a transaction that outlives the call. Its writes go on counting as made."""
    _uncommitted.pop(key, None)


_connect = connecting(lambda *args, **options: _POSTGRES)
_observe = partial(observe, also_while=_uncommitted)


def _patch_psycopg(psycopg: Any) -> None:
    for connection in (psycopg.Connection, psycopg.AsyncConnection):
        observe(connection, "connect", _connect)
        for name, statements in (("commit", _COMMIT), ("rollback", _ROLLBACK), ("close", _ROLLBACK)):
            _observe(connection, name, partial(_psycopg_end, statements))
        for name in ("tpc_prepare", "tpc_commit"):
            _observe(connection, name, partial(_psycopg_end, [*_UNREADABLE, *_COMMIT]))
    psycopg.connect = psycopg.Connection.connect
    for cursor in (psycopg.Cursor, psycopg.AsyncCursor):
        _observe(cursor, "execute", partial(_psycopg_execute, True))
        for name in ("executemany", "stream", "copy"):
            _observe(cursor, name, partial(_psycopg_execute, False))
    for cursor in (psycopg.ServerCursor, psycopg.AsyncServerCursor):
        _observe(cursor, "execute", partial(_psycopg_execute, True))
    for transaction, names in ((psycopg.Transaction, "__%s__"), (psycopg.AsyncTransaction, "__a%s__")):
        _observe(transaction, names % "enter", _psycopg_enter_block)
        _observe(transaction, names % "exit", _psycopg_leave_block)


def _psycopg_status(connection: Any) -> Status:
    # In a pipeline the status is ACTIVE, and a write then counts as committed.
    statuses: dict[str, Status] = {"INTRANS": "open", "INERROR": "aborted", "UNKNOWN": "closed"}
    return statuses.get(connection.info.transaction_status.name, "idle")


def _psycopg_end(
    statements: list[tuple[str, Kind]], watch: Watch | None, connection: Any, /, *_: Any, **__: Any
) -> Steps:
    return _run(watch, connection, partial(_psycopg_status, connection), statements)


def _psycopg_execute(is_atomic: bool, watch: Watch | None, cursor: Any, /, *args: Any, **options: Any) -> Steps:
    connection = cursor.connection
    query: Any = args[0] if args else options.get("query", options.get("statement"))
    if hasattr(query, "as_string") and not connection.closed:
        query = query.as_string(connection)
    elif isinstance(query, bytes):
        query = query.decode("latin-1")
    statements = classify(query) if isinstance(query, str) else _UNREADABLE
    return _run(watch, connection, partial(_psycopg_status, connection), statements, is_atomic)


def _psycopg_enter_block(watch: Watch | None, block: Any) -> Steps:
    return _psycopg_end([("BEGIN", "read")], watch, block.connection)


def _psycopg_leave_block(watch: Watch | None, block: Any, kind: Any, error: Any, traceback: Any) -> Steps:
    if error is not None or block.force_rollback:
        return _psycopg_end(_ROLLBACK, watch, block.connection)
    # An inner block only releases its savepoint. A name on the outer one makes the commit go unseen, which is safe.
    return _psycopg_end([("RELEASE", "read")] if block.savepoint_name else _COMMIT, watch, block.connection)


def _patch_asyncpg(asyncpg: Any) -> None:
    connection, prepared = asyncpg.Connection, asyncpg.prepared_stmt.PreparedStatement
    observe(asyncpg.connection, "connect", _connect)
    asyncpg.connect = asyncpg.connection.connect
    for name in ("execute", "executemany", "fetch", "fetchrow", "fetchval"):
        _observe(connection, name, _asyncpg_execute)
    for name in ("executemany", "fetch", "fetchrow", "fetchval"):
        _observe(prepared, name, _asyncpg_prepared)
    for name in ("close", "terminate"):
        _observe(connection, name, partial(_asyncpg_run, _ROLLBACK))
    for name in ("prepare", "set_type_codec", "set_builtin_type_codec"):
        observe(connection, name, unobserved)
    # These would be seen as bytes on a socket, but not under uvloop.
    for name in ("copy_to_table", "copy_records_to_table"):
        _observe(connection, name, partial(_asyncpg_run, [("COPY", "write")]))
    for name in ("cursor", "copy_from_query", "fetchmany"):
        _observe(connection, name, _asyncpg_execute)
    for name in ("cursor", "fetchmany"):
        _observe(prepared, name, _asyncpg_prepared)


def _asyncpg_status(connection: Any) -> Status:
    if connection.is_closed():
        return "closed"
    return "open" if connection.is_in_transaction() else "idle"


def _asyncpg_run(
    statements: list[tuple[str, Kind]], watch: Watch | None, connection: Any, /, *_: Any, **__: Any
) -> Steps:
    return _run(watch, connection, partial(_asyncpg_status, connection), statements)


def _asyncpg_execute(watch: Watch | None, connection: Any, /, *args: Any, **options: Any) -> Steps:
    query = args[0] if args else options.get("query", options.get("command"))
    return _asyncpg_run(classify(query) if isinstance(query, str) else _UNREADABLE, watch, connection)


def _asyncpg_prepared(watch: Watch | None, statement: Any, /, *_: Any, **__: Any) -> Steps:
    # No public attribute leads from a statement to its connection. Without one, each write counts as committed.
    connection = getattr(statement, "_connection", None)
    status: Callable[[], Status] = partial(_asyncpg_status, connection) if connection else lambda: "idle"
    return _run(watch, connection, status, classify(statement.get_query()))
