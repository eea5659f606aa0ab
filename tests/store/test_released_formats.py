"""What a released Backstay stored opens, whole, in this one, and its digests are the same."""

import hashlib
from contextlib import closing
from importlib import import_module
from pathlib import Path

import apsw
import pytest

from backstay.store import is_postgres, open_store
from backstay.store.dialect import MIGRATIONS
from tests.support.project import cases, failure

RELEASED_MIGRATIONS = [
    "ab1f6a7ddfa4cd408a171abbf1da77fd0bb480b26a2d0cff8e4bcc1ea36cdd6f",
    "63b93f469e5eeb1f0e0d35449b3411c12159d8fff50483260a487e29ff78577c",
]
HEADS = {
    1: "sha256:3735c92a0796cff222d79226a79c84509cbd558b53e948c3058323b4267ad5c5",
    2: "sha256:1e14f108af6d9f293e5e37885e0ce736e2de443c2988180bfe6948315b508a06",
}
DIGEST = "sha256:4d6f7d56441ede9acdc55efcc7f12a734831ef0522859001a32c0ca66304b753"


def test_a_released_migration_is_never_edited():
    digests = [hashlib.sha256(path.read_text().encode()).hexdigest() for path in MIGRATIONS]

    assert digests[: len(RELEASED_MIGRATIONS)] == RELEASED_MIGRATIONS


def write_store(version, url, monkeypatch, name=None):
    """The fixture is SQLite's. PostgreSQL gets the same rows, in the tables of that format."""
    is_sqlite = not is_postgres(url)
    if is_sqlite:
        Path(url).parent.mkdir()
    with closing(apsw.Connection(url if is_sqlite else ":memory:")) as fixture:
        fixture.execute(Path(__file__).with_name(name or f"format_{version}.sql").read_text()).fetchall()
        if is_sqlite:
            return
        with monkeypatch.context() as released:
            released.setattr(import_module("backstay.store.dialect"), "MIGRATIONS", MIGRATIONS[:version])
            store = open_store(url)
        with closing(store), store.dialect.migrating() as connection:
            for (table,) in fixture.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall():
                columns = [column[1] for column in fixture.execute(f"PRAGMA table_info({table})")]
                connection.script(f"DELETE FROM {table}")
                connection.load(table, columns, fixture.execute(f"SELECT * FROM {table}"))
            for table in ("events", "evidence"):
                connection.continue_ids(table)


@pytest.mark.parametrize("version", HEADS)
def test_a_store_of_each_format_opens_and_goes_on(project, provider, tmp_path, monkeypatch, version):
    write_store(version, project.database_url, monkeypatch)
    project.describe()

    assert project.json("ledger", "verify", "--head", HEADS[version])["ok"]
    assert project.outcomes() == ["SUCCEEDED", "UNKNOWN"]
    [health] = project.json("health")["releases"]
    assert (health["runs"], health["total"]["succeeded"], health["total"]["unknown"]) == (1, 1, 1)
    project.cli("release", "checkout", "r1", tmp_path / "r1")
    assert project.json("release", "create", tmp_path / "r1", "--reason", "again")["digest"] == DIGEST

    project.root = tmp_path / "r1"
    with project.connect().run("nightly") as run:
        assert (run.payload, run.load()) == ({"suite": "x"}, {"done": 1})
        assert run.call("launch", cases("c-1")) == {"job": "job-1"}
        assert failure(run, "launch", cases("c-2")).outcome == "UNKNOWN"
    assert provider.requests == []
