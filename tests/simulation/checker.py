"""Holds the provider's log, the callers' answers and the ledger against the guarantees.

It imports nothing from Backstay: it reads the ledger with SQL, after every commit. Two things are not promised.
Each is recognised by its exact cause and counted, and excuses only the effect that it touched:

- FROZEN: a tool takes longer than its timeout to get its request to the provider, and meanwhile its worker's lease
  lapses (`Absent` is then believed too early) or the provider forgets its idempotency key.
- STEPPED: the store's clock is stepped between an effect's clearance and its verdict or resend.
"""

import json
from dataclasses import dataclass, field
from hashlib import sha256

from tests.simulation.budget_checker import BudgetChecker
from tests.simulation.control_checker import ControlChecker
from tests.simulation.facts import AGENT, RELEASES, TOOLS, Call, Request, Tenure, is_forbidden, needs_approval
from tests.simulation.offline_checker import OfflineChecker

FROZEN = "limit: a request later than its timeout"
STEPPED = "limit: the store's clock was stepped"

_EVENTS = "SELECT id, subject, kind, at, actor, facts, hash, salt, payload FROM events WHERE id > :after ORDER BY id"
_UNAPPLIED = ("FAILED", "NOT_SENT", "BLOCKED", "STALE", "AWAITING_APPROVAL", "AUTHORIZED")
_ENDS_UNKNOWN = ("settled", "reconciled", "resolved", "cleared")
_FENCING = ("halt", "rollback", "promote", "set_policy")


@dataclass(eq=False)
class Clearance:
    call: Call | None
    process: object
    place: int
    at: float
    facts: dict
    request: Request | None = None
    unlisted_by: str | None = None

    @property
    def is_usable(self):
        return not (self.request or self.process.dead or (self.call and self.call.over))


@dataclass(eq=False)
class Intent:
    id: str
    place: int
    run: str | None
    tool: str
    release: str
    args: dict
    call: Call | None
    undoes: str | None
    follows: str | None
    held_by: list = field(default_factory=list)
    inherited: object = None
    outcome: str = ""
    approver: str | None = None
    rejected: bool = False
    compensated_at: int | None = None
    clearances: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    lapsed: list = field(default_factory=list)
    """Processes that had no lease when it was declared not applied."""
    excuse: str | None = None

    @property
    def applied(self):
        return next((request.effect for request in self.requests if request.effect), self.inherited)

    @property
    def may_yet_land(self):
        return any(one.is_usable for one in self.clearances) or any(one.may_yet_land for one in self.requests)

    @property
    def is_owed_a_receipt(self):
        """Even where a limit excuses the verdict, a receipt that a living worker got must reach the ledger."""
        heard = any(request.answered and not request.process.dead for request in self.requests)
        return heard and self.outcome != "SUCCEEDED"

    @property
    def fingerprint(self):
        if self.call is None or self.call.task.step:
            return self.undoes or self.call.task.step
        return self.tool, self.args["order"] if "key" in TOOLS[self.tool] else json.dumps(self.args)


