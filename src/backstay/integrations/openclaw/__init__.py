"""Finds where OpenClaw keeps its state and workspaces, by its own order of precedence. `plugin/` is its plugin."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from backstay.core.errors import InvalidInput
from backstay.manifest.openclaw import VARIABLE, OpenClawConfig, is_secret_key, read_dotenv, strings, substitute

WORKSPACE = "workspace"


@dataclass(frozen=True)
class OpenClawPlaces:
    """The folders, browser profile and network that OpenClaw will use on this machine."""

    state_path: Path
    workspaces: dict[str, Path]
    """By the folder beside the config in which a release keeps that workspace's files. The first is the main one."""
    browser_profile: str
    network: str
    variables: dict[str, str]
    """Every variable that OpenClaw will see."""

    @property
    def workspace(self) -> Path:
        """The main workspace."""
        return next(iter(self.workspaces.values()))


def resolve(config: OpenClawConfig, environment: Mapping[str, str], cwd: Path, default_state: Path) -> OpenClawPlaces:
    """Works out OpenClaw's places. Its state is in `default_state` unless the environment moves it."""
    home = Path(environment.get("OPENCLAW_HOME", "").strip() or "~").expanduser()

    def path_of(written: str) -> Path:
        in_home = written == "~" or written.startswith("~/")
        return Path(os.path.normpath(home / written[2:] if in_home else cwd / written))

    moved = environment.get("OPENCLAW_STATE_DIR", "").strip()
    state = path_of(moved) if moved else default_state
    inline = {str(keys[-1]): text for keys, text in strings(config.get("env", "vars"), ("",))}
    variables = {name: text for name, text in inline.items() if not VARIABLE.search(text)}
    variables |= read_dotenv(state) | dict(environment)

    def value(written: str) -> str:
        for name in (name for escape, name in VARIABLE.findall(written) if not escape):
            # What comes of it is attested, and so is stored and shown.
            if is_secret_key(name):
                raise InvalidInput(f"OpenClaw's config puts the secret {name} in a path, a profile or a network")
            if not variables.get(name):
                raise InvalidInput(f"OpenClaw's config needs {name}, which is not set here", hint="Set that variable.")
        return substitute(written, variables)

    shared = config.text("agents", "defaults", "workspace")
    entries = config.get("agents", "entries")
    agents = list(entries) if isinstance(entries, dict) and entries else ["main"]
    workspaces: dict[str, Path] = {}
    for agent in agents:
        if own := config.text("agents", "entries", agent, "workspace"):
            place = path_of(value(own))
        elif len(agents) == 1 or config.get("agents", "entries", agent, "default"):
            written = value(shared) if shared else variables.get("OPENCLAW_WORKSPACE_DIR", "").strip()
            place = path_of(written) if written else state / WORKSPACE
        else:
            place = path_of(value(shared)) / agent if shared else state / f"{WORKSPACE}-{agent}"
        if place not in workspaces.values():
            workspaces[WORKSPACE if len(agents) == 1 else f"{WORKSPACE}-{agent}"] = place
    settings = config.settings()
    profile, network = (value(settings[f"environment.{name}"]) for name in ("browser_profile", "network"))
    return OpenClawPlaces(state, workspaces, profile, network, variables)
