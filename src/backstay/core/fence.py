"""The fence: whether a call may be sent. One pure function of a snapshot, the call and what the store holds."""

from collections.abc import Collection, Sequence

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
    same: IntentRow | None = None
    """The latest intent with the call's request key."""
    holder: IntentRow | None = None
    """The intent that holds the call's fingerprint."""
    unconfirmed_effects: Sequence[IntentRow] = ()
    now: float = 0.0
    sent_after_same: Collection[str] = ()
    """Those of the unconfirmed effects that were asked for or cleared after `same` was first made."""
    overruns: Sequence[Overrun] = ()
    """The budgets that have no room for the call."""


NO_HISTORY = History()
"""What the hot path assumes. Its compare-and-swap fails if the assumption is wrong."""


class Admit(Record, frozen=True):
    outcome: Outcome
    """`SENDING`, `AUTHORIZED` or `AWAITING_APPROVAL`."""
    rules: ToolRules
    resumes: IntentRow | None = None
    """The intent to move on. Without one, a new intent is recorded."""
    follows: IntentRow | None = None
    """An attempt that was not sent, whose idempotency key this one keeps."""
    approver: str | None = None
    observed: str | None = None
    """Why it would have been refused, were the policy enforcing."""
    overruns: Sequence[Overrun] = ()
    """The budgets for which it awaits approval, or that observe mode lets it pass."""


class Refuse(Record, frozen=True):
    """The call is not sent."""

    code: RefusalCode
    reason: str
    held_by: Sequence[IntentRow] = ()
    overruns: Sequence[Overrun] = ()

    @property
    def outcome(self) -> Outcome:
        """`STALE` if the call must be planned again, and otherwise `BLOCKED`."""
        return Outcome.STALE if self.code == RefusalCode.SUPERSEDED else Outcome.BLOCKED


class Repeat(Record, frozen=True):
    """The call is this intent, and its answer is the intent's."""

    intent: IntentRow


class Await(Record, frozen=True):
    """The call is behind this unsettled intent."""

    intent: IntentRow


Verdict = Admit | Refuse | Repeat | Await


def decide(snapshot: Snapshot, call: Call, history: History) -> Verdict:
    if history.run and history.run.holder != call.holder:
        return Refuse(RefusalCode.DISPLACED, f"run {call.run} was left, or a later holder has taken it over")
    # What has happened outranks staleness: an effect is no less applied, or unknown, after a rollback.
    earlier = _same_effect(call, history)
    if earlier is None:
        return _decide_new(snapshot, call, history)
    if earlier.compensated_by:
        reason = f"effect {earlier.id} was compensated, so this run may not repeat it; a new run may"
        return Refuse(RefusalCode.COMPENSATED, reason, [earlier])
    if earlier.outcome not in UNSETTLED or call.plan_only:
        return Repeat(earlier)
    return _behind(call, earlier) or _resend(snapshot, call, history, earlier) or _held(call, earlier)


def _same_effect(call: Call, history: History) -> IntentRow | None:
    """The intent that this call repeats, if that one was sent or was rejected."""
    same, holder = history.same, history.holder
    if same and (_may_stand(same) or same.approval == "rejected"):
        return same
    if holder and holder.keyed and _may_stand(holder):
        if holder.compensated_by:
            return holder if holder.run == call.run else None
        return holder if holder.digest == call.digest else None
    return None


def _may_stand(intent: IntentRow) -> bool:
    return intent.outcome == Outcome.SUCCEEDED or intent.outcome in UNSETTLED


