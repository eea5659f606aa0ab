"""The boundaries at which an effect could be lost, repeated or sent too late. They work with any write tool."""

from collections.abc import Iterator

from msgspec.structs import replace

from backstay.control.effects import why
from backstay.control.policy import set_policy
from backstay.core.calls import Outcome
from backstay.core.policy import Policy
from backstay.drill.findings import NotExercised, Observation, Observed
from backstay.drill.ledger import set_writable
from backstay.drill.rig import Harness
from backstay.drill.sample import Provider
from backstay.evidence.contained.fake_api import Answer

_SHORT_LEASE = {"BACKSTAY_LEASE": "1"}
_SHORT_TIMEOUT = 3.0
_ADD_AN_ANSWER = "The fake keeps no state: give the probe an answer to the reconciler's request that shows the effect"
_REQUESTS = "requests that the provider got"


def _plan(harness: Harness, run: str) -> str:
    harness.worker("enter", run)
    return str(harness.worker("plan", run, harness.subject.tool, harness.subject.args))


def late_dispatch(harness: Harness) -> Iterator[Observed]:
    harness.ship()
    _plan(harness, "late")
    harness.ship()
    yield Observation("planned under r1, dispatched under r2", "STALE", harness.worker("dispatch", "late")["outcome"])
    yield Observation("its run", "REPLAN_REQUIRED", harness.run_status("late"))

    draining = replace(harness.subject.bundle.spec.contract, in_flight="drain")
    _plan(harness, "forbidden")
    harness.ship(contract=draining)
    harness.backend.call(set_policy, Policy(tools=[]))
    outcome = harness.worker("dispatch", "forbidden")["outcome"]
    yield Observation("its release drains, but the policy now forbids it", "STALE", outcome)
    yield Observation(_REQUESTS, 0, harness.requests())

    harness.backend.call(set_policy, Policy())
    _plan(harness, "drained")
    harness.ship(contract=draining)
    yield Observation(
        "its release drains, and the policy allows it", "SUCCEEDED", harness.worker("dispatch", "drained")["outcome"]
    )
    yield Observation("the release that sent it", "r3", harness.effect().release)
    yield Observation(_REQUESTS, harness.subject.repeats, harness.requests())


def death_before_the_request(harness: Harness) -> Iterator[Observed]:
    spec, name = harness.subject.bundle.spec, harness.subject.tool
    # An absent effect is given up on one timeout after its worker's lease has ended.
    harness.ship(tools=spec.tools | {name: replace(spec.tools[name], timeout=_SHORT_TIMEOUT)})
    planned = _plan(harness, "killed")
    yield Observation("the worker is killed before dispatch", True, harness.dies_in("die"))
    harness.worker("start", _SHORT_LEASE)
    harness.worker("enter", "killed")
    what, expected = ("its approved plan", "AUTHORIZED") if spec.tools[name].approval else ("its plan", "NOT_SENT")
    yield Observation(what, expected, harness.backend.call(why, planned).outcome)

    died = harness.dies_in("call", "killed", name, harness.subject.args, "killed once cleared")
    yield Observation("the next is killed after dispatch", True, died)
    yield Observation("its effect", "UNKNOWN", harness.wait_for(Outcome.UNKNOWN, lambda: harness.effect().outcome))
    yield Observation(_REQUESTS, 0, harness.requests())
    if not spec.tools[name].reconcile:
        yield _no_reconciler(name)
        return
    yield from _reconciled_as_absent(harness)


def _reconciled_as_absent(harness: Harness) -> Iterator[Observed]:
    harness.script(Answer(status=404))
    if (finding := harness.reconcile(record=False)).answer != "cannot_tell":
        yield Observation("the reconciler, when every answer is 404", "absent", finding.answer)
        if finding.answer != "absent":
            return
    elif not any(_finds_nothing(harness, answer) for answer in [*harness.answers[1:], Answer(json=[])]):
        yield NotExercised("reconciling to NOT_SENT", f"{finding.detail}. {_ADD_AN_ANSWER}")
        return

    def reconciled() -> Outcome:
        if harness.effect().outcome == Outcome.UNKNOWN:
            harness.reconcile()
        return harness.effect().outcome

    yield Observation("once it can no longer land", "NOT_SENT", harness.wait_for(Outcome.NOT_SENT, reconciled))
    harness.script(None)
    harness.worker("enter", "killed")
    yield Observation("the run is retried", "SUCCEEDED", harness.call("killed").outcome)
    yield Observation(f"{_REQUESTS} in the end", harness.subject.repeats, harness.requests())


def _finds_nothing(harness: Harness, answer: Answer) -> bool:
    """A provider that lists what it has would give this answer with its lists empty."""
    harness.script(replace(answer, json=_emptied(answer.json), times=None))
    return harness.reconcile(record=False).answer == "absent"


def _emptied(value: object) -> object:
    if isinstance(value, dict):
        return {key: _emptied(part) for key, part in value.items()}
    return [] if isinstance(value, list) else value


def lost_answer(harness: Harness) -> Iterator[Observed]:
    spec, name = harness.subject.bundle.spec, harness.subject.tool
    harness.ship()
    # An idempotent tool would be resent at once, and leave nothing unknown.
    harness.ship(limits=replace(spec.limits, retries=0))
    harness.script(Answer(harness.subject.request, drop=True))
    harness.worker("enter", "lost")
    yield Observation("the caller hears", "UNKNOWN", harness.call("lost").outcome)
    harness.worker("leave", "lost")
    harness.script(None)
    yield Observation("requests (a client that retries by itself makes more)", 1, harness.requests())
    harness.roll_back()
    outcome = harness.effect().outcome
    yield Observation("after a rollback it is", "UNKNOWN", outcome)
    if outcome != Outcome.UNKNOWN:
        return
    if not spec.tools[name].reconcile:
        yield _no_reconciler(name)
        return
    sent, finding = harness.requests(), harness.reconcile()
    if finding.answer != "found" and not isinstance(harness.provider, Provider):
        said = finding.detail or "the reconciler found nothing"
        yield NotExercised("reconciling to SUCCEEDED", f"{said}. {_ADD_AN_ANSWER}")
        return
    effect = harness.effect()
    yield Observation("reconciled", "SUCCEEDED", effect.outcome)
    harness.worker("enter", "lost")
    retried = harness.call("lost")
    yield Observation(
        "a retry replays the provider's receipt", True, retried.replayed and retried.receipt == finding.receipt
    )
    yield Observation("further requests", 0, harness.requests() - sent)


def unwritable_ledger(harness: Harness) -> Iterator[Observed]:
    harness.ship()
    harness.worker("enter", "unrecorded")
    set_writable(harness.store, False)
    yield Observation("a call", "BLOCKED", harness.call("unrecorded").outcome)
    yield Observation(_REQUESTS, 0, harness.requests())
    set_writable(harness.store, True)

    result = harness.call("unrecorded", "ledger lost once sent")
    yield Observation("the ledger is back, and fails again after the send", "SUCCEEDED", result.outcome)
    if result.outcome != Outcome.SUCCEEDED:
        return
    yield Observation("the ledger meanwhile", "SENDING", harness.effect().outcome)
    set_writable(harness.store, True)
    yield Observation(
        "the ledger later", "SUCCEEDED", harness.wait_for(Outcome.SUCCEEDED, lambda: harness.effect().outcome)
    )
    yield Observation(_REQUESTS, harness.subject.repeats, harness.requests())


def _no_reconciler(tool: str) -> NotExercised:
    return NotExercised("reconciling", f"{tool} has no reconciler, so only `backstay resolve` can settle it")
