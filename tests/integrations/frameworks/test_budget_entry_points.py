"""Every entry point is held to budgets and to `repeats`, and tells its model why."""

import pytest

from tests.integrations.frameworks import test_entry_points
from tests.integrations.frameworks.test_entry_points import A, B, C, codes, everywhere
from tests.integrations.frameworks.test_shared import outcomes, sent

pytestmark = pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
ship, start = test_entry_points.ship, test_entry_points.start


@everywhere
def test_a_loop_is_stopped_and_then_the_budget_is(start, ship, project, provider):
    ship()
    project.set_policy(repeats=2, budgets=[{"tool": "launch", "calls": 3, "per": "run", "window": "1h"}])
    told = start().say(A, A, A, B, C)

    assert outcomes(told) == ["result", "result", "BLOCKED", "result", "BLOCKED"]
    assert "has spent 3; enough frees at" in told[-1]
    assert (sent(provider), set(codes(project))) == ([A, A, B], {"repeats", "budget"})
