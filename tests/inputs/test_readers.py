"""Every reader, over files as people save them and over damaged ones.

`FUZZ_ROUNDS=20000 pytest tests/inputs/test_readers.py` goes on for longer.
"""

import io
import json
import os
import random
import re
import zipfile
from contextlib import suppress

import pytest

from backstay.compat import check_schemas
from backstay.core.errors import InvalidInput
from backstay.core.release import Schema
from backstay.core.values import encode
from backstay.evidence.probes.file import read_probes
from backstay.evidence.reports import read_report
from backstay.manifest.build import build_bundle
from backstay.manifest.documents import read_document
from backstay.manifest.openclaw import read_config
from backstay.manifest.policy import read_policy

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))

MANIFEST = """\
agent: eval-ops
model: {id: anthropic/claude-sonnet-4-5-20250929, retires: 2030-01-02, context_window: 1000, fallbacks: [a/b]}
sampling: {temperature: 0.2, max_tokens: 1024}
prompts:
  system: system.md
tools:
  launch:
    schema: schema.json
    key: "rerun:{run.id}:{ids}"
    owner: café
    timeout: 5
    destinations: [cluster.example.com]
    credentials: {CLUSTER_TOKEN: [jobs.write]}
limits: {timeout: 30, retries: 2, queue: 1000}
runtime: {python: "3.11", packages: [click], check: [ls]}
environment: {workspace: work, network: none}
files: ["*.md"]
contract:
  state: {writes: 2, reads: [1, 2], schema: {type: object}}
  migrations: [profile-v2]
"""
POLICY = """\
destinations: ["*.example.com"]
credentials: {CLUSTER_TOKEN: [jobs.write]}
limits: {timeout: 30, retries: 1}
arguments: {launch: {properties: {ids: {maxItems: 3}}}}
approval: {launch: true}
evals: {min_pass_rate: 0.95, suites: [café]}
canary: {failed_margin: 0.1, min_seconds: 5}
"""
PROBES = """\
env: {URL: "https://cluster.example.com"}
fixture: .
probes:
  one:
    tool: launch
    args: {ids: [café]}
    answers: [{request: POST */jobs, status: 201, json: {job: 1}, times: 2}]
    expect: {calls: [{tool: launch, effect: write}], requests: [{request: POST *, body: {ids: ["*"]}}]}
"""
JUNIT = """\
<?xml version="1.0" encoding="utf-8"?>
<testsuites><testsuite name="café" tests="3" failures="1" skipped="1">
<properties><property name="release_digest" value="sha256:ab"/></properties>
<testcase classname="m" name="a"/><testcase name="b"><failure message="no"/></testcase>
<testcase name="c" assertions="0"><skipped/></testcase>
</testsuite></testsuites>
"""
IDS = {"type": "array", "items": {"$ref": "#/$defs/id"}, "maxItems": 3, "default": ["café"]}
SCHEMA = {"type": "object", "properties": {"ids": IDS, "n": {"minimum": 1, "multipleOf": 2}}, "required": ["ids"]}
SCHEMA |= {"$defs": {"id": {"anyOf": [{"pattern": "^c[a-zé]{1,5}$"}, {"enum": [1, None]}]}}}
SAMPLES = [{"id": 1, "epoch": 1, "scores": {"match": {"value": "C"}, "judge": {"value": [0.5]}}}]
TASK = {"task": "café", "dataset": {"sample_ids": [1, 2]}, "config": {"epochs": 1}, "metadata": {"pass_score": 0.5}}
INSPECT = {"eval": TASK, "status": "success", "results": {"total_samples": 2}}
RESULT = {"success": True, "testCase": {"assert": [{"type": "equals"}]}, "vars": {"q": "café"}, "provider": {"id": "p"}}
EVALUATED = {"name": "a", "assertions": {"ok": {"value": True}}, "scores": {"s": {"value": 0.5}}}
DEFAULTS = {"model": {"primary": "a/b", "fallbacks": ["c"]}, "workspace": "café"}
DOCUMENTS = {
    "schema.json": SCHEMA,
    "openclaw.json": {"agents": {"defaults": DEFAULTS}, "key": "${KEY}", "more": {"$include": ["schema.json"]}},
    "plain.json": {"suite": "café", "cases": [{"name": "a", "status": "passed", "detail": "fine"}]},
    "inspect.json": INSPECT | {"samples": SAMPLES},
    "promptfoo.json": {"results": {"results": [RESULT], "stats": {"successes": 1}}, "config": {"metadata": {}}},
    "pydantic.json": {"name": "café", "cases": [EVALUATED], "experiment_metadata": {"pass_score": {"s": 0.4}}},
}
TEXTS = {"backstay.yaml": MANIFEST, "policy.yaml": POLICY, "probes.yaml": PROBES, "junit.xml": JUNIT}
TEXTS |= {"system.md": "Re-run\nthe café's cases.\n"}
TEXTS |= {name: json.dumps(value, indent=1, ensure_ascii=False) + "\n" for name, value in DOCUMENTS.items()}

