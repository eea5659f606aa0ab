"""Observes psycopg and asyncpg, and so SQLAlchemy on either."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from backstay.core.outcomes import Action, ActionStatus
from backstay.engine.outgoing import sqlite
from backstay.engine.outgoing.patching import Steps, connecting, observe, unobserved, when_imported
from backstay.engine.outgoing.statements import Kind, classify
from backstay.engine.outgoing.watch import Watch

Status = Literal["idle", "open", "aborted", "closed"]
"""The state of a connection's transaction."""

_SERVER = "PostgreSQL"
# SQLSTATEs of a lost connection, a server that is shutting down, and "statement completion unknown".
_UNDECIDED = ("08", "57P", "40003")

_uncommitted: dict[int, list[Action]] = {}
"""The writes of each open transaction, by the id of its connection.

Calls may share a connection, so a commit or a rollback counts for all of them, whoever makes it.
"""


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
        action = watch.begin(Action(writes[0][0], _SERVER, ActionStatus.IN_FLIGHT))
    elif watch and "commit" in kinds and before == "open":
        if key in _uncommitted:
            watch.check_deadline()
        elif ("transaction", key) not in watch.state:
            # The transaction is older than the call, so it may hold writes that were not seen.
            action = watch.begin(Action("COMMIT", _SERVER, ActionStatus.IN_FLIGHT))
    elif watch and kinds == {"read"}:
        watch.state["query"] = watch.state.get("query") or watch.note(
            Action("query", _SERVER, ActionStatus.MADE, False)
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


_COMMIT: list[tuple[str, Kind]] = [("COMMIT", "commit")]
_ROLLBACK: list[tuple[str, Kind]] = [("ROLLBACK", "rollback")]
_UNREADABLE: list[tuple[str, Kind]] = [("SQL", "write")]
_connect = connecting(lambda *args, **options: _SERVER)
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


def install() -> None:
    """Wraps each driver that is imported, now or later."""
    when_imported("sqlite3", sqlite._patch_sqlite)
    when_imported("psycopg", _patch_psycopg)
    when_imported("asyncpg", _patch_asyncpg)
