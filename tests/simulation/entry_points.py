"""Agents that come in by the other entry points: `agent.run(message=...)`, an adapter's `Chat`, and `begin_call`.

Each of these runs has one attempt at a time, as a chat has. The races between attempts are left to `workers.py`.
"""

import itertools
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import backstay
from backstay.core.calls import Outcome, Result
from backstay.core.errors import Refused, StoreUnavailable
from backstay.core.runs import TurnMessage
from backstay.engine.current import SENDING
from backstay.engine.operations import run_blocking
from backstay.engine.run_state import get_effects
from backstay.integrations.chats.chat import MESSAGE, Chat, ToolCall
from backstay.runtime.dispatch import Sender
from backstay.runtime.remote_calls import begin_call, end_call
from backstay.runtime.session import RunSession
from tests.simulation.facts import RELEASES

_FINAL = ("rejected", "compensated")


def is_final(result):
    """Refusals that are meant to last: a rejection, a compensation, and a business key that is taken."""
    return result.code in _FINAL or (result.code == "key_taken" and result.held_by[0].outcome == "SUCCEEDED")


@dataclass(eq=False)
class UserMessage:
    id: str
    tasks: list
    start: int = 0
    """A message that follows one which broke off asks only for the tasks from here on."""
    answered: bool = False


@dataclass(eq=False)
class Conversation:
    """What an application keeps of a chat, through any crash."""

    messages: list = field(default_factory=list)
    process: object = None
    """That of the attempt which is under way."""
    history: tuple | None = None
    """A list of tasks, how many of them the model has seen done, and the checkpoint of its next step."""
    told_unknown: int | None = None
    """The task whose last answer was UNKNOWN."""
    progress: int = 0
    unsent: object = None
    """The request of a `begin_call` caller that has had no answer."""


class Attempt:
    """One worker's try at a conversation's latest message."""

    replans = False
    """Whether it goes on under the active release after a stale call."""

    def __init__(self, fleet, job, worker, io):
        self.fleet, self.job, self.worker, self.io = fleet, job, worker, io
        self.scheduler, self.checker, self.random = fleet.scheduler, fleet.checker, fleet.random
        self.kept = job.conversation

    def make(self):
        kept = self.kept
        if kept.process and not kept.process.dead:
            return
        kept.process = self.scheduler.actor.process
        self.scheduler.tally[f"entry point: {self.job.entry_point}"] += 1
        try:
            if message := self._choose_message():
                self._answer(message)
            elif self.job in self.fleet.jobs:
                self.fleet.jobs.remove(self.job)
        finally:
            if kept.process is self.scheduler.actor.process:
                kept.process = None

    def _choose_message(self):
        messages, scheduler = self.kept.messages, self.scheduler
        last = messages[-1] if messages else None
        if last and not last.answered:
            start = self.follow_up_at(last) if scheduler.stormy and self.random.random() < 0.5 else None
            if start is not None:
                scheduler.tally["agent: a new message after one that broke off"] += 1
                messages[-1] = UserMessage(f"{last.id}+", last.tasks, start)
        elif last and (not scheduler.stormy or self.random.random() < 0.3):
            return None
        elif last and self.redelivers and self.random.random() < 0.4:
            scheduler.tally["agent: an answered message came again"] += 1
            return self.random.choice(messages)
        else:
            number = len(messages)
            tasks = [task for batch in self.fleet.batches(self.job, number) for task in batch]
            for task in tasks:
                task.step = None
                if task.tool == "switch":
                    # An equal call in the turn after one that broke off can't be told from its retry.
                    task.wordings = [task.wordings[0] | {"turn": number}]
            messages.append(UserMessage(f"m{number}", tasks))
            self.kept.told_unknown, self.kept.progress = None, 0
        return messages[-1]

    def _answer(self, message):
        self.tenure = self.checker.entering(self.job.run)
        self.enter(message)
        raised = True
        with suppress(StoreUnavailable):
            raised = not self.play(message)
        message.answered |= not raised
        self.leave(raised)
        self.job.busy_until = self.scheduler.now + raised * self.random.expovariate(2)

    def play(self, message):
        """Returns whether the message was seen through to its end."""
        for index in range(message.start, len(message.tasks)):
            task = message.tasks[index]
            for attempt in range(self.random.randint(1, 3)):
                if not message.answered:
                    self.kept.told_unknown = None
                args = self.random.choice(task.wordings) if task.tried else task.wordings[0]
                task.tried = True
                result = self.ask(message, index, attempt, args)
                if result.outcome == "SUCCEEDED" or self._was_done(message.tasks[index:], result):
                    break
                if is_final(result):
                    message.tasks[index:] = []
                    return True
                if result.outcome == "STALE" and not self.replans:
                    return False
                if result.outcome == "UNKNOWN" and not message.answered:
                    self.kept.told_unknown = index
                self.scheduler.point("between calls", self.random.expovariate(3))
            else:
                return False
            self.kept.progress = index + 1
            if self.scheduler.strikes("exception in the agent"):
                return False
        return True

    def _was_done(self, to_do, result):
        """Shown that its earlier wording succeeded, the model takes that receipt. It accepts older work as done."""
        shown = [effect for effect in result.held_by if effect.outcome == "SUCCEEDED"]
        own = [effect for effect in shown if effect.args.get("item") == to_do[0].name and not to_do[0].twins]
        made = [(effect, self.checker.intents[effect.id]) for effect in shown]
        self.confirm(own + [effect for effect, intent in made if intent.excuse or intent.call.task not in to_do])
        return bool(own)

    def checked(self, task, args, send):
        actor = self.scheduler.actor
        call = actor.call = self.checker.calling(self.tenure, task, args)
        try:
            result = send()
        finally:
            call.over, actor.call = True, None
        self.scheduler.note(
            f"{self.job.entry_point} for {task.name}, {task.tool} {args}: {result.outcome} {result.intent_id} "
            f"{result.reason or result.receipt}"
        )
        self.checker.answered(call, result)
        return result


