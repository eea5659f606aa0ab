import os
import py_compile
from importlib.metadata import version

import pytest

from backstay.core.errors import InvalidInput
from backstay.core.schemas import compile_schema
from backstay.manifest.build import build_bundle

HEAD = "agent: a\nmodel: {id: m}\n"
DERIVED = HEAD + "tools:\n  t:\n    python: jobs:go\n"
GIVEN = DERIVED + "    schema: {type: object}\n"
NO_TOOLS = "agent: a\ntools: {}\n"
GO = {"jobs.py": "def go(ids: list[str]): ...\n"}
KEY = "-----BEGIN " + "PRIVATE KEY-----\n" + "A" * 64 + "\n"


def test_any_spelling_has_one_digest(build):
    plain = build(
        HEAD
        + """sampling: {temperature: 1, top_p: 0.5}
prompts: {system: p.md}
tools:
  t: {python: "jobs:go", schema: s.json, destinations: [a.com, b.com], credentials: {TOKEN: [r, w]}}
files: [notes/a.txt, notes/b.txt]
contract: {state: {writes: 2, reads: [1, 2]}}
""",
        {
            "p.md": "Hi\n",
            "s.json": '{"type":"object","title":"T"}',
            "notes/a.txt": "a\n",
            "notes/b.txt": "b\n",
        }
        | GO,
    )
    files = {
        "backstay.yaml": """# A comment
contract: {in_flight: replan, state: {reads: [2, 1, 2], writes: 2}, queue: {writes: 1, reads: [1]}}
files: ["./notes/**", "*.py", "*.md", "*.json", "*.yaml"]
limits: {timeout: "30", retries: 2}
tools:
  t: {credentials: {TOKEN: [w, r]}, destinations: [B.com, a.com], effect: write,
      schema: ./s.json, python: "jobs:go"}
prompts: {system: notes/../p.md}
sampling: {top_p: 0.50, temperature: 1.0}
"""
        + HEAD,
        "p.md": "Hi\n",
        "s.json": '{\n\t"title": "T",\n\t"type": "object"\n}\n',
        "notes/a.txt": "a\n",
        "notes/b.txt": "b\n",
    } | GO
    windows = build("", {path: text.replace("\n", "\r\n").encode("utf-8-sig") for path, text in files.items()})
    assert windows.spec.digest() == plain.spec.digest()
    assert windows.blobs == plain.blobs


def test_binary_files_are_untouched(build):
    files = {"a.bin": b"\0\r\n", "b.png": b"\x89PNG\r\n", "c.pdf": b"%PDF-1.4\r\n"}
    bundle = build(NO_TOOLS + "files: ['*']", files)
    assert {path: bundle.blobs[digest] for path, digest in bundle.spec.files.items()} == files


def test_code_is_the_local_import_closure(build):
    files = {
        "jobs.py": "import click, venv.x\nfrom pkg.a import x\ndef go():\n    import lazy, space.mod\n",
        "lazy.py": "import importlib, jobs\nimportlib.import_module('named')",
        "pkg/__init__.py": "__all__ = ['starred']",
        "pkg/a.py": "from . import b\nfrom .sub.c import d\nfrom .... import nothing",
        "pkg/sub/c.py": "from ..e import *",
        "undo.py": "import inner",
    } | dict.fromkeys(["named.py", "pkg/b.py", "pkg/e.py", "pkg/starred.py", "space/mod.py", "src/inner.py"], "")
    unused = dict.fromkeys(["other.py", "pkg/unused.py", "venv/pyvenv.cfg", "venv/x.py"], "")
    spec = build(GIVEN + "    compensate: undo:undo\n", files | unused).spec
    assert set(spec.tools["t"].code) == set(files)
    assert spec.files == {}


def test_a_change_to_a_tool_changes_only_that_tool(build):
    manifest = GIVEN + "  u: {python: 'other:go', schema: {}}\nfiles: ['**']\n"
    files = GO | {"other.py": "", "agent.py": "import jobs"}
    a = build(manifest, files).spec.component_digests()
    b = build(manifest, files | {"jobs.py": "def go(): ..."}).spec.component_digests()
    assert [name for name in a if a[name] != b[name]] == ["tools.t"]


def test_globs(project):
    names = ["a.txt", "d/b.txt", "d/e/c.txt", "d/f.md", "odd[1].md"]
    hidden = [".git/x.txt", ".backstay/x.txt", "d/__pycache__/x.txt", "env/pyvenv.cfg", "env/x.txt"]
    for pattern, expected in {
        "**": names,
        ".": names,
        "*.txt": names[:1],
        "**/*.txt": names[:3],
        "d": names[1:4],
        "d/": names[1:4],
        "d/*": ["d/b.txt", "d/f.md"],
        "odd[1].md": ["odd[1].md"],
    }.items():
        manifest = project(NO_TOOLS + f"files: ['{pattern}']", dict.fromkeys(names + hidden, ""))
        (manifest.parent / "d/loop").symlink_to(manifest.parent)
        assert list(build_bundle(manifest).spec.files) == expected, pattern


