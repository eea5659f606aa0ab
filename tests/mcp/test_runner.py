"""The hand-over of the gateway's loop between its own thread and the standby."""

import threading
import time
from types import SimpleNamespace

from backstay.integrations.mcp import runner as module
from backstay.integrations.mcp.runner import Runner

PATIENCE = 0.04
SLEEPING_STORE = SimpleNamespace(committer=SimpleNamespace(commit=time.sleep))


class LateToWait(threading.Semaphore):
    """A lock as a thread meets it on a busy machine."""

    def acquire(self, blocking=True):
        time.sleep(3 * PATIENCE if blocking else 0)
        return super().acquire(blocking)


def test_the_standby_doesnt_take_the_loop_again_for_a_commit_that_is_over(monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE_SECONDS", PATIENCE)
    runner = Runner()
    runner._running_the_loop = LateToWait()

    async def calls():
        for _ in range(2):
            await runner.commit(SLEEPING_STORE, PATIENCE / 10)
        slow = runner.commit(SLEEPING_STORE, 3 * PATIENCE)
        time.sleep(1.3 * PATIENCE)  # The standby sees this commit before it has begun.
        await slow

    thread = threading.Thread(target=runner.run, args=[calls()], daemon=True)
    thread.start()
    thread.join(10)

    assert not thread.is_alive()
