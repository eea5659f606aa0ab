import os
import signal
from pathlib import Path

import pytest

from tests.support.postgres import PostgresServer
from tests.support.project import Project
from tests.support.provider import Provider

_SLOW_FOLDERS = ("console", "faults", "integrations", "replay", "simulation")

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

for _name in [name for name in os.environ if name.startswith("BACKSTAY_")]:
    del os.environ[_name]
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    NO_PROXY="127.0.0.1,localhost",
)


@pytest.fixture(scope="session")
def postgres():
    server = PostgresServer()
    yield server
    server.close()


def pytest_generate_tests(metafunc):
    """A test runs on both stores, and a behaviour test over HTTP too, unless it chooses its own `store_kind`."""
    chosen = any("store_kind" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    overridden = len(metafunc._arg2fixturedefs.get("store_kind", ())) > 1
    if "store_kind" in metafunc.fixturenames and not (chosen or overridden):
        over_http = ["http"] if metafunc.definition.path.parent.name == "behaviour" else []
        metafunc.parametrize("store_kind", ["sqlite", "postgres", *over_http], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks what `make test` leaves to `make test-slow`: the slow folders, and behaviour on the other stores."""
    for item in items:
        folder = item.path.relative_to(Path(__file__).parent).parts[0]
        store = item.callspec.params.get("store_kind") if hasattr(item, "callspec") else None
        if folder in _SLOW_FOLDERS or (folder in ("behaviour", "server") and store in ("postgres", "http")):
            item.add_marker("slow")


@pytest.fixture
def store_kind(request):
    return request.param


@pytest.fixture
def database_url(request, store_kind, tmp_path):
    if store_kind != "postgres":
        yield str(tmp_path / "store" / "backstay.db")
        return
    server = request.getfixturevalue("postgres")
    url = server.new_database()
    yield url
    server.drop_database(url)


@pytest.fixture
def provider(monkeypatch):
    provider = Provider()
    monkeypatch.setenv("CLUSTER_URL", provider.url)
    yield provider
    provider.close()


@pytest.fixture
def server(database_url):
    from tests.support.server import ServerThread

    server = ServerThread(database_url)
    yield server
    server.close()


@pytest.fixture
def project(request, tmp_path, store_kind, database_url, provider, monkeypatch):
    monkeypatch.setenv("BACKSTAY_URL", database_url)
    if store_kind == "http":
        server = request.getfixturevalue("server")
        monkeypatch.setenv("BACKSTAY_URL", server.url)
        monkeypatch.setenv("BACKSTAY_TOKEN", server.token("operator", all_agents=True))
    project = Project(tmp_path / "agent", database_url)
    yield project
    provider.proceed.set()
    project.close()
