"""Whether a release can take up the threads that a checkpointer holds: a check for `contract.checks`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from langgraph.pregel import Pregel
from pydantic import BaseModel, TypeAdapter, ValidationError

from backstay.core.errors import InvalidInput
from backstay.core.wording import plural

_MOST_NAMED = 5


def check_threads(graph: Pregel[Any, Any, Any, Any], source: Path | str) -> str:
    """Raises unless this graph can go on with each thread in a SQLite file, or at a PostgreSQL URL. It only reads."""
    problems = []
    with _opened(source) as (saver, threads):
        reader = graph.copy({"checkpointer": saver})
        for thread in threads:
            try:
                problem = _problem(reader, {"configurable": {"thread_id": thread}})
            except Exception as error:
                problem = f"can't be loaded ({type(error).__name__})"
            if problem:
                problems.append(f"thread {thread} {problem}")
    if problems:
        more = f"; and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
        raise InvalidInput("; ".join(problems[:_MOST_NAMED]) + more)
    return f"it can take up {plural(len(threads), 'thread')}"


@contextmanager
def _opened(source: Path | str) -> Iterator[tuple[Any, list[str]]]:
    query = "SELECT DISTINCT thread_id FROM checkpoints ORDER BY thread_id"
    if str(source).startswith(("postgres://", "postgresql://")):
        from langgraph.checkpoint.postgres import PostgresSaver

        with PostgresSaver.from_conn_string(str(source)) as postgres:
            connection: Any = postgres.conn
            yield postgres, [row["thread_id"] for row in connection.execute(query)]
    else:
        from langgraph.checkpoint.sqlite import SqliteSaver

        if not Path(source).is_file():
            raise InvalidInput(f"there is no file {source}")
        with SqliteSaver.from_conn_string(str(source)) as sqlite:
            sqlite.setup()
            yield sqlite, [row[0] for row in sqlite.conn.execute(query)]


def _problem(graph: Any, config: Any) -> str | None:
    """Returns why the graph can't resume a thread. LangGraph would silently drop a step or field that is gone."""
    saved = graph.checkpointer.get_tuple(config).checkpoint["channel_values"]
    waiting = {name.removeprefix("branch:to:") for name in saved if name.startswith("branch:to:")}
    waiting |= {send.node for send in saved.get("__pregel_tasks", ())}
    if missing := sorted(waiting - graph.nodes.keys()):
        return f"waits at {', '.join(missing)}, which this graph doesn't have"
    fields = {name for name in saved if not name.startswith(("__", "branch:", "join:"))}
    if missing := sorted(fields - graph.channels.keys()):
        return f"holds {', '.join(missing)}, which this graph's state doesn't have"
    schema = getattr(getattr(graph, "builder", None), "state_schema", None)
    try:
        values = graph.get_state(config).values
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            TypeAdapter(schema).validate_python(values)
    except ValidationError as error:
        # A validator of the whole model names no field.
        field = next(iter(error.errors()[0]["loc"]), "value")
        return f"has a {field} that this graph's state refuses"
    return None
