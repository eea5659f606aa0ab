"""The eight boundaries, and `drill`, which runs them side by side and judges each."""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from backstay.control.effects import why
from backstay.control.policy import set_policy
from backstay.control.promotion import prepare_and_promote, promote
from backstay.control.state import restore_state
from backstay.control.state_compat.bridges import add_bridge
from backstay.control.status import status
from backstay.core.calls import Outcome
from backstay.core.errors import BackstayError, Refused
from backstay.core.policy import Policy
from backstay.core.release import Contract, Format
from backstay.core.snapshot import CanaryScope
from backstay.drill import sample
from backstay.drill.harness import (
    REASON,
    BoundaryResult,
    Harness,
    NotExercised,
    Observation,
    Observed,
    UserTool,
    sample_harness,
    user_harness,
    user_tools,
)
from backstay.drill.sample import SampleProvider
from backstay.drill.worker import set_writable
from backstay.evidence.contained.fake_api import Answer
from backstay.evidence.contained.worker import ContainedProcess

_SHORT_LEASE = {"BACKSTAY_LEASE": "1"}
_SHORT_TIMEOUT = 3.0
_ADD_AN_ANSWER = "The fake keeps no state: give the probe an answer to the reconciler's request that shows the effect"
_REQUESTS = "requests that the provider got"
_UNGATED = ("eval", "pinned", "probe")
_FIRST_FORMAT = Format(1, (1,), {"type": "object", "required": ["done"]})
_SECOND_FORMAT = Format(2, (1, 2), {"type": "object"})
_AT_ONCE = 4


def _plan(harness: Harness, run: str) -> str:
    harness.worker("enter", run)
    return str(harness.worker("plan", run, harness.drilled.tool, harness.drilled.args))


def late_dispatch(harness: Harness) -> Iterator[Observed]:
    """A3: a plan that was made under an earlier release is sent only if that release drains and policy allows."""
    harness.ship()
    _plan(harness, "late")
    harness.ship()
    yield Observation("planned under r1, dispatched under r2", "STALE", harness.worker("dispatch", "late")["outcome"])
    yield Observation("its run", "REPLAN_REQUIRED", harness.run_status("late"))

    draining = replace(harness.drilled.bundle.spec.contract, in_flight="drain")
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
    yield Observation(_REQUESTS, harness.drilled.repeats, harness.requests())


def death_before_the_request(harness: Harness) -> Iterator[Observed]:
    """A4: a worker that dies before its request leaves causes no effect, and a retry causes one."""
    spec, name = harness.drilled.bundle.spec, harness.drilled.tool
    # An absent effect is given up on one timeout after its worker's lease has ended.
    harness.ship(tools=spec.tools | {name: replace(spec.tools[name], timeout=_SHORT_TIMEOUT)})
    planned = _plan(harness, "killed")
    yield Observation("the worker is killed before dispatch", True, harness.dies_in("die"))
    harness.worker("start", _SHORT_LEASE)
    harness.worker("enter", "killed")
    what, expected = ("its approved plan", "AUTHORIZED") if spec.tools[name].approval else ("its plan", "NOT_SENT")
    yield Observation(what, expected, harness.backend.call(why, planned).outcome)

    died = harness.dies_in("call", "killed", name, harness.drilled.args, "killed once cleared")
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
    yield Observation(f"{_REQUESTS} in the end", harness.drilled.repeats, harness.requests())


def _finds_nothing(harness: Harness, answer: Answer) -> bool:
    """Says whether the reconciler reports `absent` when given this answer with its lists emptied."""
    harness.script(replace(answer, json=_emptied(answer.json), times=None))
    return harness.reconcile(record=False).answer == "absent"


def _emptied(value: object) -> object:
    if isinstance(value, dict):
        return {key: _emptied(part) for key, part in value.items()}
    return [] if isinstance(value, list) else value


def lost_answer(harness: Harness) -> Iterator[Observed]:
    """A5: an effect whose answer is lost stays unknown through a rollback, and is not sent again."""
    spec, name = harness.drilled.bundle.spec, harness.drilled.tool
    harness.ship()
    # An idempotent tool would be resent at once, and leave nothing unknown.
    harness.ship(limits=replace(spec.limits, retries=0))
    harness.script(Answer(harness.drilled.request, drop=True))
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
    if finding.answer != "found" and not isinstance(harness.provider, SampleProvider):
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
    """A8: nothing is sent while the ledger can't be written, and a receipt waits until it can."""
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
    yield Observation(_REQUESTS, harness.drilled.repeats, harness.requests())


