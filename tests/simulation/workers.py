"""Worker processes: the real `Worker` and `RunSession`, driven by an agent that retries, rewords and resumes."""

import asyncio
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from backstay.core.errors import Refused, StoreUnavailable
from backstay.core.release import Environment
from backstay.core.workers import Attestation
from backstay.engine.operations import run_blocking
from backstay.runtime.invoking import BLOCKING, BlockingInvoker, FunctionResult
from backstay.runtime.session import RunSession
from backstay.runtime.worker import Worker
from tests.simulation.entry_points import ENTRY_POINTS, Conversation, is_final
from tests.simulation.facts import RELEASES, TOOLS, Task
from tests.simulation.scheduler import Event, Process

_OPEN_JOBS = 7
WAYS_IN = {"run.call": 4} | dict.fromkeys(ENTRY_POINTS, 1)


class DeadlineInvoker(BlockingInvoker):
    """As under an event loop: the caller gives up at the deadline, and the tool's thread runs on."""

    def __init__(self, scheduler):
        self._scheduler = scheduler

    async def invoke(self, function, is_async, timeout):
        scheduler, thread = self._scheduler, Future()
        actor, done = scheduler.actor, Event(scheduler)

        def run():
            try:
                thread.set_result(function())
            except Exception as error:
                thread.set_exception(error)
            done.set()

        scheduler.spawn(f"{actor.name}/tool", actor.process, run, call=actor.call)
        cancelled = actor.cancellable and scheduler.strikes("cancel", "while the tool runs")
        if not done.wait(0.005 if cancelled else timeout):
            return FunctionResult(error=asyncio.CancelledError() if cancelled else TimeoutError(), still_running=thread)
        return FunctionResult(error=thread.exception()) if thread.exception() else FunctionResult(thread.result())


@dataclass(eq=False)
class Job:
    run: str
    entry_point: str = "run.call"
    conversation: Conversation = field(default_factory=Conversation)
    turns: dict = field(default_factory=dict)
    """By turn, its batches. The tasks of a batch are called at the same time."""
    done: set = field(default_factory=set)
    given_up: set = field(default_factory=set)
    again: str | None = None
    old_plan: tuple | None = None
    busy_until: float = 0.0


class Interruption(Exception):
    pass


