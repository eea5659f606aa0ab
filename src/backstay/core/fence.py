"""The fence: a pure function that decides whether a call may be sent.

`decide` lists the checks in the order in which they are made, and the functions under it follow in that order. The
first refusal wins. Its only inputs are a snapshot of the rules, the call, and what the store holds about the call.

These refusals are decided elsewhere, because they don't follow from those inputs:

- `runtime/entering.py`: `STORE_UNAVAILABLE` if the store can't record the call.
- `engine/fencing.py`: `STORE_UNAVAILABLE` for an attempt that its caller gave up on when the store didn't answer.
- `engine/routing.py`: `SUPERSEDED` or `DISPLACED` if a turn that began offline can no longer join its run.
- `runtime/remote_calls.py` and `integrations/mcp/calls.py`: `RUN_REFUSED` if the run can't be entered at all, and
  `WRONG_RELEASE` if the caller has the tools of another release. The first also turns `Await` into `EQUAL_UNSETTLED`.
- `integrations/langchain/tools.py`: `SUPERSEDED` for a model's call that doesn't say when it was planned.
- `engine/effects.py`: `NEEDS_APPROVAL` and `REJECTED`, from the state of an intent that the fence admits or repeats.

The fence gives the code for three facts that its caller has found: `Call.problem` comes from converting the arguments,
`Call.stutter` from `core/tracker.py`, and `History.overruns` from the budgets' counters.
"""

from collections.abc import Collection, Sequence
from typing import Any

from backstay.core.budgets import Overrun
from backstay.core.calls import PENDING, UNSETTLED, Call, IntentRow, Outcome, RefusalCode
from backstay.core.record import Record
from backstay.core.release import USUAL_KEY_LIFETIME
from backstay.core.runs import RunRow, RunStatus
from backstay.core.snapshot import LiveRelease, Snapshot, ToolRules
from backstay.core.wording import plural


class History(Record, frozen=True):
    """What the store holds that bears on a call."""

    run: RunRow | None = None
    same_request: IntentRow | None = None
    """The latest intent with the call's request key, which the call therefore retries."""
    fingerprint_owner: IntentRow | None = None
    """The intent, of any run, that keeps other calls with this fingerprint from being sent."""
    unconfirmed_effects: Sequence[IntentRow] = ()
    """The effects that `Call.unconfirmed_effects` names."""
    now: float = 0.0
    sent_later: Collection[str] = ()
    """The ids of the unconfirmed effects that were asked for or cleared after `same_request` was first made."""
    overruns: Sequence[Overrun] = ()
    """The budgets that have no room for the call."""


NO_HISTORY = History()
"""The history that a call is first assumed to have. The statement that records the call fails if that is wrong."""


class Admit(Record, frozen=True):
    """The verdict that the call is recorded, to be sent now or once it is dispatched or approved."""

    outcome: Outcome
    """`SENDING`, `AUTHORIZED` or `AWAITING_APPROVAL`."""
    rules: ToolRules
    resumes: IntentRow | None = None
    """The intent that takes this outcome. Without one, a new intent is recorded."""
    follows: IntentRow | None = None
    """An attempt that was not sent, whose idempotency key this one keeps."""
    approver: str | None = None
    observed: str | None = None
    """Why the call would have been stopped if the policy were enforced."""
    overruns: Sequence[Overrun] = ()
    """The budgets for which the call awaits approval, or that observe mode lets it pass."""


class Refuse(Record, frozen=True):
    """The verdict that the call is not sent."""

    code: RefusalCode
    reason: str
    held_by: Sequence[IntentRow] = ()
    overruns: Sequence[Overrun] = ()

    @property
    def outcome(self) -> Outcome:
        """`STALE` if the call must be planned again, and otherwise `BLOCKED`."""
        return Outcome.STALE if self.code == RefusalCode.SUPERSEDED else Outcome.BLOCKED


class Repeat(Record, frozen=True):
    """The verdict that the call repeats this intent, and gets its answer."""

    intent: IntentRow


class Await(Record, frozen=True):
    """The verdict that the call must be put again once this intent has ended, or a reconciler was asked about it."""

    intent: IntentRow


Verdict = Admit | Refuse | Repeat | Await


