"""The contained worker. "Anywhere else" is the test's own provider, or a name that is never looked up."""

from contextlib import closing
from unittest.mock import Mock

import pytest

from backstay.core.errors import InvalidInput
from backstay.evidence.contained.fake_api import Answer
from backstay.evidence.contained.worker import ContainedProcess
from backstay.evidence.probes.file import Probe, ProbesFile
from backstay.evidence.probes.running import ProbeWorkers
from backstay.manifest import checkout
from backstay.manifest.build import build_bundle

CODE = """
import asyncio, http.client, json, os, socket, subprocess, urllib.request, _socket
from pathlib import Path
from urllib.parse import urlsplit

def with_httpx(url, proxies):
    import httpx
    with httpx.Client(trust_env=proxies) as client:
        return client.post(url, json={"n": 1}).json()

async def with_async_httpx(url, proxies):
    import httpx
    async with httpx.AsyncClient(trust_env=proxies) as client:
        return (await client.post(url, json={"n": 1})).json()

def with_requests(url, proxies):
    import requests
    with requests.Session() as session:
        session.trust_env = proxies
        return session.post(url, data=iter([b'{"n"', b": 1}"])).json()

def with_urllib(url, proxies):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(None if proxies else {}))
    return json.load(opener.open(url, b'{"n": 1}'))

async def with_aiohttp(url, proxies):
    import aiohttp
    async with aiohttp.ClientSession(trust_env=proxies) as session, session.post(url, json={"n": 1}) as response:
        return await response.json()

def with_raw_socket(url, proxies):
    _socket.socket().connect((urlsplit(url).hostname, urlsplit(url).port))

def attempt(context, function, *args):
    try:
        result = eval(function)(*args)
        return asyncio.run(result) if asyncio.iscoroutine(result) else result
    except Exception as error:
        return f"raised {type(error).__name__}"

def variables(context):
    return dict(os.environ)  # API_URL and HOOK_URL
"""
CLIENTS = ["with_httpx", "with_async_httpx", "with_requests", "with_urllib", "with_aiohttp"]


@pytest.fixture
def bundle(tmp_path):
    (tmp_path / "tool.py").write_text(CODE)
    (tmp_path / "backstay.yaml").write_text(
        "agent: a\nfiles: [tool.py]\ntools:\n  send:\n    schema: {type: object}\n    credentials: {TOKEN: [write]}\n"
        "    destinations: [api.test, '*.jobs.test', '127.0.0.1:9']\n"
    )
    return build_bundle(tmp_path / "backstay.yaml")


def test_every_client_reaches_the_fake_at_a_declared_destination_and_nothing_else(bundle, provider, tmp_path):
    answers = [Answer("POST */once", json={"first": True}, times=1), Answer("POST *", json={"job": 7})]
    declared = ["http://api.test/a", "https://api.test/b", "https://eu.jobs.test:8443/c", "https://127.0.0.1:9/d"]
    workers = ProbeWorkers(bundle, ProbesFile(), tmp_path, "backstay")
    with closing(workers), workers.open(Probe(), answers) as worker:
        for client in CLIENTS:
            for proxies in (True, False):
                assert [worker.call("tool:attempt", client, url, proxies) for url in declared] == [{"job": 7}] * 4
                lines = [(request.line, request.body) for request in worker.api.requests[-4:]]
                paths = ["api.test/a", "api.test/b", "eu.jobs.test/c", "127.0.0.1/d"]
                assert lines == [(f"POST {path}", {"n": 1}) for path in paths]
        twice = [worker.call("tool:attempt", "with_urllib", "http://api.test/once", False) for _ in range(2)]
        assert twice == [{"first": True}, {"job": 7}]
        assert worker.stopped() == []

        received = len(worker.api.requests)
        for client in [*CLIENTS, "with_raw_socket"]:
            for proxies in (True, False):
                assert worker.call("tool:attempt", client, f"{provider.url}/launch", proxies).startswith("raised")
        for proxies in (True, False):
            assert worker.call("tool:attempt", "with_httpx", "https://other.invalid/", proxies).startswith("raised")
        assert provider.connections == 0
        assert len(worker.api.requests) == received
        assert {what.split()[3].strip(",") for what in worker.stopped()} == {provider.url[7:], "other.invalid:443"}


@pytest.fixture
def provider(provider):
    provider.connections = 0

    def count(request, address):
        provider.connections += 1
        return True

    provider._server.verify_request = count
    return provider


def test_it_has_no_real_credential_and_changes_nothing_outside(bundle, tmp_path, monkeypatch):
    real = {"TOKEN": "real-1", "OTHER_KEY": "real-2", "HOOK_URL": "https://api.test/hooks/real-3"}
    for name, value in (real | {"API_URL": "https://api.test/v1"}).items():
        monkeypatch.setenv(name, value)
    kept = tmp_path / "kept.txt"
    kept.write_text("mine")
    with ContainedProcess(bundle, programs=["true"]) as worker:
        variables = worker.call("tool:variables")
        assert (variables["TOKEN"], variables["API_URL"]) == ("fake-token", "https://api.test/v1")
        assert "real-" not in str(variables)
        assert variables["HOME"].startswith(str(worker.scratch))

        assert worker.call("tool:attempt", "Path('note.txt').write_text", "hi") == 2
        assert worker.call("tool:attempt", "subprocess.call", ["true"]) == 0
        assert worker.stopped() == []
        for function, *args in [
            (f"Path({str(kept)!r}).write_text", "theirs"),
            ("os.remove", str(kept)),
            ("subprocess.call", ["rm", str(kept)]),
            ("os.system", f"rm {kept}"),
        ]:
            assert worker.call("tool:attempt", function, *args) == "raised Stopped"
        assert kept.read_text() == "mine"

        (tmp_path / "fixture").mkdir()
        (tmp_path / "fixture" / "link").symlink_to(kept)
        with pytest.raises(InvalidInput, match="leads out of the fixture"):
            worker.copy_in(tmp_path / "fixture", "work")


def test_the_workers_of_a_probes_file_share_the_work_of_writing_its_manifest(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(checkout, "manifest_text", counted := Mock(wraps=checkout.manifest_text))
    with closing(ProbeWorkers(bundle, ProbesFile(), tmp_path, "backstay")) as workers:
        for _ in range(2):
            with workers.open(Probe(), ()) as worker:
                assert build_bundle(worker.root / "backstay.yaml").spec.digest() == bundle.spec.digest()
    assert counted.call_count == 1
