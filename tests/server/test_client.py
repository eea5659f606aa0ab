import asyncio
import select
import socket
import socketserver
import ssl
import threading
from base64 import b64encode
from collections import defaultdict, deque
from contextlib import closing

import httpx
import pytest
import trustme

import backstay
from backstay.client import open_backend
from backstay.client.wire import PROTOCOL, PROTOCOL_HEADER
from backstay.control.status import status
from backstay.server import api
from backstay.server.limits import MAX_BATCH_BYTES
from tests.mcp.conftest import Notes
from tests.support.gateway import text
from tests.support.project import AGENT, cases, failure, schema, wait_until
from tests.support.server import ServerThread

pytestmark = pytest.mark.parametrize("store_kind", ["http"])


@pytest.fixture
def faults(project, server, listen, monkeypatch):
    """A proxy in front of the server. By operation, what it does to the next requests."""
    script = defaultdict(deque)

    def forward(path, headers, body):
        waiting = script[path.rpartition("/")[2]]
        fault = waiting.popleft() if waiting else None
        if isinstance(fault, int):
            return fault, {"Location": server.url + path}, b"<h1>The proxy says no</h1>"
        for _ in range(2 if fault == "repeat" else 1):
            answer = client.post(path, content=body, headers={"Authorization": headers["Authorization"]})
        return None if fault == "lose" else (answer.status_code, dict(answer.headers), answer.content)

    project.ship()
    monkeypatch.setenv("BACKSTAY_URL", listen(forward))
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        yield script
        project.close()
        project.agents.clear()


def test_lost_and_repeated_requests_send_once(project, provider, faults):
    for operation in ("enter", "clear", "settle", "leave"):
        faults[operation].extend(["lose", "repeat", "repeat"])
    with project.connect().run("a") as run:
        receipts = [run.call("launch", cases(case)) for case in ("c-1", "c-2")]
    assert len(provider.requests) == 2
    assert [effect["receipt"] for effect in project.effects()] == receipts
    assert project.run_status("a") == "FINISHED"


def test_a_gateways_clearance_that_is_lost_or_repeated_is_the_same_clearance(project, faults):
    notes = Notes(project)
    notes.ship(timeout=2)
    client = notes.client()
    faults["clear"].extend([None, "repeat", "lose"])

    assert [text(client.call("add")) for _ in range(3)] == ["note 1", "note 2", "note 3"]
    assert project.outcomes() == ["SUCCEEDED"] * 3


def test_a_clearance_that_never_arrives_is_not_sent_and_can_be_made_again(project, provider, faults):
    faults["clear"].extend(["lose", "lose"])
    with project.connect().run("a") as run:
        assert (failure(run, "launch", cases("c-1")).outcome, provider.requests) == ("BLOCKED", [])
        wait_until(lambda: project.outcomes() == ["NOT_SENT"])
        run.call("launch", cases("c-1"))
    assert len(provider.requests) == 1


def test_no_proxy_error_loses_a_receipt(project, faults):
    faults["settle"].extend([429, 502, 403, 413, 307])
    with project.connect().run("a") as run:
        receipt = run.call("launch", cases("c-1"))
    wait_until(lambda: project.run_status("a") == "FINISHED")
    assert [(effect["outcome"], effect["receipt"]) for effect in project.effects()] == [("SUCCEEDED", receipt)]


def test_a_command_whose_answer_was_lost_says_so_and_is_not_repeated(project, faults):
    faults["halt"].append("lose")
    assert "may have taken effect" in project.json("halt", status=3)["message"]
    assert project.sql("SELECT count(*) FROM events WHERE kind = 'halted'") == [(1,)]
    faults["status"].extend([307, "lose"])
    assert "Redirects are not followed" in project.json("status", status=3)["hint"]
    assert project.json("status")["halted"]