def decide(snapshot: Snapshot, call: Call, history: History) -> Verdict:
    """Returns the verdict on a call."""
    # 1. Only the caller that entered the run last may use it.
    if history.run and history.run.holder != call.holder:
        return Refuse(RefusalCode.DISPLACED, f"run {call.run} was left, or a later holder has taken it over")

    # 2. A repeat gets the earlier answer. This comes before staleness, since a rollback doesn't undo an effect.
    if earlier := _repeated_effect(call, history):
        return _decide_repeat(snapshot, call, history, earlier)

    # 3. The run, the release and the tool must be in service, even in observe mode.
    if refusal := _out_of_service(snapshot, call, history):
        return refusal
    rules = snapshot.live[call.release].tools[call.tool]

    # 4. No other effect may have the call's fingerprint, even in observe mode.
    owner = history.fingerprint_owner
    if owner and _may_stand(owner) and not owner.compensated_by and not call.plan_only:
        return _wait_for(call, owner) or _held_by(call, owner)

    # 5. The rules that observe mode only notes.
    objection = (
        _forbidden(snapshot, call, history, rules)
        or _possible_duplicate(call, history)
        or _past_a_limit(snapshot, call, history)
    )
    if objection and snapshot.policy.mode == "enforce":
        return objection
    observed = objection.reason if objection else None

    # 6. The call is admitted, or waits for approval. A recorded plan must still have its arguments.
    if history.same_request and history.same_request.outcome in PENDING:
        return _decide_pending(snapshot, call, history, rules, history.same_request, observed)
    return _admit_new(snapshot, call, history, rules, observed)


# 2. The call repeats an earlier one


def _repeated_effect(call: Call, history: History) -> IntentRow | None:
    """Returns the intent that this call repeats, if that one may have been applied or was rejected."""
    same, owner = history.same_request, history.fingerprint_owner
    if same and (_may_stand(same) or same.approval == "rejected"):
        return same
    if owner and owner.keyed and _may_stand(owner):
        if owner.compensated_by:
            return owner if owner.run == call.run else None
        return owner if owner.digest == call.digest else None
    return None


def _may_stand(intent: IntentRow) -> bool:
    return intent.outcome == Outcome.SUCCEEDED or intent.outcome in UNSETTLED


def _decide_repeat(snapshot: Snapshot, call: Call, history: History, earlier: IntentRow) -> Verdict:
    if earlier.compensated_by:
        reason = f"effect {earlier.id} was compensated, so this run may not repeat it; a new run may"
        return Refuse(RefusalCode.COMPENSATED, reason, [earlier])
    if earlier.outcome not in UNSETTLED or call.plan_only:
        return Repeat(earlier)
    return _wait_for(call, earlier) or _resend(snapshot, call, history, earlier) or _held_by(call, earlier)


def _resend(snapshot: Snapshot, call: Call, history: History, unknown: IntentRow) -> Admit | None:
    """Admits an unknown effect again if its tool is idempotent and the provider still knows its idempotency key."""
    if (unknown.run, unknown.release, unknown.digest) != (call.run, call.release, call.digest):
        return None
    if _out_of_service(snapshot, call, history):
        return None
    rules = snapshot.live[call.release].tools[call.tool]
    if _forbidden(snapshot, call, history, rules) or not rules.tool.idempotent:
        return None
    # A provider repeats its refusal of a key, and each resend would restart the wait before `Absent` is believed.
    if unknown.resend_refused and rules.tool.reconcile and history.now < unknown.deadline + 2 * rules.timeout:
        return None
    # The request may take one timeout to leave, and another to arrive.
    lifetime = rules.tool.key_lifetime or USUAL_KEY_LIFETIME
    if history.now + 2 * rules.timeout > unknown.first_sent_at + lifetime:
        return None
    if rules.needs_approval(call.args) and not _standing_approval(snapshot, call, unknown):
        return None
    return Admit(Outcome.SENDING, rules, resumes=unknown, approver=unknown.approver)


# 3. The run, the release or the tool is not in service


def _out_of_service(snapshot: Snapshot, call: Call, history: History) -> Refuse | None:
    run = history.run
    if run and run.status in (RunStatus.CANCELLED, RunStatus.PARKED):
        code = RefusalCode.RUN_REFUSED if call.release in snapshot.live else RefusalCode.SUPERSEDED
        return Refuse(code, f"run {call.run} was {run.status.lower()}")
    if stale := _why_stale(snapshot, call, history):
        return Refuse(RefusalCode.SUPERSEDED, f"{stale}; enter run {call.run} again to plan under the active release")
    release = snapshot.live[call.release]
    rules = release.tools.get(call.tool)
    if rules is None:
        if release.damage:
            return Refuse(RefusalCode.DRIFT, f"{release.damage}; `backstay status` says how to mend it")
        tools = ", ".join(release.tools) or "none"
        return Refuse(RefusalCode.NO_SUCH_TOOL, f"{call.release} has no tool {call.tool}; it has: {tools}")
    if call.problem or (call.slot is None) != (rules.tool.effect == "read"):
        return Refuse(RefusalCode.INVALID_ARGUMENTS, call.problem or "only a write has a request key, and each has one")
    return _halted(snapshot) if _sends_write(call, rules) else None


