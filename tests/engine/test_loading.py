import asyncio
import importlib
import os
import py_compile
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import msgspec
import pytest

from backstay.core.errors import NotSent, Refused
from backstay.core.release import Runtime
from backstay.engine.loading import CodeLoader
from backstay.manifest.build import build_bundle

MANIFEST = "agent: a\nmodel: {id: m}\ntools:\n  t: {python: '%s', schema: {}}\n"
LAZY = "def go():\n    import helpers\n    from helpers import WHO\n    return helpers.WHO, WHO\n"


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__") or vars(module).get("__path__")):
            del sys.modules[name]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "project"


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(dedent(text))


def bundle(root, files, reference="tools:go", more=""):
    write(root, files | {"backstay.yaml": MANIFEST % reference + more})
    return build_bundle(root / "backstay.yaml")


def release(*args, **kwargs):
    return bundle(*args, **kwargs).spec


def program_imports(root, name="tools"):
    sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    return importlib.import_module(name)


def returning(value):
    return {"tools.py": f"def go(): return {value!r}\n"}


def test_b5_a_worker_with_the_newer_tool_cannot_serve_the_older_release(root):
    r1, r2 = release(root, returning(1)), release(root, returning(2))
    loader = CodeLoader(root)
    assert "on disk" in loader.mismatches(r1)["tools.t"]
    assert loader.mismatches(r2) == {}
    write(root, returning(1))
    for same_process in (loader, CodeLoader(root)):
        assert list(same_process.mismatches(r1)) == ["tools.t"]
        with pytest.raises(Refused, match=r"tools\.t: tools\.py, as this process loaded it"):
            same_process.tool(r1, "t")
        assert same_process.tool(r2, "t").function() == 2
        assert same_process.attest() == r2.stored_files()


@pytest.mark.parametrize("edit", ["change", "remove"])
def test_drafting_changes_nothing_that_a_worker_runs(root, edit):
    spec = release(root, {"tools.py": LAZY, "helpers.py": "WHO = 1", "a.md": "1"}, more="files: [a.md]")
    loader = CodeLoader(root)
    assert loader.mismatches(spec) == {}
    for path in spec.stored_files():
        (root / path).write_text("WHO = 2") if edit == "change" else (root / path).unlink()
    assert loader.mismatches(spec) == {}
    assert loader.tool(spec, "t").function() == (1, 1)


def test_a_listed_module_imported_by_a_computed_name_is_held_too(root):
    source = "import importlib\ndef go(name): return importlib.import_module(name).WHO"
    spec = release(root, {"tools.py": source, "plugin.py": "WHO = 1"}, more="files: [plugin.py]")
    loader = CodeLoader(root)
    assert loader.mismatches(spec) == {}
    write(root, {"plugin.py": "WHO = 2"})
    assert loader.tool(spec, "t").function(name="plugin") == 1


def test_a_closed_loader_holds_nothing(root):
    first = CodeLoader(root)
    assert first.mismatches(release(root, {"tools.py": LAZY, "helpers.py": "WHO = 1"})) == {}
    r2 = release(root, {"helpers.py": "WHO = 2"})
    assert list(CodeLoader(root).mismatches(r2)) == ["tools.t"]
    first.close()
    second = CodeLoader(root)
    assert second.tool(r2, "t").function() == (2, 2)


