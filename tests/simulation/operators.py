"""The people: one who moves releases and policies, and two clerks who approve, settle and undo."""

from contextlib import suppress

import msgspec

from backstay.control import approvals, effects, halting, promotion, runs, stages, state
from backstay.control.compensation import procedure as compensating
from backstay.control.deadlines import apply_deadlines
from backstay.control.policy import set_policy
from backstay.control.rollback import procedure as rollback
from backstay.core.calls import Outcome
from backstay.core.errors import Refused, StoreUnavailable
from backstay.core.policy import Policy
from backstay.core.snapshot import CanaryScope
from backstay.core.undoing import Selection
from tests.simulation.facts import BUDGETS, OFFLINE_SECONDS, POLICIES, RELEASES, ROLLING, TOOLS
from tests.simulation.scheduler import Process

LEVERS = {
    "promote": 4,
    "canary": 1,
    "roll_out": 2,
    "roll_back_rolling": 1,
    "rollback": 4,
    "there_and_back": 1,
    "set_policy": 2,
    "halt": 1,
    "snapshot": 1,
    "restore": 1,
    "retire": 0.3,
    "cancel_run": 0.3,
}
CHORES = {"decide": 5, "reconcile": 4, "resolve": 2, "compensate": 1, "free": 0.3, "unstick": 1, "explain": 1}