class Fleet:
    def __init__(self, world):
        self.world = world
        self.scheduler = world.scheduler
        self.checker = world.checker
        self.random = world.scheduler.random
        self.jobs = []
        self._made = 0

    def start(self):
        for number in range(3):
            self.scheduler.spawn("host", self.scheduler.outside, lambda name=f"w{number}": self._host(name), delay=0)

    def _host(self, name):
        """Restarts a worker whenever it ends, mostly on the files of a release that is live."""
        while True:
            release = self.random.choice([*self.checker.control.live] * 4 + [*RELEASES] * self.scheduler.stormy)
            if self.checker.control.outgoing and self.random.random() < 0.7:
                release = self.checker.control.active
            process = Process(name)
            attester = self._attester(RELEASES[release].code)
            worker = Worker(self.world.backend(name), attester, name, self.world.lease)
            process.worker_id = worker.id
            io = self.random.choice([BLOCKING, DeadlineInvoker(self.scheduler)])
            for letter in "ab":
                self.scheduler.spawn(name + letter, process, lambda w=worker, io=io: self._serve(w, io), delay=0)
            while not process.dead:
                self.scheduler.wait(1)
                if self.scheduler.strikes("wall clock jump"):
                    process.skew += self.random.uniform(-3600, 3600)

    def _attester(self, code):
        """In place of files on disk, which tests/engine/test_loading.py covers."""
        mine = self.world.code_digests[code]
        return SimpleNamespace(
            root=Path(),
            environment=Environment(),
            loader=self.world.provider.loader(code),
            fits=lambda spec: True,
            data_files=lambda spec: {},
            mismatches=lambda release: {} if release.spec.stored_files() == mine else {"tools": "tools.py differs"},
            attestation=lambda specs: Attestation(files=mine),
        )

    def _serve(self, worker, io):
        while True:
            self.scheduler.point("between runs", self.random.expovariate(10))
            if job := self._next_job():
                with suppress(StoreUnavailable):
                    self._attempt(worker, io, job)
            if self.checker.control.outgoing and self.scheduler.stormy and self.random.random() < 0.05:
                # A rolling restart reaches this worker.
                worker.close()
                self.scheduler.actor.process.dead = True

    def _next_job(self):
        scheduler = self.scheduler
        if scheduler.stormy and len(self.jobs) < _OPEN_JOBS + scheduler.now / 5:
            self._made += 1
            [entry_point] = self.random.choices(list(WAYS_IN), [self.world.mix[way] for way in WAYS_IN])
            self.jobs.append(Job(f"run{self._made}", entry_point))
        redelivered = scheduler.strikes("redelivery")
        ready = [job for job in self.jobs if redelivered or job.busy_until <= scheduler.now]
        return self.random.choice(ready) if ready else None

    def _attempt(self, worker, io, job):
        scheduler = self.scheduler
        job.busy_until = scheduler.now + (self.random.uniform(1, 5) if scheduler.stormy else 20)
        if job.entry_point in ENTRY_POINTS:
            try:
                return ENTRY_POINTS[job.entry_point](self, job, worker, io).make()
            except Refused as refusal:
                return self._turned_away(worker, job, refusal.message)
        again, job.again = job.again, None
        tenure = self.checker.entering(job.run)
        try:
            holder = run_blocking(RunSession.enter(io, worker, job.run, None, again))
        except Refused as refusal:
            return self._turned_away(worker, job, refusal.message)
        self.entered(tenure, holder)
        scheduler.note(f"enters {job.run} under {holder.release.id}, turn {holder.turn}, again={again}")
        scheduler.tally[f"entry: {again or ('retry' if job.turns else 'first')}"] += 1
        raised = True
        with suppress(Interruption, Refused, StoreUnavailable):
            Turn(self, job, holder, io, tenure).play(replay=again == "replay")
            raised = False
        run_blocking(holder.leave(io, raised=raised, failed=False))
        scheduler.note(f"leaves {job.run}{' with an exception' * raised}")
        job.busy_until = scheduler.now + raised * self.random.expovariate(2)
        return None

    def entered(self, tenure, session):
        """A turn that begins offline takes its run from nobody until it has joined."""
        self.checker.entered(tenure, session.release.id, session.release.prompts["system"], bool(session.offline))
        if session.offline:
            self.scheduler.tally["offline: a turn"] += 1
            join = session.offline.join

            def checked_join(start_session):
                objection = self.checker.offline.objection_to_joining(tenure)

                def start(entry, entered):
                    start_session(entry, entered)
                    self.scheduler.note(f"joins {tenure.run} in turn {entered.turn}")
                    self.checker.joined(tenure, objection)

                join(start)

            session.offline.join = checked_join

    def _turned_away(self, worker, job, message):
        scheduler = self.scheduler
        cause = next((word for word in ("finished", "cancelled", "parked", "can't serve") if word in message), None)
        scheduler.tally[f"entry refused: {cause or 'unreadable state'}"] += 1
        scheduler.note(f"can't enter {job.run}: {message}")
        job.busy_until = scheduler.now + (0 if cause in ("finished", "can't serve") else 3)
        if cause == "finished" and scheduler.stormy and self.random.random() < 0.4:
            job.again = self.random.choice(["continue", "replay"])
        elif cause in ("finished", "cancelled") and job in self.jobs:
            self.jobs.remove(job)
            scheduler.tally[f"run: {cause}"] += 1
        elif cause == "can't serve" and self.random.random() < 0.5:
            worker.close()
            scheduler.actor.process.dead = True

    def batches(self, job, turn):
        if turn not in job.turns:
            names = (f"{job.run}.{turn}.{number}" for number in range(99))
            job.turns[turn] = []
            for _ in range(self.random.randint(1, 3)):
                job.turns[turn] += self._invent(names)
        return job.turns[turn]

    def _invent(self, names):
        random, name = self.random, next(names)
        [tool] = random.choices(list(TOOLS), [self.world.mix[tool] for tool in TOOLS])
        if tool == "switch":
            lamp = random.randrange(2)
            return [[Task(next(names), tool, [{"lamp": lamp, "on": on}])] for on in (True, False, True)]
        if "key" in TOOLS[tool]:
            order = self._made // 2 + random.randrange(3)
            return [[Task(name, tool, [{"order": order, "amount": amount} for amount in (10, 10, 20)])]]
        if tool in ("launch", "email") and random.random() < 0.75:
            step = name if random.random() < 0.15 else None
            return [[Task(name, tool, [{"item": name, "words": words} for words in "xyz"], step)]]
        if tool in ("launch", "notify") and random.random() < 0.3:
            return [[Task(name, tool, [{"item": name}], twins=True)] * 2]
        together = [name, next(names)][: random.choice([1, 1, 2])]
        return [[Task(one, tool, [{"item": one}]) for one in together]]