def test_a_server_of_another_protocol_is_refused_but_for_a_halt(project, server, monkeypatch):
    project.ship()
    monkeypatch.setattr(api, "_HEADERS", [(PROTOCOL_HEADER.encode(), b"1")])

    refusal = project.json("status", status=1)

    assert f"speaks protocol 1, and this client {PROTOCOL}" in refusal["message"]
    assert "same version of Backstay" in refusal["hint"]
    with pytest.raises(backstay.Refused, match="speaks protocol 1"), project.connect().run("a"):
        pass
    project.cli("halt")


def test_a_client_of_another_protocol_is_refused_before_anything_is_done_but_for_a_halt(project, server):
    project.ship()
    headers = {"Authorization": f"Bearer {server.token('operator')}", PROTOCOL_HEADER: "99"}
    with httpx.Client(base_url=f"{server.url}/v1/agents/{AGENT}", headers=headers, trust_env=False) as client:
        assert client.post("/halt", json={"reason": "an incident"}).status_code == 200
        refusal = client.post("/resume", json={"reason": "it is over"})

    assert (refusal.status_code, refusal.json()["error"]) == (409, "OtherProtocol")
    assert project.json("status")["halted"]


def test_with_the_server_down_writes_are_blocked_and_then_recover(project, provider, server):
    project.ship()
    with project.connect().run("a") as run:
        server.stop()
        result = failure(run, "launch", cases("c-1"))
        assert (result.outcome, "can't be reached" in result.reason, provider.requests) == ("BLOCKED", True, [])
        server.start()
        run.call("launch", cases("c-1"))
    assert project.outcomes() == ["SUCCEEDED"]


def test_concurrent_callers_each_get_their_own_answer_with_integers_exact(project):
    project.write("echo.py", "async def echo(n):\n    return {'n': n}\n")
    project.ship(tools={"echo": {"python": "echo:echo", "schema": schema({"n": {"type": "integer"}}, ["n"])}})
    numbers = [2**63 - 1 - step for step in range(40)] + [-(2**63), 2**64 - 1]

    async def together():
        async with project.connect().run("a") as run:
            calls = [run.acall("echo", {"n": n}) for n in ["not a number", *numbers]]
            return await asyncio.gather(*calls, return_exceptions=True)

    refused, *receipts = asyncio.run(together())
    assert (refused.result.outcome, receipts) == ("BLOCKED", [{"n": n} for n in numbers])
    stored = project.effects("--outcome", "SUCCEEDED")
    assert sorted(effect["receipt"]["n"] for effect in stored) == sorted(numbers)


