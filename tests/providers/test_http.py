"""The httpx kit, on real sockets."""

import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import httpx
import pytest

from backstay import InvalidInput
from backstay.integrations import http
from tests.support.project import AGENT, failure
from tests.support.shipping import promote

one_store = pytest.mark.parametrize("store_kind", ["sqlite"])

TOOLS = """
    import asyncio
    import backstay
    from backstay.integrations import http

    client = http.Client()

    def send(requests):
        for method, url, *ignore in map(str.split, requests):
            try:
                client.request(method, url, json={})
            except http.ProviderError:
                if not ignore:
                    raise

    async def asend(requests):
        async with http.AsyncClient() as client:
            for method, url, *ignore in map(str.split, requests):
                try:
                    await client.request(method, url, json={})
                except http.ProviderError:
                    if not ignore:
                        raise

    def find(effect):
        client.post(effect.args["requests"][0].split()[1].replace("lose", "200"))
        return backstay.Found()

    def find_by_key(effect):
        return backstay.Found() if http.key_is_live() else None
"""


class Handler(BaseHTTPRequestHandler):
    """`/STATUS`, `/STATUS/LOCATION`, or `/lose`, which drops the connection."""

    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.got.append((self.command, self.path, self.headers["idempotency-key"]))
        status, _, location = self.path[1:].partition("/")
        if status != "lose":
            self.send_response(int(status) if status.isdigit() else 200)
            if location:
                self.send_header("location", unquote(location))
            self.end_headers()
            self.wfile.write(self.server.body)

    do_GET = do_POST

    def log_message(self, *args):
        pass


