"""Backstay and its peers, each making durable effects through its public interface, with every commit synced."""

import itertools
import os
import sqlite3
import time
from typing import Any, TypedDict

os.environ.update(LANGSMITH_TRACING="false", DO_NOT_TRACK="1")


class Contender:
    """`work` makes one caller's effects, one after another. Each no-op tool notes the time in `ticks`."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.is_postgres = url.startswith("postgresql")
        self.ticks: list[float] = []

    def tool(self, caller: str, number: int) -> dict[str, int]:
        self.ticks.append(time.perf_counter())
        return {"id": number}

    def work(self, caller: str, count: int) -> None:
        raise NotImplementedError

    async def start_async(self) -> None:
        """For what must be made on the event loop."""

    async def work_async(self, caller: str, count: int) -> None:
        raise NotImplementedError


class Backstay(Contender):
    def __init__(self, url: str) -> None:
        import backstay

        self.agent = backstay.connect(url=url)
        import noop

        self.ticks = noop.ticks

    def work(self, caller: str, count: int) -> None:
        with self.agent.run(caller) as run:
            for number in range(count):
                run.call("send", {"caller": caller, "number": number})

    async def work_async(self, caller: str, count: int) -> None:
        async with self.agent.run(caller) as run:
            for number in range(count):
                await run.acall("send_async", {"caller": caller, "number": number})


class ExactlyOnce(Contender):
    """Its store has one connection, so on PostgreSQL the callers are spread over four stores."""

    def __init__(self, url: str) -> None:
        from exactly_once import Store, once

        super().__init__(url)
        stores = [Store.postgres(url) for _ in range(4)] if self.is_postgres else [Store.sqlite(url)]
        # Neither has a setting. At SERIALIZABLE it runs out of retries under this load; on SQLite it doesn't sync.
        if self.is_postgres:
            from psycopg import IsolationLevel

            for store in stores:
                store._isolation = store._conn.isolation_level = IsolationLevel.READ_COMMITTED
        else:
            stores[0]._conn.execute("PRAGMA synchronous = FULL")

        async def tool(caller: str, number: int) -> dict[str, int]:
            return self.tool(caller, number)

        guards = [once(store, key=lambda caller, number: f"{caller}:{number}") for store in stores]
        self.guarded = itertools.cycle([(guard(self.tool), guard(tool)) for guard in guards])
        self._stores = len(stores)

    async def start_async(self) -> None:
        # Each store connects on first use, and fails if two tasks are first at once.
        for store in range(self._stores):
            await self.work_async(f"connect-{os.getpid()}-{store}", 1)

    def work(self, caller: str, count: int) -> None:
        send = next(self.guarded)[0]
        for number in range(count):
            send(caller, number)

    async def work_async(self, caller: str, count: int) -> None:
        send = next(self.guarded)[1]
        for number in range(count):
            await send(caller, number)


class _Progress(TypedDict):
    done: int
    count: int


class LangGraph(Contender):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        if self.is_postgres:
            from langgraph.checkpoint.postgres import PostgresSaver
            from psycopg import connect

            saver: Any = PostgresSaver(connect(url, autocommit=True, prepare_threshold=0))
        else:
            from langgraph.checkpoint.sqlite import SqliteSaver

            # It turns WAL on itself, and SQLite's default is synchronous = FULL.
            saver = SqliteSaver(sqlite3.connect(url, check_same_thread=False, timeout=60))
        saver.setup()
        self.graph = self._compile(self._step, saver)

    def _step(self, state: _Progress) -> dict[str, int]:
        return {"done": self.tool("", state["done"])["id"] + 1}

    def _compile(self, step: Any, saver: Any) -> Any:
        from langgraph.graph import END, StateGraph

        graph = StateGraph(_Progress).add_node("step", step).set_entry_point("step")
        graph.add_conditional_edges("step", lambda state: END if state["done"] == state["count"] else "step")
        return graph.compile(checkpointer=saver)

    def _invocation(self, caller: str, count: int) -> dict[str, Any]:
        config = {"configurable": {"thread_id": caller}, "recursion_limit": count + 1}
        return {"input": {"done": 0, "count": count}, "config": config, "durability": "sync"}

    def work(self, caller: str, count: int) -> None:
        self.graph.invoke(**self._invocation(caller, count))

    async def start_async(self) -> None:
        if self.is_postgres:
            from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
            from psycopg import AsyncConnection

            connection = await AsyncConnection.connect(self.url, autocommit=True, prepare_threshold=0)
            saver: Any = AsyncPostgresSaver(connection)
        else:
            import aiosqlite
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            saver = AsyncSqliteSaver(await aiosqlite.connect(self.url, timeout=60))

        async def step(state: _Progress) -> dict[str, int]:
            return self._step(state)

        self.graph = self._compile(step, saver)

    async def work_async(self, caller: str, count: int) -> None:
        await self.graph.ainvoke(**self._invocation(caller, count))


class Dbos(Contender):
    """A step records its outcome but no intent, so it commits half as often as the others."""

    def __init__(self, url: str) -> None:
        from dbos import DBOS

        super().__init__(url)
        if not self.is_postgres:
            sqlite3.connect(url).execute("PRAGMA journal_mode = WAL").connection.close()
        database = url if self.is_postgres else f"sqlite:///{url}"
        DBOS(config={"name": "bench", "system_database_url": database, "log_level": "ERROR"})

        @DBOS.step()
        def send(caller: str, number: int) -> dict[str, int]:
            return self.tool(caller, number)

        @DBOS.step()
        async def send_async(caller: str, number: int) -> dict[str, int]:
            return self.tool(caller, number)

        @DBOS.workflow()
        def work(caller: str, count: int) -> None:
            for number in range(count):
                send(caller, number)

        @DBOS.workflow()
        async def work_async(caller: str, count: int) -> None:
            for number in range(count):
                await send_async(caller, number)

        self.work, self.work_async = work, work_async
        DBOS.launch()


CONTENDERS = {"Backstay": Backstay, "exactly-once": ExactlyOnce, "LangGraph": LangGraph, "DBOS": Dbos}
