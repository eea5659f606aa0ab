"""A policy means what it says, or is refused."""

import json
import os
from contextlib import closing

import pytest

import backstay
from backstay.client import open_backend
from backstay.control.policy import set_policy
from backstay.core.canonical import digest_value
from backstay.core.policy import Policy
from backstay.store import agents, events, open_store
from tests.support.project import AGENT, cases, failure, schema
from tests.support.shipping import promote
from tests.support.versions import ONE_STORE, OVER_HTTP

INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
LIMIT = {"maximum": 50000}


def refund(name="refund", **arguments):
    return {"tools": {name: {"schema": schema({"order": TEXT} | arguments, ["order", *arguments])}}}


def limits(tool="refund", **arguments):
    return {"arguments": {tool: {"properties": arguments}}}


def refusal(project, policy):
    return project.cli("policy", "set", project.write("../policy.yaml", policy), status=2).output


def gate(project, release):
    """What a promotion says against the rules, if anything."""
    project.record_eval(release)
    try:
        promote(project, release)
    except AssertionError as refused:
        if "✗ rules" not in str(refused):
            raise
        return str(refused)
    return None


def store_unchecked(project, **rules):
    """As an earlier version did."""
    with closing(open_store(project.database_url)) as store, store.write(AGENT, "a test") as tx:
        policy = Policy(**rules)
        policy_id, epoch = agents.store_policy(tx, policy, digest_value(policy)), agents.raise_epoch(tx)
        agents.update(tx, policy=policy_id, policy_epoch=epoch)
        events.record(tx, "policy_set", policy=policy_id, digest=digest_value(policy), epoch=epoch)


def test_a_typo_is_refused_with_its_line_and_the_limit_stays(project, provider):
    launch = {"schema": schema(schema()["properties"] | {"cents": INTEGER})}
    project.ship(launch=launch)
    project.set_policy(**limits("launch", cents=LIMIT))

    for rule, line, said in [
        ("properties:\n      cents:\n        max: 50000", 5, "Did you mean maximum?"),
        ("properties:\n      cent: {maximum: 50000}", 4, "Did you mean cents?"),
        ("cents: {maximum: 50000}", 3, "put it under properties"),
        ("properties:\n      cents:\n        type: integr", 5, "not a valid JSON Schema"),
    ]:
        message = refusal(project, f"arguments:\n  launch:\n    {rule}\n")
        assert f"policy.yaml, line {line}: arguments.launch." in message
        assert said in message
    assert "Did you mean launch?" in refusal(project, {"approval": {"lanuch": True}})

    with project.connect().run("night") as run:
        assert failure(run, "launch", cases("a") | {"cents": 9_999_999}).outcome == "BLOCKED"
    assert provider.requests == []


@OVER_HTTP
def test_the_api_refuses_what_the_command_does(project):
    project.create(**refund(cents=INTEGER))
    with closing(open_backend(AGENT, os.environ["BACKSTAY_URL"])) as backend:
        for policy, said in [
            (limits(cents={"max": 5}), "Did you mean maximum"),
            ({"argumnets": {}}, "argumnets"),
            ({"limits": {"retry": 1}}, "retry"),
            ({"evals": {"min_pass_rate": 95}}, "0.95"),
        ]:
            with pytest.raises(backstay.InvalidInput, match=said):
                backend.call(set_policy, policy)
        assert backend.call(set_policy, {"destinations": ["Pay.example"]}).policy.destinations == ["pay.example"]


@ONE_STORE
def test_a_policy_set_before_any_release_is_checked_at_the_first_promotion(project):
    project.describe()
    assert "Did you mean maximum?" in refusal(project, limits(cents={"max": 5}))
    project.set_policy(**limits(cent=LIMIT), approval={"refnd": True})

    said = gate(project, project.create(**refund(cents=INTEGER)))

    assert "Did you mean cents?" in said
    assert "Did you mean refund?" in said
    project.set_policy(**limits(cents=LIMIT))
    assert gate(project, "r1") is None


