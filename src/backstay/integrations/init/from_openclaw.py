"""Drafts a manifest for an OpenClaw that already runs. Its own config and workspace are only read."""

import json
import os
from fnmatch import fnmatchcase
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.integrations.init import Draft, agent_name_for
from backstay.integrations.openclaw import OpenClawPlaces, resolve
from backstay.manifest.folder import Folder
from backstay.manifest.openclaw import (
    CONFIG_NAME,
    OpenClawConfig,
    is_secret_key,
    literal_secrets,
    read_config,
    refuse_tokens,
    strings,
    variable_for,
)
from backstay.manifest.reading import MANIFEST_NAME, as_text, dotted
from backstay.manifest.secrets import SecretGuard

FOLDER = "openclaw"
_CONFIG = f"{FOLDER}/{CONFIG_NAME}"
_PLUGIN = f"{FOLDER}/backstay-plugin"
# USER.md, MEMORY.md and memory/ are what the agent learns, so no release holds them and no rollback undoes them.
_PROMPTS = ("AGENTS.md", "SOUL.md", "IDENTITY.md", "BOOT.md")
_LIVE = (*_PROMPTS, "skills/**")
_TOOL_TIMEOUT = 600
_GROUPS = {
    "runtime": "exec process code_execution secrets",
    "fs": "ls read write edit apply_patch",
    "sessions": "sessions sessions_list sessions_history sessions_search conversations_list conversations_send "
    "conversations_turn sessions_send sessions_spawn sessions_yield subagents session_status suggest_task dismiss_task "
    "agents_wait github_identity_status github_publish",
    "memory": "memory_search memory_get",
    "web": "web_search x_search web_fetch",
    "ui": "browser screen theme dashboard terminal portal canvas show_widget",
    "automation": "heartbeat_respond automations gateway plugins openclaw",
    "messaging": "message",
    "nodes": "nodes computer mobile_ui",
    "agents": "agents_list get_goal create_goal update_goal progress_card ask_user skill_workshop",
    "media": "view_image image_generate music_generate video_generate tts pdf",
}
_ALIASES = {"bash": "exec", "cron": "automations"}
_BUILT_IN = [name for names in _GROUPS.values() for name in names.split()]
_READ_ONLY = frozenset(
    {"ls", "read", "sessions_list", "sessions_history", "sessions_search", "conversations_list", "memory_search"}
    | {"memory_get", "web_search", "x_search", "web_fetch", "agents_list", "get_goal", "view_image", "pdf"}
)
# The model reaches most tools through these. They do nothing themselves, and the inner call passes the fence too.
_DISPATCHERS = ("tool_search", "tool_describe", "tool_call", "tool_search_code", "wait")
_FAILS_CLEANLY = _READ_ONLY | {"write", "edit"}


def _plugin_files() -> dict[str, str]:
    folder = package_files("backstay.integrations.openclaw") / "plugin"
    return {file.name: file.read_text(encoding="utf-8") for file in folder.iterdir()}


def draft_from_config(config: Path, root: Path) -> Draft:
    """Drafts a manifest for `root`, with copies of the config, the prompts and the skills."""
    path = config.expanduser().absolute()
    path = path / CONFIG_NAME if path.is_dir() else path
    if (root / _CONFIG).resolve() == path.resolve():
        raise InvalidInput(f"the draft would overwrite {path}", hint="Run `backstay init` in a new folder.")
    other_roots = os.environ.get("OPENCLAW_INCLUDE_ROOTS", "").split(os.pathsep)
    read = read_config(path, tuple(Path(other).expanduser() for other in other_roots if other))
    places = resolve(read, os.environ, root.absolute(), _usual_state(path))
    settings = read.settings()

    guard, notes = _replace_secrets(read, places)
    files, prompts = _workspace_files(places, guard, notes)
    _enable_plugin(read)
    files[_CONFIG] = json.dumps(read.data, indent=2, ensure_ascii=False) + "\n"
    files |= {f"{_PLUGIN}/{name}": text for name, text in _plugin_files().items()}
    notes.append(
        f"{_CONFIG} is a copy of {path}, with its includes in place, no comments, the Backstay plugin on and "
        "skipBootstrap set. From now on, change the copy."
    )
    notes.append("A tool from another plugin or an MCP server is blocked until the manifest and the policy have it.")
    tools = _tool_entries(read)
    database = _portable_path(places.state_path / "state" / "openclaw.sqlite", root)
    manifest = {
        "agent": agent_name_for(root),
        "model": {key: value for key in ("id", "fallbacks") if (value := settings[f"model.{key}"])},
        "prompts": prompts,
        "tools": tools,
        "limits": {"timeout": _TOOL_TIMEOUT},
        "runtime": {
            "openclaw": _CONFIG,
            "watch": [f"{FOLDER}/{folder}/{pattern}" for folder in places.workspaces for pattern in _LIVE],
            "check": ["env", f"OPENCLAW_CONFIG_PATH={_CONFIG}", "openclaw", "config", "validate", "--json"],
        },
        "environment": {
            "workspace": _portable_path(places.workspace, root),
            "browser_profile": places.browser_profile,
            "network": places.network,
            "state_path": _portable_path(places.state_path, root),
        },
        "files": [_PLUGIN],
        "contract": {
            "checks": {
                "database": {"command": ["openclaw", "database", "preflight", "{path}", "--json"], "path": database}
            }
        },
    }
    return Draft(
        {key: value for key, value in manifest.items() if value or key == "tools"},
        files,
        proposed_reads=[name for name in tools if name in _READ_ONLY],
        notes=notes,
        change=["backstay exec -- openclaw gateway run"],
    )