class WithMessage(Attempt):
    """Plain Python that gives each message's id."""

    redelivers = True

    def follow_up_at(self, message):
        """With no history, the user asks again only for what they were told is unknown."""
        index = self.kept.told_unknown
        return index if index is not None and _stands_alone(message.tasks) else None

    def enter(self, message):
        entering = RunSession.enter(
            self.io, self.worker, self.job.run, None, "continue", TurnMessage.with_id(message.id)
        )
        self._entered(run_blocking(entering), message)

    def _entered(self, session, message):
        self.session = session
        self.fleet.entered(self.tenure, session)
        self.scheduler.note(f"enters {self.job.run} for {message.id} under {session.release.id}, turn {session.turn}")

    def ask(self, message, index, attempt, args):
        task = message.tasks[index]
        return self.checked(task, args, lambda: run_blocking(self.session.send(self.io, task.tool, args)))

    def confirm(self, effects):
        self.session.confirm(effects)

    def leave(self, raised):
        run_blocking(self.session.leave(self.io, raised=raised, failed=False))


class InAdapter(WithMessage):
    """A model behind the `Chat` that every framework's adapter uses. Now and then it stutters."""

    replans = True
    _ids = itertools.count()

    def follow_up_at(self, message):
        """The model goes on from where its history ends."""
        tasks, done, _ = self.kept.history or (None, 0, None)
        return (done if tasks is message.tasks else message.start) if _stands_alone(message.tasks) else None

    def enter(self, message):
        self.chat = Chat(SimpleNamespace(worker=self.worker), self.job.run, {MESSAGE: message.id}, resumed=False)
        run_blocking(self.chat.open(self.io))
        self._entered(self.chat.session, message)

    def _entered(self, session, message):
        if session.run_id != self.job.run:
            run_blocking(self.chat.close(self.io, None))
            raise Refused(f"run {self.job.run} was cancelled")
        super()._entered(session, message)

    def ask(self, message, index, attempt, args):
        task, history = message.tasks[index], self.kept.history
        tenure = self.checker.entering(self.job.run)
        checkpoint = run_blocking(self.chat.step(self.io, lambda: history and (history[2], ())))
        if self.chat.session is not self.session:
            self.tenure = tenure
            self._entered(self.chat.session, message)
        if attempt == 0 and not message.answered and self.random.random() < 0.7:
            self.kept.history = (message.tasks, index, checkpoint)
        stutters = _stands_alone([task]) and self.random.random() < 0.2
        sender = Sender(self.worker.attester.loader.tool(None, task.tool).function, is_async=False)
        calls = [ToolCall(str(next(self._ids)), task.tool, args, checkpoint) for _ in range(1 + stutters)]
        results = [
            self.checked(task, args, lambda call=call: run_blocking(self.chat.call(self.io, call, sender)))
            for call in calls
        ]
        return next((result for result in results if result.outcome == "SUCCEEDED"), results[0])

    def leave(self, raised):
        self.chat.paused = raised
        run_blocking(self.chat.close(self.io, None))


