"""The drill's workers. A function that takes a context runs in a worker process, on a checkout of the release."""

import asyncio
import inspect
import os
import signal
import threading
import time
from contextlib import ExitStack, closing
from functools import cache
from typing import Any

from backstay.control.approvals import approve
from backstay.core.calls import Outcome, Result
from backstay.engine.operations import run_blocking
from backstay.engine.processes.release_process import Checkout
from backstay.runtime.agent import Agent, connect
from backstay.runtime.dispatch import Sender
from backstay.runtime.invoking import BLOCKING
from backstay.runtime.session import PlannedCall, RunSession
from backstay.store import Store, is_postgres, open_store

_REFUSE_ON_SQLITE = "CREATE TRIGGER drill BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'no room'); END"
_REFUSE_ON_POSTGRES = "ALTER TABLE events ADD CONSTRAINT drill CHECK (false) NOT VALID"

_sessions: dict[str, RunSession] = {}
_plans: dict[str, PlannedCall] = {}
_renewing = ExitStack()
_releases_held: list[str | None] = []


def set_writable(store: Store, writable: bool) -> None:
    """Makes a scratch store's database refuse every new event, or accept them again. Reads still work."""
    if is_postgres(store.dialect.location):
        statement = "ALTER TABLE events DROP CONSTRAINT drill" if writable else _REFUSE_ON_POSTGRES
    else:
        statement = "DROP TRIGGER drill" if writable else _REFUSE_ON_SQLITE
    with store.dialect.writing("") as connection:
        connection.script(statement)


@cache
def _connected(name: str, migrations: tuple[str, ...]) -> Agent:
    return connect(name, migrations=migrations)


def _agent(context: Checkout) -> Agent:
    return _connected(context.spec.agent, tuple(context.spec.contract.migrations))


def start(context: Checkout, environment: dict[str, str]) -> None:
    """Connects the worker, with these variables set."""
    os.environ.update(environment)
    _agent(context)


def die(*context: object, **arguments: object) -> None:
    """Kills this process, whatever it is given."""
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def enter(context: Checkout, run: str) -> dict[str, Any]:
    """Enters a run, and returns its release, payload and saved state."""
    _sessions[run] = session = run_blocking(RunSession.enter(BLOCKING, _agent(context).worker, run, None, "replay"))
    return {
        "release": session.release.id,
        "payload": session.payload,
        "state": run_blocking(session.load(BLOCKING, False)),
    }


def leave(context: Checkout, run: str, raised: bool = False) -> None:
    """Leaves a run. One that `raised` stays unfinished."""
    run_blocking(_sessions.pop(run).leave(BLOCKING, raised=raised, failed=False))


def save(context: Checkout, run: str, state: Any) -> None:
    """Saves a run's state."""
    run_blocking(_sessions[run].save(BLOCKING, state))


def plan(context: Checkout, run: str, tool: str, args: Any) -> str | None:
    """Plans a call, approves it if it needs that, and returns its intent's id."""
    _plans[run] = planned = run_blocking(_sessions[run].plan(BLOCKING, tool, args, None))
    _approve_if_asked(context, planned.latest)
    return planned.latest.intent_id


def dispatch(context: Checkout, run: str) -> Result:
    """Dispatches the run's latest plan."""
    return run_blocking(_plans[run].dispatch(BLOCKING))


def call(context: Checkout, run: str, tool: str, args: Any, fault: str | None = None) -> Result:
    """Makes a call. `fault` is "killed once cleared" or "ledger lost once sent"."""

    def then_lose_the_ledger(**arguments: Any) -> Any:
        function = _agent(context).worker.attester.loader.tool(context.spec, tool).function
        receipt = function(**arguments)
        if inspect.iscoroutine(receipt):
            receipt = asyncio.run(receipt)
        with closing(open_store(os.environ["BACKSTAY_URL"])) as store:
            set_writable(store, False)
        return receipt

    senders = {"killed once cleared": Sender(die, False), "ledger lost once sent": Sender(then_lose_the_ledger, False)}

    def send() -> Result:
        return run_blocking(_sessions[run].send(BLOCKING, tool, args, sender=senders[fault] if fault else None))

    result = send()
    return send() if _approve_if_asked(context, result) else result


def _approve_if_asked(context: Checkout, result: Result) -> bool:
    """A call that needs approval gets it, so that its code runs too. Returns whether it did."""
    if result.outcome != Outcome.AWAITING_APPROVAL or not result.intent_id:
        return False
    _agent(context).worker.backend.call(approve, result.intent_id)
    return True


def start_renewing(context: Checkout) -> None:
    """Renews the lease as fast as it can, noting the release that it holds each time."""
    worker, stop = _agent(context).worker, threading.Event()

    def renew() -> None:
        while not stop.is_set():
            worker.catch_up()
            _releases_held.append(worker.holds)
            time.sleep(0.002)

    _releases_held.append(worker.holds)
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    _renewing.callback(thread.join)
    _renewing.callback(stop.set)


def stop_renewing(context: Checkout) -> list[str | None]:
    """Stops the renewals, and returns the release that the worker held after each."""
    _renewing.close()
    return [*_releases_held, _agent(context).worker.holds]
