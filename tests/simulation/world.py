"""One episode: a storm of faults, then a calm in which every run must find its way to the end."""

import importlib
import itertools
import logging
import random
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import msgspec

from backstay.control.evals import record_eval
from backstay.control.releases import create_release
from backstay.control.validation import record_validation
from backstay.control.verification import verify_ledger
from backstay.core.canonical import digest_bytes
from backstay.core.checks import PARTS_RUN, Check, Validation
from backstay.core.evidence import Case, EvalReport
from backstay.core.release import Bundle, Spec
from backstay.engine.operations import Context
from tests.simulation import stores
from tests.simulation.checker import Checker
from tests.simulation.facts import AGENT, RELEASES, TOOLS
from tests.simulation.operators import CHORES, LEVERS, Operator
from tests.simulation.provider import Provider
from tests.simulation.scheduler import Scheduler
from tests.simulation.workers import WAYS_IN, Fleet

FAULTS = {
    # At each named point or commit.
    "crash": 0.003,
    "pause": 0.003,
    "cancel": 0.01,
    "partition": 0.002,
    "lost acknowledgement": 0.02,
    "late commit": 0.02,
    "late operation": 0.02,
    # At each request.
    "no connection": 0.06,
    "refusal": 0.05,
    "lost request": 0.08,
    "lost answer": 0.08,
    "late landing": 0.08,
    "late answer": 0.03,
    "slow tool": 0.03,
    "slow reconciler": 0.05,
    # At each run or task.
    "redelivery": 0.1,
    "exception in the agent": 0.1,
    # Each second.
    "unwritable store": 0.02,
    "wall clock jump": 0.02,
    "store clock step": 0.004,
}
_TENDER_POINTS = [
    *(f"{side} {act}" for side in ("before", "after") for act in ("admit", "settle", "save_state", "the request")),
    *("after asking the provider", "between plan and dispatch", "in a sleep"),
]
STORM_STEPS = 3000
_CALM_SECONDS = 150
_READS_THE_CLOCK = (
    "engine.operations engine.fencing store.events control.compensation.procedure control.compensation.sender "
    "runtime.session runtime.dispatch runtime.worker runtime.remote_calls runtime.entering runtime.outage"
)
_STARTS_THREADS = "control.compensation.sender runtime.entering runtime.outage runtime.worker"