class ByBeginCall(Attempt):
    """A caller in another language. It keeps its progress, and repeats a request until that is answered."""

    redelivers = False

    def follow_up_at(self, message):
        return None

    def enter(self, message):
        self.backend = self.worker.backend

    def play(self, message):
        return super().play(replace(message, start=self.kept.progress))

    def ask(self, message, index, attempt, args):
        kept, task = self.kept, message.tasks[index]
        if kept.unsent is None:
            kept.unsent = SimpleNamespace(id=f"{self.random.getrandbits(64):016x}", args=args, end=None, tenure=None)
        request = kept.unsent
        if request.tenure is None:
            request.tenure = self.checker.entering(self.job.run)
            request.tenure.release = self.random.choice([*self.checker.control.live])
        self.tenure = request.tenure
        result = self.checked(task, request.args, lambda: self._make(task, request))
        kept.unsent = None
        return result

    def _make(self, task, request):
        if request.end is None:
            release = request.tenure.release
            begin = (begin_call, request.id, self.job.run, task.tool, request.args, None, release)
            # A caller that dies from here on can only say that it doesn't know.
            request.end = (None, "UNKNOWN", None)
            begun = self._until_answered(*begin)
            if not begun.send:
                return self._refusal(begun)
            if self.scheduler.now - self.asked_at > begun.send_within:
                request.end = (begun.intent_id, "NOT_SENT", None)
            else:
                request.end = self._send(task, request.args, begun, release)
        intent_id, outcome, receipt = request.end
        self._until_answered(end_call, request.id, outcome, intent_id, receipt)
        return Result(Outcome(outcome), intent_id, receipt, reason="the caller said so")

    def _until_answered(self, *request):
        while True:
            self.asked_at = self.scheduler.now
            with suppress(StoreUnavailable):
                return self.backend.call(*request)
            self.scheduler.point("between requests", 0.3)

    def _refusal(self, begun):
        if begun.code == "run_refused":
            self.kept.unsent = None
            raise Refused(begun.message)
        facts = self.checker.intents.get(begun.intent_id)
        held_by = self._until_answered(get_effects, facts.held_by) if facts and facts.held_by else []
        return Result(begun.outcome, begun.intent_id, begun.receipt, True, begun.message, held_by, begun.code)

    def _send(self, task, args, begun, release):
        effect = SimpleNamespace(id=begun.intent_id, idempotency_key=begun.idempotency_key)
        tool = self.fleet.world.provider.loader(RELEASES[release].code).tool(None, task.tool).function
        token = SENDING.set(SimpleNamespace(effect=lambda: effect))
        try:
            return begun.intent_id, "SUCCEEDED", tool(**args, edition=release)
        except Exception as error:
            known = {backstay.Failed: "FAILED", backstay.NotSent: "NOT_SENT"}
            return begun.intent_id, known.get(type(error), "UNKNOWN"), None
        finally:
            SENDING.reset(token)

    def confirm(self, effects):
        """`begin_call` has counted them as seen."""

    def leave(self, raised):
        """`begin_call` leaves the run by itself."""


def _stands_alone(tasks):
    """Whether no call of these tasks is meant to be made twice."""
    return not any(task.twins or task.tool == "switch" for task in tasks)


ENTRY_POINTS = {"message": WithMessage, "adapter": InAdapter, "begin_call": ByBeginCall}
