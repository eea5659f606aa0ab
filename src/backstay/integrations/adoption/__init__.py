"""`backstay init`: drafting a manifest for an agent that already exists, and shipping it.

`from_python`, `from_mcp`, `from_openclaw` and `starter` each make a `Draft`. `writing` turns one into files.
"""