@pytest.mark.parametrize("program_first", [False, True])
def test_stale_bytecode_is_never_trusted(root, program_first):
    write(root, {"tools.py": "value = 1\ndef go(): return value"})
    py_compile.compile(root / "tools.py")
    stamp = (root / "tools.py").stat()
    spec = release(root, {"tools.py": "value = 2\ndef go(): return value"})
    os.utime(root / "tools.py", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    if program_first:
        assert program_imports(root).go() == 1
        assert "bytecode" in CodeLoader(root).mismatches(spec)["tools.t"]
    else:
        assert CodeLoader(root).tool(spec, "t").function() == 2


IMPORTED = """
import dataclasses
LIMIT = 10
HOSTS = ["a"]
CALLS = []
STATE = {"n": 0}
def hide(function):
    return lambda **args: function(**args)
@dataclasses.dataclass
class Client:
    def send(self): return "v1"
@hide
def go(n=5):
    CALLS.append(n)
    STATE["n"] += 1
    return "sent"
"""


@pytest.mark.parametrize("program_first", [False, True])
def test_modules_are_shared_with_the_program(root, program_first):
    spec, loader = release(root, {"tools.py": IMPORTED}), CodeLoader(root)
    if program_first:
        program_imports(root).go(n=1)
    loader.tool(spec, "t").function(n=2)
    calls = program_imports(root).CALLS
    assert calls == ([1, 2] if program_first else [2])


@pytest.mark.parametrize(
    ("old", "new", "no_bytecode"),
    [
        ('"sent"', '"other"', True),
        ('"v1"', '"v22"', True),
        ("= 10", "= 100", True),
        ('["a"]', '["a", "b"]', True),
        ("n=5", "n=50", True),
        ('"sent"\n', '"sent"\ndef more(): ...', True),
        ("import dataclasses", "import dataclasses; speed = 2", False),
    ],
)
def test_a_module_imported_before_its_file_changed_is_the_old_code(root, monkeypatch, old, new, no_bytecode):
    monkeypatch.setattr(sys, "dont_write_bytecode", no_bytecode)
    r1 = bundle(root, {"tools.py": IMPORTED})
    program_imports(root)
    r2 = bundle(root, {"tools.py": IMPORTED.replace(old, new)})
    loader = CodeLoader(root, (r1.blobs | r2.blobs).__getitem__)
    assert "changed after this process imported it" in loader.mismatches(r2.spec)["tools.t"]
    assert loader.attest() == {}
    assert loader.mismatches(r1.spec) == {}


def test_a_reloaded_module_is_no_longer_vouched_for(root):
    spec, loader = release(root, returning(1)), CodeLoader(root)
    loader.tool(spec, "t")
    write(root, returning(22))
    importlib.reload(sys.modules["tools"])
    with pytest.raises(Refused, match="reloaded"):
        loader.tool(spec, "t")
    assert loader.attest() == {}


@pytest.mark.parametrize("folder", ["", "src/", "pkg/", "space/"])
def test_two_projects_each_get_their_own_modules(tmp_path, folder):
    package = folder.replace("src/", "").replace("/", ".")
    source = LAZY.replace("helpers", f"{package}helpers")
    loaded = []
    for who in "abc":
        files = {f"{folder}tools.py": source, f"{folder}helpers.py": f"WHO = {who!r}", "pkg/__init__.py": ""}
        spec, loader = release(tmp_path / who, files, f"{package}tools:go"), CodeLoader(tmp_path / who)
        loaded.append((loader, loader.tool(spec, "t")))
    assert [tool.function() for _, tool in reversed(loaded)] == [("c", "c"), ("b", "b"), ("a", "a")]


def test_a_tool_outlives_its_loader_with_its_code_intact(root):
    spec = release(root, {"tools.py": LAZY, "helpers.py": "WHO = 1"})
    tool = CodeLoader(root).tool(spec, "t")
    write(root, {"helpers.py": "WHO = 2"})
    assert tool.function() == (1, 1)


def test_a_local_module_does_not_displace_a_standard_one(root):
    spec = release(root, {"calendar.py": "def go(): return 1"}, "calendar:go")
    assert CodeLoader(root).tool(spec, "t").function() == 1
    assert importlib.import_module("calendar").isleap(2028)


def test_a_failed_import_can_be_mended(root):
    loader = CodeLoader(root)
    broken = release(root, {"tools.py": "import nowhere"})
    assert "No module named 'nowhere'" in loader.mismatches(broken)["tools.t"]
    assert loader.attest() == {}
    assert loader.mismatches(release(root, returning(1))) == {}


def test_other_components_are_named(root):
    more = "files: [a.md]\nruntime: {python: 3.1}\ncontract: {state: {reader: 'tools:missing'}}"
    spec, loader = release(root, returning(1) | {"a.md": ""}, more=more), CodeLoader(root)
    (root / "a.md").unlink()
    assert set(loader.mismatches(spec)) == {"files", "runtime", "contract"}
    facts = loader.runtime_facts(["click", "absent==1"])
    assert list(facts.packages) == ["click"]
    for version, fits in ((facts.packages["click"], True), ("0.1", False)):
        changed = msgspec.structs.replace(spec, runtime=Runtime("3", [f"click=={version}"]))
        assert ("runtime" not in loader.mismatches(changed)) == fits


def test_arguments_become_the_annotated_types(root):
    source = """
        import datetime
        from pydantic import BaseModel, Field
        class Place(BaseModel):
            city: str
        async def go(day: datetime.date, to: list[Place], n: int = Field(3)):
            return day.year, to[0].city, n
        def plain(ids: list[str], note: str | None = None, loose=1): ...
    """
    spec = release(root, {"tools.py": source}, more="  u: {python: 'tools:plain', schema: {}}")
    loader = CodeLoader(root)
    tool = loader.tool(spec, "t")
    assert tool.is_async
    assert asyncio.run(tool.function(day="2027-01-02", to=[{"city": "x"}])) == (2027, "x", 3)
    with pytest.raises(NotSent):
        asyncio.run(tool.function(day="soon", to=[]))
    assert loader.tool(spec, "u").function is sys.modules["tools"].plain


def test_threads_import_a_tool_once(root):
    spec = release(root, {"tools.py": "import time\ntime.sleep(0.05)\ndef go(): ..."})
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: CodeLoader(root).tool(spec, "t").function, range(8)))) == 1


SCRIPT = """
import pathlib, sys, msgspec
from backstay.core.release import Spec
from backstay.engine.loading import CodeLoader
print("ran")
speed = 1
def go(): return __name__
here = pathlib.Path(__file__)
old, new = msgspec.json.decode(sys.argv[1], type=list[Spec])
loader = CodeLoader(here.parent, lambda digest, text=here.read_bytes(): text)
here.write_text(here.read_text().replace("speed = " + "1", "speed = 2"))
print(list(loader.mismatches(new)), loader.tool(old, "t").function())
"""


def test_the_main_script_is_not_imported_twice(root):
    new = release(root, {"agent.py": SCRIPT.replace("speed = 1", "speed = 2")}, "agent:go")
    old = release(root, {"agent.py": SCRIPT}, "agent:go")
    command = [sys.executable, "agent.py", msgspec.json.encode([old, new])]
    assert subprocess.check_output(command, cwd=root, text=True) == "ran\n['tools.t'] __main__\n"