class World:
    def __init__(self, seed, focus=None, open_dialect=stores.sqlite):
        """Each seed has weather of its own: some faults, tools and commands are absent and others are rife.

        `focus` multiplies the usual odds of those that it names, or gives the odds of a fault at one point.
        """
        self.seed = seed
        dice, is_focused, focus = random.Random(seed), bool(focus), focus or {}
        usual = FAULTS | dict.fromkeys(TOOLS, 1) | LEVERS | CHORES | WAYS_IN
        self.mix = {name: odds * focus.get(name, dice.choice([0.01, 0.5, 1, 1, 3])) for name, odds in usual.items()}
        if not is_focused:
            self.mix |= {name: 6 * usual[name] for name in dice.sample([*FAULTS][4:], 2)}
            self.mix[dice.choice(list(TOOLS))] = 10
            focus = {f"{dice.choice(['crash', 'pause', 'pause'])} {dice.choice(_TENDER_POINTS)}": 0.15}
        self.mix |= {name: odds for name, odds in focus.items() if name not in usual}
        self.has_budgets = bool(self.mix.get("budgets")) if is_focused else seed % 4 == 3
        self.timeout, self.lease = dice.choice([(1, 6), (2, 2), (3, 3), (4, 2)])
        self.key_lifetime = self.timeout * dice.choice([3, 100])
        self._pace = 0.7 if is_focused else dice.choice([0.7, 2, 5])
        self.scheduler = Scheduler(seed, self.mix)
        self._open_dialect = open_dialect
        self.code_digests = {code: {"tools.py": digest_bytes(code.encode())} for code in "ab"}

    def backend(self, actor):
        return stores.DelayingBackend(Context(self.store.store, AGENT, actor), self.scheduler)

    def run(self, steps=STORM_STEPS):
        scheduler = self.scheduler
        with ExitStack() as stack:
            self._take_over_time(stack)
            self.store = stores.FaultyStore(scheduler, self._open_dialect, stack)
            self.store.watcher = self.checker = Checker(scheduler, self.store, self.timeout)
            self.provider = Provider(scheduler, self.checker, self.timeout, self.key_lifetime)
            self.fleet = Fleet(self)
            stack.callback(scheduler.stop)
            director = scheduler.spawn("director", scheduler.outside, lambda: self._direct(steps), delay=0)
            scheduler.run(until=lambda: not director.ticket)
        return self

    def _take_over_time(self, stack):
        clock, threads = self.scheduler.time_module(), self.scheduler.threading_module()
        stand_ins = {f"{module}.time": clock for module in _READS_THE_CLOCK.split()}
        stand_ins |= {f"{module}.threading": threads for module in _STARTS_THREADS.split()}
        for module in ("engine.processes.release_process", "control.compensation.sender"):
            stand_ins[f"{module}.ReleaseProcess"] = self._release_process
        stand_ins |= {"engine.operations._sequence": itertools.count(), "runtime.worker._workers": set()}
        # Small pages, so that calls come in between those of a new budget's count.
        stand_ins["control.budgets.EVENTS_A_PAGE"] = 40
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(f"backstay.{name}", stand_in))
        logging.disable(logging.ERROR)
        stack.callback(logging.disable, logging.NOTSET)

    def _release_process(self, bundle, keep_cwd):
        """In place of a child process on a checkout."""
        [code] = bundle.blobs.values()
        child = SimpleNamespace(spec=bundle.spec, loader=self.provider.loader(code.decode()))

        class InProcess(ExitStack):
            def call(self, reference, *args, timeout=None):
                module, _, name = reference.partition(":")
                return getattr(importlib.import_module(module), name)(child, *msgspec.to_builtins(args))

        return InProcess()

    def _direct(self, steps):
        scheduler = self.scheduler
        scheduler.stormy = False
        operator = Operator(self, "operator", LEVERS, self._pace)
        self._create_releases(operator.backend)
        operator.set_policy("careful")
        operator.promote("r1")
        scheduler.stormy = True
        self.fleet.start()
        for person in (operator, Operator(self, "clerk1", CHORES, 0.5), Operator(self, "clerk2", CHORES, 0.5)):
            scheduler.spawn(person.name, scheduler.outside, person.work, delay=0)
        while scheduler.steps < steps:
            scheduler.wait(1)
            self._trouble_the_store()
        scheduler.stormy, self.store.unwritable_until = False, 0
        self.has_budgets = False
        scheduler.note("the storm is over")
        scheduler.spawn("operator", scheduler.outside, operator.clear_the_way, delay=0)
        self._await_the_end()
        self.checker.at_rest()
        self._tamper(operator.backend)

    def _create_releases(self, backend):
        for name, edition in RELEASES.items():
            shared = {"python": "tools:send", "code": self.code_digests[edition.code]}
            shared["schema"] = {
                "type": "object",
                "properties": {"edition": {"default": name}, "order": {}, "amount": {}},
            }
            tools = {tool: shared | settings for tool, settings in TOOLS.items()}
            tools["notify"]["key_lifetime"] = self.key_lifetime
            state = {"writes": edition.writes, "reads": edition.reads}
            spec = {
                "agent": AGENT,
                "model": {"id": "simulated/model", "pinned": True},
                "prompts": {"system": {"path": "system.md", "text": f"the prompt of {name}"}},
                "tools": tools,
                "limits": {"timeout": self.timeout},
                "contract": {"state": state, "in_flight": edition.in_flight},
            }
            code = edition.code.encode()
            bundle = Bundle(msgspec.convert(spec, Spec), {digest_bytes(code): code})
            digest = backend.call(create_release, bundle, "simulated").digest
            backend.call(record_validation, name, Validation(digest, [Check(p, "passed", "") for p in PARTS_RUN], []))
            if edition.evaluated:
                backend.call(record_eval, name, EvalReport("plain", "suite", [Case("one", "passed")], digest))

    def _trouble_the_store(self):
        scheduler = self.scheduler
        if scheduler.strikes("unwritable store"):
            self.store.unwritable_until = scheduler.now + scheduler.random.expovariate(1 / 3)
        if scheduler.strikes("store clock step"):
            self.store.offset += scheduler.random.uniform(-20, 20)
            self.checker.clock_stepped_at = scheduler.now

    def _await_the_end(self):
        scheduler = self.scheduler
        give_up_at = scheduler.now + _CALM_SECONDS
        while True:
            stuck = [job.run for job in self.fleet.jobs] + [
                f"{intent.id} ({intent.outcome})"
                for intent in self.checker.intents.values()
                if intent.outcome in ("SENDING", "UNKNOWN") or intent.may_yet_land or intent.is_owed_a_receipt
            ]
            stuck += self.checker.offline.unrecorded()
            if not stuck:
                return
            if scheduler.now > give_up_at:
                scheduler.fail("way forward", f"with no faults for {_CALM_SECONDS} s, still open: {', '.join(stuck)}")
            scheduler.wait(1)

    def _tamper(self, backend):
        scheduler = self.scheduler
        if problems := backend.call(verify_ledger).problems:
            scheduler.fail(8, f"an untouched ledger does not verify: {problems}")
        edits = [
            "UPDATE events SET actor = 'someone else' WHERE id = :id",
            "UPDATE events SET payload = '{\"edited\": true}' WHERE id = :id",
            "UPDATE events SET at = at + 1 WHERE id = :id",
            "DELETE FROM events WHERE id = :id",
        ]
        edit, event = scheduler.random.choice(edits), scheduler.random.choice(self.checker.events)[0]
        self.checker.after_commit = lambda: None
        with self.store.real.writing(AGENT) as connection:
            connection.execute(edit, {"id": event})
        if backend.call(verify_ledger).ok:
            scheduler.fail(8, f"the ledger verifies after: {edit} ({event})")
        scheduler.tally["ledger: an edit was shown"] += 1

    def story(self, about=None, lines=120):
        """The end of the trace, or of its lines that mention any of these words."""
        trace = [f"{at:9.3f}  {actor:<18} {text}" for at, actor, text in self.scheduler.trace]
        chosen = [line for line in trace if not about or any(word in line for word in about)]
        replay = f"python -m tests.simulation --seed {self.seed} --steps 1 --about WORD"
        heading = f"seed {self.seed} (timeout {self.timeout} s, lease {self.lease} s). To replay it: {replay}"
        return "\n".join([*chosen[-lines:], heading])
