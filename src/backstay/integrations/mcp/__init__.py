"""The MCP gateway. It relays JSON-RPC messages itself, and needs no MCP SDK.

A tool call comes in through `stdio` or `web`, to a `session`. `calls` puts it through the fence, in a run that `seats`
holds, while `pins` checks the server's tools. A `carrier` takes it over a `link`: a `process`, or a `remote` URL.
"""