def test_schema_from_the_signature(build):
    source = '''
        from __future__ import annotations
        from typing import TYPE_CHECKING, Annotated
        from pydantic import BaseModel, Field
        if TYPE_CHECKING:
            from nowhere import Receipt
        print('{"noise"')
        class Place(BaseModel):
            city: str
        async def go(ids: list[str], sha: str, *, schema: Annotated[int, Field(gt=0)] = 3,
                     _to: Place = None, tags: set[str] = {"b", "a", "c"}, loose=1) -> Receipt:
            """Launch.

            Twice."""
        def open_ended(**rest): ...
    '''
    tools = build(
        DERIVED + "    key: '{run.id}:{ids}'\n  u: {python: 'jobs:open_ended'}", {"jobs.py": source}
    ).spec.tools
    assert tools["t"].description == "Launch.\n\nTwice."
    assert tools["t"].schema["properties"]["schema"]["default"] == 3
    assert tools["t"].schema["properties"]["tags"]["default"] == ["a", "b", "c"]
    valid, good = compile_schema(tools["t"].schema).is_valid, {"ids": ["a"], "sha": "s"}
    assert valid(good | {"_to": {"city": "x"}, "loose": []})
    for bad in ({"ids": "a"}, {"sha": None}, {"extra": 1}, {"schema": 0}, {"_to": {}}):
        assert not valid(good | bad)
    assert compile_schema(tools["u"].schema).is_valid({"any": 1})


