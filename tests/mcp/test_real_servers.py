"""The official client, through the gateway, against real servers."""

import asyncio
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.types import ElicitResult

from backstay.integrations.init.from_mcp import draft_from_server
from backstay.integrations.mcp.messages import CLIENT, VERSION
from tests.support.gateway import GATEWAY, HELLO, ship_draft, ship_tools, start, text
from tests.support.mcp_servers import filesystem_server, git_server
from tests.support.project import wait_until

pytestmark = pytest.mark.parametrize("store_kind", ["sqlite"])

SHOP = [sys.executable, str(Path(__file__).with_name("sdk_server.py"))]


def on_stdio(project, *server):
    return StdioServerParameters(
        command=GATEWAY[0], args=[*GATEWAY[1:], *server], cwd=project.root, env=dict(os.environ)
    )


def on_http(project, *server):
    return json.loads(start(project, "--json", "--port", "0", *server).stdout.readline())["url"]


def test_the_filesystem_server(project, tmp_path):
    (files := tmp_path / "files").mkdir()
    server = filesystem_server(files)
    draft = draft_from_server(server, project.root)
    assert "read_text_file" in draft.proposed_reads
    assert "effect" not in draft.manifest["tools"]["read_text_file"]
    assert "on_error" not in draft.manifest["tools"]["edit_file"]  # Its hints say that its world is closed.
    draft.manifest["tools"]["edit_file"]["on_error"] = "failed"
    del draft.manifest["tools"]["move_file"]
    ship_draft(project, draft)
    note = {"path": str(files / "a.txt")}

    async def use():
        async with Client(on_stdio(project, "--", *server)) as client:
            assert {tool.name for tool in (await client.list_tools()).tools} == draft.manifest["tools"].keys()
            edit = note | {"edits": [{"oldText": "on", "newText": "off"}]}
            assert "ENOENT" in (await client.call_tool("edit_file", edit)).content[0].text
            for _ in range(2):
                assert not (await client.call_tool("write_file", note | {"content": "on"})).is_error
                assert not (await client.call_tool("edit_file", edit)).is_error
            assert (await client.call_tool("read_text_file", note)).structured_content == {"content": "off"}
            move = {"source": note["path"], "destination": str(files / "b.txt")}
            assert (await client.call_tool("move_file", move)).is_error

    asyncio.run(use())
    assert [path.name for path in files.iterdir()] == ["a.txt"]
    assert sorted(project.outcomes()) == ["BLOCKED", "FAILED", *["SUCCEEDED"] * 4]


