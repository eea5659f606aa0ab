"""The agent's own code in a release."""

from importlib.metadata import version

import pytest

from backstay.core.mixes import changed_components, structural_conflicts
from backstay.manifest.build import build_bundle
from backstay.manifest.checkout import checkout
from backstay.manifest.diff import diff_specs

HEAD = "agent: a\nmodel: {id: m}\n"
SHOP = HEAD + "entry: shop.app:agent\ntools: {refund: {python: 'shop.tools:refund', schema: {}}}\n"
APP = """
    import os
    from typing import TYPE_CHECKING

    import backstay
    from ruamel.yaml import YAML

    from . import middleware

    if TYPE_CHECKING:
        import pytest
    try:
        import pydantic
    except ImportError:
        import absent

    agent = os.environ["A_KEY_THAT_IS_NOT_SET"]

    def later():
        import msgspec, also_absent
"""
FILES = {
    "shop/__init__.py": "",
    "shop/app.py": APP,
    "shop/middleware.py": "LIMIT = 1\n",
    "shop/tools.py": "import click\ndef refund(): ...\n",
    "shop/unused.py": "import httpx\n",
}


def test_the_entry_brings_its_imports_and_their_versions_without_being_run(build):
    entry = build(SHOP, FILES).spec.entry
    assert list(entry.code) == ["shop/__init__.py", "shop/app.py", "shop/middleware.py"]
    assert entry.packages == [f"{name}=={version(name)}" for name in ("click", "msgspec", "ruamel-yaml")]


def test_an_edit_to_the_agents_own_code_is_another_release(build):
    old, new = build(SHOP, FILES), build(SHOP, FILES | {"shop/middleware.py": "LIMIT = 2\n"})
    assert old.spec.digest() != new.spec.digest()
    assert changed_components(old.spec, new.spec) == ["entry"]
    [change] = diff_specs(old.spec, new.spec, (old.blobs | new.blobs).__getitem__)
    assert change.lines[-2:] == ["-LIMIT = 1", "+LIMIT = 2"]


def test_an_entry_cannot_be_mixed_with_another_version_of_a_tool_that_it_imports(build):
    files = FILES | {"shop/middleware.py": "from shop import tools\n"}
    old, new = build(SHOP, files).spec, build(SHOP, files | {"shop/tools.py": "def refund(): return 1\n"}).spec
    [conflict] = structural_conflicts("r1", old, "r2", new)
    assert conflict.first_components == ["tools.refund", "entry"]


def test_layouts_and_checkouts_have_one_digest(build, tmp_path):
    files = FILES | {"shop/rates.json": "{}", "shop/system.md": "Hello, {user}."}
    more = "files: [%sshop/*.json]\nprompts: {system: {file: %sshop/system.md, variables: [user]}}\n"
    more += "models: {triage: {id: n, sampling: {top_k: 1}}}\n"
    flat = build(SHOP + more % ("", ""), files)
    nested = build(SHOP + more % ("src/", "src/"), {f"src/{path}": text for path, text in files.items()})
    checkout(nested, tmp_path / "out")
    assert flat.spec.digest() == nested.spec.digest() == build_bundle(tmp_path / "out/backstay.yaml").spec.digest()


def test_a_module_in_src_is_not_confused_with_one_beside_it(build):
    manifest = HEAD + "entry: app\ntools: {}\nfiles: [rates.py, src/rates.py]\n"
    texts = [("1", "2"), ("3", "2"), ("1", "3")]
    digests = {build(manifest, {"app.py": "", "rates.py": a, "src/rates.py": b}).spec.digest() for a, b in texts}
    assert len(digests) == 3


def test_a_script_in_a_folder_brings_the_modules_beside_it(build):
    files = {"service/main.py": "import helpers, json\n", "service/helpers.py": "", "service/json.py": ""}
    entry = build(HEAD + "entry: service.main\ntools: {}", files).spec.entry
    assert list(entry.code) == ["service/helpers.py", "service/main.py"]


def test_a_package_on_the_import_path_is_the_projects_own(build, tmp_path, monkeypatch):
    (tmp_path / "libs/billing_rules").mkdir(parents=True)
    (tmp_path / "libs/billing_rules/__init__.py").write_text("RATE = 1\n")
    monkeypatch.syspath_prepend(tmp_path / "libs")
    spec = build(HEAD + "entry: app\ntools: {}", {"app.py": "from billing_rules import RATE\n"}).spec
    assert list(spec.entry.code) == ["app.py", "billing_rules/__init__.py"]


@pytest.mark.parametrize(
    ("lines", "text", "expected"),
    [
        ("entry: app.py:agent", "", "line 4: entry: expected module:name"),
        ("entry: ./src/app.py", "", "write shop.agent:graph"),
        ("entry: ''", "", "expected module:name"),
        ("entry: absent:agent", "", "there is no module absent"),
        ("entry: app:agent", "agnet = 1", "app.py has no agent\nDid you mean agnet?"),
        ("entry: app", "import absent.client", "app.py imports absent, which is not installed here"),
        ("prompts: {s: {file: app.py, variables: [user]}}", "{usr}", "{usr}, which is not among its variables"),
        ("prompts: {s: {file: app.py, variables: [user]}}", "{{user}}", "never uses the variable user"),
        ("prompts: {s: {file: app.py, variables: [user]}}", '{user}\n{"a": 1}', "line 2 of the template has a {"),
        ("prompts: {s: {file: app.py, variables: [user]}}", "{user.__class__}", "not part of a {name}"),
        ("models: {triage: {sampling: {}}}", "", "models.triage: the key id is required"),
        ("models: {triage: {id: m, retires: soon}}", "", "models.triage.retires: expected a date"),
    ],
)
def test_mistakes_in_an_entry_a_template_or_a_model_are_named(refusal, lines, text, expected):
    assert expected in refusal(f"{HEAD}tools: {{}}\n{lines}\n", {"app.py": text})
