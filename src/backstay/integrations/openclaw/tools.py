"""OpenClaw's built-in tools, and which of them a config leaves on."""

from fnmatch import fnmatchcase
from typing import Any

from backstay.manifest.openclaw import Config, strings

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

LOOK_ONLY = frozenset(
    {"ls", "read", "sessions_list", "sessions_history", "sessions_search", "conversations_list", "memory_search"}
    | {"memory_get", "web_search", "x_search", "web_fetch", "agents_list", "get_goal", "view_image", "pdf"}
)
# The model reaches most tools through these. They do nothing themselves, and the inner call passes the fence too.
_GO_BETWEENS = ("tool_search", "tool_describe", "tool_call", "tool_search_code", "wait")
_FAILS_CLEANLY = LOOK_ONLY | {"write", "edit"}


def tool_entries(config: Config) -> dict[str, dict[str, Any]]:
    """Declaring a tool that OpenClaw never offers does no harm, so only `tools.deny` leaves one out."""
    denied = [text.lower() for _, text in strings(config.get("tools", "deny"))]
    denied = [name for entry in denied for name in _members(entry)]
    named = [text for key in ("allow", "alsoAllow") for _, text in strings(config.get("tools", key))]
    others = [_ALIASES.get(name, name) for name in named if name.isidentifier() and name.isascii()]
    return {
        # OpenClaw checks the arguments against the real schema, which changes with its version.
        name: {"schema": {"type": "object"}, **({"on_error": "failed"} if name in _FAILS_CLEANLY else {})}
        for name in (*_BUILT_IN, *others)
        if not any(fnmatchcase(name, pattern) for pattern in denied)
    } | {name: {"schema": {"type": "object"}, "effect": "read"} for name in _GO_BETWEENS}


def _members(entry: str) -> list[str]:
    if entry.startswith("group:"):
        return _GROUPS.get(entry.removeprefix("group:"), "").split()
    return [_ALIASES.get(entry, entry)]