def test_the_git_server(project, tmp_path):
    repository = tmp_path / "repository"
    subprocess.run(["git", "init", "-q", repository], check=True)
    server = git_server(repository)
    draft = draft_from_server(server, project.root)
    draft.manifest["tools"]["git_add"]["on_error"] = "failed"
    ship_draft(project, draft)
    here = {"repo_path": str(repository)}

    async def use():
        async with Client(on_stdio(project, "--", *server)) as client:
            assert (await client.call_tool("git_add", here | {"files": ["a.txt"]})).is_error
            (repository / "a.txt").write_text("a")
            assert not (await client.call_tool("git_add", here | {"files": ["a.txt"]})).is_error
            assert not (await client.call_tool("git_commit", here | {"message": "First"})).is_error
            project.cli("halt", "--reason", "an incident")
            assert (await client.call_tool("git_create_branch", here | {"branch_name": "late"})).is_error
            assert "First" in (await client.call_tool("git_log", here)).content[0].text

    asyncio.run(use())
    assert not (repository / ".git/refs/heads/late").exists()
    assert sorted(project.outcomes()) == ["BLOCKED", "FAILED", "SUCCEEDED", "SUCCEEDED"]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The SDK's server at a URL, its folder and its draft."""
    folder = tmp_path_factory.mktemp("shop")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = subprocess.Popen([*SHOP, str(port)], cwd=folder)

    def is_up():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    try:
        wait_until(is_up)
        url = f"http://127.0.0.1:{port}/mcp"
        yield url, folder, draft_from_server(url, folder)
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("mode", ["legacy", "auto"])
@pytest.mark.parametrize(("front", "back"), [(on_stdio, "url"), (on_http, "command")])
def test_each_transport_in_each_generation(project, shop, front, back, mode):
    url, folder, draft = shop
    applied = (folder if back == "url" else project.root) / "applied"
    applied.write_text("")
    ship_draft(project, draft)
    progress, changed = [], asyncio.Event()

    async def confirm(context, params):
        return ElicitResult(action="accept", content={"sure": True})

    async def on_progress(done, total, message):
        progress.append(done)

    async def on_message(message):
        if getattr(message, "method", None) == "notifications/tools/list_changed":
            changed.set()

    async def use():
        gateway = front(project, *([url] if back == "url" else ["--", *SHOP]))
        async with Client(gateway, mode=mode, elicitation_callback=confirm, message_handler=on_message) as client:
            assert client.protocol_version == {"legacy": "2025-11-25", "auto": "2026-07-28"}[mode]
            assert len((await client.list_tools()).tools) == 2
            assert (await client.read_resource("shop://hours")).contents[0].text == "9 to 5"
            ordered = await client.call_tool("order", {"item": "tea", "region": "Åland"}, progress_callback=on_progress)
            assert ordered.content[0].text == "ordered tea\u2028in Åland"
            assert (await client.call_tool("refund", {"item": "tea"})).content[0].text == "sure: True"
            assert (progress, project.outcomes()) == ([1], ["SUCCEEDED"] * 2)

            with pytest.raises(MCPError):
                await client.call_tool("order", {"item": "slow"}, read_timeout_seconds=0.5)
            assert "UNKNOWN" in (await client.call_tool("order", {"item": "slow"})).content[0].text

            only_order = {"order": draft.manifest["tools"]["order"]}
            if mode == "legacy":
                ship_tools(project, only_order)
                await asyncio.wait_for(changed.wait(), 10)
            else:
                async with client.listen(tools_list_changed=True) as events:
                    ship_tools(project, only_order)
                    await asyncio.wait_for(anext(aiter(events)), 10)
            assert [tool.name for tool in (await client.list_tools()).tools] == ["order"]

    asyncio.run(use())
    assert applied.read_text().splitlines() == ["tea", "refund tea", "slow"]


@pytest.mark.parametrize("change", ["halt", "retire"])
def test_the_answer_to_a_question_is_fenced_too(project, shop, change):
    url, folder, draft = shop
    (folder / "applied").write_text("")
    ship_draft(project, draft)

    async def confirm(context, params):
        if change == "halt":
            project.cli("halt", "--reason", "an incident")
        else:
            ship_tools(project, {"order": draft.manifest["tools"]["order"]})
            wait_until(lambda: project.outcomes() == ["UNKNOWN"])
        return ElicitResult(action="accept", content={"sure": True})

    async def use():
        async with Client(on_stdio(project, url), elicitation_callback=confirm) as client:
            return await client.call_tool("refund", {"item": "tea"})

    assert ("the agent is halted" if change == "halt" else "no tool refund") in asyncio.run(use()).content[0].text
    assert (folder / "applied").read_text() == ""


def test_tasks_on_the_typescript_sdk(project, monkeypatch):
    modules = Path(filesystem_server(".")[0]).parents[1]
    monkeypatch.setenv("NODE_PATH", str(modules))
    sdk = ["node", str(Path(__file__).with_name("sdk_tasks.cjs"))]
    ship_draft(project, draft_from_server(sdk, project.root))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    project.processes.append(client := subprocess.Popen([*sdk, *GATEWAY, "--", *sdk], cwd=project.root, **pipes))

    def build(target):
        print(target, file=client.stdin, flush=True)
        return json.loads(client.stdout.readline())

    assert [build("site"), build("site")] == ["built site"] * 2
    assert build("broken").endswith("failed")
    assert "backstay resolve" in build("broken")
    assert build("endless").endswith("was cancelled")
    assert "Backstay: UNKNOWN" in build("endless")
    assert project.outcomes() == ["SUCCEEDED", "SUCCEEDED", "UNKNOWN", "UNKNOWN"]

    project.cli("resolve", project.effects()[-1]["id"], "--as", "SUCCEEDED", "--reason", "it was built")
    assert "This call was not sent again" in build("endless")
    assert (project.root / "applied").read_text().split() == ["site", "site", "broken", "endless"]
    client.stdin.close()
    assert client.wait(30) == 0


