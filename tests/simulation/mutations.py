"""Negative controls. Each takes one safeguard out of the product, in memory, and names the guarantee that must fail.

A mutation is a piece of the product's own source and what to put in its place, so it fails once that source is gone.
"""

import inspect
import textwrap
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pkgutil import resolve_name
from typing import NamedTuple
from unittest.mock import patch

import pytest

from backstay.store.cas_statements import Statement
from tests.simulation.workers import WAYS_IN
from tests.simulation.world import FAULTS


class Mutation(NamedTuple):
    guarantees: tuple
    """The checker must name one of these."""
    focus: dict
    """Weather in which the safeguard is soon needed."""
    edits: list


def _only(entry_point):
    return dict.fromkeys(WAYS_IN, 0) | {entry_point: 1}


def mutation(guarantees, focus, *edits):
    quiet = dict.fromkeys([*FAULTS, "look"], 0.2) | {"store clock step": 0} | _only("run.call")
    quiet |= {"roll_out": 0, "roll_back_rolling": 0}
    return Mutation(guarantees if isinstance(guarantees, tuple) else (guarantees,), quiet | focus, list(edits))


_REWORDING = {"launch": 30, "email": 30, "lost answer": 4, "exception in the agent": 3}
_ONE_RELEASE = dict.fromkeys(["promote", "canary", "rollback", "there_and_back"], 0)
_CUT_OFF = {"partition before open_run": 0.15, "look": 5}
_RESENDING = {"notify": 100, "reconcile": 5, "redelivery": 5}
_ROLLOUTS = _ONE_RELEASE | {"roll_out": 50, "exception in the agent": 4}
_BUDGETED = {"budgets": 1, "launch": 10, "pay": 5}