def _usual_state(config: Path) -> Path:
    """Returns OpenClaw's default state folder. A config usually lies in it, as with a profile."""
    if (config.parent / "state").is_dir() or config.parent.name.startswith(".openclaw"):
        return config.parent
    return Path(os.environ.get("OPENCLAW_HOME") or "~").expanduser() / ".openclaw"


def _portable_path(path: Path, root: Path) -> str:
    """Spells a path from the project or the home folder if it can, so that it holds on another machine."""
    for base, prefix in ((root.absolute(), ""), (Path.home(), "~/")):
        if path.is_relative_to(base) and path != base:
            return prefix + path.relative_to(base).as_posix()
    return str(path)


def _replace_secrets(config: OpenClawConfig, places: OpenClawPlaces) -> tuple[SecretGuard, list[str]]:
    """Puts a variable in each secret's place. It returns a guard that knows their values, and a note."""
    values = {name: places.variables.get(name, "") for name in config.variables() if is_secret_key(name)}
    moved = []
    for keys, secret in list(literal_secrets(config.data)):
        name = variable_for(keys)
        while keys[:-1] != ("env", "vars") and values.get(name, secret) != secret:
            name += "_2"
        values[name] = secret
        level: Any = config.data
        for key in keys[:-1]:
            level = level[key]
        level[keys[-1]] = f"${{{name}}}"
        moved.append(f"{name} (was {dotted(keys)})")
    guard = SecretGuard(())
    guard.add(values, values)
    note = f"No secret was copied. Set these in the environment, or in {places.state_path / '.env'}: "
    return guard, [note + ", ".join(moved)] if moved else []


def _workspace_files(
    places: OpenClawPlaces, guard: SecretGuard, notes: list[str]
) -> tuple[dict[str, str], dict[str, str]]:
    files, prompts = {}, {}
    for name, workspace in places.workspaces.items():
        folder = Folder(workspace / MANIFEST_NAME, guard, confined=False)
        for path in folder.watched(_LIVE) if workspace.is_dir() else ():
            copy = f"{FOLDER}/{name}/{path}"
            text = as_text(folder.read(path))
            if text is None:
                notes.append(f"Copy {workspace / path}, which is not text, to {copy}, or `exec` will set it aside.")
                continue
            refuse_tokens(str(workspace / path), text)
            files[copy] = text
            if path in _PROMPTS:
                agent = name.partition("-")[2]
                prompts[f"{agent}.{Path(path).stem.lower()}".lstrip(".")] = copy
    return files, prompts


def _enable_plugin(config: OpenClawConfig) -> None:
    def section(*keys: str) -> Any:
        level = config.data
        for key in keys:
            level = level.setdefault(key, {})
            if not isinstance(level, dict):
                raise InvalidInput(f"{dotted(keys)} in OpenClaw's config is not an object")
        return level

    # Or OpenClaw would write its own templates where a prompt is missing, which is drift.
    section("agents", "defaults")["skipBootstrap"] = True
    plugins = section("plugins")
    if plugins.get("enabled") is False:
        # Plugins must be on for ours to load, and an allowlist keeps the others off.
        plugins |= {"enabled": True, "allow": ["backstay"]}
    elif plugins.get("allow"):
        plugins["allow"] = list(dict.fromkeys([*plugins["allow"], "backstay"]))
    load = section("plugins", "load")
    load["paths"] = list(dict.fromkeys([*load.get("paths", []), f"./{_PLUGIN}"]))
    section("plugins", "entries", "backstay")["enabled"] = True


def _tool_entries(config: OpenClawConfig) -> dict[str, dict[str, Any]]:
    """Returns the manifest's tools. One that OpenClaw never offers does no harm, so only `tools.deny` omits any."""
    denied = [text.lower() for _, text in strings(config.get("tools", "deny"))]
    denied = [name for entry in denied for name in _members(entry)]
    named = [text for key in ("allow", "alsoAllow") for _, text in strings(config.get("tools", key))]
    others = [_ALIASES.get(name, name) for name in named if name.isidentifier() and name.isascii()]
    return {
        # OpenClaw checks the arguments against the real schema, which changes with its version.
        name: {"schema": {"type": "object"}, **({"on_error": "failed"} if name in _FAILS_CLEANLY else {})}
        for name in (*_BUILT_IN, *others)
        if not any(fnmatchcase(name, pattern) for pattern in denied)
    } | {name: {"schema": {"type": "object"}, "effect": "read"} for name in _DISPATCHERS}


def _members(entry: str) -> list[str]:
    if entry.startswith("group:"):
        return _GROUPS.get(entry.removeprefix("group:"), "").split()
    return [_ALIASES.get(entry, entry)]