def test_the_example_in_the_docs(project, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "mcp.md").read_text()
    commands, settings = (re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("sh", "json"))

    def installed(words):
        words = [str(project.root) if word == "/srv/notes-agent" else word for word in words]
        return [*words[: words.index("npx")], *filesystem_server(words[-1])] if "npx" in words else words

    prepare, init = commands.splitlines()
    subprocess.run(shlex.split(prepare), cwd=project.root, check=True)
    project.cli(*installed(shlex.split(init))[1:])
    arguments = installed(json.loads(settings)["mcpServers"]["notes"]["args"])

    async def use():
        host = on_stdio(project, *arguments[1:]).model_copy(update={"cwd": tmp_path})
        async with Client(host) as client:
            await client.call_tool("write_file", {"path": str(project.root / "notes" / "a.txt"), "content": "a"})

    asyncio.run(use())
    assert ((project.root / "notes" / "a.txt").read_text(), project.outcomes()) == ("a", ["SUCCEEDED"])


def test_each_stateless_client_has_its_own_run_and_its_own_view_of_the_tools(project, notes):
    notes.ship(timeout=0.3)
    url = on_http(project, "--", *notes.command)

    def ask(client, method, **params):
        meta = {VERSION: "2026-07-28", CLIENT: {"name": client, "version": "1"}}
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params | {"_meta": meta}}
        return httpx.post(url, json=body, timeout=30).json()["result"]

    def add(client, **args):
        return text(ask(client, "tools/call", name="add", arguments=args))

    assert "UNKNOWN" in add("one", text="a", then="hang")
    assert "reworded retry" in add("one", text="A")
    assert "is UNKNOWN" in add("two", text="a", then="hang")
    assert add("two", text="b") == "note 1"

    for client in ("two", "three"):
        ask(client, "tools/list")
    notes.ship(description="")
    assert ["STALE" in add(client, text="c") for client in ("two", "three")] == [True, True]


def test_init_reaches_a_server_that_wants_a_credential(project, notes, tmp_path, monkeypatch):
    notes.ship()
    monkeypatch.setenv("BACKSTAY_MCP_TOKEN", "a-long-secret")
    url = on_http(project, "--", *notes.command)
    (folder := tmp_path / "second").mkdir()
    init = [*GATEWAY[:-1], "init", "--mcp", url]
    header = "Authorization: Bearer ${BACKSTAY_MCP_TOKEN}"

    assert subprocess.run(init, cwd=folder, capture_output=True).returncode == 2
    drafted = subprocess.run([*init, "--header", header], cwd=folder, capture_output=True, text=True, check=True)
    assert f"--header '{header}' {url}" in drafted.stdout


def test_only_local_clients_reach_the_http_gateway(project, notes, monkeypatch):
    notes.ship()
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
    call = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "add"}}
    url = on_http(project, "--", *notes.command)
    assert url.startswith("http://127.0.0.1:")
    with httpx.Client() as http:
        for header, status in [
            ({"origin": "https://pages.example"}, 403),
            ({"origin": "null"}, 403),
            ({"host": "rebound.example"}, 403),
            ({"content-type": "text/plain"}, 415),
        ]:
            assert http.post(url, json=hello, headers=header).status_code == status
        session = {"mcp-session-id": http.post(url, json=hello).headers["mcp-session-id"]}
        assert http.post(url, json=call).status_code == 400
        assert http.post(url, json=call, headers=session).json()["result"]["content"][0]["text"] == "note 1"
        http.delete(url, headers=session)
        assert http.post(url, json=call, headers=session).status_code == 404

        assert "BACKSTAY_MCP_TOKEN" in project.cli("mcp", "--port", 0, "--host", "0.0.0.0", "x", status=2).stderr
        monkeypatch.setenv("BACKSTAY_MCP_TOKEN", "a secret")
        url = on_http(project, "--", *notes.command)
        assert http.post(url, json=hello).status_code == 401
        assert http.post(url, json=hello, headers={"authorization": "Bearer a secret"}).status_code == 200
    project.processes[-1].terminate()
    assert project.processes[-1].wait(30) == 0