ODD_VALUES = ['""', "null", "[]", "{}", "[[]]", "[null]", "true", "0", "-1", "0.5", "1e308", "1e999", "9" * 30, "NaN"]
ODD_VALUES += ['"\\u0000"', '"\\ud800"', '".."', '"/"', '"**"', '"{"', '"("', '"#"', '"a:b"', '"²"', '"~nobody/x"']
ODD_VALUES += [f'"{"x" * 5000}"', '{"a": 1}', "*a", "&a [*a]", "!!binary x", ".inf"]
_WORD = re.compile(rb'"[^"\n]*"|[\w./*-]+')


def archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for name, value in (("header.json", INSPECT), ("summaries.json", SAMPLES)):
            file.writestr(zipfile.ZipInfo(name), json.dumps(value), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def read(path):
    """As the JSON that would be stored or sent."""
    match path.name:
        case "backstay.yaml" | "system.md":
            return build_bundle(path.with_name("backstay.yaml")).spec.digest()
        case "schema.json":
            verdict = check_schemas(read_document(path, Schema), SCHEMA)
            return encode(verdict), read(path.with_name("backstay.yaml"))
        case "openclaw.json":
            config = read_config(path)
            return encode([config.data, config.settings(), sorted(config.variables())])
    return encode({"policy.yaml": read_policy, "probes.yaml": read_probes}.get(path.name, read_report)(path))


def damaged(content, chance):
    start = chance.randrange(len(content))
    match chance.randrange(8):
        case 0:
            return content[:start]
        case 1:
            return content[:start] + chance.randbytes(1) + content[start + 1 :]
        case 2:
            return content[:start] + content[max(0, start + chance.randint(-20, 20)) :]
    word = chance.choice(list(_WORD.finditer(content)))
    return content[: word.start()] + chance.choice(ODD_VALUES).encode() + content[word.end() :]


@pytest.fixture
def folder(tmp_path):
    for name, text in TEXTS.items():
        (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "inspect.eval").write_bytes(archive())
    return tmp_path


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_reads_the_same_however_it_was_saved(folder, name):
    path, text = folder / name, TEXTS[name]
    clean = read(path)
    for saved in ("\ufeff" + text, text.replace("\n", "\r\n"), "\ufeff" + text.replace("\n", "\r")):
        path.write_bytes(saved.encode())
        assert read(path) == clean
    for encoding in ("utf-16", "cp1252"):
        path.write_bytes(text.encode(encoding))
        try:
            found = read(path)
        except InvalidInput as error:
            found = clean if name in error.message else error
        assert found == clean


@pytest.mark.parametrize("name", [*(name for name in TEXTS if name != "system.md"), "inspect.eval"])
def test_a_damaged_file_is_read_or_clearly_refused(folder, name):
    path, chance = folder / name, random.Random(name)
    content = path.read_bytes()
    faults = {}
    for _ in range(ROUNDS):
        path.write_bytes(data := damaged(content, chance))
        try:
            with suppress(InvalidInput):
                read(path)
        except Exception as error:
            faults.setdefault(repr(error)[:120], set(data.splitlines()) - set(content.splitlines()))
    assert not faults, "\n".join(f"{error}: {str(lines)[:200]}" for error, lines in faults.items())