def _decide_new(snapshot: Snapshot, call: Call, history: History) -> Verdict:
    checked = _check(snapshot, call, history)
    if isinstance(checked, Refuse):
        return checked
    rules, objection = checked
    same, holder = history.same, history.holder

    if holder and _may_stand(holder) and not holder.compensated_by and not call.plan_only:
        return _behind(call, holder) or _held(call, holder)
    if call.stutter and not objection:
        objection = Refuse(RefusalCode.STUTTER, "an equal call was made at the same time, and only that one counts")
    held_by = _might_repeat(call, history) if history.unconfirmed_effects else []
    if held_by and not objection:
        objection = _reworded_retry(call, held_by)
    objection = objection or _past_a_limit(snapshot, call, history.overruns)
    enforcing = snapshot.policy.mode == "enforce"
    if objection and enforcing:
        return objection

    observed = objection.reason if objection else None
    # Any budget that is still in the way asks for approval, or is only observed.
    over = history.overruns
    outcome = Outcome.AUTHORIZED if call.plan_only else Outcome.SENDING
    # A business key is shared between runs, so only its latest attempt shows whether an idempotency key is unspent.
    follows = _unsent(call, same if call.key is None else holder)
    if same and same.outcome in PENDING:
        unapproved = same.approval is None and enforcing and rules.needs_approval(call.args)
        if same.digest != call.digest or unapproved:
            return Refuse(RefusalCode.ARGUMENTS_CHANGED, f"the arguments differ from those recorded for {same.id}")
        if same.outcome == Outcome.AWAITING_APPROVAL or call.plan_only:
            return Repeat(same)
        if over and enforcing and not same.approver:
            return Admit(Outcome.AWAITING_APPROVAL, rules, resumes=same, overruns=over)
        observed = observed or (str(over[0]) if over and not same.approver else None)
        return Admit(outcome, rules, same, follows, same.approver, observed, () if same.approver else over)

    approver = None
    if over or rules.needs_approval(call.args):
        if same and (same.outcome == Outcome.NOT_SENT or (same.outcome == Outcome.FAILED and not same.is_write)):
            approver = _standing_approval(snapshot, call, same)
        if approver is None and enforcing:
            outcome = Outcome.AWAITING_APPROVAL
        elif approver is None:
            observed = observed or (str(over[0]) if over else "it needs approval")
    return Admit(outcome, rules, None, follows, approver, observed, () if approver else over)


def _past_a_limit(snapshot: Snapshot, call: Call, overruns: Sequence[Overrun]) -> Refuse | None:
    """Returns the refusal of a call that repeats too often, or that a budget blocks."""
    if overruns and (blocking := [each for each in overruns if each.meter.budget.then != "approval"]):
        return Refuse(RefusalCode.BUDGET, "; also, ".join(map(str, blocking)), overruns=blocking)
    most = snapshot.policy.repeats
    if most is not None and call.ordinal >= most:
        reason = (
            f"this turn has already made {plural(most, 'equal call')} of {call.tool}, the most that the policy's "
            "`repeats` allows; it frees in the next turn"
        )
        return Refuse(RefusalCode.REPEATS, reason)
    return None


def _check(snapshot: Snapshot, call: Call, history: History) -> Refuse | tuple[ToolRules, Refuse | None]:
    """A refusal that always holds, or else the tool's rules and an objection that observe mode only notes."""
    run = history.run
    stale = _staleness(snapshot, call, history)
    if run and run.status in (RunStatus.CANCELLED, RunStatus.PARKED):
        code = RefusalCode.RUN_REFUSED if call.release in snapshot.live else RefusalCode.SUPERSEDED
        return Refuse(code, f"run {call.run} was {run.status.lower()}")
    if stale:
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
    sends_write = rules.tool.effect == "write" and not call.plan_only
    if sends_write and snapshot.halted is not None:
        return _halted(snapshot)
    if found := rules.objection(call.args):
        code, reason = found
        if call.redacted is not None:
            code, reason = rules.objection(call.redacted) or (
                code,
                "an argument that holds a credential is not allowed",
            )
        return rules, Refuse(code, reason)
    return rules, _drift(release, run) if sends_write else None


def recheck(snapshot: Snapshot, intent: IntentRow, run: RunRow | None) -> Refuse | None:
    """Returns what forbids a write that was cleared to send a further request now, if anything does."""
    if snapshot.halted is not None:
        return _halted(snapshot)
    if superseded := snapshot.superseded(intent.stamp):
        return Refuse(RefusalCode.SUPERSEDED, superseded)
    return _drift(snapshot.live[intent.release], run) if snapshot.policy.mode == "enforce" else None


def _halted(snapshot: Snapshot) -> Refuse:
    return Refuse(RefusalCode.HALTED, f"the agent is halted ({snapshot.halted}); `backstay resume` lifts it")


def _drift(release: LiveRelease, run: RunRow | None) -> Refuse | None:
    if release.drift:
        return Refuse(RefusalCode.DRIFT, f"{release.id} has drifted: {'; '.join(release.drift)}")
    if run and run.blocked:
        code = RefusalCode.RESTORED if run.blocked_by == "restore" else RefusalCode.DRIFT
        return Refuse(code, f"run {run.id} is held: {run.blocked}")
    return None


def _staleness(snapshot: Snapshot, call: Call, history: History) -> str | None:
    if call.release not in snapshot.live:
        return f"{call.release} was superseded"
    if call.planned:
        if call.planned.release != call.release:
            return f"it was planned under {call.planned.release}, and the run is under {call.release}"
        if superseded := snapshot.superseded(call.planned):
            return superseded
    if history.run and history.run.status == RunStatus.REPLAN_REQUIRED:
        return "a release or policy that this run planned under was superseded"
    if call.intent and (history.same is None or history.same.id != call.intent):
        return f"a later call has taken the place of {call.intent}"
    if call.intent and history.same and history.same.outcome == Outcome.STALE:
        return f"{call.intent} went stale"
    return None