MUTATIONS = {
    "a turn stays with its release during a rollout": mutation(
        1, _ROLLOUTS, ("engine.routing:release_for", "intents.any_in_turn(tx, run.id, turn)", "False")
    ),
    "the end of a rollout raises the epoch": mutation(
        2,
        _ROLLOUTS | {"exception in the agent": 0},
        ("control.rollouts:apply_changes", "agents.raise_epoch(tx)", "0"),
    ),
    "a rollback stops the old workers unless it is rolling": mutation(
        2, {"rollback": 10}, ("control.rollback.planning:make_plan", " if request.rolling else {}", "")
    ),
    "waiving workers cuts over at once": mutation(
        2, {"promote": 10}, ("control.promotion:plan_promotion", ' or "workers" in waive', "")
    ),
    "a worker serves only the releases that it has loaded": mutation(
        1, {"promote": 5}, ("engine.runs:enter_in", "release.id not in entry.serves", "False")
    ),
    "the epoch check": mutation((2, 8), {"halt": 20}, ("store.cas_statements:ADMIT", "AND epoch = :epoch", "")),
    "the epoch check of a plan": mutation(
        2, {"halt": 30}, ("store.cas_statements:CLEAR_PLAN", "AND epoch = :epoch", "")
    ),
    "a finished run is taken only for its next turn": mutation(
        "way forward",
        {"redelivery": 8},
        ("store.cas_statements:OPEN_RUN", ":continues = 1", "(:continues = 1 OR TRUE)"),
    ),
    "the holder check in the statement": mutation(
        (2, 4), {"redelivery": 8}, ("store.cas_statements:ADMIT", "AND holder = :holder", "")
    ),
    "the holder check in the fence": mutation(
        (2, 4), {"redelivery": 8}, ("core.fence:decide", "history.run.holder != call.holder", "False")
    ),
    "staleness that stays when a release comes back": mutation(
        2,
        {"there_and_back": 100, "set_policy": 0, "exception in the agent": 10, "redelivery": 5},
        ("core.snapshot:Snapshot.superseded", " or planned_at.epoch < release.since", ""),
    ),
    "a policy change makes plans stale": mutation(
        2,
        {"set_policy": 50, "exception in the agent": 5},
        ("core.snapshot:Snapshot.superseded", "planned_at.epoch < self.policy_since", "False"),
    ),
    "a halt lists what is on the wire": mutation(
        2,
        {"halt": 50, "pause after admit": 0.3},
        ("control.stages:on_the_wire", "in UNSETTLED", "== Outcome.UNKNOWN"),
    ),
    "reads go on for no longer than the policy says": mutation(
        2,
        _CUT_OFF | {"promote": 10, "rollback": 10},
        ("runtime.outage:LastKnown.snapshot", "since >= rules.policy.offline", "since >= 1e9"),
    ),
    "a turn that began offline and was overtaken may not join": mutation(
        2,
        _CUT_OFF | _ONE_RELEASE | {"redelivery": 8, "set_policy": 0},
        ("engine.routing:check_may_join", "raise overtaken(run.id)", "pass"),
    ),
    "a turn that began offline and was superseded may not join": mutation(
        2,
        _CUT_OFF | {"there_and_back": 100, "set_policy": 0},
        ("engine.routing:check_may_join", "problem = snapshot.superseded(planned_at)", "problem = None"),
    ),
    "a turn that joins learns of its run's earlier effects": mutation(
        4,
        _CUT_OFF | _REWORDING | _ONE_RELEASE | _only("message"),
        (
            "runtime.session:RunSession._start",
            "self.tenant = entered.tenant",
            "self.tenant = entered.tenant\n    entered = replace(entered, earlier=[]) if self.offline else entered",
        ),
    ),
    "only reads are cleared offline": mutation(
        3, _CUT_OFF, ("runtime.entering:answer_without_store", "if call.slot or ", "if ")
    ),
    "an offline read is recorded": mutation(
        "way forward", _CUT_OFF, ("runtime.worker:Worker.record_later", "self._backlog.add(record)", "pass")
    ),
    "an offline read is marked as such": mutation(8, _CUT_OFF, ("engine.offline:_add_reads", '"offline": True, ', "")),
    "intent first": mutation(
        3,
        {"unwritable store": 10},
        (
            "runtime.dispatch:Dispatcher._ask_fence",
            "if isinstance(error, StoreUnavailable):",
            "if isinstance(error, StoreUnavailable):\n"
            "            if not call.plan_only: return Cleared(call.token, '', 'p0', call.token, 0, 0)",
        ),
    ),
    "the unique index on a fingerprint": mutation(
        4, {"pay": 30}, ("schema", "CREATE UNIQUE INDEX intents_by_hold", "CREATE INDEX intents_by_hold")
    ),
    "the unique index on a request key": mutation(
        4,
        {"exception in the agent": 4},
        ("schema", "CREATE UNIQUE INDEX intents_by_request", "CREATE INDEX intents_by_request"),
    ),
    "the wait before Absent": mutation(
        4,
        {"late landing": 4, "reconcile": 5},
        ("engine.reconcile:cannot_land_after", "max(last_moves) + intent.timeout", "max(last_moves)"),
    ),
    "no Absent while the sender's lease lasts": mutation(
        4,
        {"slow tool": 15, "reconcile": 5},
        ("engine.reconcile:cannot_land_after", "workers.lease_end(tx, worker) or 0.0", "0.0"),
    ),
    "Absent counts from when the reconciler was asked": mutation(
        4,
        {"late landing": 4, "slow reconciler": 15},
        ("engine.reconcile:record_finding", "min(asked.as_of, tx.now)", "tx.now"),
    ),
    "Absent waits for an attempt that a resend overtook": mutation(
        (2, 4),
        _RESENDING | _ONE_RELEASE | {"slow tool": 15, "lost request": 6, "halt": 30},
        ("engine.fencing:_resume", "to_text(intent.under_way) if intent.under_way else None", "None"),
    ),
    "a clearance is dropped after a pause": mutation(
        (2, 4),
        {"pause after admit": 0.4, "reconcile": 5},
        ("runtime.dispatch:_Attempt.send", "if self._is_late():", "if False:"),
    ),
    "the reworded-retry hold": mutation(
        4, _REWORDING, ("core.fence:_possible_duplicate", "if not held_by:", "if True:")
    ),
    "the hold on a return to an earlier wording": mutation(
        4,
        _REWORDING | {"refusal": 8, "lost answer": 8},
        ("core.fence:_might_repeat", "each.outcome in UNSETTLED or each.id in history.sent_later", "False"),
    ),
    "the hold on a return to an earlier wording, behind a success": mutation(
        4,
        _REWORDING | {"refusal": 8},
        ("core.fence:_might_repeat", " or each.id in history.sent_later", ""),
    ),
    "a new turn inherits what was unknown": mutation(
        4,
        _REWORDING | _only("message") | {"reconcile": 5, "resolve": 5},
        ("engine.routing:begin_turn", "message and number != run.turn:", "False:"),
    ),
    "a new turn inherits the successes that a history may lack": mutation(
        4,
        _REWORDING | _only("adapter"),
        ("engine.routing:begin_turn", "successes=message.has_history", "successes=False"),
    ),
    "a redelivered message replays its turn": mutation(
        4, _only("message"), ("engine.routing:begin_turn", "{number, *replays}", "{number}")
    ),
    "a redelivery doesn't take its own history as seen": mutation(
        (4, 5),
        _REWORDING | _only("adapter"),
        ("integrations.chats.chat:Chat._read_history", "last_turn >= min(self._replays)", "False"),
    ),
    "a stutter is sent once": mutation(
        4, _only("adapter"), ("core.fence:_possible_duplicate", "if call.stutter:", "if False:")
    ),
    "begin_call holds a call behind an undelivered success": mutation(
        4,
        _REWORDING | _only("begin_call") | {"reconcile": 5, "resolve": 5},
        ("runtime.remote_calls:_build", " if effect.delivered", ""),
    ),
    "begin_call gives a lost replay again": mutation(
        4,
        _REWORDING | _only("begin_call") | {"reconcile": 5, "resolve": 5, "lost acknowledgement": 10},
        ("runtime.remote_calls:_begin", "intents.undo_delivery(tx, request.call)", "pass"),
    ),
    "begin_call says how soon a clearance must be used": mutation(
        (2, 4),
        _only("begin_call") | {"pause after a transaction": 0.1, "reconcile": 5},
        ("runtime.remote_calls:begin_call", "answer.send_within + waited", "1e9"),
    ),
    "UNKNOWN on an unknown exception": mutation(
        4,
        {"lost answer": 3},
        ("engine.outgoing.conclusion:_implied_by", 'yield Action("use", "a connection", ActionStatus.UNSEEN)', ""),
    ),
    "UNKNOWN when a sender is given up on": mutation(
        4,
        {"crash after the request": 0.2},
        ("engine.settlement:expire", "Outcome.UNKNOWN if", "Outcome.NOT_SENT if"),
    ),
    "a resend only if the tool is idempotent": mutation(
        4, {"lost answer": 3}, ("core.fence:_resend", " or not rules.tool.idempotent", "")
    ),
    "a resend only while the provider knows the key": mutation(
        4,
        _ONE_RELEASE
        | {"notify": 100, "lost answer": 11, "no connection": 10, "halt": 20}
        | {"reconcile": 0, "resolve": 0, "set_policy": 0},
        ("core.fence:_resend", "unknown.first_sent_at + lifetime", "1e99"),
    ),
    "a failed resend says nothing of the attempts before it": mutation(
        4,
        _RESENDING | {"lost answer": 5, "no connection": 6},
        ("engine.settlement:record_report", "succeeded or intent.attempts == 1 else", "True else"),
    ),
    "a deliberate repeat is counted": mutation(
        5,
        {"switch": 30},
        ("core.tracker:CallTracker._next_position", " | self._confirmed.get((self.turn, identity), 0)", ""),
    ),
    "a spent idempotency key is not inherited": mutation(
        5,
        {"refusal": 6},
        ("core.fence:_unsent_attempt", "== Outcome.NOT_SENT", "in (Outcome.NOT_SENT, Outcome.FAILED)"),
    ),
    "a save vouches only for what was seen": mutation(
        (4, 5),
        {"switch": 30, "exception in the agent": 4},
        ("core.tracker:CallTracker.confirm_before", " and effect.id not in left_out", ""),
    ),
    "a refusal that is read back still shows what held it": mutation(
        5,
        _REWORDING | {"lost acknowledgement": 10},
        ("engine.fencing:_already_answered", '.facts.get("held_by")', '.facts.get("nothing")'),
    ),
    "the known-good check": mutation(
        6, {"rollback": 10}, ("control.evals:_check_revoked", "if row.revoked:", "if False:")
    ),
    "the policy check of a rollback": mutation(
        6,
        {"set_policy": 10, "rollback": 3},
        ("control.rollback.planning:check_fitness", "check_policy(tx, catalog, release),", ""),
    ),
    "the readable-state check of a rollback": mutation(
        6,
        {"there_and_back": 5, "rollback": 5, "exception in the agent": 5},
        ("control.rollback.planning:checklist", "checks += _check_records(tx, request, survey)", "pass"),
    ),
    "the readable-state checks of a promotion and of entering a run": mutation(
        6,
        {"promote": 10, "rollback": 0, "there_and_back": 0, "exception in the agent": 3},
        ("control.state_compat.survey:record_checks", "for group in groups:", "for group in []:"),
        ("engine.runs:RunRecords.__init__", "problem := declared.problem(version, record.body)", "problem := None"),
    ),
    "compensation's hold": mutation(
        7,
        {"launch": 30, "compensate": 20, "lost answer": 4},
        ("core.undoing:UndoFacts.standing", "self.attempt in (Outcome.SENDING, Outcome.UNKNOWN)", "False"),
    ),
    "a compensated effect is never replayed": mutation(
        7,
        {"launch": 30, "compensate": 20, "exception in the agent": 5},
        ("core.fence:_decide_repeat", "if earlier.compensated_by:", "if False:"),
    ),
    "a restore leaves its own record": mutation(
        7,
        {"restore": 20, "snapshot": 10},
        ("control.state:_replace", '"state_restored"', '"state_snapshot"'),
    ),
    "an approval is bound to its arguments": mutation(
        8,
        {"refund": 30},
        ("core.tracker:CallTracker.build", '{form.fingerprint}:{form.digest}"', '{form.fingerprint}:"'),
        ("core.fence:_decide_pending", "pending.digest != call.digest or unapproved", "unapproved"),
    ),
    "an approval is bound to its release and policy": mutation(
        8,
        {"refund": 30, "deploy": 30, "no connection": 10, "set_policy": 5, "decide": 3},
        ("core.fence:_standing_approval", "bound and not snapshot.superseded(intent.planned_at)", "intent.approver"),
    ),
    "the statement checks a budget": mutation(
        9, _BUDGETED, ("store.cas_statements:ADMIT_AND_SPEND", "< coalesce(", "< -1 * coalesce(")
    ),
    "the statement of a plan checks a budget": mutation(
        9, _BUDGETED, ("store.cas_statements:CLEAR_PLAN_AND_SPEND", "< coalesce(", "< -1 * coalesce(")
    ),
    "a call that is cleared under the lock spends": mutation(
        9, _BUDGETED, ("engine.fencing:_admit", "for charge in bill.charges", "for charge in ()")
    ),
    "an unknown effect stays spent": mutation(
        9,
        _BUDGETED | {"lost answer": 4},
        ("store.intents:advance", "outcome not in SPENT and", "(outcome not in SPENT or outcome == 'UNKNOWN') and"),
    ),
    "a new budget counts what was spent before": mutation(
        9, _BUDGETED | {"set_policy": 10}, ("control.budgets:_count", "budgets.spend(tx, spending)", "pass")
    ),
    "a failure is given back": mutation(
        5, _BUDGETED | {"refusal": 6}, ("store.cas_statements:SETTLE", "charges IS NULL OR", "TRUE OR")
    ),
    "the hash chain": mutation(8, {}, ("core.events:hash_of", "{previous}\\n", "\\n")),
    "verifying the chain": mutation(
        8, {}, ("control.verification:_Walk.over", "intact = digest ==", "intact = True or digest ==")
    ),
    "a caller says that it never used a clearance": mutation(
        "way forward",
        {"cancel after admit": 0.1, "crash": 0, "pause": 0, "partition": 0, "resolve": 0} | _ONE_RELEASE,
        ("runtime.dispatch:Dispatcher._ask_fence", "not isinstance(error, InvalidInput)", "False"),
    ),
}


