"""The real MCP servers that tests run, installed at pinned versions into `.tools/` on first use."""

import fcntl
import subprocess
import sys
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools"
FILESYSTEM = "@modelcontextprotocol/server-filesystem@2026.8.31"
GIT = ("mcp-server-git==2026.10.19", "mcp==2.4.1")


def _installed(name, *commands):
    folder = TOOLS / name
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "installed").open("a+") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        marker.seek(0)
        if marker.read() != (wanted := repr(commands[-1])):
            for command in commands:
                subprocess.run(command, cwd=folder, check=True)
            marker.truncate(0)
            marker.write(wanted)
    return folder


def filesystem_server(directory):
    folder = _installed("mcp-filesystem", ["npm", "install", "--prefix", ".", "--no-audit", "--no-fund", FILESYSTEM])
    return [str(folder / "node_modules" / ".bin" / "mcp-server-filesystem"), str(directory)]


def git_server(repository):
    folder = _installed("mcp-git", [sys.executable, "-m", "venv", "."], ["bin/python", "-m", "pip", "install", *GIT])
    return [str(folder / "bin" / "python"), "-m", "mcp_server_git", "--repository", str(repository)]
