"""Negative controls that need a real framework. With a safeguard taken out, its test must fail."""

import pytest

from tests.integrations.frameworks import test_entry_points as entry_points
from tests.integrations.frameworks import test_sub_agents as sub_agents
from tests.integrations.frameworks.test_entry_points import start  # noqa: F401
from tests.integrations.frameworks.test_sub_agents import team  # noqa: F401
from tests.simulation.mutations import check_that_it_fails_without

CONTROLS = {
    "an unseen success is carried across finished turns": (
        entry_points.test_an_unknown_effect_that_succeeded_is_still_replayed_after_other_messages,
        ("engine.routing:begin_turn", "intents.carry_unseen(tx, run.id, number)", "pass"),
    ),
    "an unknown effect holds its call under another key template": (
        entry_points.test_an_unknown_effect_holds_its_call_under_another_key_template,
        ("engine.routing:rekeyed", "effect.release != release.id", "False"),
    ),
}


@pytest.mark.parametrize("entry_point", ["pydantic_ai"])
@pytest.mark.parametrize("safeguard", CONTROLS)
def test_a_missing_safeguard_is_noticed(request, entry_point, safeguard):
    check_that_it_fails_without(request, *CONTROLS[safeguard])


@pytest.mark.parametrize("team", ["pydantic_ai"], indirect=True)
def test_a_sub_agent_with_a_run_of_its_own_is_noticed(request, team):  # noqa: F811
    check_that_it_fails_without(
        request,
        sub_agents.test_a_sub_agents_unknown_effect_holds_the_next_sub_agents_rewording,
        ("runtime.session:RunSession.of_calling_tool", "SENDING.get()", "None"),
    )