def check_that_it_fails_without(request, test, edit):
    """For a safeguard that the simulator doesn't reach: takes it out, and runs the test that guards it."""
    fixtures = [request.getfixturevalue(name) for name in inspect.signature(test).parameters]
    with applied([edit]), pytest.raises((AssertionError, pytest.fail.Exception)):
        test(*fixtures)


@contextmanager
def applied(edits):
    with ExitStack() as stack:
        for target, old, new in edits:
            if target == "schema":
                _edit_schema(stack, old, new)
            elif isinstance(found := resolve_name(f"backstay.{target}"), Statement):
                _edit_statement(stack, found, old, new)
            else:
                _edit_function(stack, getattr(found, "function", found), old, new)
        yield


def _replaced(source, old, new):
    assert source.count(old) == 1, f"this mutation no longer applies: {old!r} occurs {source.count(old)} times"
    return source.replace(old, new)


def _edit_function(stack, function, old, new):
    """Its code is swapped, so that every name by which it was imported sees the change."""
    source = _replaced(textwrap.dedent(inspect.getsource(function)), old, new)
    module = compile(source, f"<mutated {function.__name__}>", "exec")
    [code] = [one for one in module.co_consts if getattr(one, "co_name", None) == function.__name__]
    stack.callback(setattr, function, "__code__", function.__code__)
    function.__code__ = code


def _edit_statement(stack, statement, old, new):
    # Read first, so that an edit which drops a parameter leaves the others where cached SQL expects them.
    assert statement.parameters
    stack.enter_context(patch.dict(vars(statement), sql=_replaced(statement.sql, old, new)))


def _edit_schema(stack, old, new):
    class Script:
        def read_text(self, encoding):
            return source

    migrate = import_module("backstay.store.dialect")
    source = _replaced("\n".join(path.read_text() for path in migrate.MIGRATIONS), old, new)
    stack.enter_context(patch.object(migrate, "MIGRATIONS", [Script()]))
