import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import backstay
from backstay.server.openapi import all_operations
from tests.support.programs import installed_from_pypi
from tests.support.project import AGENT, cases

# It pins an older jsonschema-rs than Backstay's, so it lives in an environment of its own.
SCHEMATHESIS = "schemathesis==4.32.5"


@pytest.mark.parametrize("store_kind", ["http"])
def test_every_operation_is_documented(server):
    document = httpx.get(f"{server.url}/openapi.json", trust_env=False).json()
    assert {path["post"]["operationId"] for path in document["paths"].values()} == {"batch", *all_operations()}
    assert document["components"]["schemas"]["HaltArguments"]["properties"]["reason"]["type"] == "string"


def test_a_fresh_server_finds_every_module_that_declares_operations():
    sources = "".join(path.read_text() for path in Path(backstay.__file__).parent.rglob("*.py"))
    declared = re.findall(r"^@(?:hot_)?operation.*\n(?:async )?def (\w+)", sources, re.MULTILINE)
    script = "from backstay.server.openapi import all_operations; print(*all_operations())"
    assert set(subprocess.check_output([sys.executable, "-c", script], text=True).split()) == set(declared)


@pytest.mark.parametrize("store_kind", ["postgres"])
def test_generated_requests_meet_no_server_error(project, server, tmp_path):
    """On PostgreSQL, which is the stricter about text and integers."""
    project.ship()
    with project.connect().run("a") as run:
        run.call("launch", cases("c-1"))
    # Real names, so that requests get past "there is no such release".
    known = {"path.agent": AGENT, "body.release": "r1", "body.run": "a", "body.intent_id": project.effects()[0]["id"]}
    (tmp_path / "schemathesis.toml").write_text(
        "[parameters]\n" + "".join(f'"{k}" = "{v}"\n' for k, v in known.items())
    )
    options = f"""--phases fuzzing --seed 6 --max-examples {os.environ.get("FUZZ_EXAMPLES", 5)} --no-shrink
        --checks not_a_server_error,status_code_conformance,response_schema_conformance
        --generation-database none --suppress-health-check all --generation-with-security-parameters false"""
    header = f"Authorization: Bearer {server.token('operator')}"
    program = installed_from_pypi("schemathesis", SCHEMATHESIS) / "schemathesis"
    command = [program, "run", f"{server.url}/openapi.json", "--header", header, *options.split()]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert project.sql("SELECT count(*) FROM events WHERE kind = 'halted'") != [(0,)]
    project.cli("ledger", "verify")
