"""Messages for people, sent through the real Apprise to a server on loopback."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from backstay.client import open_backend
from backstay.integrations.notifying import Notifier
from tests.support.project import AGENT, cases, failure, schema, wait_until

CONSOLE = "https://backstay.example.com"
TOOLS = {"wipe": {"python": "cluster:launch", "schema": schema(), "approval": True}}


class Inbox:
    def __init__(self, listen):
        self.messages, self.statuses = [], []
        self.url = listen(self._take).replace("http://", "json://") + "/a-secret-path"

    def _take(self, path, headers, body):
        self.messages.append(json.loads(body))
        return (self.statuses.pop(0) if self.statuses else 200), {}, b""


@pytest.fixture
def inbox(listen):
    return Inbox(listen)


def watch(project, inbox, status=0):
    """Returns the messages of one round."""
    inbox.messages.clear()
    printed = project.cli("watch", "--once", "--notify", inbox.url, "--console-url", CONSOLE, status=status).output
    assert "secret" not in printed
    return inbox.messages


def ask_for_approval(agent, *names):
    for name in names:
        with agent.run(name) as run:
            wanted = failure(run, "wipe", cases(f"private-{name}"))
    return wanted.intent_id


def test_a_storm_is_one_message_and_delays_no_halt(project, inbox):
    project.ship(tools=TOOLS)
    agent = project.connect()
    ask_for_approval(agent, "from-before")
    assert watch(project, inbox) == []

    intent = ask_for_approval(agent, "one")
    [message] = watch(project, inbox)
    assert message["title"] == "eval-ops: A call wants approval"
    assert f"{CONSOLE}/console/agents/eval-ops/effects/{intent}" in message["message"]
    assert "private" not in json.dumps(message)

    ask_for_approval(agent, *(f"storm-{number}" for number in range(15)))
    project.cli("halt", "--reason", "<!channel> too many")
    [message] = watch(project, inbox)
    assert (message["title"], message["type"]) == ("eval-ops: All writes are halted", "failure")
    assert ("too many" in message["message"], "<" in message["message"]) == (True, False)

    project.sql("UPDATE webhook_cursors SET held_until = held_until - 61")
    [message] = watch(project, inbox)
    assert message["title"] == "eval-ops: 15 calls want approval"
    assert "/effects?outcome=AWAITING_APPROVAL" in message["message"]
    assert watch(project, inbox) == []


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_an_incident_is_told_with_the_page_that_acts_on_it_and_no_argument(project, provider, inbox):
    project.write(
        "pay.py", "import backstay\ndef pay(cents):\n if cents < 0: raise backstay.Failed(f'private {cents}')"
    )
    tools = {"pay": {"python": "pay:pay", "schema": schema({"cents": {"type": "integer"}}, ["cents"])}}
    project.ship("one", tools=tools)
    project.set_policy(budgets=[{"tool": "pay", "sum": "cents", "max": 9000, "per": "agent"}])
    agent = project.connect()
    watch(project, inbox)
    for number in range(20):
        with agent.run(f"usual-{number}") as run:
            run.call("pay", {"cents": 0})
    project.ship("two", tools=tools)
    for number in range(15):
        with agent.run(f"new-{number}") as run:
            failure(run, "pay", {"cents": -1})
    [message] = watch(project, inbox)
    assert message["title"] == "eval-ops: r2 is worse"
    assert all(text in message["message"] for text in ("failed calls", "/agents/eval-ops/rollback"))

    provider.script.append("lose")
    with agent.run("large") as run:
        run.call("pay", {"cents": 7654})
        failure(run, "pay", {"cents": 4567})
        run.report_model("another-model")
    with agent.run("lost") as run:
        failure(run, "launch", cases("private"))
    project.cli("rollback", "--reason", "it fails")
    [message] = watch(project, inbox)
    headlines = [paragraph.partition(":")[0] for paragraph in message["message"].split("\n\n")]
    assert headlines == [
        "A budget is spent",
        "r2 has drifted",
        "A write has an unknown outcome",
        "Rolled back from r2 to r1",
    ]
    assert not any(text in message["message"] for text in ("private", "7654", "7,654", "4567", "4,567"))


def test_a_message_that_was_not_taken_is_sent_again_by_one_of_the_senders(project, inbox):
    project.ship()
    watch(project, inbox)
    project.cli("halt")
    inbox.statuses.append(500)
    assert len(watch(project, inbox, status=1)) == 1
    assert watch(project, inbox) == []

    project.sql("UPDATE webhook_cursors SET held_until = 0")
    with closing(open_backend(AGENT, project.database_url)) as backend, ThreadPoolExecutor() as threads:
        list(threads.map(lambda notifier: notifier.step(backend), [Notifier(inbox.url, None) for _ in range(4)]))
    assert [message["message"].splitlines()[-1] for message in inbox.messages] == ["backstay --agent eval-ops status"]


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_a_bad_url_is_refused_without_being_shown(project, inbox):
    project.ship()
    for url in ("nothing://a-secret", "a-secret", "slack://"):
        assert "secret" not in project.cli("watch", "--once", "--notify", url, status=2).output
    project.cli("watch", "--once", "--notify", inbox.url, "--console-url", "example.com", status=2)


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_the_server_notifies_with_links_to_itself(project, inbox):
    project.ship()
    command = [sys.executable, "-m", "backstay", "serve", "--port", "0", "--json", "--notify", inbox.url]
    with subprocess.Popen(command, cwd=project.root, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            wait_until(lambda: project.sql("SELECT 1 FROM webhook_cursors"))
            project.cli("halt")
            [message] = wait_until(lambda: inbox.messages)
        finally:
            server.terminate()
    assert f"{url}/console/agents/eval-ops\n" in message["message"]