class Operator:
    def __init__(self, world, name, duties, pace):
        self.world, self.name, self.duties, self.pace = world, name, duties, pace
        self.scheduler, self.checker, self.random = world.scheduler, world.checker, world.scheduler.random
        self.control = world.checker.control
        self.backend = world.backend(name)

    def work(self):
        """Each command is a process, which may be killed like any other."""
        scheduler = self.scheduler
        weights = [self.world.mix[duty] for duty in self.duties]
        while scheduler.stormy:
            [duty] = self.random.choices(list(self.duties), weights)
            process = Process(self.name)
            scheduler.spawn(self.name, process, lambda duty=duty, process=process: self._do(duty, process), delay=0)
            scheduler.wait(self.random.expovariate(1 / self.pace))
            while not process.dead:
                scheduler.wait(self.pace)

    def _do(self, duty, process):
        with suppress(StoreUnavailable):
            getattr(self, duty)()
        process.dead = True

    def _command(self, operation, *args, **options):
        """None if it was refused."""
        name, actor = operation.name, self.scheduler.actor
        self.scheduler.note(f"$ {name} {args} {options or ''}")
        actor.command, self.control.changed_by[actor] = name, False
        try:
            answer = self.backend.call(operation, *args, **options)
        except Refused as refusal:
            self.scheduler.note(f"{name} is refused: {refusal.message}")
            self.scheduler.tally[f"command: {name} refused"] += 1
            self.control.refused(name)
            return None
        finally:
            actor.command = None
        self.scheduler.tally[f"command: {name}"] += 1
        self.checker.command_returned(name, answer)
        return answer

    def promote(self, release=None, scope=None):
        release = release or self.random.choices(list(RELEASES), [2, 2, 2, 2, 1])[0]
        self._command(promotion.promote, release, ("eval", "probe", "workers"), "simulated", scope)

    def canary(self):
        self.promote(scope=CanaryScope(percent=50))

    def roll_out(self):
        """The reason tells the checker that old workers may go on. They then get time to."""
        code = RELEASES[self.control.active].code
        release = self.random.choice([name for name, edition in RELEASES.items() if edition.code != code])
        self._command(promotion.promote, release, ("eval", "probe"), ROLLING)
        self.scheduler.wait(self.random.expovariate(1 / 3))

    def roll_back_rolling(self):
        self.rollback(rolling=True)
        self.scheduler.wait(self.random.expovariate(1 / 3))

    def rollback(self, release=None, rolling=False):
        random = self.random
        release = release or random.choice([None, *RELEASES])
        mode = random.choices(["replan", "drain", "cancel"], [4, 2, 1])[0]
        waived = tuple(part for part in ("eval", "revoked") if random.random() < 0.6)
        reason = ROLLING if rolling else "simulated"
        self._command(rollback.rollback, reason, release, mode, waived, random.random() < 0.3, rolling)

    def there_and_back(self):
        before = self.control.active
        self.promote()
        self.scheduler.wait(self.random.expovariate(1))
        self.rollback(before)

    def set_policy(self, name=None):
        lasts = name is not None
        name = name or self.random.choice(list(POLICIES))
        budgets = {"budgets": self.random.choice(BUDGETS)} if self.world.has_budgets else {}
        self._command(
            set_policy,
            msgspec.convert(POLICIES[name] | budgets | {"drain_timeout": 4, "offline": OFFLINE_SECONDS}, Policy),
            name,
        )
        if name in ("frugal", "narrow") and not lasts:
            self.scheduler.wait(self.random.expovariate(1))
            self.rollback()
            self.set_policy("careful")

    def halt(self):
        self._command(halting.halt, "simulated")
        self.scheduler.wait(self.random.expovariate(1))
        self._command(halting.resume)

    def snapshot(self):
        self._command(state.take_snapshot)

    def restore(self):
        if taken := self.backend.call(state.list_snapshots):
            self._command(state.restore_state, "simulated", self.random.choice(taken).id)

    def retire(self):
        self._command(stages.retire, self.random.choice(list(self.control.live)))

    def cancel_run(self):
        for run in self._some(self.backend.call(runs.list_runs, limit=5), 1):
            self._command(runs.cancel_runs, (run.id,))

    def decide(self):
        for intent in self._some(self._having("AWAITING_APPROVAL"), 3):
            self._command(approvals.approve if self.random.random() < 0.85 else approvals.reject, intent.id)
        if self.random.random() < 0.1:
            # A change of heart, which may come too late.
            for intent in self._some([one for one in self.checker.intents.values() if one.approver][-5:], 1):
                self._command(approvals.reject, intent.id)

    def reconcile(self):
        for found in effects.ask_providers(self.backend, self._some(self.backend.call(effects.list_unknown), 4)):
            self.scheduler.note(f"reconcile {found.id}: {found.outcome}, {found.detail}")
            if found.retry_in is not None or "still sending" in found.detail:
                self.scheduler.tally["reconciler: absent, but it could still land"] += 1

    def resolve(self, among=None):
        """Only ever the truth, and only once it can't change."""
        for intent in self._some(self._having("UNKNOWN"), 2) if among is None else among:
            if applied := intent.applied:
                self._command(effects.resolve, (intent.id,), Outcome.SUCCEEDED, "seen", applied.receipt)
            elif not intent.may_yet_land and not TOOLS[intent.tool].get("idempotent"):
                self._command(effects.resolve, (intent.id,), Outcome.NOT_SENT, "not there")

    def compensate(self):
        made = [one for one in self.checker.intents.values() if "compensate" in TOOLS[one.tool] and one.requests]
        chosen = self._some([one.id for one in made if not one.undoes][-6:], 2)
        if chosen:
            self.scheduler.actor.command = "compensate"
            self.scheduler.note(f"$ compensate {chosen}")
            for step in compensating.compensate(self.backend, Selection(ids=tuple(chosen))):
                self.scheduler.tally[f"compensation: {step.kind} {step.outcome or ''}".strip()] += 1

    def free(self):
        for intent in self._some([one for one in self._having("SUCCEEDED") if "key" in TOOLS[one.tool]][-3:], 1):
            self._command(effects.free_key, intent.id, "simulated")

    def unstick(self):
        self._command(runs.unpark_runs)
        for (run,) in self.world.store.sql("SELECT id FROM runs WHERE blocked IS NOT NULL ORDER BY id"):
            self._command(runs.unblock_run, run, "accepted")

    def explain(self):
        for intent in self._some([one for one in self.checker.intents.values() if one.requests][-10:], 1):
            self.checker.explained(intent, self.backend.call(effects.why, intent.id))

    def clear_the_way(self):
        """After the storm, only what the docs tell an operator to do. `resolve` is for tools with no reconciler."""
        # It reads all state, and most workers need no restart, which would end their leases and so hide a stuck call.
        final = "r4" if RELEASES[self.control.active].code == "a" else "r3"
        while True:
            self._command(halting.resume)
            if self.control.policy != "careful" or self.checker.budgets.in_force:
                self.set_policy("careful")
            if self.control.active != final:
                self.promote(final)
            for release in [other for other in self.control.live if other != final]:
                self._command(stages.retire, release)
            apply_deadlines(self.backend.context)
            self.reconcile()
            self.resolve([one for one in self._having("UNKNOWN") if one.undoes or "reconcile" not in TOOLS[one.tool]])
            self.unstick()
            self._decide_the_rest()
            self.scheduler.wait(1)

    def _decide_the_rest(self):
        """An approval that its run no longer wants is rejected, or the run would wait for ever."""
        over = {job.run for job in self.world.fleet.jobs if max(job.turns, default=0) in job.given_up | job.done}
        for intent in self._having("AWAITING_APPROVAL") + self._having("AUTHORIZED"):
            if intent.run in over and (intent.approver or intent.outcome == "AWAITING_APPROVAL"):
                self._command(approvals.reject, intent.id)
            elif intent.outcome == "AWAITING_APPROVAL":
                self._command(approvals.approve, intent.id)

    def _having(self, outcome):
        return [intent for intent in self.checker.intents.values() if intent.outcome == outcome]

    def _some(self, items, count):
        return self.random.sample(items, min(count, len(items)))