@ONE_STORE
@pytest.mark.parametrize(
    ("release", "said", "mended"),
    [
        (refund(amount=INTEGER), "r1 has cents, and r2 has amount", limits(cents=LIMIT, amount=LIMIT)),
        (
            refund(money=schema({"cents": INTEGER}, ["cents"])),
            "r2 has money",
            limits(cents=LIMIT, money={"properties": {"cents": LIMIT}}),
        ),
        (
            {"tools": {"refund": {"schema": schema({"amount": INTEGER}, ["amount"]) | {"additionalProperties": True}}}},
            "r2 has amount",
            limits(cents=LIMIT | INTEGER, amount=LIMIT),
        ),
        (refund(cents={"type": "array"}), "cents is a list", limits(cents=LIMIT | {"maxItems": 1})),
        (
            refund("pay_back", cents=INTEGER),
            "pay_back in place of refund",
            {"arguments": limits(cents=LIMIT)["arguments"] | limits("pay_back", cents=LIMIT)["arguments"]},
        ),
    ],
    ids=["renamed", "moved", "renamed among any arguments", "retyped", "tool renamed"],
)
def test_a_release_that_escapes_a_limit_waits_for_a_policy_that_covers_both(project, release, said, mended):
    project.ship(**refund(cents=INTEGER))
    project.set_policy(**limits(cents=LIMIT))

    assert said in gate(project, project.create(**release))

    project.set_policy(**mended)
    assert project.json("status")["faults"] == []
    assert gate(project, "r2") is None
    assert "rules" not in project.cli("rollback", "--reason", "it got worse").output


@ONE_STORE
def test_probes_run_under_a_policy_that_names_what_only_another_release_has(project):
    project.create(**refund(cents=INTEGER))
    project.set_policy(**limits(cents=LIMIT))
    project.create(launch={"python": None, "reconcile": None, "compensate": None})
    project.write("probes.yaml", {"probes": {"launch": {"tool": "launch", "args": cases("c-1")}}})

    project.cli("probe", "r2", "--record")


@ONE_STORE
def test_a_release_may_drop_what_a_rule_limits_and_a_rule_may_wait_for_its_candidate(project):
    project.ship(**refund(cents=INTEGER))
    project.set_policy(**limits(cents=LIMIT))
    project.create(**refund(amount=INTEGER))
    project.create(**refund(cents=INTEGER, fee=INTEGER))

    assert "r1 has cents" in refusal(project, limits(amount=LIMIT))
    project.set_policy(**limits(cents=LIMIT, fee=LIMIT))
    assert project.json("status")["faults"] == []
    assert gate(project, project.create(**refund(cents=INTEGER), sampling={"seed": 1})) is None
    assert gate(project, project.create(tools={"search": {"schema": schema({"query": TEXT}, [])}})) is None


@ONE_STORE
def test_a_rule_that_names_both_must_still_limit_each(project):
    project.ship(**refund(cents=INTEGER))
    project.create(**refund(amount=INTEGER))
    either = {"anyOf": [{"properties": {name: LIMIT}} for name in ("cents", "amount")]}

    assert "matches every call" in refusal(project, {"arguments": {"refund": either}})
    assert "matches no call" in refusal(project, {"approval": {"refund": {"required": ["cents", "amount"]}}})
    assert "matches no call" in refusal(project, limits(cents=False))


@ONE_STORE
def test_a_release_that_renames_a_value_that_needs_approval_is_refused(project):
    project.ship(**refund(env={"enum": ["prod", "staging"]}))
    project.set_policy(approval={"refund": {"properties": {"env": {"const": "prod"}}}})

    assert 'r2 has "live"' in gate(project, project.create(**refund(env={"enum": ["live", "staging"]})))
    assert gate(project, project.create(**refund(env={"enum": ["staging"]}))) is None


def test_a_stored_faulty_policy_stays_in_force_is_named_and_holds_up_only_promotions(project, provider):
    project.ship("One.")
    project.ship("Two.")
    faulty = {"launch": {"properties": {"case_ids": {"maxItems": 1, "uniq": True}}}}
    store_unchecked(project, arguments=faulty)

    with project.connect().run("night") as run:
        assert failure(run, "launch", cases("a", "b")).outcome == "BLOCKED"
    assert "faulty rule: arguments.launch.properties.case_ids.uniq" in json.dumps(project.json("status")["attention"])
    assert "unknown keyword" in gate(project, project.create("Three."))
    project.cli("halt")
    assert project.set_policy(arguments=faulty, drain_timeout=5)["faults"][0]["blocks"]
    assert "! rules" in project.cli("rollback", "--reason", "it got worse").output
    assert project.json("status")["active"] == "r1"
    project.cli("policy", "set", "p0")
    assert "unknown keyword" in project.cli("policy", "set", "p1").output
