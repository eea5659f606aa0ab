"""The MCP gateway. It relays JSON-RPC messages itself, and needs no MCP SDK."""

from backstay.integrations.mcp.draft import draft_from_server

__all__ = ["draft_from_server"]