def _no_reconciler(tool: str) -> NotExercised:
    return NotExercised("reconciling", f"{tool} has no reconciler, so only `backstay resolve` can settle it")


def _refusal(action: Callable[[], object]) -> str:
    """Runs the action, and returns the message of its refusal, or an empty text."""
    try:
        action()
    except Refused as refusal:
        return refusal.message
    return ""


def unloadable_tool(harness: Harness) -> Iterator[Observed]:
    """A1: a release is not promoted while a live worker can't load its tool."""
    harness.ship()
    candidate = harness.create(sample.bundle_in(harness.folder, scale="gpu:scale"))
    canary = prepare_and_promote(
        harness.backend, candidate, scope=CanaryScope(workers=["edge"]), waive=_UNGATED, reason=REASON
    )
    yield Observation("r2 validates, and becomes", "canary", canary.stage)
    harness.worker("start", {"BACKSTAY_WORKER": "edge", sample.MISSING_DRIVER: "1"})
    refusal = _refusal(lambda: harness.backend.call(promote, candidate, _UNGATED, REASON))
    yield Observation("its promotion is refused", True, bool(refusal))
    yield Observation("the refusal names the tool", True, "edge can't load tools.scale" in refusal)
    yield Observation("the active release", "r1", harness.backend.call(status).active)


def racing_renewal(harness: Harness) -> Iterator[Observed]:
    """A2: a worker that renews its lease during a promotion never goes back to the old release."""
    harness.ship()
    candidate = harness.variant()
    harness.worker("start_renewing")
    harness.activate(candidate)
    yield Observation("new work starts on", "r2", harness.worker("enter", "new")["release"])
    held = [str(release) for release, _ in groupby(harness.worker("stop_renewing"))]
    yield Observation("the releases that the worker held, in order", "r1, r2", ", ".join(held))
    named = ", ".join(str(worker.release) for worker in harness.backend.call(status).workers)
    yield Observation("`status` says that it holds", held[-1], named)


def queued_work(harness: Harness) -> Iterator[Observed]:
    """A6: a rollback replans the queued work that its target can read, and else must cancel or drain it."""
    harness.ship(contract=Contract(queue=_FIRST_FORMAT))
    harness.ship(contract=Contract(queue=_FIRST_FORMAT))
    harness.submit("readable", {"done": 1})
    harness.roll_back()
    yield Observation("work that r1 can read", "REPLAN_REQUIRED", harness.run_status("readable"))
    entered = harness.worker("enter", "readable")
    harness.worker("leave", "readable")
    yield Observation("it runs under", "r1", entered["release"])
    yield Observation("with its payload", True, entered["payload"] == {"done": 1})

    newer = harness.ship(contract=Contract(queue=_SECOND_FORMAT))
    harness.submit("unwanted", {"finished": []})
    yield Observation("replanning work that r1 can't read is refused", True, "unwanted" in _refusal(harness.roll_back))
    harness.roll_back("cancel")
    yield Observation("with --in-flight cancel", "CANCELLED", harness.run_status("unwanted"))

    harness.activate(newer)
    harness.submit("wanted", {"finished": []})
    harness.roll_back("drain")
    yield Observation("with --in-flight drain, it runs under", newer, harness.worker("enter", "wanted")["release"])
    yield Observation("while new work runs under", "r1", harness.worker("enter", "new")["release"])


