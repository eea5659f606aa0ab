import os

import pytest

from tests.support.postgres import PostgresServer
from tests.support.project import Project
from tests.support.provider import Provider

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


@pytest.fixture(params=["sqlite", "postgres"])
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
def project(tmp_path, database_url, provider, monkeypatch):
    monkeypatch.setenv("BACKSTAY_URL", database_url)
    project = Project(tmp_path / "agent", database_url)
    yield project
    provider.proceed.set()
    project.close()
