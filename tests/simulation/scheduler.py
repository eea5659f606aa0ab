"""One thread, one clock and one random stream. Every actor is a greenlet that runs until its next wait."""

import asyncio
import contextvars
import heapq
import itertools
import random
import traceback
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

START = 1_790_000_000.0


class Killed(BaseException):
    """Unwinds a dead process. Every wait raises it again, so no handler reaches the store or the provider."""


@dataclass(eq=False)
class Process:
    name: str
    mortal: bool = True
    dead: bool = False
    paused_until: float = 0.0
    cut_off_until: float = 0.0
    skew: float = 0.0
    """How far its wall clock is out."""
    worker_id: str | None = None


@dataclass(eq=False)
class Actor:
    name: str
    process: Process
    call: object = None
    """What it is doing for a run, if anything."""
    command: str | None = None
    cancellable: bool = False
    ticket: int = 0
    thread: greenlet = None


class Scheduler:
    def __init__(self, seed, odds):
        self.random = random.Random(seed)
        self.odds = odds
        self.stormy = True
        self.now = 0.0
        self.steps = 0
        self.tally = Counter()
        self.trace = []
        self.violation = None
        self.actor = None
        self.outside = Process("world", mortal=False)
        self._queue = []
        self._tickets = itertools.count(1)
        self._hub = getcurrent()

    def note(self, text):
        self.trace.append((self.now, self.actor.name, text))

    def fail(self, guarantee, text):
        """Recorded rather than raised, since the product might swallow an exception."""
        if self.violation is None:
            self.violation = (guarantee, text)
            self.note(f"VIOLATION ({guarantee}): {text}")

    def strikes(self, fault, where=""):
        if not self.stormy or self.random.random() >= self.odds[fault] + self.odds.get(f"{fault} {where}", 0):
            return False
        self.tally[f"fault: {fault} {where}".strip()] += 1
        self.note(f"! {fault} {where}")
        return True

    def spawn(self, name, process, function, *, call=None, delay=None):
        """With no delay it runs at once, up to its first wait."""
        actor = Actor(name, process, call)

        def run():
            try:
                if not process.dead:
                    function()
            except Killed:
                pass
            except BaseException:
                if not process.dead:
                    self.fail("error", traceback.format_exc())
            actor.ticket = 0

        actor.thread = greenlet(run, self._hub if delay is not None else getcurrent())
        actor.thread.gr_context = contextvars.copy_context()
        if delay is None:
            starter, self.actor = self.actor, actor
            actor.thread.switch()
            self.actor = starter
            actor.thread.parent = self._hub
        else:
            self.wake(actor, delay)
        return actor

    def wake(self, actor, delay=0.0):
        actor.ticket = next(self._tickets)
        heapq.heappush(self._queue, (self.now + delay, actor.ticket, actor))

    def wait(self, seconds):
        actor = self.actor
        if not actor.process.dead:
            self.wake(actor, seconds)
            actor.thread.parent.switch()
        if actor.process.dead:
            raise Killed

    def point(self, name, seconds=None):
        """A named place at which others get a turn, and at which this process may die, freeze or be cancelled."""
        actor = self.actor
        process = actor.process
        if process.mortal and not process.dead:
            if self.strikes("crash", name):
                process.dead = True
            elif self.strikes("pause", name):
                process.paused_until = self.now + self.random.choice((1, 3, 6, 15)) * self.random.random()
        self.wait(self.random.expovariate(100) if seconds is None else seconds)
        if actor.cancellable and self.strikes("cancel", name):
            actor.cancellable = False
            raise asyncio.CancelledError

    def run(self, until):
        while self.violation is None and not until():
            due, ticket, actor = heapq.heappop(self._queue)
            if ticket != actor.ticket:
                continue
            self.now = max(self.now + 1e-4, due)
            if actor.process.paused_until > self.now:
                self.wake(actor, actor.process.paused_until - self.now + self.random.random() / 50)
                continue
            self.steps += 1
            self.actor = actor
            actor.thread.switch()

    def stop(self):
        for _, _, actor in self._queue:
            actor.process.dead = True
        for _, _, actor in list(self._queue):
            if actor.thread:
                self.actor = actor
                actor.thread.switch()

    def time_module(self):
        def wall():
            return START + self.now + self.actor.process.skew

        return SimpleNamespace(
            monotonic=lambda: self.now,
            time=wall,
            time_ns=lambda: int(wall() * 1e9),
            sleep=lambda seconds: self.point("in a sleep", seconds),
        )

    def threading_module(self):
        def thread(target, name="thread", daemon=True):
            process = self.actor.process
            return SimpleNamespace(start=lambda: self.spawn(f"{process.name}/{name}", process, target, delay=0))

        return SimpleNamespace(Thread=thread, Event=lambda: Event(self), Lock=self._lock, RLock=self._lock)

    def _lock(self):
        return Lock(self)


class Event:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._set = False
        self._waiting = []

    def is_set(self):
        return self._set

    def clear(self):
        self._set = False

    def set(self):
        self._set = True
        while self._waiting:
            self._scheduler.wake(self._waiting.pop())

    def wait(self, timeout=1e6):
        if not self._set:
            actor = self._scheduler.actor
            self._waiting.append(actor)
            try:
                self._scheduler.wait(timeout)
            finally:
                if actor in self._waiting:
                    self._waiting.remove(actor)
        return self._set


class Lock:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._owners = []
        self._free = Event(scheduler)

    def __enter__(self):
        actor = self._scheduler.actor
        while self._owners and self._owners[0] is not actor:
            self._free.clear()
            self._free.wait()
        self._owners.append(actor)

    def __exit__(self, *error):
        self._owners.pop()
        if not self._owners:
            self._free.set()