def test_no_stale_bytecode_is_read_and_nothing_is_written(project):
    manifest = project(DERIVED, {"jobs.py": "import helper\ndef go(old: int): ...", "helper.py": ""})
    source = manifest.with_name("jobs.py")
    py_compile.compile(source)
    stamp = source.stat()
    source.write_text(source.read_text().replace("old", "new"))
    os.utime(source, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    before = set(manifest.parent.rglob("*"))
    assert build_bundle(manifest).spec.tools["t"].schema["required"] == ["new"]
    assert set(manifest.parent.rglob("*")) == before


def test_installed_tools_and_packages_are_pinned(build):
    spec = build(
        HEAD + "runtime: {packages: [Ruamel.YAML, absent == 1.0]}\ntools:\n"
        "  t: {python: 'click:unstyle'}\n  u: {python: 'calendar:book'}\n",
        {"calendar.py": "def book(day: int): ..."},
    ).spec
    assert (spec.tools["t"].code, spec.tools["t"].packages) == ({}, [f"click=={version('click')}"])
    assert spec.tools["u"].schema["required"] == ["day"]
    assert spec.runtime.packages == ["absent==1.0", f"ruamel-yaml=={version('ruamel.yaml')}"]


def test_a_given_schema_needs_no_import_and_an_mcp_tool_no_model(build):
    assert build(GIVEN, {"jobs.py": "raise SystemExit"}).spec.tools["t"].schema == {"type": "object"}
    assert build("agent: a\ntools: {t: {schema: s.yaml}}", {"s.yaml": "type: object"}).spec.model.id is None


@pytest.mark.parametrize(
    ("manifest", "files", "expected"),
    [
        (
            DERIVED,
            {"jobs.py": "\nimport nowhere"},
            ["line 5: tools.t.python", "'nowhere'", "jobs.py, line 2"],
        ),
        (DERIVED, {"jobs.py": "def goo(): ..."}, ["line 5", "jobs has no go", "Did you mean goo?"]),
        (DERIVED, {"jobs.py": "import os; os._exit(7)"}, ["line 5", "status 7"]),
        (DERIVED, {"jobs.py": "import socket\ndef go(s: socket.socket): ..."}, ["no JSON Schema"]),
        (DERIVED, {"jobs.py": "def go(): yield"}, ["generator"]),
        (DERIVED, {"jobs.py": "def go(:"}, ["jobs.py, line 1, is not valid Python"]),
        (DERIVED, {"job.py": ""}, ["no module jobs", "Did you mean job?"]),
        (DERIVED + "    reconcile: jobs:find\n", GO, ["line 6: tools.t.reconcile", "no find"]),
        (DERIVED + "    key: '{id}'\n", GO, ["line 6: tools.t.key", "Did you mean ids?"]),
        (
            DERIVED + "    schema: s.json\n",
            GO | {"s.json": '{"type": 3}'},
            ["line 6", "not a valid JSON Schema"],
        ),
        (
            DERIVED + "    schema: s.json\n",
            GO | {"s.json": '{"a": 1,\n"a": 2}'},
            ["s.json, line 2", "duplicate"],
        ),
        (GIVEN.replace("jobs:go", "jobs.go"), GO, ["module:function"]),
        (GIVEN.replace("model: {id: m}\n", ""), GO, ["model.id: this key is required"]),
        (GIVEN.replace("  t:", "  a b:"), GO, ["line 4", "not a valid name"]),
        (GIVEN + "    timeout: 0\n", GO, ["line 7: tools.t.timeout"]),
        ("agent: a\ntools: {t: {}}", {}, ["tools.t: give"]),
        (NO_TOOLS + "prompts: {s: sytem.md}", {"system.md": ""}, ["line 3", "Did you mean system.md?"]),
        (NO_TOOLS + "prompts: {s: ../p.md}", {}, ["outside the manifest's folder"]),
        (NO_TOOLS + "files: ['*.pyy']", GO, ["files[0]", "matches no file"]),
        (NO_TOOLS + f"files: [{'x' * 300}]", GO, ["files[0]"]),
        (NO_TOOLS + "files: [.git/config]", {".git/config": ""}, ["can't be stored"]),
        (NO_TOOLS + "files: ['**']", {"a/.env.local": ""}, ["a/.env.local is a file of secrets"]),
        (NO_TOOLS + "files: [id]", {"id": KEY}, ["a private key"]),
        (NO_TOOLS + "runtime: {packages: [click>=8]}", {}, ["name==version"]),
        (NO_TOOLS + "runtime: {packages: [no-such-thing]}", {}, ["not installed"]),
        (NO_TOOLS + "contract: {independent: [modle]}", {}, ["Did you mean model?"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_mistakes(refusal, manifest, files, expected):
    message = refusal(manifest, files)
    for part in ["backstay.yaml, line", *expected]:
        assert part in message


@pytest.mark.parametrize("entry", ["files: [link/a.md]", "files: ['**']", "prompts: {s: link/a.md}"])
def test_a_link_cannot_bring_in_an_outside_file(project, entry):
    manifest = project(NO_TOOLS + entry)
    manifest.with_name("link").symlink_to(project("", {"a.md": "x"}).parent)
    with pytest.raises(InvalidInput, match="outside the manifest's folder"):
        build_bundle(manifest)


def test_a_credentials_value_is_refused_wherever_it_is(refusal, monkeypatch):
    secret = "value-made-up-for-this-test"
    monkeypatch.setenv("JOB_TOKEN", secret)
    manifest = DERIVED + "    credentials: {JOB_TOKEN: []}\n"
    for text, files in [
        (manifest + f"    owner: {secret}\n", GO),
        (manifest + "prompts: {s: p.md}\n", GO | {"p.md": secret}),
        (manifest, {"jobs.py": f"def go(): return '{secret}'"}),
        (manifest, {"jobs.py": "import os\ndef go(token=os.environ['JOB_TOKEN']): ..."}),
    ]:
        message = refusal(text, files)
        assert "the value of JOB_TOKEN" in message
        assert secret not in message


@pytest.mark.parametrize("declared", ["", "runtime: {credentials: [JOB_TOKEN]}\n"])
@pytest.mark.parametrize("leaked", [".env", ".env.test", "the environment"])
def test_every_value_of_a_variable_is_refused(refusal, monkeypatch, declared, leaked):
    values = {".env": "q7Zr4m9Xw2Lp8Vt5", ".env.test": "b3Nc6Hd1Jf0Kg7Ys", "the environment": "u5Ea2Wi9Ro4Tx8Mz"}
    monkeypatch.setenv("JOB_TOKEN", values["the environment"])
    files = {name: f"JOB_TOKEN={values[name]}\n" for name in (".env", ".env.test")}
    message = refusal(NO_TOOLS + declared + "prompts: {s: p.md}", files | {"p.md": f"Log in with {values[leaked]}."})
    assert "p.md, line 1, holds the value of JOB_TOKEN" in message


@pytest.mark.parametrize("name", ["openclaw.json", "old-openclaw.json"])
def test_a_key_is_refused_in_a_file_that_is_named_like_openclaws_config(refusal, name):
    key = "glpat-" + "q7Zr4m9Xw2Lp8Vt5b3Nc6Hd1Jf0Kg7Ys"
    assert "holds an API key" in refusal(NO_TOOLS + f"files: [{name}]", {name: f'{{"note": "{key}"}}'})


def test_what_only_looks_like_a_secret_is_stored(build):
    files = {".env.example": "A=", "keys.py": f"HEADER = {KEY.splitlines()[0]!r}"}
    assert set(build(NO_TOOLS + "files: ['*']", files).spec.files) == set(files)
