"""The boundaries at which an effect could be lost, repeated or sent too late. They work with any write tool."""

from collections.abc import Iterator

from msgspec.structs import replace

from backstay.control.effects import why
from backstay.control.policy import set_policy
from backstay.core.calls import Outcome
from backstay.core.policy import Policy
from backstay.drill.findings import Finding, NotExercised, Observation
from backstay.drill.ledger import set_writable
from backstay.drill.rig import Rig
from backstay.drill.sample import Provider
from backstay.evidence.contained.fake_api import Answer

_SHORT_LEASE = {"BACKSTAY_LEASE": "1"}
_SHORT_TIMEOUT = 3.0
_ADD_AN_ANSWER = "The fake keeps no state: give the probe an answer to the reconciler's request that shows the effect"
_REQUESTS = "requests that the provider got"


def _plan(rig: Rig, run: str) -> str:
    rig.worker("enter", run)
    return str(rig.worker("plan", run, rig.subject.tool, rig.subject.args))


def late_dispatch(rig: Rig) -> Iterator[Finding]:
    rig.ship()
    _plan(rig, "late")
    rig.ship()
    yield Observation("planned under r1, dispatched under r2", "STALE", rig.worker("dispatch", "late")["outcome"])
    yield Observation("its run", "REPLAN_REQUIRED", rig.run_status("late"))

    draining = replace(rig.subject.bundle.spec.contract, in_flight="drain")
    _plan(rig, "forbidden")
    rig.ship(contract=draining)
    rig.backend.call(set_policy, Policy(tools=[]))
    outcome = rig.worker("dispatch", "forbidden")["outcome"]
    yield Observation("its release drains, but the policy now forbids it", "STALE", outcome)
    yield Observation(_REQUESTS, 0, rig.requests())

    rig.backend.call(set_policy, Policy())
    _plan(rig, "drained")
    rig.ship(contract=draining)
    yield Observation(
        "its release drains, and the policy allows it", "SUCCEEDED", rig.worker("dispatch", "drained")["outcome"]
    )
    yield Observation("the release that sent it", "r3", rig.effect().release)
    yield Observation(_REQUESTS, rig.subject.repeats, rig.requests())


def death_before_the_request(rig: Rig) -> Iterator[Finding]:
    spec, name = rig.subject.bundle.spec, rig.subject.tool
    # An absent effect is given up on one timeout after its worker's lease has ended.
    rig.ship(tools=spec.tools | {name: replace(spec.tools[name], timeout=_SHORT_TIMEOUT)})
    planned = _plan(rig, "killed")
    yield Observation("the worker is killed before dispatch", True, rig.dies_in("die"))
    rig.worker("start", _SHORT_LEASE)
    rig.worker("enter", "killed")
    what, expected = ("its approved plan", "AUTHORIZED") if spec.tools[name].approval else ("its plan", "NOT_SENT")
    yield Observation(what, expected, rig.backend.call(why, planned).outcome)

    died = rig.dies_in("call", "killed", name, rig.subject.args, "killed once cleared")
    yield Observation("the next is killed after dispatch", True, died)
    yield Observation("its effect", "UNKNOWN", rig.wait_for(Outcome.UNKNOWN, lambda: rig.effect().outcome))
    yield Observation(_REQUESTS, 0, rig.requests())
    if not spec.tools[name].reconcile:
        yield _no_reconciler(name)
        return
    yield from _reconciled_as_absent(rig)


def _reconciled_as_absent(rig: Rig) -> Iterator[Finding]:
    rig.script(Answer(status=404))
    if (finding := rig.reconcile(record=False)).answer != "cannot_tell":
        yield Observation("the reconciler, when every answer is 404", "absent", finding.answer)
        if finding.answer != "absent":
            return
    elif not any(_finds_nothing(rig, answer) for answer in [*rig.answers[1:], Answer(json=[])]):
        yield NotExercised("reconciling to NOT_SENT", f"{finding.detail}. {_ADD_AN_ANSWER}")
        return

    def reconciled() -> Outcome:
        if rig.effect().outcome == Outcome.UNKNOWN:
            rig.reconcile()
        return rig.effect().outcome

    yield Observation("once it can no longer land", "NOT_SENT", rig.wait_for(Outcome.NOT_SENT, reconciled))
    rig.script(None)
    rig.worker("enter", "killed")
    yield Observation("the run is retried", "SUCCEEDED", rig.call("killed").outcome)
    yield Observation(f"{_REQUESTS} in the end", rig.subject.repeats, rig.requests())


def _finds_nothing(rig: Rig, answer: Answer) -> bool:
    """A provider that lists what it has would give this answer with its lists empty."""
    rig.script(replace(answer, json=_emptied(answer.json), times=None))
    return rig.reconcile(record=False).answer == "absent"


def _emptied(value: object) -> object:
    if isinstance(value, dict):
        return {key: _emptied(part) for key, part in value.items()}
    return [] if isinstance(value, list) else value


def lost_answer(rig: Rig) -> Iterator[Finding]:
    spec, name = rig.subject.bundle.spec, rig.subject.tool
    rig.ship()
    # An idempotent tool would be resent at once, and leave nothing unknown.
    rig.ship(limits=replace(spec.limits, retries=0))
    rig.script(Answer(rig.subject.request, drop=True))
    rig.worker("enter", "lost")
    yield Observation("the caller hears", "UNKNOWN", rig.call("lost").outcome)
    rig.worker("leave", "lost")
    rig.script(None)
    yield Observation("requests (a client that retries by itself makes more)", 1, rig.requests())
    rig.roll_back()
    outcome = rig.effect().outcome
    yield Observation("after a rollback it is", "UNKNOWN", outcome)
    if outcome != Outcome.UNKNOWN:
        return
    if not spec.tools[name].reconcile:
        yield _no_reconciler(name)
        return
    sent, finding = rig.requests(), rig.reconcile()
    if finding.answer != "found" and not isinstance(rig.provider, Provider):
        said = finding.detail or "the reconciler found nothing"
        yield NotExercised("reconciling to SUCCEEDED", f"{said}. {_ADD_AN_ANSWER}")
        return
    effect = rig.effect()
    yield Observation("reconciled", "SUCCEEDED", effect.outcome)
    rig.worker("enter", "lost")
    retried = rig.call("lost")
    yield Observation(
        "a retry replays the provider's receipt", True, retried.replayed and retried.receipt == finding.receipt
    )
    yield Observation("further requests", 0, rig.requests() - sent)


def unwritable_ledger(rig: Rig) -> Iterator[Finding]:
    rig.ship()
    rig.worker("enter", "unrecorded")
    set_writable(rig.store, False)
    yield Observation("a call", "BLOCKED", rig.call("unrecorded").outcome)
    yield Observation(_REQUESTS, 0, rig.requests())
    set_writable(rig.store, True)

    result = rig.call("unrecorded", "ledger lost once sent")
    yield Observation("the ledger is back, and fails again after the send", "SUCCEEDED", result.outcome)
    if result.outcome != Outcome.SUCCEEDED:
        return
    yield Observation("the ledger meanwhile", "SENDING", rig.effect().outcome)
    set_writable(rig.store, True)
    yield Observation("the ledger later", "SUCCEEDED", rig.wait_for(Outcome.SUCCEEDED, lambda: rig.effect().outcome))
    yield Observation(_REQUESTS, rig.subject.repeats, rig.requests())


def _no_reconciler(tool: str) -> NotExercised:
    return NotExercised("reconciling", f"{tool} has no reconciler, so only `backstay resolve` can settle it")
