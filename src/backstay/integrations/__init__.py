"""Backstay on an agent that already exists: frameworks, MCP servers and configuration files."""