def _behind(call: Call, other: IntentRow) -> Await | None:
    if other.outcome == Outcome.SENDING or (other.outcome == Outcome.UNKNOWN and other.id not in call.asked):
        return Await(other)
    return None


def _held(call: Call, other: IntentRow) -> Repeat | Refuse:
    if other.digest != call.digest:
        code = RefusalCode.KEY_TAKEN
        reason = (
            f"its business key belongs to effect {other.id} ({other.outcome}), which has other arguments; "
            f"`backstay why {other.id}` shows them"
        )
    elif other.run == call.run:
        return Repeat(other)
    else:
        code = RefusalCode.EQUAL_UNSETTLED
        reason = f"the equal effect {other.id} of run {other.run} is UNKNOWN; {how_to_settle(other.id)}"
    return Refuse(code, reason, [other])


def _resend(snapshot: Snapshot, call: Call, history: History, unknown: IntentRow) -> Admit | None:
    """Only an idempotent tool is resent: by its own run and release, while the provider knows its key."""
    if (unknown.run, unknown.release, unknown.digest) != (call.run, call.release, call.digest):
        return None
    checked = _check(snapshot, call, history)
    if isinstance(checked, Refuse):
        return None
    rules, objection = checked
    lifetime = rules.tool.key_lifetime or USUAL_KEY_LIFETIME
    if objection or not rules.tool.idempotent:
        return None
    # A provider repeats its refusal of a key, and each resend would start the wait for `Absent` again.
    if unknown.resend_refused and rules.tool.reconcile and history.now < unknown.deadline + 2 * rules.timeout:
        return None
    # It may take one timeout to leave, and another to land.
    if history.now + 2 * rules.timeout > unknown.first_sent_at + lifetime:
        return None
    if rules.needs_approval(call.args) and not _standing_approval(snapshot, call, unknown):
        return None
    return Admit(Outcome.SENDING, rules, resumes=unknown, approver=unknown.approver)


def _standing_approval(snapshot: Snapshot, call: Call, intent: IntentRow) -> str | None:
    """Who approved these exact arguments under this release and policy."""
    bound = intent.approval == "approved" and (intent.release, intent.digest) == (call.release, call.digest)
    return intent.approver if bound and not snapshot.superseded(intent.stamp) else None


def _unsent(call: Call, intent: IntentRow | None) -> IntentRow | None:
    # A provider caches a failure under its key, so only an attempt that never got there passes its key on.
    if intent and intent.outcome == Outcome.NOT_SENT and intent.digest == call.digest and not intent.conflict:
        return intent
    return None


def _might_repeat(call: Call, history: History) -> list[IntentRow]:
    """Returns the effects that the call might repeat in other words."""
    effects = [each for each in history.unconfirmed_effects if _may_stand(each) and not each.holds_only_equal]
    if history.same is None:
        return effects
    if history.same.outcome in PENDING:
        if call.plan_only:
            return []
        # A plan that was held up may have been reworded since. One that is put to an approver waits only
        # for an unknown effect, since the rest of its task may rightly have gone on without it.
        later = [each for each in effects if each.id in history.sent_after_same]
        return [each for each in later if each.outcome in UNSETTLED] if history.same.approval else later
    # The call was made before, and came to nothing. Only a success that followed it can be its rewording.
    return [each for each in effects if each.outcome in UNSETTLED or each.id in history.sent_after_same]


def _reworded_retry(call: Call, held_by: list[IntentRow]) -> Refuse:
    if first := next((effect for effect in held_by if effect.outcome in UNSETTLED), None):
        reason = (
            f"this may be a reworded retry of {first.id}, an earlier {call.tool} call of this run that may have "
            f"been applied; {how_to_settle(first.id)}"
        )
        return Refuse(RefusalCode.UNKNOWN_EFFECT, reason, held_by)
    reason = (
        f"this may be a reworded retry of {held_by[0].id}, an earlier {call.tool} call of this run that "
        "succeeded unseen; repeat that call to get its receipt, or accept it with run.acknowledge(). If code makes "
        "these calls, and no model, give each a step= or give the tool a key"
    )
    return Refuse(RefusalCode.UNSEEN_SUCCESS, reason, held_by)


def how_to_settle(intent_id: str) -> str:
    return f"settle it with `backstay reconcile` or `backstay resolve {intent_id} --as OUTCOME --reason TEXT`"
