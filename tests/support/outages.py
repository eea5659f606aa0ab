"""Real ways for a store to be down. Each is a context manager."""

import os
import signal
from contextlib import closing, contextmanager

import psycopg

from backstay.drill.worker import set_writable
from backstay.store import open_store
from tests.support.project import AGENT


@contextmanager
def locked(url):
    with closing(open_store(url)) as store, store.write(AGENT, "a test"):
        yield


@contextmanager
def unwritable(url):
    """Every event is refused, while runs and leases can still be written."""
    with closing(open_store(url)) as store:
        set_writable(store, False)
        try:
            yield
        finally:
            set_writable(store, True)


@contextmanager
def stopped_postgres(postgres):
    postgres.stop_hard()
    try:
        yield
    finally:
        postgres.start()


@contextmanager
def frozen_postgres(postgres):
    """Its sockets stay open, and nothing answers."""
    with psycopg.connect(postgres.url()) as admin:
        sql = "SELECT pid FROM pg_stat_activity WHERE application_name = 'backstay'"
        processes = [postgres.process.pid, *(pid for (pid,) in admin.execute(sql))]
    _signal_all(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal_all(processes, signal.SIGCONT)


def _signal_all(processes, number):
    for process in processes:
        try:
            os.kill(process, number)
        except ProcessLookupError:
            continue


@contextmanager
def stopped_server(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


def read_intents(project):
    """Each read's run, outcome, and whether its first event marks it as made offline."""
    rows = project.sql(
        """SELECT run, outcome, facts FROM intents JOIN events ON subject = intents.id AND kind = 'cleared'
        WHERE is_write = 0 ORDER BY intents.id"""
    )
    return [(run, outcome, '"offline":true' in facts) for run, outcome, facts in rows]
