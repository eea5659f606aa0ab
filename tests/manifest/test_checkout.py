import os
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from backstay.core.canonical import digest_bytes
from backstay.core.errors import InvalidInput
from backstay.core.release import Bundle, Prompt, Spec, Tool
from backstay.manifest.build import build_bundle
from backstay.manifest.checkout import checkout
from backstay.manifest.checks import check_bundle
from backstay.manifest.diff import diff_specs

WHOLE = """
agent: eval-ops
model: {id: m, pinned: false, context_window: 1000, tokenizer: t, retires: 2027-09-29, fallbacks: [z, a]}
sampling: {temperature: 0.2}
prompts: {system: prompts/system.md}
tools:
  launch:
    python: cluster:launch
    key: "rerun:{run.id}:{ids}"
    key_lifetime: 86400
    reconcile: cluster:launch
    compensate: cluster:launch
    owner: infra
    approval: true
    destinations: [cluster.example.com]
    credentials: {CLUSTER_TOKEN: [jobs.write]}
    timeout: 5
  quiet: {python: "cluster:launch", description: ""}
  inline: {python: "cluster:launch", schema: {type: object}}
  remote: {schema: schemas/s.yaml, effect: read, on_error: failed, idempotent: true}
limits: {timeout: 10, retries: 0, queue: 5}
runtime: {python: 3.10, packages: [click], check: [./run.sh, -v]}
environment: {workspace: work, browser_profile: ops, network: none, state_path: state}
files: [run.sh, "skills/**"]
contract:
  state: {writes: 2, reads: [1], schema: schemas/s.yaml, reader: "readers:read"}
  queue: {writes: 3, schema: {type: object}}
  checks: {config: {command: [./run.sh], path: config, known_bad: ./bad.json}}
  migrations: [profile-v2]
  in_flight: drain
  independent: [prompts.system]
"""
FILES = {
    "cluster.py": "def launch(ids: list[str]):\n    'Launch.'\n",
    "readers.py": "def read(record): ...\n",
    "prompts/system.md": "Be careful.\nBe brief.\n",
    "schemas/s.yaml": "type: object\ndescription: 😀\nmaximum: 9223372036854775807",
    "bad.json": "{",
    "run.sh": "#!/bin/sh\n",
    "skills/[a]*.md": "é",
    "skills/b.bin": b"\0\r\n",
}


def test_a_checkout_builds_the_same_release(build, tmp_path):
    bundle = msgspec.json.decode(msgspec.json.encode(build(WHOLE, FILES)), type=Bundle)
    checkout(bundle, tmp_path / "out")
    assert build_bundle(tmp_path / "out/backstay.yaml") == bundle
    assert os.access(tmp_path / "out/run.sh", os.X_OK)
    assert not os.access(tmp_path / "out/cluster.py", os.X_OK)
    with pytest.raises(InvalidInput, match="not empty"):
        checkout(bundle, tmp_path / "out")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(JSON, st.text())
@example(
    {"<<": ["=", "null", "1_0", "0o7", "yes", "2027-01-01", "a\x85b", "a\u2028 b", "\ufeff", 1e22]},
    "\x7f\r",
)
@example(["1e3", "09", ":a", "-.5", "😀"], "1e3")
def test_any_setting_survives_a_checkout(value, text):
    tool = Tool({"const": value}, schema_path="s.json", description=text)
    spec = Spec("a", {"t": tool}, sampling={"value": value})
    with tempfile.TemporaryDirectory() as folder:
        checkout(Bundle(spec, {}), Path(folder))
        assert build_bundle(Path(folder, "backstay.yaml")).spec.digest() == spec.digest()


EMPTY = digest_bytes(b"")


@pytest.mark.parametrize(
    "path",
    ["../x", "/x", "a//b", "a/./b", "C:x", "a\\b", "", ".git/config", ".GIT./x", "backstay.yaml", "a\n"],
)
def test_an_unsafe_path_is_never_written(tmp_path, path):
    for bundle in (
        Bundle(Spec("a", {}, files={path: EMPTY}), {EMPTY: b""}),
        Bundle(Spec("a", {}, prompts={"p": Prompt(path, "")}), {}),
        Bundle(Spec("a", {"t": Tool({}, schema_path=path)}), {}),
    ):
        with pytest.raises(InvalidInput):
            checkout(bundle, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("spec", "blobs", "expected"),
    [
        (Spec("a", {}, files={"x": EMPTY}), {}, "lacks the content of x"),
        (Spec("a", {}, files={"x": EMPTY}), {EMPTY: b"1"}, "doesn't match"),
        (Spec("a", {}), {EMPTY: b""}, "none of its files"),
        (Spec("a", {}, files={"x": EMPTY, "x/y/z": EMPTY}), {EMPTY: b""}, "both a file and a folder"),
        (Spec("a", {"t": Tool({}, code={"x": "other"})}, files={"x": EMPTY}), {EMPTY: b""}, "other content"),
        (Spec("a b", {}), {}, "not a valid name"),
        (Spec("a", {"t": Tool({"type": 3})}), {}, "not a valid JSON Schema"),
    ],
)
def test_an_uploaded_bundle_is_checked(spec, blobs, expected):
    with pytest.raises(InvalidInput, match=expected):
        check_bundle(Bundle(spec, blobs))


def test_diff_shows_each_component_line_by_line(build):
    a = build(WHOLE, FILES)
    edits = {
        "prompts/system.md": "Be careful.\nBe bold.\n",
        "cluster.py": FILES["cluster.py"].replace("]):", "], sha: str):"),
        "skills/b.bin": b"\0",
    }
    b = build(WHOLE.replace("0.2", "0.9").replace("remote:", "far:"), FILES | edits)
    read = (a.blobs | b.blobs).__getitem__
    changes = {change.component: change for change in diff_specs(a.spec, b.spec, read)}
    changed = ["sampling", "prompts.system", "tools.inline", "tools.launch", "tools.quiet", "files"]
    assert {name: change.change for name, change in changes.items()} == dict.fromkeys(changed, "changed") | {
        "tools.far": "added",
        "tools.remote": "removed",
    }
    assert changes["prompts.system"].lines[-3:] == [" Be careful.", "-Be brief.", "+Be bold."]
    assert '+  "temperature": 0.9' in changes["sampling"].lines
    assert {'+    "sha": {', "+def launch(ids: list[str], sha: str):"} <= set(changes["tools.launch"].lines)
    assert changes["files"].lines == ["Binary file skills/b.bin differs"]
    assert diff_specs(a.spec, a.spec, read) == []


def test_the_manual_s_example_builds(build):
    manual = Path(__file__).parents[2] / "docs/manifest.md"
    example = manual.read_text().split("```yaml\n")[1].split("```")[0]
    code = "".join(f"def {name}(case_ids): ...\n" for name in ("launch_rerun_job", "find_job", "cancel_job"))
    spec = build(example, {"cluster.py": code, "system.md": "", "agent.py": "graph = 1", "skills/a.md": ""}).spec
    assert set(spec.stored_files()) == {"cluster.py", "agent.py", "skills/a.md"}


def test_a_small_edit_of_a_long_text_is_shown_at_its_line():
    lines = [f"line {number}\n" for number in range(1, 30_001)]
    old, new = "".join(lines), "".join([*lines[:19_999], "edited\n", *lines[20_000:]])
    [change] = diff_specs(*(Spec("a", {}, prompts={"p": Prompt("p.md", text)}) for text in (old, new)), bytes)
    assert change.lines[2:4] == ["@@ -19997,7 +19997,7 @@", " line 19997"]
    assert change.lines[6:8] == ["-line 20000", "+edited"]
