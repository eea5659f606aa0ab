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
from backstay.drill.findings import Finding, Observation
from backstay.drill.rig import REASON, Rig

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


def unloadable_tool(rig: Rig) -> Iterator[Finding]:
    rig.ship()
    candidate = rig.create(sample.bundle_in(rig.folder, scale="gpu:scale"))
    canary = prepare_and_promote(
        rig.backend, candidate, scope=CanaryScope(workers=["edge"]), waive=_UNGATED, reason=REASON
    )
    yield Observation("r2 validates, and becomes", "canary", canary.stage)
    rig.worker("start", {"BACKSTAY_WORKER": "edge", sample.MISSING_DRIVER: "1"})
    refusal = _refusal(lambda: rig.backend.call(promote, candidate, _UNGATED, REASON))
    yield Observation("its promotion is refused", True, bool(refusal))
    yield Observation("the refusal names the tool", True, "edge can't load tools.scale" in refusal)
    yield Observation("the active release", "r1", rig.backend.call(status).active)


def racing_renewal(rig: Rig) -> Iterator[Finding]:
    rig.ship()
    candidate = rig.variant()
    rig.worker("start_renewing")
    rig.activate(candidate)
    yield Observation("new work starts on", "r2", rig.worker("enter", "new")["release"])
    held = [str(release) for release, _ in groupby(rig.worker("stop_renewing"))]
    yield Observation("the releases that the worker held, in order", "r1, r2", ", ".join(held))
    named = ", ".join(str(worker.release) for worker in rig.backend.call(status).workers)
    yield Observation("`status` says that it holds", held[-1], named)


def queued_work(rig: Rig) -> Iterator[Finding]:
    rig.ship(contract=Contract(queue=_FIRST_FORMAT))
    rig.ship(contract=Contract(queue=_FIRST_FORMAT))
    rig.submit("readable", {"done": 1})
    rig.roll_back()
    yield Observation("work that r1 can read", "REPLAN_REQUIRED", rig.run_status("readable"))
    entered = rig.worker("enter", "readable")
    rig.worker("leave", "readable")
    yield Observation("it runs under", "r1", entered["release"])
    yield Observation("with its payload", True, entered["payload"] == {"done": 1})

    newer = rig.ship(contract=Contract(queue=_SECOND_FORMAT))
    rig.submit("unwanted", {"finished": []})
    yield Observation("replanning work that r1 can't read is refused", True, "unwanted" in _refusal(rig.roll_back))
    rig.roll_back("cancel")
    yield Observation("with --in-flight cancel", "CANCELLED", rig.run_status("unwanted"))

    rig.activate(newer)
    rig.submit("wanted", {"finished": []})
    rig.roll_back("drain")
    yield Observation("with --in-flight drain, it runs under", newer, rig.worker("enter", "wanted")["release"])
    yield Observation("while new work runs under", "r1", rig.worker("enter", "new")["release"])


def newer_state(rig: Rig) -> Iterator[Finding]:
    rig.ship(contract=Contract(state=_FIRST_FORMAT))
    _save(rig, {"done": 1})
    rig.ship(contract=Contract(state=_SECOND_FORMAT))
    _save(rig, {"finished": ["a", "b"]})
    refusal = _refusal(rig.roll_back)
    yield Observation("the rollback is refused", True, bool(refusal))
    yield Observation(
        "it names the run and its state's version", True, "run night" in refusal and "version 2" in refusal
    )
    yield Observation("allowed with a drain", True, rig.roll_back("drain", dry_run=True).allowed)
    yield Observation("allowed with --park", True, rig.roll_back(park=True, dry_run=True).allowed)

    restored = rig.backend.call(restore_state, REASON)
    yield Observation("allowed with a restored snapshot", True, rig.roll_back(dry_run=True).allowed)
    rig.backend.call(restore_state, REASON, restored.kept_as)

    add_bridge(rig.backend, rig.folder / "backstay.yaml", "bridge:down", "r2", "r1")
    yield Observation("applied with a tested bridge", True, rig.roll_back().applied)
    yield Observation("r1 reads the converted state", True, rig.worker("enter", "night")["state"] == {"done": 2})


def _save(rig: Rig, state: object) -> None:
    rig.worker("enter", "night")
    rig.worker("save", "night", state)
    rig.worker("leave", "night", True)
