import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import standardwebhooks

import backstay
from backstay.engine.operations import Context
from backstay.server.webhooks import Webhook, signing_keys
from backstay.store import events, open_store
from tests.support.project import AGENT, cases, failure, schema

OLD, NEW = ("whsec_" + base64.b64encode(letter * 32).decode() for letter in (b"o", b"n"))


@pytest.fixture
def context(database_url):
    with closing(open_store(database_url)) as store:
        yield Context(store, AGENT, "backstay")


def test_each_kind_is_announced_once_signed_and_without_users_data(project, provider, context, listen):
    received = []
    url = listen(lambda path, headers, body: received.append((dict(headers), body)) or (204, {}, b""))
    with context.write() as tx:
        events.record(tx, "canary_verdict", release="from before the webhook")
    replicas = [Webhook(context.store, url, signing_keys(f"{OLD} {NEW}")) for _ in range(3)]

    tools = {"wipe": {"python": "cluster:launch", "schema": schema(), "approval": True}}
    project.ship(tools=tools)
    project.ship("A second prompt.", tools=tools)
    provider.script.extend(["ok", "lose"])
    with project.connect().run("a") as run:
        run.call("launch", cases("private-1"))
        wanted, unknown = failure(run, "wipe", cases("private-2")), failure(run, "launch", cases("private-3"))
    project.cli("rollback", "--reason", "wrong jobs")
    with context.write() as tx:
        events.record(tx, "canary_verdict", release="r3", verdict="worse")
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda replica: replica.step(context, lambda: False), replicas * 2))

    for secret in (OLD, NEW):
        messages = [standardwebhooks.Webhook(secret).verify(body, headers) for headers, body in received]
    assert [(each["type"], each["data"].get("intent"), each["data"]["release"]) for each in messages] == [
        ("approval.wanted", wanted.intent_id, "r2"),
        ("effect.unknown", unknown.intent_id, "r2"),
        ("release.rolled_back", None, "r1"),
        ("canary.verdict", None, "r3"),
    ]
    assert "private" not in json.dumps(messages)


def test_budgets_drift_and_halts_are_announced(project, context, listen):
    received = []
    url = listen(lambda path, headers, body: received.append(json.loads(body)) or (204, {}, b""))
    webhook = Webhook(context.store, url, signing_keys(NEW))
    project.ship()
    project.set_policy(budgets=[{"tool": "launch", "calls": 0, "per": "run", "then": "halt"}])
    with project.connect().run("a") as run:
        failure(run, "launch", cases("private"))
        run.report_model("another-model")
    project.cli("resume")
    webhook.step(context, lambda: False)

    assert [each["type"] for each in received] == ["budget.exhausted", "agent.halted", "drift.found", "agent.resumed"]
    assert "private" not in json.dumps(received)


def test_a_failed_delivery_waits_and_is_made_again_by_any_replica(project, context, listen):
    statuses, ids = [200, 307, 200, 200], []
    url = listen(lambda path, headers, body: ids.append(headers["webhook-id"]) or (statuses.pop(0), {}, b""))
    first = Webhook(context.store, url + "/a-secret-path", signing_keys(NEW))
    with context.write() as tx:
        for release in ("r1", "r2", "r3"):
            events.record(tx, "canary_verdict", release=release)
    with pytest.raises(backstay.BackstayError, match="answered 307") as raised:
        first.step(context, lambda: False)
    assert "secret" not in str(raised.value)

    project.sql("UPDATE webhook_cursors SET held_until = held_until + 600")
    restarted = Webhook(context.store, url + "/a-secret-path", signing_keys(NEW))
    restarted.step(context, lambda: False)
    assert len(ids) == 2
    project.sql("UPDATE webhook_cursors SET held_until = 0")
    restarted.step(context, lambda: False)
    assert (len(ids), len(set(ids)), ids[1]) == (4, 3, ids[2])


@pytest.mark.parametrize("secret", ["", "hunter2", "whsec_c2hvcnQ="])
def test_a_weak_secret_is_refused(secret):
    with pytest.raises(backstay.InvalidInput, match="24 to 64 random bytes"):
        signing_keys(secret)