class Turn:
    """What the agent does while it holds a run. It goes on to a task only once the one before has succeeded."""

    def __init__(self, fleet, job, holder, io, tenure):
        self.fleet, self.job, self.holder, self.io, self.tenure = fleet, job, holder, io, tenure
        self.scheduler, self.checker, self.random = fleet.scheduler, fleet.checker, fleet.random

    def _wait_for_the_store(self):
        """Its tasks depend on the turn, which only the store knows. Meanwhile it reads."""
        for _ in range(4):
            self._ask(Task(f"{self.job.run}.offline", "look", [{"item": self.job.run}]))
            self.scheduler.point("between calls", self.random.expovariate(1))
            with suppress(StoreUnavailable):
                return run_blocking(self.holder.reach_store(self.io))
        raise Interruption

    def play(self, replay):
        self.job.old_plan = self.job.old_plan or (self.holder.planned_at, self.tenure.entered_at)
        if self.holder.offline:
            try:
                self._wait_for_the_store()
            except asyncio.CancelledError:
                raise Interruption from None
        job, holder, turn = self.job, self.holder, self.holder.turn
        if replay and turn not in job.done:
            raise Interruption
        start = 0 if replay or self.random.random() < 0.4 else self._resume()
        for index, batch in list(enumerate(self.fleet.batches(job, turn)))[start:]:
            if turn in job.given_up:
                return
            if not self._all_succeed(batch):
                raise Interruption
            if not replay and self.random.random() < 0.5:
                version = RELEASES[holder.release.id].writes
                run_blocking(holder.save(self.io, {"turn": turn, "done": index + 1, "version": version}))
                self.scheduler.note(f"saves {job.run} at {index + 1}")
            if self.scheduler.strikes("exception in the agent"):
                raise Interruption
        job.done.add(turn)

    def _resume(self):
        state = run_blocking(self.holder.load(self.io, resume=True))
        if state is None:
            return 0
        self.checker.control.handed_state(self.holder.release.id, state["version"])
        self.scheduler.note(f"resumes {self.job.run} from {state}")
        self.scheduler.tally["agent: resumed from a save"] += 1
        return state["done"] if state["turn"] == self.holder.turn else 0

    def _all_succeed(self, batch):
        if len(batch) == 1:
            return self._see_through(batch[0])
        scheduler, results, done = self.scheduler, [], Event(self.scheduler)
        actor = scheduler.actor

        def run(task):
            results.append(self._see_through(task))
            if len(results) == len(batch):
                done.set()

        for number, task in enumerate(batch):
            scheduler.spawn(f"{actor.name}/{number}", actor.process, lambda task=task: run(task), delay=0)
        done.wait()
        return all(results)

    def _see_through(self, task):
        for _ in range(self.random.randint(1, 3)):
            with suppress(asyncio.CancelledError, StoreUnavailable):
                result = self._ask(task)
                if result.outcome == "SUCCEEDED" or self._accepts(task, result):
                    return True
                if is_final(result):
                    self.job.given_up.add(self.holder.turn)
                    return False
                if result.outcome == "STALE":
                    return False
            self.scheduler.point("between calls", self.random.expovariate(3))
        return False

    def _ask(self, task):
        random, holder, io, actor = self.random, self.holder, self.io, self.scheduler.actor
        args = random.choice(task.wordings) if task.tried else task.wordings[0]
        awaiting, task.awaiting, task.tried = task.awaiting, None, True
        way = random.choices(["call", "plan", "old plan"], [6, 2, 0.5 * self.scheduler.stormy])[0]
        if awaiting and random.random() < 0.5:
            way, args = "recorded plan", awaiting[1]
        call = actor.call = self.checker.calling(self.tenure, task, args)
        actor.cancellable = True
        try:
            if way == "call":
                result = run_blocking(holder.send(io, task.tool, args, task.step))
            elif way == "old plan":
                stamp, call.planned_at = self.job.old_plan
                call.planned_under = stamp.release
                result = run_blocking(holder.send(io, task.tool, args, task.step, stamp))
            elif way == "recorded plan":
                result = run_blocking(run_blocking(holder.recorded_plan(io, awaiting[0])).dispatch(io))
            else:
                plan = run_blocking(holder.plan(io, task.tool, args, task.step))
                actor.cancellable = False
                self.scheduler.point("between plan and dispatch", random.expovariate(3))
                actor.cancellable = True
                # A plan that was not authorised holds no place among equal calls, so its twin may have taken it up.
                is_void = task.twins and plan.latest.outcome not in ("AUTHORIZED", "SUCCEEDED")
                result = run_blocking(holder.send(io, task.tool, args) if is_void else plan.dispatch(io))
        finally:
            call.over, actor.call, actor.cancellable = True, None, False
        self.scheduler.note(
            f"{way} for {task.name}, {task.tool} {args}: {result.outcome} {result.intent_id} "
            f"{result.reason or result.receipt}"
        )
        self.scheduler.tally[f"agent: {way}"] += 1
        self.checker.answered(call, result)
        if result.outcome == "AWAITING_APPROVAL" and not task.twins:
            task.awaiting = (result.intent_id, args)
        return result

    def _accepts(self, task, result):
        """Shown that its earlier wording succeeded, the model takes that receipt."""
        for effect in result.held_by:
            if effect.outcome == "SUCCEEDED" and self.checker.intents[effect.id].excuse:
                run_blocking(self.holder.acknowledge(self.io, [effect.id]))
            if effect.outcome == "SUCCEEDED" and effect.args.get("item") == task.name:
                self.scheduler.tally["agent: acknowledged a success"] += 1
                run_blocking(self.holder.acknowledge(self.io, [effect.id]))
                return True
        return False