def test_concurrent_callers_share_requests_that_stay_under_the_limit(project):
    project.write("echo.py", "async def echo(text):\n    return text[:3]\n")
    project.ship(tools={"echo": {"python": "echo:echo", "schema": schema({"text": {"type": "string"}}, ["text"])}})
    starts = [f"{number:03}" for number in range(MAX_BATCH_BYTES // 60_000 + 1)]

    async def together():
        async with project.connect().run("a") as run:
            return await asyncio.gather(*(run.acall("echo", {"text": start * 20_000}) for start in starts))

    assert asyncio.run(together()) == starts


def test_the_largest_state_goes_through(project):
    project.ship()
    state = '"' * (2**23 - 1)
    with project.connect().run("a") as run:
        run.save(state)
        assert run.load() == state


def test_a_forked_child_shares_no_connection(project, provider):
    project.ship()
    process = project.spawn("""
        import os
        child = os.fork()
        with agent.run(f"run-{child}") as run:
            for case in range(15):
                run.call("launch", {"case_ids": [f"{child}-{case}"]})
        sys.exit(child and os.waitpid(child, 0)[1])
    """)
    assert (process.wait(), len(provider.requests), set(project.outcomes())) == (0, 30, {"SUCCEEDED"})


def test_errors_arrive_as_they_were_raised(project, database_url, monkeypatch):
    project.create()
    commands = [("promote", "r1", 1), ("why", "nothing", 2)]
    remote = [project.json(*command, status=status) for *command, status in commands]
    monkeypatch.setenv("BACKSTAY_URL", database_url)
    assert remote == [project.json(*command, status=status) for *command, status in commands]
    assert remote[0]["details"]["checks"]


def test_a_token_goes_only_where_it_is_safe(store_kind):
    for url in (
        "http://backstay.invalid",
        "http://127.0.0.1.invalid",
        "https://user:secret@backstay.invalid",
        "https://",
    ):
        with pytest.raises(backstay.InvalidInput) as raised:
            open_backend(AGENT, url, "backstay_0")
        assert "secret" not in str(raised.value)
    with pytest.raises(backstay.Refused, match="BACKSTAY_TOKEN"):
        open_backend(AGENT, "https://backstay.invalid")


def test_tls_is_verified_and_an_idle_client_does_not_hold_up_a_shutdown(database_url, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("backstay.server.serving._SHUTDOWN_SECONDS", 5)
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    server = ServerThread(database_url, tls=(pem, pem))
    try:
        with pytest.raises(backstay.StoreUnavailable, match="SSL_CERT_FILE"):
            server.backend("viewer").call(status)
        authority.cert_pem.write_to_path(tmp_path / "authority.pem")
        monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(tmp_path / "authority.pem"))
        trusting = server.backend("viewer")
        assert [trusting.call(status).agent for _ in range(2)] == [AGENT, AGENT]
        server.stop()
        assert "graceful shutdown exceeded" not in caplog.text
    finally:
        server.close()


def test_connect_takes_a_token(project, server, monkeypatch):
    project.ship()
    monkeypatch.delenv("BACKSTAY_TOKEN", raising=False)
    with project.connect(url=server.url, token=server.token("agent")).run("night") as run:
        assert run.release.id == "r1"


def test_a_proxy_is_only_a_tunnel_and_never_sees_the_token(database_url, tmp_path, monkeypatch):
    authority, pem, heads = trustme.CA(), tmp_path / "server.pem", []
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    server = ServerThread(database_url, tls=(pem, pem))
    port = httpx.URL(server.url).port

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            heads.append(self.request.recv(65536))
            with socket.create_connection(("127.0.0.1", port)) as inner:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {self.request: inner, inner: self.request}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[source].sendall(data)

    with closing(server), socketserver.TCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        monkeypatch.setenv("https_proxy", f"me:p%40ss@127.0.0.1:{proxy.server_address[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setattr("backstay.client.backend.is_loopback", lambda host: False)
        backend = server.backend("viewer")
        assert [backend.call(status).agent for _ in range(2)] == [AGENT, AGENT]

    [head] = heads
    assert head.startswith(b"CONNECT 127.0.0.1:%d " % port)
    assert (b64encode(b"me:p@ss") in head, b"Bearer" in head) == (True, False)


def test_a_socks_proxy_is_refused_without_quoting_its_password(store_kind, monkeypatch):
    monkeypatch.setenv("https_proxy", "socks5://me:hunter2@127.0.0.1:1080")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setattr("backstay.client.backend.is_loopback", lambda host: False)
    with pytest.raises(backstay.InvalidInput, match=r"^HTTPS_PROXY is not a URL such as http://HOST:PORT$"):
        open_backend(AGENT, "https://127.0.0.1", "a-token")


def test_the_clients_requests_are_not_a_tools_own_and_stay_out_of_the_users_log(project, caplog):
    project.write(
        "asking.py",
        "import os\n"
        "from backstay.client import open_backend\n"
        "from backstay.control.status import status\n"
        "def ask():\n"
        f"    open_backend({AGENT!r}, os.environ['BACKSTAY_URL']).call(status)\n"
        "    raise ValueError('nothing was changed')\n",
    )
    project.ship(tools={"ask": {"python": "asking:ask", "schema": schema({}, [])}})
    with caplog.at_level("INFO"), project.connect().run("a") as run:
        result = failure(run, "ask", {})

    assert (result.outcome, "nothing was changed" in result.reason) == ("FAILED", True)
    assert not [record for record in caplog.records if record.name == "httpx"]
