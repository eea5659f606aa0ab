"""The gateway's event loop, whose own thread commits for a lone call.

Going to another thread and back takes longer than a commit. So the loop stops, its thread commits, and it starts again.
If the store is slow, a standby thread runs the loop meanwhile, so that nothing else waits for the store.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from backstay.runtime.invoking import ASYNC
from backstay.store.commits import Answer, Item, Sharing

_PATIENCE_SECONDS = 0.01
"""The loop stands still for at most twice this."""


class Runner:
    def __init__(self) -> None:
        self.open_calls = 0
        """In all sessions. Concurrent calls go to the store's writer thread, and share its commits."""
        self._commit: tuple[Callable[[], Any], asyncio.Future[Any]] | None = None
        self._running_the_loop = threading.Lock()
        self._committing = threading.Event()
        self._has_ended = False

    def run(self, main: Coroutine[Any, Any, None]) -> None:
        with asyncio.Runner() as runner, self._running_the_loop:
            self._loop = runner.get_loop()
            threading.Thread(target=self._stand_by, name="backstay-standby", daemon=True).start()
            task = self._loop.create_task(main)
            task.add_done_callback(self._end)
            while not self._has_ended:
                self._loop.run_forever()
                if self._commit:
                    self._commit_here(*self._commit)
            task.result()

    def commit(self, target: Sharing[Item, Answer], item: Item) -> Awaitable[Answer]:
        if self.open_calls > 1 or self._commit or self._has_ended:
            return ASYNC.commit(target, item)
        answer = self._loop.create_future()
        self._commit = partial(target.committer.commit, item), answer
        self._loop.stop()
        return answer

    def _end(self, _: object) -> None:
        self._has_ended = True
        if not self._commit:
            self._loop.stop()

    def _commit_here(self, commit: Callable[[], Answer], answer: "asyncio.Future[Answer]") -> None:
        self._running_the_loop.release()
        self._committing.set()
        outcome: Answer | Exception
        try:
            outcome = commit()
        except Exception as error:
            outcome = error
        self._committing.clear()
        if not self._running_the_loop.acquire(blocking=False):
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._running_the_loop.acquire()
        self._commit = None
        # One pass later, so that a cancellation or a hang-up that came meanwhile is read before the call goes on.
        self._loop.call_soon(_resolve, answer, outcome)

    def _stand_by(self) -> None:
        while self._committing.wait():
            watched = self._commit
            time.sleep(_PATIENCE_SECONDS)
            if watched and watched is self._commit and self._running_the_loop.acquire(blocking=False):
                try:
                    self._loop.run_forever()
                finally:
                    self._running_the_loop.release()


def _resolve(answer: "asyncio.Future[Answer]", outcome: Answer | Exception) -> None:
    if answer.cancelled():
        return
    if isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