def _why_stale(snapshot: Snapshot, call: Call, history: History) -> str | None:
    if call.release not in snapshot.live:
        return f"{call.release} was superseded"
    if call.planned:
        if call.planned.release != call.release:
            return f"it was planned under {call.planned.release}, and the run is under {call.release}"
        if superseded := snapshot.superseded(call.planned):
            return superseded
    if history.run and history.run.status == RunStatus.REPLAN_REQUIRED:
        return "a release or policy that this run planned under was superseded"
    if call.intent:
        if history.same_request is None or history.same_request.id != call.intent:
            return f"a later call has taken the place of {call.intent}"
        if history.same_request.outcome == Outcome.STALE:
            return f"{call.intent} went stale"
    return None


def _halted(snapshot: Snapshot) -> Refuse | None:
    if snapshot.halted is None:
        return None
    return Refuse(RefusalCode.HALTED, f"the agent is halted ({snapshot.halted}); `backstay resume` lifts it")


def _sends_write(call: Call, rules: ToolRules) -> bool:
    return rules.tool.effect == "write" and not call.plan_only


# 4. Another effect has the call's fingerprint


def _wait_for(call: Call, other: IntentRow) -> Await | None:
    if other.outcome == Outcome.SENDING or (other.outcome == Outcome.UNKNOWN and other.id not in call.asked):
        return Await(other)
    return None


def _held_by(call: Call, other: IntentRow) -> Repeat | Refuse:
    if other.digest != call.digest:
        reason = (
            f"its business key belongs to effect {other.id} ({other.outcome}), which has other arguments; "
            f"`backstay why {other.id}` shows them"
        )
        return Refuse(RefusalCode.KEY_TAKEN, reason, [other])
    if other.run != call.run:
        reason = f"the equal effect {other.id} of run {other.run} is UNKNOWN; {how_to_settle(other.id)}"
        return Refuse(RefusalCode.EQUAL_UNSETTLED, reason, [other])
    return Repeat(other)


def how_to_settle(intent_id: str) -> str:
    """Returns the advice that ends every message about an unknown effect."""
    return f"settle it with `backstay reconcile` or `backstay resolve {intent_id} --as OUTCOME --reason TEXT`"


# 5. The rules that observe mode only notes


def _forbidden(snapshot: Snapshot, call: Call, history: History, rules: ToolRules) -> Refuse | None:
    if refusal := refuse_arguments(rules, call.args):
        if call.redacted is None:
            return refusal
        # A reason may quote an argument, so it is worded again from the redacted ones.
        reason = "an argument that holds a credential is not allowed"
        return refuse_arguments(rules, call.redacted) or Refuse(refusal.code, reason)
    return _drift(snapshot.live[call.release], history.run) if _sends_write(call, rules) else None


def refuse_arguments(rules: ToolRules, args: dict[str, Any]) -> Refuse | None:
    """Returns the refusal of a tool, or of these arguments, by the policy or by the tool's schema."""
    if rules.breaches:
        return Refuse(RefusalCode.POLICY, f"the policy forbids it: {'; '.join(rules.breaches)}")
    if problem := rules.schema_violation(args):
        return Refuse(RefusalCode.INVALID_ARGUMENTS, f"invalid arguments for {rules.name}: {problem}")
    if problem := rules.policy_violation(args):
        return Refuse(RefusalCode.POLICY, f"the policy forbids these arguments for {rules.name}: {problem}")
    return None


def _drift(release: LiveRelease, run: RunRow | None) -> Refuse | None:
    if release.drift:
        return Refuse(RefusalCode.DRIFT, f"{release.id} has drifted: {'; '.join(release.drift)}")
    if run and run.blocked:
        code = RefusalCode.RESTORED if run.blocked_by == "restore" else RefusalCode.DRIFT
        return Refuse(code, f"run {run.id} is held: {run.blocked}")
    return None


def _possible_duplicate(call: Call, history: History) -> Refuse | None:
    if call.stutter:
        return Refuse(RefusalCode.STUTTER, "an equal call was made at the same time, and only that one counts")
    held_by = _might_repeat(call, history) if history.unconfirmed_effects else []
    if not held_by:
        return None
    if unknown := next((effect for effect in held_by if effect.outcome in UNSETTLED), None):
        reason = (
            f"this may be a reworded retry of {unknown.id}, an earlier {call.tool} call of this run that may have "
            f"been applied; {how_to_settle(unknown.id)}"
        )
        return Refuse(RefusalCode.UNKNOWN_EFFECT, reason, held_by)
    reason = (
        f"this may be a reworded retry of {held_by[0].id}, an earlier {call.tool} call of this run that "
        "succeeded unseen; repeat that call to get its receipt, or accept it with run.acknowledge(). If code makes "
        "these calls, and no model, give each a step= or give the tool a key"
    )
    return Refuse(RefusalCode.UNSEEN_SUCCESS, reason, held_by)


