"""The real stores on the simulated clock, and a wrapper that makes their commits fail in every way."""

import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from backstay.core.errors import BackstayError, StoreUnavailable
from backstay.engine.operations import BlockingIo, LocalBackend, run_blocking
from backstay.store import Store
from backstay.store.sqlite import Sqlite
from tests.simulation.scheduler import START


class _ClockedSqlite(Sqlite):
    def __init__(self, path, clock):
        super().__init__(path)
        self._clock = clock

    def _connect(self):
        connection = super()._connect()
        connection.database.create_scalar_function("unixepoch", lambda _: self._clock(), 1)
        # Only processes die here, never the machine.
        connection.script("PRAGMA synchronous = OFF")
        return connection


@contextmanager
def sqlite(clock):
    memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
    with tempfile.TemporaryDirectory(prefix="backstay-simulation-", dir=memory) as folder:
        (path := Path(folder, "backstay.db")).touch()
        yield _ClockedSqlite(path, clock)


@contextmanager
def postgres(url, clock):
    """`url` is of an empty database. Each connection is told the time before it is used."""
    from backstay.store import postgres as dialect

    class Clocked(dialect.Postgres):
        @contextmanager
        def _connection(self, begin=None):
            with super()._connection(begin) as connection:
                connection.script(f"SET simulation.now = '{clock()!r}'")
                yield connection

    with ExitStack() as stack:
        stack.enter_context(patch.object(dialect.functions, "NOW", "current_setting('simulation.now')::float8"))
        dialect.connection._translate.cache_clear()
        stack.callback(dialect.connection._translate.cache_clear)
        yield Clocked(url)


class DelayingBackend(LocalBackend):
    """As over HTTP, a request that its caller has given up on may still be carried out, after later ones."""

    def __init__(self, context, scheduler):
        super().__init__(context)
        self._scheduler = scheduler

    def perform(self, io, operation, request):
        scheduler = self._scheduler
        if not scheduler.strikes("late operation", operation.name):
            return super().perform(io, operation, request)

        def carry_out():
            with suppress(BackstayError):
                run_blocking(operation.function(self.context, BlockingIo(), request))

        delay, call = scheduler.random.uniform(0, 5) * scheduler.random.random(), scheduler.actor.call
        scheduler.spawn(f"a late {operation.name}", scheduler.outside, carry_out, call=call, delay=delay)
        raise StoreUnavailable("the connection broke during the request")


class FaultyStore:
    """Stands between the product and a real dialect. A transaction is one step, as the agent's lock makes it."""

    def __init__(self, scheduler, open_dialect, stack):
        self._scheduler = scheduler
        self.offset = 0.0
        """How far the store's clock has been stepped."""
        self.unwritable_until = 0.0
        self.watcher = None
        self.real = stack.enter_context(open_dialect(self.clock))
        self.store = Store(self.real)
        stack.callback(self.real.close)
        self.store.dialect = self
        self.store.committer = SimpleNamespace(commit=self.commit)

    def clock(self):
        return START + self._scheduler.now + self.offset

    def sql(self, statement, **params):
        with self.real.reading() as connection:
            return connection.query(statement, params)

    @contextmanager
    def reading(self):
        self._reach("before a read", writes=False)
        with self.real.reading() as connection:
            yield connection

    def settled(self, agent):
        return self.reading()

    @contextmanager
    def writing(self, agent):
        self._reach("before a transaction", writes=True)
        self.watcher.before_commit()
        with self.real.writing(agent) as connection:
            yield connection
        self.watcher.after_commit()
        self._acknowledge("after a transaction")

    def commit(self, bound):
        scheduler, name = self._scheduler, bound[0].name
        self._reach(f"before {name}", writes=True)
        if scheduler.strikes("late commit", name):
            delay, call = scheduler.random.expovariate(2), scheduler.actor.call
            scheduler.spawn("a late commit", scheduler.outside, lambda: self._apply(bound), call=call, delay=delay)
            raise StoreUnavailable("the connection broke during the commit")
        applied = self._apply(bound)
        self._acknowledge(f"after {name}")
        return applied

    def _apply(self, bound):
        [applied] = self.real.commit([bound])
        self._scheduler.tally[f"statement: {bound[0].name} {'applied' if applied else 'missed'}"] += 1
        if applied and "hash" in bound[0].parameters:
            self.watcher.after_commit()
        return applied

    def _reach(self, point, writes):
        scheduler = self._scheduler
        scheduler.point(point)
        process = scheduler.actor.process
        if process.mortal and scheduler.strikes("partition", point):
            process.cut_off_until = scheduler.now + scheduler.random.expovariate(1 / 3)
        if process.cut_off_until > scheduler.now or (writes and self.unwritable_until > scheduler.now):
            raise StoreUnavailable("the store can't be reached")

    def _acknowledge(self, point):
        self._scheduler.point(point)
        if self._scheduler.strikes("lost acknowledgement", point):
            raise StoreUnavailable("the connection broke after the commit")
