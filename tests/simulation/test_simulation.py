"""The guarantees under faults, and proof that the checker would notice if they broke."""

import ast
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.__main__ import episode
from tests.simulation.entry_points import ENTRY_POINTS
from tests.simulation.mutations import MUTATIONS, applied
from tests.simulation.operators import LEVERS
from tests.simulation.world import FAULTS, World

_MUST_REACH = [
    *(f"answer: {outcome}" for outcome in ("SUCCEEDED", "FAILED", "UNKNOWN", "STALE", "BLOCKED", "AWAITING_APPROVAL")),
    *(f"fault: {fault}" for fault in FAULTS if fault != "store clock step"),
    "answer: SUCCEEDED (replayed)",
    "ledger: UNKNOWN > SENDING (cleared)",
    "ledger: UNKNOWN > NOT_SENT (reconciled)",
    "ledger: UNKNOWN > SUCCEEDED (reconciled)",
    "ledger: UNKNOWN > SUCCEEDED (settled)",
    "reconciler: absent, but it could still land",
    "compensation: compensated SUCCEEDED",
    "command: rollback refused",
    "command: listed a write on the wire",
    "switch: rolled_back",
    "switch: promoted canary",
    "swap: clear_plan applied",
    "swap: clear_plan missed",
    *(f"entry point: {way}" for way in ENTRY_POINTS),
    "agent: a new message after one that broke off",
    "agent: an answered message came again",
    "offline: a turn",
    "offline: a read was recorded",
    "offline: a write after joining",
    "budget: blocked a call",
    "swap: admit_and_spend applied",
    "swap: admit_and_spend missed",
    "entry: continue",
    "entry: replay",
    "agent: resumed from a save",
    "agent: acknowledged a success",
]


def test_the_guarantees_hold_under_faults():
    tally = Counter()
    for seed in range(20):
        world = World(seed).run()
        assert world.scheduler.violation is None, world.story()
        tally += world.scheduler.tally

    assert [name for name in _MUST_REACH if not any(reached.startswith(name) for reached in tally)] == []


def test_they_hold_through_rollouts():
    focus = dict.fromkeys(LEVERS, 0.2) | {"roll_out": 10, "roll_back_rolling": 10}
    to_reach = ["promoted", "rolled_back", "a call under an outgoing release", "ended, its last worker has gone"]
    for seed in range(100):
        world = World(seed, focus).run()
        assert world.scheduler.violation is None, world.story()
        to_reach = [name for name in to_reach if not world.scheduler.tally[f"rollout: {name}"]]
        if seed >= 5 and not to_reach:
            break

    assert to_reach == []


def test_they_hold_on_postgresql(postgres):
    world = episode(1, postgres)

    assert world.scheduler.violation is None, world.story()
    assert world.scheduler.tally["run: finished"]


def test_a_seed_replays_exactly():
    first, again, other = (World(seed).run(steps=1000).scheduler.trace for seed in (7, 7, 8))

    assert first == again != other


@pytest.mark.parametrize("module", ["budget_checker", "checker", "control_checker", "offline_checker", "facts"])
def test_the_checker_imports_nothing_from_backstay(module):
    nodes = list(ast.walk(ast.parse(Path(__file__).with_name(f"{module}.py").read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]

    assert names
    assert not [name for name in names if name.startswith("backstay")]


@pytest.mark.parametrize("safeguard", MUTATIONS)
def test_the_checker_notices_a_missing_safeguard(safeguard):
    guarantees, focus, edits = MUTATIONS[safeguard]
    with applied(edits):
        violations = ((seed, World(seed, focus).run().scheduler.violation) for seed in range(100))
        caught_at = next((seed for seed, found in violations if found and found[0] in guarantees), None)
    assert caught_at is not None

    intact = World(caught_at, focus).run()
    assert intact.scheduler.violation is None, intact.story()


def test_every_guarantee_has_a_negative_control():
    assert {mutation.guarantees[0] for mutation in MUTATIONS.values()} == {*range(1, 10), "way forward"}


def test_a_mutation_that_no_longer_applies_fails():
    with pytest.raises(AssertionError, match="no longer applies"), applied([("core.fence:decide", "gone", "")]):
        pass
