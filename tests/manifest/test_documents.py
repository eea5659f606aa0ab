import subprocess
import sys
from typing import Any

import pytest

from backstay.core.errors import InvalidInput
from backstay.core.policy import Policy
from backstay.manifest import documents
from backstay.manifest.build import Manifest
from backstay.manifest.documents import read_document
from backstay.manifest.policy import read_policy
from backstay.manifest.reading import agent_name, find_manifest

HEAD = "agent: a\ntools: {}\n"
BOMB = "sampling:\n  a0: &a0 [x, x]\n" + "".join(f"  a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
MERGE_BOMB = "sampling:\n  a0: &a0 {}\n" + "".join(
    f"  a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 40)
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HEAD + "limits:\n  timout: 3\n", ["line 4", "limits.timout", "Did you mean timeout?"]),
        (HEAD + "agent: b\n", ["line 3", "duplicate key, first given on line 1"]),
        (HEAD + "sampling:\n  a: {b: 1, b: 2}\n", ["line 4", "sampling.a.b: duplicate"]),
        ("agent: a\ntools:\n  t:\n    effect: wrte\n", ["line 4", "tools.t.effect", "Did you mean write?"]),
        (HEAD + "files: a.py\n", ["line 3", "expected a list, found text"]),
        (HEAD + "files:\n  - a\n  - [b]\n", ["line 5", "files[1]"]),
        (HEAD + "limits: {retries: 1.5}\n", ["limits.retries", "a whole number"]),
        (HEAD + "limits: {timeout: .inf}\n", ["not a finite number"]),
        (HEAD + "sampling: {a: !!python/name:os.getcwd ''}\n", ["not supported"]),
        ("agent: a\ntools:\n  t:\n    key: {run.id}\n", ["line 4", "quotes"]),
        ("agent: a\ntools:\n\tt: 1\n", ["line 3", "spaces"]),
        (HEAD + "---\n" + HEAD, ["line 3", "single document"]),
        (HEAD + "files: [\x07]\n", ["line 3", "U+0007"]),
        ("agent:\xa0a\ntools: {}\n", ["Line 1 holds a no-break space"]),
        ("", ["the key agent is required"]),
        ("- a\n", ["expected a mapping"]),
        (HEAD + "sampling: " + "[" * 5000, ["deeper than 64"]),
        (HEAD + "sampling: &a {a: *a}\n", ["deeper than 64"]),
        (HEAD + "sampling: &a {<<: *a}\n", ["deeper than 64"]),
        (HEAD + BOMB, ["more than 200,000 values"]),
        (HEAD + MERGE_BOMB, ["more than 200,000 values"]),
        (HEAD + "#" * 3_000_000, ["limit of 2 MiB"]),
        (HEAD.encode("utf-16"), ["not UTF-8"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_mistake_names_its_place(project, text, expected):
    with pytest.raises(InvalidInput) as caught:
        read_document(project(text), Manifest)
    for part in ["backstay.yaml", *expected]:
        assert part in str(caught.value)


def test_yaml_traps_give_what_was_meant(project):
    text = """
        agent: 007
        model: {id: no, retires: 2027-09-29, pinned: yes}
        runtime: {python: 3.10}
        sampling: {stop: [no, 2027-01-01, 12:30], top_p: 1e-1, logit_bias: {50256: -100}}
        prompts:
        tools:
          a: &shared {owner: ops, approval: true}
          b: {<<: *shared, owner: dev}
    """
    manifest = read_document(project(text.rstrip()), Manifest)
    assert (manifest.agent, manifest.runtime.python) == ("007", "3.10")
    assert (manifest.model.id, manifest.model.retires, manifest.model.pinned) == ("no", "2027-09-29", True)
    assert manifest.sampling == {
        "stop": ["no", "2027-01-01", "12:30"],
        "top_p": 0.1,
        "logit_bias": {"50256": -100},
    }
    assert (manifest.tools["b"].owner, manifest.tools["b"].approval) == ("dev", True)


def test_json_is_read_as_json(tmp_path):
    path = tmp_path / "a.json"
    path.write_text('{\n\t"a":\t"\\ud83d\\ude00\\/",\n\t"n":9223372036854775807,"<<":1E3}')
    assert read_document(path, dict[str, Any]) == {"a": "😀/", "n": 2**63 - 1, "<<": 1000.0}


def test_policy(project):
    text = "destinations: [API.example.com]\napproval: {a: true, b: {required: [x]}}\ntools: []\n"
    assert read_policy(project(text)) == Policy(
        tools=[], destinations=["api.example.com"], approval={"a": True, "b": {"required": ["x"]}}
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("approval:\n  pay_*: true\n", "line 2: approval.pay_*: takes one tool's name"),
        ("limits: {timeout: -1}", "limits.timeout: must be"),
        ("evals: {min_pass_rate: 95}", "0.95"),
        ("gates: {evals: false}", "Did you mean eval?"),
        ("tools:\n#  - pay\n", "line 1: tools: is empty"),
        ("", "is empty"),
    ],
)
def test_policy_mistakes(project, text, expected):
    with pytest.raises(InvalidInput) as caught:
        read_policy(project(text))
    assert expected in str(caught.value)


def test_the_manifest_is_found_from_below(project, tmp_path):
    manifest = project(HEAD, {"a/b/c.txt": ""})
    assert find_manifest(manifest.parent / "a/b") == manifest
    assert find_manifest(tmp_path) is None


@pytest.mark.parametrize(
    "text",
    [b"\xef\xbb\xbf# x\r\nagent: ops # y\r\ntools: [half-edited", "tools: 3\nagent: 'ops'", "{agent: ops}"],
)
def test_agent_name_needs_no_valid_draft(project, text):
    assert agent_name(project(text)) == "ops"


@pytest.mark.parametrize("text", ["agent: ../x\ntools: {}", "agent: a\n  b\ntools: {}", "agent: a\nagent: b\n"])
def test_agent_name_refuses(project, text):
    with pytest.raises(InvalidInput, match="line"):
        agent_name(project(text))


def test_locating_and_checking_import_nothing_heavy(project):
    code = (
        "import sys, pathlib, backstay.manifest.checks, backstay.engine.loading;"
        "from backstay.manifest import reading;"
        "reading.agent_name(pathlib.Path(sys.argv[1])); print({'pydantic', 'ruamel.yaml'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, project(HEAD)], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("start", "piece", "values"),
    [
        ("", "- a\n", 1),
        ("", "k#: a:b\n", 2),
        ("[", "1, ", 1),
        ("[", '{"a":1,"b":[2]},', 6),
        ("", "- {a: b, c: d}\n", 5),
        ("", "- |\n  id,name\n\n  1,a: b\n", 1),
        ("", "- 'it''s 1, 2: [3]'\n", 1),
        ("[", r'{"a, b":"\", c: d"},', 3),
    ],
)
def test_too_many_values_are_refused_before_they_are_parsed(tmp_path, monkeypatch, start, piece, values):
    def read(count):
        pieces = "".join(piece.replace("#", str(number)) for number in range(count // values))
        (path := tmp_path / "a.yaml").write_text(start + pieces + start.replace("[", "]"))
        return read_document(path, Any)

    monkeypatch.setattr(documents, "MAX_VALUES", 300)
    assert len(read(290)) == 290 // values
    monkeypatch.delattr(documents.YAML, "compose")
    with pytest.raises(InvalidInput, match="more than 300 values"):
        read(310)
