"""Follows a tool into the threads, pools and tasks that it starts, and notes those that outlive it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, wraps
from typing import Any

from backstay.core.outcomes import Action, ActionStatus
from backstay.engine.outgoing.patching import when_imported
from backstay.engine.outgoing.watch import WATCH, Watch, active


def install() -> None:
    """Wraps the ways to start concurrent work."""
    _patch_thread()
    _patch_pool()
    _follow_results(asyncio.BaseEventLoop, "create_task")
    _follow_results(asyncio, "run_coroutine_threadsafe")
    when_imported("anyio.to_thread", _patch_anyio)
    when_imported("uvloop", _patch_uvloop)


def _under(watch: Watch | None, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    token = WATCH.set(watch)
    try:
        return function(*args, **options)
    finally:
        WATCH.reset(token)


def _follow(watch: Watch, what: str, is_done: Callable[[], bool]) -> None:
    def check() -> None:
        if not is_done():
            watch.note(Action(what, "that is still running", ActionStatus.UNSEEN))

    watch.at_end.append(check)


def _follow_job(watch: Watch, job: Future[Any]) -> None:
    watch.jobs.append(job)
    _follow(watch, "a job in a pool", job.done)


def _patch_thread() -> None:
    original = threading.Thread.start

    @wraps(original)
    def start(thread: threading.Thread) -> None:
        if WATCH.get() is None:
            original(thread)
            return
        # anyio's workers wait for more work when they are done, and each job brings its own context.
        if not type(thread).__module__.startswith("anyio.") and (watch := active()):
            run = thread.run

            def watched_run(*_: object) -> None:  # Sentry's wrapper may pass the thread.
                _under(watch, run)

            thread.run = watched_run  # type: ignore[method-assign]
            _follow(watch, "a thread", lambda: not thread.is_alive())
        _under(None, original, thread)

    threading.Thread.start = start  # type: ignore[method-assign,assignment]


def _patch_pool() -> None:
    original: Any = ThreadPoolExecutor.submit

    @wraps(original)
    def submit(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if WATCH.get() is None:
            return original(pool, function, *args, **options)
        watch = active()
        # The job belongs to this call. A worker thread that the pool starts for it does not.
        future = _under(None, original, pool, partial(_under, watch, function), *args, **options)
        if watch:
            _follow_job(watch, future)
        return future

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign,assignment]


def _patch_anyio(to_thread: Any) -> None:
    original = to_thread.run_sync

    @wraps(original)
    async def run_sync(func: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if not (WATCH.get() and (watch := active())):
            return await original(func, *args, **options)
        job: Future[None] = Future()

        def run() -> Any:
            if job.set_running_or_notify_cancel():
                try:
                    return func(*args)
                finally:
                    job.set_result(None)
            return None

        _follow_job(watch, job)
        try:
            return await original(run, **options)
        finally:
            job.cancel()  # This does nothing once it has started.

    to_thread.run_sync = run_sync


def _follow_results(owner: Any, name: str) -> None:
    """Wraps a function that returns a task or a future. Those inherit the context, and with it the watch."""
    original = getattr(owner, name)

    @wraps(original)
    def start(*args: Any, **options: Any) -> Any:
        task = original(*args, **options)
        if WATCH.get() and (watch := active()):
            _follow(watch, "a task", task.done)
        return task

    setattr(owner, name, start)


def _patch_uvloop(uvloop: Any) -> None:
    _follow_results(uvloop.Loop, "create_task")
    for name in ("create_connection", "create_unix_connection", "create_datagram_endpoint"):
        setattr(uvloop.Loop, name, _noting_connection(getattr(uvloop.Loop, name)))
    # uvloop starts children in C, where no audit event is raised.
    for name in ("subprocess_exec", "subprocess_shell"):
        setattr(uvloop.Loop, name, _noting_child(getattr(uvloop.Loop, name)))


def _noting_connection(original: Callable[..., Any]) -> Callable[..., Any]:
    async def connect(*args: Any, **options: Any) -> Any:
        made = await original(*args, **options)
        if watch := active():
            watch.note(Action("use", "one of uvloop's sockets", ActionStatus.UNSEEN))
        return made

    return connect


def _noting_child(original: Callable[..., Any]) -> Callable[..., Any]:
    def start(*args: Any, **options: Any) -> Any:
        if watch := active():
            watch.note_once("run", "a child process")
        return original(*args, **options)

    return start
