"""One process of `backstay exec`: how it is started, when it is ready, and how it is stopped without losing work."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from backstay.control.following import ProcessState
from backstay.integrations.supervisor.call_server import CallServer
from backstay.integrations.supervisor.child import Child
from backstay.integrations.supervisor.proxy import Proxy, answers, private_socket
from backstay.integrations.supervisor.watcher import Installation, ReleaseWatcher
from backstay.runtime.live_files import CHECKOUT, LISTEN_FD, SUPERVISOR

HEALTHY_SECONDS = 10.0
"""A process that has run for this long has not failed to start."""
_SIGNAL_SECONDS = 0.1


class Process:
    """The command, running on one installation."""

    def __init__(
        self,
        installation: Installation,
        arguments: Sequence[str],
        watcher: ReleaseWatcher,
        proxy: Proxy | None,
        url: str,
        grace: float,
    ) -> None:
        self.installation = installation
        self.release = installation.release
        self.began_on_edits = bool(installation.checkout.files.changes())
        self.is_closed = False
        self.port: int | None = None
        """That of its private socket, under `--listen`."""
        self.answered_at: float | None = None
        """When it first answered a request there."""
        self._watcher = watcher
        self._proxy = proxy
        self._grace = grace
        self._calls = CallServer(watcher, installation)
        root = installation.checkout.root
        variables = os.environ | installation.places.variables | {"BACKSTAY_URL": url, SUPERVISOR: self._calls.path}
        variables |= {"BACKSTAY_AGENT": installation.checkout.spec.agent, "BACKSTAY_RELEASE": self.release}
        variables |= {CHECKOUT: str(root), "PWD": str(root)}
        # Only the process keeps its socket open, so that a connection to a dead one is refused.
        with ExitStack() as sockets, ExitStack() as on_failure:
            on_failure.callback(self._calls.close)
            fds = []
            if proxy:
                listener = sockets.enter_context(private_socket())
                self.port, fds = listener.getsockname()[1], [listener.fileno()]
                variables |= _variables_for_socket(listener.fileno())
            self.child = Child(arguments, root, variables, grace, fds)
            on_failure.pop_all()
        watcher.process_started(self._calls.path)
        if self.port:
            threading.Thread(target=self._await_answer, args=[self.port], name="backstay-ready", daemon=True).start()

    @property
    def age(self) -> float:
        """Seconds since it was started."""
        return time.monotonic() - self.child.started_at

    @property
    def state(self) -> ProcessState:
        """What the store last said of its workers. It says nothing while this process alone runs the target."""
        return self._watcher.view.following.processes.get(self._calls.path, ProcessState())

    def is_ready(self, *, must_say_so: bool) -> bool:
        """Returns whether it can take over. With `must_say_so`, only a call of `agent.ready()` counts."""
        if self._proxy:
            # The store must have been asked since, or a release that failed to load could pass.
            return self.answered_at is not None and self._watcher.view.asked_at > self.answered_at
        if self._calls.has_said_ready or self.state.turns:
            return True
        return not must_say_so and self.state.loaded and self.age > HEALTHY_SECONDS

    def _await_answer(self, port: int) -> None:
        while self.child.status() is None:
            if answers(port):
                self.answered_at = time.monotonic()
                self._watcher.poll_now()
                return
            time.sleep(_SIGNAL_SECONDS)

    def finish_work(self) -> Iterator[None]:
        """Waits, for `grace` at most, for a moment at which a signal cuts nothing off. It yields while it waits."""
        give_up_at = time.monotonic() + self._grace

        def wait_while(is_busy: Callable[[], object]) -> Iterator[None]:
            # Work that was just let through has to reach the store before the store is asked.
            since = time.monotonic() + _SIGNAL_SECONDS
            while self.child.status() is None and time.monotonic() < give_up_at:
                if self._watcher.view.asked_at > since and not is_busy():
                    return
                yield

        if self._proxy:
            while self._proxy.is_busy(self.port) and self.child.status() is None and time.monotonic() < give_up_at:
                yield
        elif self._calls.has_said_ready:
            self._calls.takes_work = False
            yield from wait_while(lambda: self.state.turns)
        self._calls.may_send.clear()
        # A signal would leave a call that is on the wire UNKNOWN.
        yield from wait_while(lambda: self.state.on_the_wire)

    def stop(self, number: int, say: Callable[[str], None]) -> Iterator[None]:
        """Signals the process group, and kills what is left of it after `grace`. It yields while it waits."""
        self.child.signal_all(number)
        signalled_at = time.monotonic()
        while not self.child.has_gone():
            if (waited := time.monotonic() - signalled_at) >= self._grace:
                say(f"killed what was still running {self._grace:g} s after {signal.Signals(number).name}")
                break
            if waited > _SIGNAL_SECONDS:
                # It handles the signal, and may need to send in order to finish its work.
                self._calls.may_send.set()
            yield
        self.child.close()
        self.is_closed = True
        self._calls.close()
        self._watcher.process_ended(self._calls.path)


def _variables_for_socket(fd: int) -> dict[str, str]:
    gunicorn = f"{os.environ.get('GUNICORN_CMD_ARGS', '')} --bind fd://{fd}".strip()
    return {LISTEN_FD: str(fd), "UVICORN_FD": str(fd), "GUNICORN_CMD_ARGS": gunicorn}
