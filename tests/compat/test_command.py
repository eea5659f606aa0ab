"""`backstay schema check`, in a folder with no agent."""

import json

import pytest
from click.testing import CliRunner

from backstay.cli import main

WRITER = '{"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}'


@pytest.mark.parametrize(
    ("reader", "status", "expected"),
    [
        ("\ufeff" + WRITER + "\r\n", 0, "compatible"),
        ("true", 0, "compatible"),
        ('{"required": ["id", "sha"]}', 1, "incompatible"),
        ('{"type": "object"', 2, None),
        ('{"type": "objet"}', 2, None),
        ("[]", 2, None),
    ],
)
def test_the_verdict_and_the_exit_status(tmp_path, monkeypatch, reader, status, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "writer.json").write_text(WRITER)
    (tmp_path / "reader.json").write_bytes(reader.encode())

    result = CliRunner().invoke(main, ["schema", "check", "writer.json", "reader.json", "--json"])

    found = json.loads(result.stdout)
    assert (result.exit_code, found.get("verdict")) == (status, expected)
    assert (found.get("witness") is not None) == (expected == "incompatible")
    assert list(tmp_path.glob(".backstay")) == []
