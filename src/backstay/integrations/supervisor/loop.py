"""`backstay exec`: keeping a process running on the files of the release that is live."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import closing
from types import FrameType

from backstay.core.errors import BackstayError, Refused
from backstay.core.record import Record
from backstay.integrations.supervisor.checkout import Checkout
from backstay.integrations.supervisor.child import Child
from backstay.integrations.supervisor.command import Command
from backstay.integrations.supervisor.link import Link
from backstay.integrations.supervisor.listener import Listener
from backstay.integrations.supervisor.places import places_of
from backstay.runtime.live_files import CHECKOUT, SUPERVISOR

_TICK_SECONDS = 0.05
_FIRST_BACKOFF = 0.25
_LONGEST_BACKOFF = 30.0
_HEALTHY_SECONDS = 10.0
_RESTARTS_AT_FIRST = 3
_STOPPING = ("SIGTERM", "SIGINT", "SIGQUIT")
_PASSED_ON = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGWINCH")


class Settings(Record, frozen=True):
    url: str
    grace: float
    restarts: int | None
    """How many crashes in a row to restart after."""


class Supervisor:
    def __init__(self, link: Link, command: Command, settings: Settings, say: Callable[[str], None]) -> None:
        self._link = link
        self._command = command
        self._settings = settings
        self._grace = settings.grace
        self._say = say
        self._checkout: Checkout | None = None
        self._child: Child | None = None
        self._link_variables: dict[str, str] = {}
        self._release_variables: dict[str, str] = {}
        self._stop_signal = 0
        self._passed_on: set[int] = set()
        self._crashes = 0
        self._has_worked = False

    def run(self) -> int:
        """Returns the status to exit with. It must be called on the main thread."""
        self._link.start()
        earlier = {name: signal.getsignal(getattr(signal, name)) for name in (*_STOPPING, *_PASSED_ON)}
        try:
            if self._link.following.target is None:
                raise Refused("no release is active", hint="`backstay init --ship` makes the manifest the first.")
            for name, handler in earlier.items():
                # As under nohup.
                if name in _STOPPING or handler != signal.SIG_IGN:
                    signal.signal(getattr(signal, name), self._on_signal)
            with closing(Listener(self._link)) as listener:
                self._link_variables = {SUPERVISOR: listener.path, "BACKSTAY_URL": self._settings.url}
                return self._keep_running()
        finally:
            if self._child:
                self._stop(signal.SIGTERM)
            self._leave_checkout(undo=False)
            self._link.stop()
            for name, handler in earlier.items():
                signal.signal(getattr(signal, name), handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if signal.Signals(number).name not in _STOPPING:
            self._passed_on.add(number)
            if self._child:
                self._child.signal(number)
        elif self._stop_signal and self._child:
            self._child.signal_all(number)
        else:
            self._stop_signal = number

    def _keep_running(self) -> int:
        while not self._stop_signal:
            try:
                child = self._start()
            except (BackstayError, OSError) as error:
                if not self._has_worked:
                    raise
                cause = error.message if isinstance(error, BackstayError) else error
                self._back_off(f"{self._link.following.target} can't be started: {cause}")
                continue
            status = self._attend(child)
            if status is None or time.monotonic() - child.started_at > _HEALTHY_SECONDS:
                self._crashes, self._has_worked = 0, True
            if status is None:
                continue
            if self._stop_signal or status == 0 or status - 128 in self._passed_on or self._gives_up():
                return status
            self._back_off(f"the process exited with {status}")
        return 128 + self._stop_signal

    def _gives_up(self) -> bool:
        """By default only on a command that has never worked: any other may be mended by a rollback."""
        if self._settings.restarts is not None:
            return self._crashes >= self._settings.restarts
        return not self._has_worked and self._crashes >= _RESTARTS_AT_FIRST

    def _back_off(self, cause: str) -> None:
        pause = min(_FIRST_BACKOFF * 2 ** min(self._crashes, 10), _LONGEST_BACKOFF)
        self._crashes += 1
        self._say(f"{cause}; trying again in {pause:g} s")
        target = self._link.following.target
        self._wait(lambda: self._link.following.target != target, pause)
        if self._link.following.target != target:
            self._crashes = 0

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while not (self._stop_signal or is_done()) and time.monotonic() < give_up_at:
            time.sleep(_TICK_SECONDS)

    def _start(self) -> Child:
        following, bundle = self._link.latest
        old = self._checkout
        # After a crash it starts again on the same files, also those of a release that is draining.
        if old is None or not (following.target == old.about.release or self._is_draining(old)):
            self._leave_checkout(undo=True)
            if following.target is None or bundle is None:
                raise Refused("no release is active")
            self._enter(Checkout.create(self._command.project, following.target, bundle))
        checkout = self._checkout
        assert checkout
        arguments = self._command.arguments(checkout.about.release, checkout.spec, checkout.root)
        self._passed_on.clear()
        variables = os.environ | self._link_variables | self._release_variables
        self._child = Child(arguments, checkout.root, variables, self._grace)
        self._say(f"running {checkout.about.release} in {checkout.root}, as process {self._child.pid}")
        return self._child

    def _enter(self, checkout: Checkout) -> None:
        try:
            self._command.arguments(checkout.about.release, checkout.spec)  # Refuses before anything is mounted.
            places = places_of(checkout.spec, self._command.project, checkout.root)
            checkout.mount(places.mounts, self._link.released())
        except BaseException:
            checkout.remove()
            raise
        self._release_variables = places.variables | {
            "BACKSTAY_AGENT": checkout.spec.agent,
            "BACKSTAY_RELEASE": checkout.about.release,
            CHECKOUT: str(checkout.root),
            "PWD": str(checkout.root),
        }
        self._checkout = checkout
        self._link.began(checkout, places.environment)

    def _leave_checkout(self, *, undo: bool) -> None:
        checkout, self._checkout = self._checkout, None
        self._link.ended()
        try:
            if checkout and checkout.retire(self._link.released(), undo=undo):
                self._say(f"kept {checkout.root}, which holds files that no release has")
        except OSError as error:
            # A rollback must land whatever the process has done to its folder.
            self._say(f"the old checkout could not be tidied away: {error}")

    def _is_draining(self, checkout: Checkout) -> bool:
        following = self._link.following
        return following.running == checkout.about.release and following.draining

    def _attend(self, child: Child) -> int | None:
        """Returns when the process has ended: with its status, or with None if it is to be replaced."""
        checkout = self._checkout
        assert checkout
        release = checkout.about.release
        began_on_edits, said = bool(checkout.files.changes()), False
        while not self._stop_signal:
            following, exited = self._link.following, child.status() is not None
            superseded = following.running == release and following.target != release
            if superseded and (not following.draining or child.status() == 0):
                self._say(f"moving from {release} to {following.target}")
                # The fence lets no new call out, and a signal would leave those on the wire UNKNOWN.
                self._wait(lambda: not self._link.following.on_the_wire or child.status() is not None, self._grace)
                status = self._stop(self._stop_signal or signal.SIGTERM)
                self._leave_checkout(undo=True)
                return status if self._stop_signal else None
            if exited:
                break
            if began_on_edits and not checkout.files.changes():
                self._say("restarting, since the process began on files that have now been restored")
                self._stop(signal.SIGTERM)
                return None
            if superseded and not said:
                said = True
                self._say(f"{release} is draining; {following.target} starts then, or on `backstay retire {release}`")
            time.sleep(_TICK_SECONDS)
        return self._stop(self._stop_signal or signal.SIGTERM)

    def _stop(self, number: int) -> int:
        child = self._child
        assert child
        child.signal_all(number)
        if not child.finish(self._grace):
            self._say(f"killed what was still running {self._grace:g} s after {signal.Signals(number).name}")
        self._child = None
        return child.status() or 0
