"""The real MCP servers that tests run."""

from tests.support.programs import installed, installed_from_pypi

FILESYSTEM = "@modelcontextprotocol/server-filesystem@2026.8.31"
GIT = ("mcp-server-git==2026.10.19", "mcp==2.4.1")


def filesystem_server(directory):
    folder = installed("mcp-filesystem", ["npm", "install", "--prefix", ".", "--no-audit", "--no-fund", FILESYSTEM])
    return [str(folder / "node_modules" / ".bin" / "mcp-server-filesystem"), str(directory)]


def git_server(repository):
    python = installed_from_pypi("mcp-git", *GIT) / "python"
    return [str(python), "-m", "mcp_server_git", "--repository", str(repository)]
