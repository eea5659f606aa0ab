"""The guarantees under faults, and proof that the checker would notice if they broke."""

import ast
from pathlib import Path

import pytest

from tests.simulation.__main__ import episode
from tests.simulation.entry_points import ENTRY_POINTS
from tests.simulation.mutations import MUTATIONS, applied
from tests.simulation.operators import LEVERS
from tests.simulation.world import FAULTS, STORM_STEPS, World

_MOST_SEEDS = 200
"""A search stops at its first hit, so this costs time only when a test is about to fail."""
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
    "statement: clear_plan applied",
    "statement: clear_plan missed",
    *(f"entry point: {way}" for way in ENTRY_POINTS),
    "agent: a new message after one that broke off",
    "agent: an answered message came again",
    "offline: a turn",
    "offline: a read was recorded",
    "offline: a write after joining",
    "budget: blocked a call",
    "statement: admit_and_spend applied",
    "statement: admit_and_spend missed",
    "entry: continue",
    "entry: replay",
    "agent: resumed from a save",
    "agent: acknowledged a success",
]


def hold_until_reached(to_reach, least_seeds, focus=None):
    """Runs episodes until each of these things has happened in one. Any change to the product shifts which that is."""
    for seed in range(_MOST_SEEDS):
        world = World(seed, focus).run()
        assert world.scheduler.violation is None, world.story()
        reached = +world.scheduler.tally
        to_reach = [name for name in to_reach if not any(each.startswith(name) for each in reached)]
        if seed + 1 >= least_seeds and not to_reach:
            break

    assert to_reach == []


@pytest.mark.timeout(600)
def test_the_guarantees_hold_under_faults():
    hold_until_reached(_MUST_REACH, least_seeds=20)


def test_they_hold_through_rollouts():
    focus = dict.fromkeys(LEVERS, 0.2) | {"roll_out": 10, "roll_back_rolling": 10}
    to_reach = ["promoted", "rolled_back", "a call under an outgoing release", "ended, its last worker has gone"]
    hold_until_reached([f"rollout: {name}" for name in to_reach], 6, focus)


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
        worlds = (World(seed, focus).run() for seed in range(_MOST_SEEDS))
        caught = next((one for one in worlds if (found := one.scheduler.violation) and found[0] in guarantees), None)
    assert caught is not None

    intact = World(caught.seed, focus).run(min(caught.scheduler.steps, STORM_STEPS))
    assert intact.scheduler.violation is None, intact.story()


def test_every_guarantee_has_a_negative_control():
    assert {mutation.guarantees[0] for mutation in MUTATIONS.values()} == {*range(1, 10), "way forward"}


def test_a_mutation_that_no_longer_applies_fails():
    with pytest.raises(AssertionError, match="no longer applies"), applied([("core.fence:decide", "gone", "")]):
        pass
