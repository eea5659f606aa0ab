"""`backstay exec`: keeps a process running on the files of the release that is live."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from types import FrameType

from backstay.core.errors import BackstayError, Refused
from backstay.core.record import Record
from backstay.integrations.supervisor.checkout import ServingFolder
from backstay.integrations.supervisor.launch import SupervisedCommand, must_run_alone, process_setup
from backstay.integrations.supervisor.process import HEALTHY_SECONDS, Process, reap_orphans
from backstay.integrations.supervisor.proxy import Proxy
from backstay.integrations.supervisor.watcher import Installation, ReleaseWatcher

_TICK_SECONDS = 0.05
_FIRST_BACKOFF = 0.25
_LONGEST_BACKOFF = 30.0
_RESTARTS_AT_FIRST = 3
_SLOW_START_SECONDS = 20.0
_STOPPING = ("SIGTERM", "SIGINT", "SIGQUIT")
_PASSED_ON = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGWINCH")


class ExecSettings(Record, frozen=True):
    """The options of `backstay exec`."""

    url: str
    grace: float
    restarts: int | None
    """How many crashes in a row to restart after."""
    listen: tuple[str, int] | None
    overlap: bool


class _Backoff:
    """Counts failures in a row, and says when to try again."""

    def __init__(self) -> None:
        self.failures = 0
        self._until = 0.0

    def fail(self) -> float:
        pause: float = min(_FIRST_BACKOFF * 2 ** min(self.failures, 10), _LONGEST_BACKOFF)
        self.failures, self._until = self.failures + 1, time.monotonic() + pause
        return pause

    def is_over(self) -> bool:
        return time.monotonic() >= self._until


class Supervisor:
    """Runs the current process and, during a change of release, the next one beside it. No step of it blocks."""

    def __init__(
        self, watcher: ReleaseWatcher, command: SupervisedCommand, settings: ExecSettings, say: Callable[[str], None]
    ) -> None:
        self._watcher = watcher
        self._command = command
        self._settings = settings
        self._say = say
        self._proxy: Proxy | None = None
        self._current: Process | None = None
        self._is_restarting = False
        """The current process has been stopped, and is to be started again on the same files."""
        self._next: Process | None = None
        self._stopping: dict[Process, Iterator[None]] = {}
        self._target: str | None = None
        self._crashes, self._failed_starts = _Backoff(), _Backoff()
        self._has_worked = False
        self._said: set[str] = set()
        self._stop_signal = 0
        self._to_pass_on: list[int] = []
        self._passed_on: set[int] = set()

    def run(self) -> int:
        """Returns the status to exit with. It must be called on the main thread."""
        with ExitStack() as stack:
            # This comes first, because a container's first process ignores a signal that it has no handler for.
            for name in (*_STOPPING, *_PASSED_ON):
                number = getattr(signal, name)
                if name in _STOPPING or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            stack.callback(self._watcher.stop)
            self._watcher.start()
            if self._watcher.view.releases.target is None:
                raise Refused("no release is active", hint="`backstay init --ship` makes the manifest the first.")
            if listen := self._settings.listen:
                self._proxy = stack.enter_context(closing(Proxy(*listen)))
                self._say(f"listening on {listen[0]}:{self._proxy.port}")
            stack.callback(self._shut_down)
            while not self._stop_signal:
                if (status := self._step()) is not None:
                    return status
                self._tick()
        status = self._current.group.status() if self._current and not self._is_restarting else None
        return 128 + self._stop_signal if status is None else status

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if signal.Signals(number).name not in _STOPPING:
            # The loop passes it on, because a process that is just being started is not on record yet.
            self._to_pass_on.append(number)
        elif self._stop_signal:
            for process in {*self._running(), *self._stopping}:
                process.group.signal_all(number)
        else:
            self._stop_signal = number

    def _running(self) -> list[Process]:
        processes = (None if self._is_restarting else self._current, self._next)
        return [process for process in processes if process and not process.is_closed]

    def _tick(self) -> None:
        while self._to_pass_on:
            self._passed_on.add(number := self._to_pass_on.pop(0))
            for process in self._running():
                process.group.signal(number)
        self._route()
        reap_orphans(process.group for process in (*self._running(), *self._stopping))
        for process, steps in list(self._stopping.items()):
            if next(steps, self) is self:
                del self._stopping[process]
        time.sleep(_TICK_SECONDS)

    def _route(self) -> None:
        if self._proxy:
            current = None if self._is_restarting else self._current
            self._proxy.route_to(current.port if current and current.answered_at else None)

    def _step(self) -> int | None:
        """Does what is due. Returns a status if `exec` is to exit."""
        if (target := self._watcher.view.releases.target) != self._target:
            self._target, self._said = target, set()
            self._crashes, self._failed_starts = _Backoff(), _Backoff()
        for process in self._running():
            process.installation.connects |= process.state.connected
            if self._proxy and not process.answered_at and process.age > _SLOW_START_SECONDS:
                self._say_once(f"{process.release} has yet to answer on the socket in BACKSTAY_LISTEN_FD")
        if self._next:
            self._check_next(self._next)
        if self._current and self._is_superseded(self._current) and not self._must_stay(self._current):
            self._replace(self._current)
        elif self._current and not self._is_restarting and (status := self._check_current(self._current)) is not None:
            return status
        self._start_what_is_due()
        return None

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)

    def _is_superseded(self, process: Process) -> bool:
        releases = self._watcher.view.releases
        return releases.running == process.release != releases.target

    def _must_stay(self, old: Process) -> bool:
        """Returns whether the process of a superseded release is still needed."""
        releases = self._watcher.view.releases
        if old.group.status() == 0 and not self._is_restarting:
            return False
        # After a change of prompt or model, the old process serves the new release.
        can_serve = releases.serving or (old.state.connected and not old.state.problem and not releases.revoked)
        if releases.draining and (can_serve or not self._proxy):
            self._say_once(f"{old.release} is draining; it stops then, or on `backstay retire {old.release}`")
            return True
        new = self._next
        is_ready = new is not None and new.is_ready(must_say_so=old.installation.says_ready)
        return can_serve and self._can_overlap(old) and not is_ready

    def _can_overlap(self, old: Process) -> bool:
        """Returns whether the target may be started beside this process."""
        # Nothing could tell when a process is ready if it neither connects nor answers requests.
        if not (self._settings.overlap and (self._proxy or old.installation.connects)):
            return False
        bundle = self._watcher.view.bundle
        return not (must_run_alone(old.installation.checkout.spec) or (bundle and must_run_alone(bundle.spec)))

    def _replace(self, old: Process) -> None:
        self._say(f"moving from {old.release} to {self._target}")
        self._current, self._next, self._is_restarting = self._next, None, False
        self._has_worked, self._crashes = True, self._failed_starts
        self._watcher.set_running(self._current.installation if self._current else None)
        self._route()
        self._stop(old, uninstall=True)

    def _check_next(self, new: Process) -> None:
        status = new.group.status()
        if new.release == self._target:
            if status is None and not new.state.problem:
                return
            cause = f"it can't load {new.state.problem}" if status is None else f"it exited with {status}"
            self._start_failed(cause)
        self._next = None
        self._stop(new, uninstall=True)

    def _check_current(self, process: Process) -> int | None:
        status = process.group.status()
        if status is None:
            if process.began_on_edits and not process.installation.checkout.files.changes():
                self._say("restarting, since the process began on files that have now been restored")
                self._restart(process)
            return None
        if process.age > HEALTHY_SECONDS:
            self._crashes, self._has_worked = _Backoff(), True
        if status == 0 or status - 128 in self._passed_on or self._gives_up():
            return status
        self._say(f"the process exited with {status}; trying again in {self._crashes.fail():g} s")
        self._restart(process)
        return None

    def _restart(self, process: Process) -> None:
        self._is_restarting = True
        self._route()
        self._stop(process, uninstall=False)

    def _gives_up(self) -> bool:
        """By default it gives up only on a command that has never worked. A rollback may mend any other."""
        if self._settings.restarts is not None:
            return self._crashes.failures >= self._settings.restarts
        return not self._has_worked and self._crashes.failures >= _RESTARTS_AT_FIRST

    def _start_failed(self, cause: object) -> None:
        stays = f", so {self._current.release} keeps running" if self._current else ""
        self._say(f"{self._target} didn't start{stays}: {cause}; trying again in {self._failed_starts.fail():g} s")

    def _start_what_is_due(self) -> None:
        current = self._current
        if current and self._is_restarting and current.is_closed and self._crashes.is_over():
            try:
                self._current, self._is_restarting = self._start(current.installation), False
            except (BackstayError, OSError) as error:
                self._say(
                    f"{current.release} didn't start: {_cause(error)}; trying again in {self._crashes.fail():g} s"
                )
        if self._next or not self._failed_starts.is_over() or (current and not self._is_superseded(current)):
            return
        if not all(map(self._can_overlap, filter(None, (current, *self._stopping)))):
            return
        try:
            process = self._start_target()
        except (BackstayError, OSError) as error:
            if not (current or self._has_worked):
                raise
            self._start_failed(_cause(error))
            return
        if current:
            self._next = process
        else:
            self._current = process
            self._watcher.set_running(process.installation)

    def _start_target(self) -> Process:
        view, project = self._watcher.view, self._command.project
        if view.releases.target is None or view.bundle is None:
            raise Refused("no release is active")
        checkout = ServingFolder.create(project, view.releases.target, view.bundle)
        with ExitStack() as on_failure:
            on_failure.callback(checkout.remove)
            self._command.arguments(checkout.info.release, checkout.spec)  # It refuses before anything is mounted.
            setup = process_setup(checkout.spec, project, checkout.root)
            checkout.mount(setup.mounts, self._watcher.released())
            installation = self._watcher.watch(checkout, setup)
            on_failure.callback(self._watcher.unwatch, installation)
            process = self._start(installation)
            on_failure.pop_all()
        return process

    def _start(self, installation: Installation) -> Process:
        checkout, settings = installation.checkout, self._settings
        arguments = self._command.arguments(installation.release, checkout.spec, checkout.root)
        self._passed_on.clear()
        process = Process(installation, arguments, self._watcher, self._proxy, settings.url, settings.grace)
        self._say(f"running {installation.release} in {checkout.root}, as process {process.group.pid}")
        return process

    def _stop(self, process: Process, *, uninstall: bool, undo: bool = True) -> None:
        """Begins to stop a process. Each tick carries that on."""
        under_way = self._stopping.get(process)

        def steps() -> Iterator[None]:
            if under_way:
                yield from under_way
            elif not process.is_closed:
                work = process.finish_work()
                while not self._stop_signal and next(work, self) is not self:
                    yield
                yield from process.stop(self._stop_signal or signal.SIGTERM, self._say)
            if uninstall:
                self._uninstall(process.installation, undo=undo)

        self._stopping[process] = steps()

    def _uninstall(self, installation: Installation, *, undo: bool) -> None:
        self._watcher.unwatch(installation)
        try:
            if installation.checkout.retire(self._watcher.released(), undo=undo):
                self._say(f"kept {installation.checkout.root}, which holds files that no release has")
        except OSError as error:
            # A rollback must land whatever the process has done to its folder.
            self._say(f"the old checkout could not be tidied away: {error}")

    def _shut_down(self) -> None:
        if self._proxy:
            self._proxy.stop_accepting()
            give_up_at = time.monotonic() + self._settings.grace
            while self._proxy.is_busy() and time.monotonic() < give_up_at:
                if all(process.group.status() is not None for process in (*self._running(), *self._stopping)):
                    break
                self._tick()
        self._stop_signal = self._stop_signal or signal.SIGTERM
        for process in filter(None, (self._current, self._next)):
            self._stop(process, uninstall=True, undo=False)
        while self._stopping:
            self._tick()


def _cause(error: BackstayError | OSError) -> object:
    return error.message if isinstance(error, BackstayError) else error
