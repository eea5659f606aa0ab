"""Each control takes one of the watch's safeguards out, in memory, and the test that guards it must then fail.

The simulator's provider is in its own process, where there is nothing to watch, so these run on real clients instead.
"""

import pytest

from tests.outgoing import test_databases as databases
from tests.outgoing import test_http_clients as clients
from tests.outgoing import test_other_channels as channels
from tests.outgoing.test_databases import lite, pg  # noqa: F401
from tests.simulation.mutations import check_that_it_fails_without

CONTROLS = {
    "an error after an accepted change is unknown": (
        channels.test_threads_pools_and_tasks_are_followed,
        ("core.outcomes:judge", "possible := applied or ", "possible := "),
    ),
    "a lost answer that the tool hides is unknown": (
        clients.test_the_rest_of_a_batch_is_sent_after_one_request_is_lost,
        ("core.outcomes:judge", "ActionStatus.UNANSWERED, ActionStatus.IN_FLIGHT", "ActionStatus.IN_FLIGHT"),
    ),
    "a conflict under a key is no refusal": (
        clients.test_a_conflict_is_no_refusal_if_the_request_has_a_key,
        ("core.outcomes:answer_of_status", "status == 409 and has_key", "False"),
    ),
    "a client's resend is stopped": (
        clients.test_a_clients_own_resend_is_stopped_unless_it_is_safe,
        ("engine.outgoing.http:_Request.leave", " and self._would_repeat(watch)", " and False"),
    ),
    "a resend under a new key is stopped": (
        clients.test_stripe,
        ("engine.outgoing.http:_Request._would_repeat", " or key != self.key", ""),
    ),
    "a late change asks the fence": (
        clients.test_a_request_after_the_deadline_is_stopped_if_the_fence_says_so,
        ("engine.outgoing.watch:Watch.check_deadline", "if self._renew and ", "if False and "),
    ),
    "a mutation is no lookup": (
        lambda api: clients.test_a_lookup_by_post_is_no_change(api, clients.SESSION.post),
        ("engine.outgoing.http:_is_lookup", ' and _GRAPHQL_QUERY.match(_field(body, "query"))', ""),
    ),
    "an error result after a refused change is no success": (
        clients.test_an_error_result_is_no_success_if_one_change_was_accepted_and_another_refused,
        ("core.outcomes:has_failed_change", "return any(", "return False and any("),
    ),
    "work that outlives the tool counts": (
        channels.test_work_that_outlives_the_tool_may_yet_change_something,
        ("engine.outgoing.threads:_follow", "if not is_done():", "if False:"),
    ),
    "channels that can't be seen are looked for": (
        channels.test_what_was_opened_before_the_call,
        (
            "engine.outgoing.conclusion:_implied_by",
            "if channel := unseen_channel(",
            "if channel := None and unseen_channel(",
        ),
    ),
    "a query may call a function that writes": (
        databases.test_writes_that_look_like_something_else,
        ("engine.outgoing.databases:_classify", 'else "maybe"', 'else "read"'),
    ),
}


@pytest.mark.parametrize("safeguard", CONTROLS)
def test_a_missing_safeguard_is_noticed(request, safeguard):
    check_that_it_fails_without(request, *CONTROLS[safeguard])
