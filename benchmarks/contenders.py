"""Backstay and its peers, each making durable effects through its public interface, with every commit synced."""

import itertools
import os
import sqlite3
import time
from typing import Any, TypedDict

os.environ.update(LANGSMITH_TRACING="false", DO_NOT_TRACK="1", SHOP_TOKEN="a-made-up-token-0123456789")

READS = 3
"""How many reads a short run makes before its write."""


class Contender:
    """`work` makes one caller's writes in one run, and `short_run` makes three reads and a write in a run of their own.

    Every call is recorded, reads too. No peer has budgets or watches what a tool sends, so only Backstay pays for that.
    Each write notes the time in `ticks`.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.is_postgres = url.startswith("postgresql")
        self.ticks: list[float] = []

    def tool(self, caller: str, number: int) -> dict[str, int]:
        self.ticks.append(time.perf_counter())
        return {"id": number}

    def look(self, caller: str, number: int) -> dict[str, int]:
        return {"id": number, "is_signed_in": bool(os.environ["SHOP_TOKEN"])}

    def short_step(self, caller: str, number: int) -> dict[str, int]:
        return self.look(caller, number) | (self.tool(caller, number) if number == READS else {})

    def work(self, caller: str, count: int) -> None:
        raise NotImplementedError

    def short_run(self, name: str) -> None:
        raise NotImplementedError

    async def short_run_async(self, name: str) -> None:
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

    def short_run(self, name: str) -> None:
        with self.agent.run(name) as run:
            for number in range(READS + 1):
                run.call("look" if number < READS else "refund", {"caller": name, "number": number})

    async def short_run_async(self, name: str) -> None:
        async with self.agent.run(name) as run:
            for number in range(READS + 1):
                await run.acall("look_async" if number < READS else "refund_async", {"caller": name, "number": number})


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

        async def short_step(caller: str, number: int) -> dict[str, int]:
            return self.short_step(caller, number)

        guards = [once(store, key=lambda caller, number: f"{caller}:{number}") for store in stores]
        self.guarded = itertools.cycle([(guard(self.tool), guard(tool)) for guard in guards])
        self.guarded_steps = itertools.cycle([(guard(self.short_step), guard(short_step)) for guard in guards])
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

    def short_run(self, name: str) -> None:
        step = next(self.guarded_steps)[0]
        for number in range(READS + 1):
            step(name, number)

    async def short_run_async(self, name: str) -> None:
        step = next(self.guarded_steps)[1]
        for number in range(READS + 1):
            await step(name, number)


class _Progress(TypedDict):
    done: int
    count: int
    is_short: bool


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
        tool = self.short_step if state["is_short"] else self.tool
        return {"done": tool("", state["done"])["id"] + 1}

    def _compile(self, step: Any, saver: Any) -> Any:
        from langgraph.graph import END, StateGraph

        graph = StateGraph(_Progress).add_node("step", step).set_entry_point("step")
        graph.add_conditional_edges("step", lambda state: END if state["done"] == state["count"] else "step")
        return graph.compile(checkpointer=saver)

    def _invocation(self, caller: str, count: int, is_short: bool = False) -> dict[str, Any]:
        config = {"configurable": {"thread_id": caller}, "recursion_limit": count + 1}
        return {"input": {"done": 0, "count": count, "is_short": is_short}, "config": config, "durability": "sync"}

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

        self.async_graph = self._compile(step, saver)

    async def work_async(self, caller: str, count: int) -> None:
        await self.async_graph.ainvoke(**self._invocation(caller, count))

    def short_run(self, name: str) -> None:
        self.graph.invoke(**self._invocation(name, READS + 1, is_short=True))

    async def short_run_async(self, name: str) -> None:
        await self.async_graph.ainvoke(**self._invocation(name, READS + 1, is_short=True))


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

        @DBOS.step()
        def step(name: str, number: int) -> dict[str, int]:
            return self.short_step(name, number)

        @DBOS.step()
        async def step_async(name: str, number: int) -> dict[str, int]:
            return self.short_step(name, number)

        @DBOS.workflow()
        def short_run(name: str) -> None:
            for number in range(READS + 1):
                step(name, number)

        @DBOS.workflow()
        async def short_run_async(name: str) -> None:
            for number in range(READS + 1):
                await step_async(name, number)

        self.work, self.work_async = work, work_async
        self.short_run, self.short_run_async = short_run, short_run_async
        DBOS.launch()


CONTENDERS = {"Backstay": Backstay, "exactly-once": ExactlyOnce, "LangGraph": LangGraph, "DBOS": Dbos}