@pytest.fixture
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server.got, server.body = [], b'{"id": "re_1"}'
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.places = {
            "API": server.url,
            "DOWN": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "UNDECLARED": f"http://localhost:{server.server_port}",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def ship(project, function="send", **tool):
    project.write("calls.py", TOOLS)
    tool = {"python": f"calls:{function}", "schema": {"type": "object"}, "destinations": ["127.0.0.1"]} | tool
    project.ship(tools={"send": tool}, limits={"retries": 1})
    return project.connect()


def requests(api, *lines):
    return {"requests": [re.sub("API|DOWN|UNDECLARED", lambda name: api.places[name[0]], line) for line in lines]}


ENDINGS = [
    (["POST API/201"], "SUCCEEDED", 1),
    (["POST DOWN/201"], "NOT_SENT", 0),
    *(([f"POST API/{status}"], "FAILED", 1) for status in (400, 403, 422, 429)),
    *(([f"POST API/{status}"], "UNKNOWN", 1) for status in (408, 409, 500, 503)),
    (["GET API/503", "POST API/201"], "NOT_SENT", 2),
    (["GET API/404", "POST API/201"], "FAILED", 1),
    (["POST API/201", "POST DOWN/201"], "UNKNOWN", 1),
    (["POST API/201", "POST API/400"], "UNKNOWN", 2),
    (["POST API/201", "GET API/404"], "UNKNOWN", 2),
    (["POST API/lose ignored", "POST API/400"], "UNKNOWN", 2),
    (["POST API/400 ignored", "POST DOWN/201"], "FAILED", 1),
    (["POST UNDECLARED/201"], "NOT_SENT", 0),
    (["POST API/307/API/201"], "SUCCEEDED", 2),
    (["POST API/307/UNDECLARED/201"], "FAILED", 1),
    (["GET API/302/UNDECLARED/200"], "NOT_SENT", 1),
    (["POST API/301/API/200"], "UNKNOWN", 1),
    (["POST API/303/API/200"], "SUCCEEDED", 2),
    (["POST API/303/DOWN/200"], "UNKNOWN", 1),
    (["POST API/303/UNDECLARED/200"], "UNKNOWN", 1),
]


@one_store
@pytest.mark.parametrize("function", ["send", "asend"])
def test_each_ending_and_the_requests_that_it_took(project, api, function):
    agent = ship(project, function)
    for number, (lines, outcome, on_the_wire) in enumerate(ENDINGS):
        api.got.clear()
        with agent.run(f"run-{number}") as run:
            result = run.plan("send", requests(api, *lines)).dispatch()
        assert (result.outcome, len(api.got)) == (outcome, on_the_wire), (lines, result.reason)


def test_d3_a_dropped_connection_is_one_request(project, api):
    with ship(project).run("refund") as run:
        for _ in range(2):
            result = failure(run, "send", requests(api, "POST API/lose"))
            assert result.outcome == "UNKNOWN"
    assert api.got == [("POST", "/lose", result.intent_id)]


@pytest.mark.parametrize(("hours", "resends"), [(23, 2), (25, 0)])
@pytest.mark.parametrize("lifetime", [{"key_lifetime": 24 * 3600}, {}], ids=["stated", "default"])
def test_d4_nothing_is_resent_under_a_key_that_the_provider_has_forgotten(project, api, hours, resends, lifetime):
    with ship(project, idempotent=True, **lifetime).run("refund") as run:
        effect = failure(run, "send", requests(api, "POST API/500")).intent_id
        assert api.got == [("POST", "/500", effect)] * 2
        project.sql("UPDATE intents SET first_sent_at = first_sent_at - :seconds", seconds=hours * 3600)
        assert failure(run, "send", requests(api, "POST API/500")).outcome == "UNKNOWN"
    assert api.got == [("POST", "/500", effect)] * (2 + resends)


@one_store
def test_a_reconciler_knows_whether_the_key_still_lasts(project, api):
    with ship(project, reconcile="calls:find_by_key", key_lifetime=3600).run("refund") as run:
        failure(run, "send", lost := requests(api, "POST API/lose"))
        project.sql("UPDATE intents SET created_at = created_at - 4000")
        assert failure(run, "send", lost).outcome == "UNKNOWN"
        project.sql("UPDATE intents SET created_at = created_at + 1000")
        run.call("send", lost)


@one_store
def test_each_write_has_its_own_key_and_a_retry_keeps_it(project, api):
    with ship(project).run("order") as run:
        lines = ["GET API/200", "POST API/lose ignored", "POST API/lose ignored", "POST API/201", "POST API/201"]
        key = run.plan("send", requests(api, *lines)).dispatch().intent_id
    assert [got[2] for got in api.got] == [None, key, key, f"{key}-2", f"{key}-3"]


@one_store
def test_a_reconciler_may_not_write(project, api):
    with ship(project, reconcile="calls:find").run("refund") as run:
        failure(run, "send", requests(api, "POST API/lose"))
    assert "a reconciler may not POST" in project.json("reconcile")[0]["detail"]
    assert len(api.got) == 1


def test_a_client_that_could_send_unseen_is_refused(api):
    class Retrying(httpx.HTTPTransport):
        __module__ = "httpx_retries.transport"

    with pytest.raises(InvalidInput, match="twice unseen"):
        http.Client(transport=Retrying())
    with http.Client() as client, pytest.raises(InvalidInput, match="only inside a tool"):
        client.post(api.url)


@one_store
def test_the_example_in_the_docs(project, api):
    page = (Path(__file__).parents[2] / "docs" / "outcomes.md").read_text().partition("## Backstay's HTTP client")[2]
    code, tools = (re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("python", "yaml"))
    project.write("payments.py", code.replace("https://pay.example.com", api.url))
    project.write("backstay.yaml", tools.replace("pay.example.com", "127.0.0.1").replace("support", AGENT))
    project.cli("release", "create", "--reason", "a test")
    project.record_eval("r1")
    promote(project, "r1")
    with project.connect().run("ticket-7") as run:
        assert run.call("refund", {"order": "o-1", "cents": 500}) == {"id": "re_1"}
    assert api.got == [("POST", "/refunds", project.effects()[0]["idempotency_key"])]


@one_store
def test_an_error_quotes_no_part_of_a_secret_that_straddles_its_cut(project, api, monkeypatch):
    secret = "q7Zt4Lm9Xw2Rb8Nc5Vd1Hk3P"
    monkeypatch.setenv("SHOP_API_KEY", secret)
    api.body = f"{'no such key ' * 24}{secret}".encode()

    with ship(project).run("a") as run:
        reason = failure(run, "send", requests(api, "POST API/401")).reason

    assert "no such key" in reason
    assert secret[:8] not in reason