def _might_repeat(call: Call, history: History) -> list[IntentRow]:
    """Returns the effects that the call might repeat in other words."""
    effects = [each for each in history.unconfirmed_effects if _may_stand(each) and not each.holds_only_equal]
    same = history.same_request
    if same is None:
        return effects
    if same.outcome in PENDING:
        if call.plan_only:
            return []
        # While a plan waited, its caller may have made the call in other words. A plan that needs approval is held
        # only by an unknown effect, since the rest of its task may rightly have gone on without it.
        later = [each for each in effects if each.id in history.sent_later]
        return [each for each in later if each.outcome in UNSETTLED] if same.approval else later
    # The call was made before and had no effect, so of the successes only a later one can be its rewording.
    return [each for each in effects if each.outcome in UNSETTLED or each.id in history.sent_later]


def _past_a_limit(snapshot: Snapshot, call: Call, history: History) -> Refuse | None:
    if blocking := [each for each in history.overruns if each.meter.budget.then != "approval"]:
        return Refuse(RefusalCode.BUDGET, "; also, ".join(map(str, blocking)), overruns=blocking)
    most = snapshot.policy.repeats
    if most is not None and call.ordinal >= most:
        reason = (
            f"this turn has already made {plural(most, 'equal call')} of {call.tool}, the most that the policy's "
            "`repeats` allows; it frees in the next turn"
        )
        return Refuse(RefusalCode.REPEATS, reason)
    return None


# 6. The call is admitted, or waits for approval. A budget that is still overrun asks for approval, or is observed.


def _decide_pending(
    snapshot: Snapshot, call: Call, history: History, rules: ToolRules, pending: IntentRow, observed: str | None
) -> Verdict:
    """Decides a call whose intent is already recorded, as a plan or as a request for approval."""
    is_enforced = snapshot.policy.mode == "enforce"
    unapproved = pending.approval is None and is_enforced and rules.needs_approval(call.args)
    if pending.digest != call.digest or unapproved:
        return Refuse(RefusalCode.ARGUMENTS_CHANGED, f"the arguments differ from those recorded for {pending.id}")
    if pending.outcome == Outcome.AWAITING_APPROVAL or call.plan_only:
        return Repeat(pending)
    overruns = () if pending.approver else history.overruns
    if overruns and is_enforced:
        return Admit(Outcome.AWAITING_APPROVAL, rules, resumes=pending, overruns=overruns)
    observed = observed or (str(overruns[0]) if overruns else None)
    return Admit(Outcome.SENDING, rules, pending, _unsent_attempt(call, history), pending.approver, observed, overruns)


def _admit_new(snapshot: Snapshot, call: Call, history: History, rules: ToolRules, observed: str | None) -> Admit:
    outcome = Outcome.AUTHORIZED if call.plan_only else Outcome.SENDING
    same, overruns, approver = history.same_request, history.overruns, None
    if overruns or rules.needs_approval(call.args):
        if same and (same.outcome == Outcome.NOT_SENT or (same.outcome == Outcome.FAILED and not same.is_write)):
            approver = _standing_approval(snapshot, call, same)
        if approver:
            overruns = ()
        elif snapshot.policy.mode == "enforce":
            outcome = Outcome.AWAITING_APPROVAL
        else:
            observed = observed or (str(overruns[0]) if overruns else "it needs approval")
    return Admit(outcome, rules, None, _unsent_attempt(call, history), approver, observed, overruns)


def _standing_approval(snapshot: Snapshot, call: Call, intent: IntentRow) -> str | None:
    """Returns who approved these exact arguments under this release and policy, if anyone did."""
    bound = intent.approval == "approved" and (intent.release, intent.digest) == (call.release, call.digest)
    return intent.approver if bound and not snapshot.superseded(intent.planned_at) else None


def _unsent_attempt(call: Call, history: History) -> IntentRow | None:
    """Returns the attempt whose idempotency key the call keeps. A provider caches a failure under the key it saw."""
    # Runs share a business key, so only its latest attempt shows whether an idempotency key is still unused.
    intent = history.same_request if call.key is None else history.fingerprint_owner
    if intent and intent.outcome == Outcome.NOT_SENT and intent.digest == call.digest and not intent.conflict:
        return intent
    return None


# After a call was admitted


def recheck(snapshot: Snapshot, intent: IntentRow, run: RunRow | None) -> Refuse | None:
    """Returns the refusal of a further request by a write that is still running, if anything now forbids one."""
    if refusal := _halted(snapshot):
        return refusal
    if superseded := snapshot.superseded(intent.planned_at):
        return Refuse(RefusalCode.SUPERSEDED, superseded)
    return _drift(snapshot.live[intent.release], run) if snapshot.policy.mode == "enforce" else None