def newer_state(harness: Harness) -> Iterator[Observed]:
    """A7: a rollback onto state that its target can't read needs a drain, parking, a snapshot or a bridge."""
    harness.ship(contract=Contract(state=_FIRST_FORMAT))
    _save(harness, {"done": 1})
    harness.ship(contract=Contract(state=_SECOND_FORMAT))
    _save(harness, {"finished": ["a", "b"]})
    refusal = _refusal(harness.roll_back)
    yield Observation("the rollback is refused", True, bool(refusal))
    yield Observation(
        "it names the run and its state's version", True, "run night" in refusal and "version 2" in refusal
    )
    yield Observation("allowed with a drain", True, harness.roll_back("drain", dry_run=True).allowed)
    yield Observation("allowed with --park", True, harness.roll_back(park=True, dry_run=True).allowed)

    restored = harness.backend.call(restore_state, REASON)
    yield Observation("allowed with a restored snapshot", True, harness.roll_back(dry_run=True).allowed)
    harness.backend.call(restore_state, REASON, restored.kept_as)

    add_bridge(harness.backend, harness.folder / "backstay.yaml", "bridge:down", "r2", "r1")
    yield Observation("applied with a tested bridge", True, harness.roll_back().applied)
    yield Observation("r1 reads the converted state", True, harness.worker("enter", "night")["state"] == {"done": 2})


def _save(harness: Harness, state: object) -> None:
    harness.worker("enter", "night")
    harness.worker("save", "night", state)
    harness.worker("leave", "night", True)


class Boundary(NamedTuple):
    """One fault to cause. `fits_any_tool` says whether the user's own tools can be drilled on it."""

    name: str
    title: str
    play: Callable[[Harness], Iterator[Observed]]
    fits_any_tool: bool = False


BOUNDARIES = (
    Boundary("A1", "A candidate validates, but its canary can't load a tool", unloadable_tool),
    Boundary("A2", "A promotion races a worker's lease renewal", racing_renewal),
    Boundary("A3", "A call is planned under one release and dispatched under the next", late_dispatch, True),
    Boundary("A4", "The worker dies after the intent is saved", death_before_the_request, True),
    Boundary("A5", "The provider applies the change, and its answer is lost", lost_answer, True),
    Boundary("A6", "A rollback starts while newer work is queued", queued_work),
    Boundary("A7", "The old release would read state that the new one wrote", newer_state),
    Boundary("A8", "Releases can be read, but the ledger can't be written", unwritable_ledger, True),
)


def drill(
    postgres: str | None = None, manifest: Path | None = None, only: tuple[str, ...] = ()
) -> Generator[BoundaryResult, None, None]:
    """Yields the result of each boundary. Closing the iterator stops the workers and removes the scratch stores."""
    stopping = threading.Event()
    chosen = [boundary for boundary in BOUNDARIES if not only or boundary.name in only]
    jobs = [partial(_play, boundary, None, partial(sample_harness, postgres, stopping)) for boundary in chosen]
    with ExitStack() as stack:
        tools = stack.enter_context(user_tools(manifest)) if manifest else {}
        jobs += _user_jobs(tools, [boundary for boundary in chosen if boundary.fits_any_tool], stopping)
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            for future in [pool.submit(job) for job in jobs]:
                yield future.result()
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)


def _user_jobs(
    tools: dict[str, UserTool | NotExercised], boundaries: list[Boundary], stopping: threading.Event
) -> Iterator[partial[BoundaryResult]]:
    for name, tool in tools.items():
        if isinstance(tool, UserTool):
            yield from (
                partial(_play, boundary, name, partial(user_harness, tool, stopping)) for boundary in boundaries
            )
        elif boundaries:
            names = ", ".join(boundary.name for boundary in boundaries)
            yield partial(BoundaryResult, names, "Its boundaries", name, "not exercised", [], [tool])


def _play(
    boundary: Boundary, tool: str | None, set_up: Callable[[], AbstractContextManager[Harness]]
) -> BoundaryResult:
    findings: list[Observed] = []
    with set_up() as harness:
        try:
            # One at a time, so that an error keeps what was found before it.
            for finding in boundary.play(harness):
                findings.append(finding)
        except BackstayError as error:
            findings.append(Observation("the boundary is played", "to its end", error.message))
        if isinstance(harness.process, ContainedProcess) and (stopped := harness.process.stopped()):
            findings.append(Observation("containment stopped", "nothing", "; ".join(stopped)))
    observations = [finding for finding in findings if isinstance(finding, Observation)]
    skipped = [finding for finding in findings if isinstance(finding, NotExercised)]
    holds = all(observation.holds for observation in observations)
    return BoundaryResult(boundary.name, boundary.title, tool, "passed" if holds else "failed", observations, skipped)
