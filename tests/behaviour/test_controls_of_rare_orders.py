"""Negative controls that the simulator reaches seldom or never. With a safeguard taken out, its test must fail."""

import pytest

from tests.behaviour import test_identity as identity
from tests.behaviour import test_regressions as regressions
from tests.behaviour import test_secrets as secrets
from tests.simulation.mutations import check_that_it_fails_without
from tests.support.versions import ONE_STORE

CONTROLS = {
    "a request to enter that its retry overtook is refused": (
        regressions.test_a_late_request_to_enter_does_not_hand_the_run_back,
        ("engine.runs:enter_in", "runs.was_entry_repeated(tx, entry.holder)", "False"),
    ),
    "a late request doesn't use the approval that it asked for": (
        regressions.test_a_late_copy_of_a_request_does_not_use_the_approval_that_it_asked_for,
        ("engine.fencing:_already_answered", "_awaiting_approval(row.id)", "None"),
    ),
    "the token of a replaced intent is remembered": (
        regressions.test_a_late_copy_of_an_approved_request_does_not_use_the_next_approval,
        ("engine.fencing:_admit", "_remember_token(tx, history.same_request)", "pass"),
    ),
    "the token of a resend is remembered": (
        regressions.test_a_late_copy_of_a_resend_clears_nothing,
        ("engine.fencing:_resume", "_remember_token(tx, intent)", "pass"),
    ),
    "a call that was recorded late keeps its place before its rewording": (
        regressions.test_a_call_that_was_recorded_after_its_rewording_is_still_held_behind_it,
        ("engine.call_history:_sent_after", "asked_later | ", ""),
    ),
    "an attempt numbers its steps after those of its history": (
        regressions.test_the_history_of_one_attempt_does_not_vouch_for_the_calls_of_the_next,
        ("integrations.chats.chat:Chat.step", "self.session.number_steps_after(last[0])", "pass"),
    ),
    "a pending plan is held behind its rewording": (
        identity.test_a_plan_that_was_held_up_is_not_taken_up_while_its_rewording_is_unknown,
        ("core.fence:_might_repeat", "if call.plan_only:", "if True:"),
    ),
    "Absent from redacted arguments is not believed": (
        secrets.test_a_reconciler_that_searched_by_redacted_arguments_causes_no_duplicate,
        ("engine.reconcile:record_finding", "_has_redacted_arguments(tx, intent)", "False"),
    ),
}


@ONE_STORE
@pytest.mark.parametrize("safeguard", CONTROLS)
def test_a_missing_safeguard_is_noticed(request, store_kind, safeguard):
    check_that_it_fails_without(request, *CONTROLS[safeguard])
