import pytest

from backstay.core.errors import InvalidInput
from backstay.integrations.init.from_openclaw import draft_from_config
from backstay.manifest.build import build_bundle
from backstay.manifest.checkout import checkout
from backstay.manifest.openclaw import read_config
from tests.support.project import Project

KEY = "sk-ant-" + "a1b2c3d4" * 4
MODEL = "anthropic/claude-sonnet-4-5-20250929"
SECRETS = [
    {"gateway": {"auth": {"token": "hunter2"}}},
    {"channels": {"slack": {"botToken": "${PREFIX}hunter2"}}},
    {"env": {"vars": {"SOME_API_KEY": "hunter2"}}},
    {"models": {"providers": {"p": {"headers": {"X-Org": "hunter2"}}}}},
    {"models": {"providers": {"p": {"baseUrl": "https://me:hunter2@example.com"}}}},
    {"mcp": {"servers": {"s": {"args": ["--api-key", "hunter2"]}}}},
    {"meta": {"note": f"use {KEY}hunter2"}},
]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("STATE_DIR", "WORKSPACE_DIR", "HOME"):
        monkeypatch.delenv(f"OPENCLAW_{name}", raising=False)
    return Project(tmp_path / ".openclaw", None)


@pytest.fixture
def mine(tmp_path):
    return Project(tmp_path / "mine", None)


def build(project, config, **manifest):
    project.write("openclaw.json", config)
    project.write("backstay.yaml", {"agent": "a", "tools": {}, "runtime": {"openclaw": "openclaw.json"}} | manifest)
    return build_bundle(project.root / "backstay.yaml")


def test_includes_merge_as_in_openclaw_and_are_stored(mine, tmp_path):
    mine.write("parts/a.json5", "{allow: ['read'], exec: {host: 'a', ask: 'off'}}")
    mine.write("parts/b.json5", "{$include: '../c.json5', exec: {host: '${HOST}$${NOT_ONE}'},} // b")
    mine.write("c.json5", "{allow: ['write'], key: {source: 'env', id: 'BY_REFERENCE'}}")
    bundle = build(mine, "\ufeff{tools: {$include: ['parts/a.json5', 'parts/b.json5'], allow: ['exec']}}\r\n")
    tools = read_config(mine.root / "openclaw.json").data["tools"]
    assert (tools["allow"], tools["exec"]["ask"]) == (["read", "write", "exec"], "off")
    assert list(bundle.spec.files) == ["c.json5", "openclaw.json", "parts/a.json5", "parts/b.json5"]
    assert bundle.spec.runtime.credentials == ["BY_REFERENCE", "HOST"]
    checkout(bundle, tmp_path / "again")
    assert build_bundle(tmp_path / "again/backstay.yaml").spec.digest() == bundle.spec.digest()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{a: 1,\n b: }", "not JSON5: line 2"),
        ("[]", "one object"),
        ("{$include: 'openclaw.json'}", "includes itself"),
        ("{$include: '../outside.json'}", "outside the config's folder"),
        ("{$include: 'missing.json'}", "can't be read"),
        ("{$include: 3}", "takes a path"),
        ("{a:" * 5000, "nested deeper"),
        ("{agents: {defaults: {model: 'other/model'}}}", "config has other/model, and the manifest has none"),
        ("{\n// token: 'an-older-token'\n}", "line 2, holds a secret"),
        ("{token: 'an-older-token', token: '${TOKEN}'}", "line 1, holds a secret"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_is_refused_with_the_cause(mine, config, cause):
    with pytest.raises(InvalidInput, match=cause):
        build(mine, config)


@pytest.mark.parametrize("config", SECRETS)
def test_a_secret_is_refused_by_a_build_and_replaced_by_a_draft(home, mine, config):
    for manifest in ({}, {"runtime": {}, "files": ["openclaw.json"]}):
        with pytest.raises(InvalidInput, match="can't store a secret") as refusal:
            build(home, config, **manifest)
        assert "hunter2" not in str(refusal.value)
        assert '"${' in refusal.value.hint
    draft = draft_from_config(home.root, mine.root)
    assert "hunter2" not in repr(draft)
    assert build(mine, draft.files["openclaw/openclaw.json"]).spec.runtime.credentials[0] in draft.notes[0]


def test_references_and_settings_are_no_secrets(mine):
    provider = {"apiKey": "$KEY", "maxTokens": 9, "headers": {"Authorization": "Bearer ${KEY}", "Accept": "text/plain"}}
    build(mine, {"p": provider, "auth": {"mode": "token"}, "tokenFile": "/run/token", "session": {"mainKey": "main"}})


def test_a_secret_in_a_prompt_stops_the_draft(home, mine):
    home.write("openclaw.json", {"gateway": {"auth": {"token": "hunter2-hunter2"}}})
    home.write("workspace/AGENTS.md", "Hello.\nThe token is hunter2-hunter2.")
    with pytest.raises(InvalidInput, match=r"AGENTS\.md, line 2"):
        draft_from_config(home.root, mine.root)


def test_the_draft_has_each_agents_prompts_and_no_memory(home, mine):
    home.write(".env", "ROOT=~/agents\n")
    sandbox = {"mode": "all", "docker": {"network": "bridge"}}
    defaults = {"workspace": "${ROOT}", "model": {"primary": MODEL}, "sandbox": sandbox}
    agents = {"defaults": defaults, "entries": {"home": {}, "work": {"workspace": "~/work"}}}
    home.write("openclaw.json", {"agents": agents, "tools": {"deny": ["group:web", "bash"]}})
    for path in ("agents/home/SOUL.md", "agents/home/MEMORY.md", "work/AGENTS.md", "work/skills/a/SKILL.md"):
        home.write(f"../{path}", path)
    draft = draft_from_config(home.root / "openclaw.json", mine.root)
    assert draft.manifest["environment"] == {
        "workspace": "~/agents/home",
        "browser_profile": "openclaw",
        "network": "bridge",
        "state_path": "~/.openclaw",
    }
    assert list(draft.manifest["prompts"]) == ["home.soul", "work.agents"]
    assert "openclaw/workspace-work/skills/a/SKILL.md" in draft.files
    assert "MEMORY" not in repr(draft.files.keys())
    assert {"exec", "web_fetch", "write"} & draft.manifest["tools"].keys() == {"write"}


def test_exec_refuses_to_run_it_on_another_workspace(mine, home, monkeypatch):
    places = {"workspace": "~/.openclaw/workspace", "state_path": "~/.openclaw"}
    build(mine, "{}", environment=places)
    mine.cli("release", "create", "--reason", "a test")
    mine.cli("promote", "r1", "--waive", "eval", "--reason", "a test")
    mine.cli("exec", "--", "sh", "-c", 'echo "$OPENCLAW_STATE_DIR" > workspace/seen')
    assert (home.root / "workspace/seen").read_text() == f"{home.root}\n"
    home.write(".env", "OPENCLAW_WORKSPACE_DIR=/srv/elsewhere\n")
    assert "its workspace is /srv/elsewhere" in mine.cli("exec", "--", "true", status=1).stderr


def test_a_secret_is_never_resolved_into_what_is_attested(home, mine, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2")
    home.write("openclaw.json", {"browser": {"defaultProfile": "${SOME_TOKEN}"}})
    with pytest.raises(InvalidInput, match="the secret SOME_TOKEN"):
        draft_from_config(home.root, mine.root)
