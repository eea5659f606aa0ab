"""The MCP gateway. It relays JSON-RPC messages itself, and needs no MCP SDK.

A tool call comes in through `stdio` or `web`, to a `session`. `calls` puts it through the fence, in a run from
`run_pool`, once `server_tools` has checked the server's tools against the release. `forwarding` then sends it over a
`connection`, to a child process (`pipes`) or to a URL (`remote`).
"""