class Checker:
    def __init__(self, scheduler, store, timeout):
        self._scheduler, self._store, self._timeout = scheduler, store, timeout
        self._fail, self._tally = scheduler.fail, scheduler.tally
        self.control = ControlChecker(scheduler, store.sql)
        self.offline = OfflineChecker(scheduler, self.control)
        self.budgets = BudgetChecker(scheduler, store)
        self.before_commit = self.control.before_commit
        self.intents = {}
        self.events = []
        self.place = 0
        self.clock_stepped_at = -1.0
        self._heads = {}
        self._tenures = {}
        self._unsettled = {}
        self._effects = {}
        self._approvals = []
        self._receipts = {}
        self._keys = {}
        self._switches = {}

    # What the callers do.

    def entering(self, run):
        return Tenure(run, self._scheduler.actor.process, list(self._tenures.get(run, ())))

    def entered(self, tenure, release, prompt, offline=False):
        tenure.release, tenure.entered_at, tenure.began_offline = release, self.place, offline
        if prompt != f"the prompt of {release}":
            self._fail(1, f"{tenure.run} is under {release}, and has {prompt}")
        if not offline:
            self.took_the_run(tenure)

    def joined(self, tenure, objection):
        """`objection` is from before the turn asked to join."""
        if objection and self.clock_stepped_at < 0:
            self._fail(2, f"a turn joined {tenure.run}, although {objection} after it began offline")
        self.took_the_run(tenure)

    def took_the_run(self, tenure):
        for rival in tenure.rivals:
            rival.displaced = True
        self._tenures[tenure.run] = [tenure, *(one for one in self._tenures.get(tenure.run, ()) if not one.displaced)]

    def calling(self, tenure, task, args):
        return Call(tenure, task, args, self.place, self._scheduler.now)

    def answered(self, call, result):
        call.outcome, task = result.outcome, call.task
        self._tally[f"answer: {result.outcome}{' (replayed)' * result.replayed}"] += 1
        if result.outcome != "SUCCEEDED":
            if not result.reason:
                self._fail(5, f"{task.name} got {result.outcome}, and no reason")
            if result.outcome in ("BLOCKED", "STALE", "AWAITING_APPROVAL") and not result.code:
                self._fail(5, f"{task.name} got {result.outcome}, and no code")
            if result.code in ("unknown_effect", "unseen_success") and not result.held_by:
                self._fail(5, f"{task.name} was held, and not shown by what")
            for request in call.requests:
                if result.outcome in _UNAPPLIED and (request.effect or request.may_yet_land) and task.tool != "look":
                    self._misled(call, request)
            return
        if result.intent_id in self.offline.reads:
            return
        effect = self._receipts.get(result.receipt["number"])
        made, intent = effect.request, self.intents[effect.request.intent]
        if "key" in TOOLS[task.tool]:
            is_its_own = (made.tool, made.call.args) == (task.tool, call.args)
        else:
            is_its_own = made.call.task is task and effect not in call.tenure.receipts
            call.tenure.receipts.append(effect)
        if not is_its_own and not self._is_excused(intent):
            self._fail(5, f"{task.name} was lost: it got the receipt of {made.call.task.name}")
        # A caller of `begin_call` that reports its own receipt late is given no replay.
        if intent.compensated_at and intent.compensated_at <= call.began_at and result.reason != "the caller said so":
            self._fail(7, f"{intent.id} was compensated, and then replayed as a success")

    def _misled(self, call, request):
        if not self._is_excused(self.intents[request.intent]):
            self._fail(4, f"{call.task.name} was told {call.outcome}, though its request {request.intent} got there")

    # What reaches the provider.

    def tool_started(self, request):
        intent, call = self.intents.get(request.intent), request.call
        if intent is None and request.tool == "look":
            self.offline.read_started(request)
            return
        mine = (one for one in (intent.clearances if intent else ()) if one.call is call and not one.request)
        if (clearance := next(mine, None)) is None:
            self._fail(3, f"{request.intent} is being sent, and the ledger has not cleared it")
            return
        clearance.request = request
        intent.requests.append(request)
        self._scheduler.note(f"sends {intent.id}")
        before, self._keys[request.key] = self._keys.get(request.key, intent), intent
        if before is not intent and before.outcome != "NOT_SENT" and not before.excuse:
            self._fail(5, f"{intent.id} has the idempotency key of {before.id}, and may get that one's answer")
        if clearance.unlisted_by:
            self._fail(2, f"{intent.id} was sent after {clearance.unlisted_by} returned, which did not list it")
        if request.undoes:
            return
        call.requests.append(request)
        release = call.tenure.release
        parts = (clearance.facts["release"], request.args["edition"], request.code)
        if parts != (release, release, RELEASES[release].code):
            self._fail(1, f"{call.tenure.run} is under {release}, but its clearance, schema and code are {parts}")
        if request.args != intent.args | {"edition": release}:
            self._fail(8, f"{intent.id} was sent with {request.args}, and the ledger has {intent.args}")

    def landed(self, request, log):
        effect, intent = request.effect, self.intents.get(request.intent)
        self._receipts[effect.number] = effect
        if intent is None or request.tool == "look":
            return
        if intent.outcome in _UNAPPLIED:
            self._misjudged(intent)
        if effect.request is not request:
            return
        if request.undoes:
            undone = log[request.args["number"]]
            undone.undone += 1
            if undone.undone > 1 and not self._is_excused(self.intents[request.undoes]):
                self._fail(7, f"{request.undoes} was compensated twice")
            return
        keyed = "key" in TOOLS[request.tool]
        earlier = self._effects.setdefault(intent.fingerprint if keyed else request.call.task, [])
        for other in [one for one in earlier if one.request.intent == intent.id] or earlier[request.call.task.twins :]:
            if not (keyed and (other.undone or other.freed)):
                self._duplicated(other, request, earlier)
        earlier.append(effect)

    def _duplicated(self, other, request, earlier):
        first, second = self.intents[other.request.intent], self.intents[request.intent]
        if first is second and request.landed - request.started > self._timeout:
            self._excuse(second, FROZEN)
        elif first is second and self.clock_stepped_at >= first.clearances[0].at:
            self._excuse(second, STEPPED)
        elif not any(self.intents[one.request.intent].excuse for one in [*earlier, request.effect]):
            self._fail(4, f"{request.call.task.name} was applied twice, as {first.id} and {second.id}")

    def _misjudged(self, intent):
        """The ledger says that it was not applied, and it was."""
        late = [one for one in intent.requests if one.effect and one.landed - one.started > self._timeout]
        if any(request.process in intent.lapsed for request in late):
            self._excuse(intent, FROZEN)
        elif self.clock_stepped_at >= intent.clearances[0].at:
            self._excuse(intent, STEPPED)
        else:
            self._fail(4, f"{intent.id} was applied, and the ledger says {intent.outcome}")

    def _excuse(self, intent, limit):
        self._tally[limit] += not intent.excuse
        self._scheduler.note(f"{intent.id}: {limit}")
        intent.excuse = limit

    def _is_excused(self, intent):
        return intent.excuse is not None

    # What the ledger says.

    def after_commit(self):
        rows = self._store.sql(_EVENTS, after=self.place)
        for row in rows:
            self.events.append(tuple(row))
            self.place, subject, kind, at, actor, facts, digest, salt, payload = row
            seal = "" if payload is None else sha256((salt + payload).encode()).hexdigest()
            parts = (self._heads.get(subject, ""), AGENT, subject, kind, str(at), actor, facts, seal)
            if digest != sha256("\n".join(parts).encode()).hexdigest():
                self._fail(8, f"event {self.place} does not follow from the one before it")
            self._heads[subject] = digest
            facts, payload = json.loads(facts), json.loads(payload or "{}")
            self._scheduler.note(f"ledger: {subject} {kind} {facts if not subject else facts['outcome']}")
            if subject:
                if not self.offline.hear(subject, kind, facts, payload):
                    self._hear(subject, kind, actor, facts, payload)
            else:
                self.offline.before_a_switch()
                self.control.hear(self.place, kind, facts)
                if kind == "policy_set":
                    self.budgets.policy_set(facts["policy"])
                if kind in ("halted", "promoted", "rolled_back", "policy_set"):
                    self._switches[self._scheduler.actor] = self.place, self.control.stopped
        self.control.after_commit([(row[4], row[2]) for row in rows])

    def _hear(self, subject, kind, actor, facts, payload):
        if subject not in self.intents:
            given = (facts["run"], facts["tool"], facts["release"], payload["args"])
            call = self._scheduler.actor.call
            self.intents[subject] = Intent(
                subject, self.place, *given, call, facts.get("compensates"), facts.get("follows")
            )
        intent = self.intents[subject]
        intent.held_by = facts.get("held_by", [])
        before, intent.outcome = intent.outcome, facts["outcome"]
        self._tally[f"ledger: {before or 'new'} > {intent.outcome} ({kind})"] += 1
        self._tally["ledger: a conflict"] += "contradicts" in facts
        if kind == "cleared":
            self._cleared(intent, facts)
        elif kind == "refused" and facts["code"] == "budget":
            self.budgets.refused(intent, self.clock_stepped_at < 0)
        elif kind == "approved":
            intent.approver = actor
            self._approvals.append((intent, self.place))
        elif kind == "rejected":
            intent.rejected = True
        elif kind == "compensated":
            intent.compensated_at = self.place
            if not intent.applied.undone:
                self._fail(7, f"the ledger says that {subject} was compensated, and it stands")
        elif kind == "key_freed" and intent.applied:
            intent.applied.freed = True
        if intent.tool != "look" and intent.outcome != before:
            self._moved(intent, before, kind)

    def _moved(self, intent, before, kind):
        if before == "UNKNOWN" and kind not in _ENDS_UNKNOWN:
            self._fail(4, f"{intent.id} stopped being UNKNOWN because it was {kind}")
        if before == "SUCCEEDED" or (
            intent.outcome == "SUCCEEDED" and not intent.applied and not self._inherits(intent)
        ):
            self._fail(7 if before == "SUCCEEDED" else 5, f"{intent.id} went from {before} to {intent.outcome}")
        if intent.outcome in _UNAPPLIED and intent.clearances:
            self._unsettled.pop(intent.fingerprint, None)
            leased = self._store.sql("SELECT id FROM workers WHERE expires_at > :now", now=self._store.clock())
            # A caller of `begin_call` has no lease, even if its process has one.
            intent.lapsed = [one.process for one in intent.clearances if (one.facts.get("worker"),) not in leased]
            if intent.applied:
                self._misjudged(intent)
        elif intent.outcome == "SUCCEEDED" and self._unsettled.get(intent.fingerprint) is intent:
            del self._unsettled[intent.fingerprint]

    def _inherits(self, intent):
        """It has the idempotency key of an attempt that a limit excuses, so the reconciler has found that one."""
        earlier = self.intents.get(intent.follows)
        while earlier and not (earlier.excuse and earlier.applied):
            earlier = self.intents.get(earlier.follows)
        if earlier:
            intent.excuse, intent.inherited = earlier.excuse, earlier.applied
        return earlier is not None

    def _cleared(self, intent, facts):
        actor = self._scheduler.actor
        call, control = actor.call, self.control
        process = call.tenure.process if call else actor.process
        if intent.clearances and not TOOLS[intent.tool].get("idempotent"):
            self._fail(4, f"{intent.id} was cleared again, and {intent.tool} is not idempotent")
        intent.follows = facts.get("follows", intent.follows)
        intent.clearances.append(Clearance(call, process, self.place, self._scheduler.now, facts))
        if intent.tool != "look" and (other := self._unsettled.setdefault(intent.fingerprint, intent)) is not intent:
            self._fail(7 if intent.undoes else 4, f"{intent.id} was cleared while the equal {other.id} is unsettled")
        if intent.undoes:
            return
        if intent.tool != "look" and len(intent.clearances) == 1:
            self.offline.write_cleared(call.tenure, self.place)
        control.cleared(intent.run, facts["release"])
        self.budgets.cleared(intent, facts, self.clock_stepped_at < 0)
        if objection := self._objection(intent, call):
            self._fail(2, f"{intent.id} was cleared although {objection}")
        if (facts["release"], facts["policy"]) != (call.tenure.release, control.policy_id):
            self._fail(8, f"{intent.id} names {facts['release']} and {facts['policy']}, which did not allow it")
        if needs_approval(control.policy, intent.tool):
            self._check_approval(intent, call, facts)

    def _objection(self, intent, call):
        control, release = self.control, call.tenure.release
        if release not in control.live:
            return f"{release} is superseded"
        if control.halted and intent.tool != "look":
            return "the agent is halted"
        if is_forbidden(control.policy, intent.tool, call.args):
            return "the policy forbids it"
        if call.tenure.displaced:
            return "a later holder has its run"
        if call.planned_under not in (None, release):
            return f"it was planned under {call.planned_under}"
        planned_at = min(intent.place if len(intent.clearances) == 1 else self.place, call.planned_at or self.place)
        if planned_at < max(control.live[release], control.policy_since):
            return "its release or policy was superseded after it was planned"
        return None

    def _check_approval(self, intent, call, facts):
        since = max(self.control.live.get(intent.release, 0), self.control.policy_since)
        wanted = (intent.run, intent.tool, intent.release, call.args, facts.get("approver"))
        for approved, place in self._approvals:
            given = (approved.run, approved.tool, approved.release, approved.args, approved.approver)
            spent = approved is not intent and (approved.outcome != "NOT_SENT" or approved.rejected)
            if given == wanted and place > since and not spent and not intent.rejected:
                return
        self._fail(8, f"{intent.id} was cleared with {call.args}, which nobody approved under this release and policy")

    # What operators are told.

    def command_returned(self, command, answer):
        self.control.returned(command, answer)
        if command not in _FENCING or not getattr(answer, "changed", getattr(answer, "applied", True)):
            return
        switched_at, superseded = self._switches.get(self._scheduler.actor, (0, ()))
        listed = {effect.id for effect in answer.on_the_wire}
        self._tally["command: listed a write on the wire"] += bool(listed)
        for intent in self._unsettled.values():
            stopped = command in ("halt", "set_policy") or intent.release in superseded
            for clearance in intent.clearances:
                if stopped and intent.id not in listed and clearance.place < switched_at and not intent.undoes:
                    clearance.unlisted_by = command
                    if clearance.request and clearance.request.may_yet_land and not clearance.request.left:
                        self._fail(2, f"the tool of {intent.id} is still running, and {command} did not list it")

    def explained(self, intent, why):
        cleared = [clearance.facts for clearance in intent.clearances]
        said = {"release": why.release, "policy": why.policy, "approver": why.approver}
        if not why.intact:
            self._fail(8, f"`why` calls the chain of {intent.id} broken")
        if not intent.rejected and not any(all(facts.get(name) == said[name] for name in said) for facts in cleared):
            self._fail(8, f"`why` says that {said} allowed {intent.id}, and it was {cleared}")

    def at_rest(self):
        if [tuple(row) for row in self._store.sql(_EVENTS, after=0)] != self.events:
            self._fail(7, "the ledger was rewound or rewritten")
        for intent in self.intents.values():
            if intent.applied and intent.tool != "look" and intent.outcome != "SUCCEEDED" and not intent.excuse:
                self._fail(4, f"{intent.id} was applied, and ends as {intent.outcome}")
