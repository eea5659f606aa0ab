"""A small file or value can't take much memory. Each case runs under a cap on memory and on CPU time."""

import json
import subprocess
import sys

import pytest

CAPPED = """
import resource, sys
from pathlib import Path
from typing import Any
from backstay.core.errors import InvalidInput
from backstay.core.schemas import compile_schema, violation
from backstay.core.values import encode
from backstay.evidence.reports import read_report
from backstay.manifest.build import build_bundle
from backstay.manifest.documents import read_document
from backstay.manifest.openclaw import read_config

def read(path):
    if path.suffix == ".openclaw":
        return read_config(path).variables()
    if path.suffix == ".manifest":
        return build_bundle(path.resolve()).spec.digest()
    if path.name == "arguments":
        return violation(compile_schema({"items": {"type": "string"}}), [1] * 2_000_000)
    return encode(read_document(path, dict[str, Any])) if path.suffix == ".yaml" else read_report(path)

resource.setrlimit(resource.RLIMIT_AS, (700 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in map(Path, sys.argv[1:]):
    try:
        answer = read(path)
        print(answer if isinstance(answer, str) else "read", flush=True)
    except InvalidInput as error:
        print(error.message, flush=True)
"""

LONG = "x" * 1_000_000


def doubling(first, later):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {later.replace('@', f'*a{n}')}\n" for n in range(50))


def inspect_log(details=None, **log):
    return json.dumps({"eval": {"task": "t", **(details or {})}, "status": "success", **log})


def manifest(**parts):
    return json.dumps({"agent": "a", "model": {"id": "m"}, "tools": {"t": {"schema": {"type": "object"}}}} | parts)


FILES = {
    "lists.yaml": (doubling("[x, x]", "[@, @]"), "200,000 values"),
    "merges.yaml": (doubling("{x: 1}", "{<<: [@, @]}"), "200,000 values"),
    "text.yaml": (f"a: &a {LONG[:200_000]}\nb: [{'*a,' * 5000}]", "16 MiB"),
    "keys.yaml": (f"a: &a\n  ? {LONG[:200_000]}\n  : 1\nb: [{'*a,' * 5000}]", "16 MiB"),
    "cycle.yaml": ("a: &a [*a]", "64 levels"),
    "deep.yaml": ("a: " + "[" * 100_000, "64 levels"),
    "large.yaml": ("#" + LONG * 3, "2 MiB"),
    "marks.yaml": ("\ufeff" * 600_000 + "a: 1", "read"),
    "entities.xml": ('<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;">]><testsuite name="&c;"/>', "DOCTYPE"),
    "deep.xml": ("<testsuite>" * 100_000, "100 levels"),
    "counts.xml": ('<testsuite failures="999999999999"/>', "1,000,000 cases"),
    "name.xml": (
        f'<testsuites><testsuite name="{LONG}">'
        + "".join(f'<testcase name="{n}"/>' for n in range(2000))
        + "</testsuite></testsuites>",
        "read",
    ),
    "deep.json": ('{"cases":' + "[" * 1_000_000, "too deeply"),
    "epochs.json": (inspect_log({"dataset": {"sample_ids": [1]}, "config": {"epochs": 10**12}}), "1,000,000 cases"),
    "sample.json": (inspect_log({"dataset": {"sample_ids": [LONG]}, "config": {"epochs": 2000}}), "read"),
    "scorer.json": (inspect_log(samples=[{"id": 1, "scores": {LONG: {"value": [0] * 2000}}}]), "read"),
    "deep.openclaw": ("[" * 1_000_000, "nested"),
    "long.openclaw": (json.dumps({"description": LONG}), "read"),
    "includes.openclaw": (json.dumps({"a": [{"$include": "long.openclaw"}] * 20_000}), "16 MiB"),
    "prompts.manifest": (manifest(prompts={f"p{n}": "long.openclaw" for n in range(2000)}), "64 MiB"),
    "schemas.manifest": (manifest(tools={f"t{n}": {"schema": "long.openclaw"} for n in range(1000)}), "64 MiB"),
    "arguments": ("", '0: 1 is not of type "string"'),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_each_is_read_or_refused_within_the_caps(tmp_path):
    for name, (content, _) in FILES.items():
        (tmp_path / name).write_text(content, encoding="utf-8")

    child = subprocess.run([sys.executable, "-c", CAPPED, *FILES], cwd=tmp_path, capture_output=True, text=True)

    answers = dict(zip(FILES, child.stdout.splitlines(), strict=False))
    assert child.returncode == 0, (list(answers), child.stderr[-500:])
    assert {name: answer for name, answer in answers.items() if FILES[name][1] not in answer} == {}
