"""The boundaries at which releases change hands. They use the drill's own agent."""

from collections.abc import Callable, Iterator
from itertools import groupby

from backstay.control.promotion import prepare_and_promote, promote
from backstay.control.state import restore_state
from backstay.control.state_compat.bridges import add_bridge
from backstay.control.status import status
from backstay.core.errors import Refused
from backstay.core.release import Contract, Format
from backstay.core.snapshot import CanaryScope
from backstay.drill import sample
from backstay.drill.findings import Observation, Observed
from backstay.drill.rig import REASON, Harness

_UNGATED = ("eval", "pinned", "probe")
_FIRST_FORMAT = Format(1, (1,), {"type": "object", "required": ["done"]})
_SECOND_FORMAT = Format(2, (1, 2), {"type": "object"})


def _refusal(action: Callable[[], object]) -> str:
    """Empty if it was not refused."""
    try:
        action()
    except Refused as refusal:
        return refusal.message
    return ""


def unloadable_tool(harness: Harness) -> Iterator[Observed]:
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
