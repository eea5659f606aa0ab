import os
from pathlib import Path

import click

from backstay.cli import options, output, progress
from backstay.cli.shell import Shell, manifest_at, with_shell
from backstay.core.errors import Refused, missing_extra


@click.command("mcp")
@click.argument("server", metavar="(URL | -- COMMAND...)", nargs=-1)
@click.option("--manifest", type=click.Path(exists=True, path_type=Path), help="The manifest. COMMAND runs beside it.")
@click.option("--port", metavar="PORT", type=options.PORT, help="Serve streamable HTTP at /mcp, in place of stdio.")
@click.option(
    "--host",
    metavar="ADDRESS",
    default="127.0.0.1",
    show_default=True,
    help="With --port. Any but loopback needs BACKSTAY_MCP_TOKEN.",
)
@options.headers
@click.option("--list", "only_list", is_flag=True, help="Print the server's tools as a manifest takes them, and exit.")
@with_shell
def command(
    shell: Shell,
    server: tuple[str, ...],
    manifest: Path | None,
    port: int | None,
    host: str,
    headers: tuple[str, ...],
    only_list: bool,
) -> None:
    """Stand between an MCP client and a server, and fence each tool call."""
    from backstay.engine.gateway import gateway_standing
    from backstay.integrations.mcp import stdio
    from backstay.integrations.mcp.draft import fetch_tools
    from backstay.integrations.mcp.upstream import Upstream
    from backstay.runtime.agent import connect

    progress.end()
    folder = None
    if manifest:
        shell.manifest = manifest_at(manifest).resolve()
        folder = shell.manifest.parent
    upstream = Upstream.of(list(server), headers, folder)
    if only_list:
        tools = fetch_tools(upstream).items()
        output.json({name: {"description": t.get("description"), "schema": t.get("inputSchema")} for name, t in tools})
        return
    if port is not None:
        try:
            from backstay.integrations.mcp import web
        except ModuleNotFoundError:
            raise missing_extra("mcp", "`backstay mcp --port`") from None
    streams = stdio.take_standard_streams() if port is None else None
    with connect(shell.agent, url=shell.url, manifest=shell.manifest) as agent:
        active = agent.worker.backend.call(gateway_standing).active
        if active is None:
            raise Refused(
                f"no release of {agent.name} is active",
                hint="`backstay init --ship` makes the manifest the first release.",
            )
        agent.worker.check(active)
        if streams:
            stdio.serve_stdio(agent.worker, upstream, streams)
            return
        token = os.environ.get("BACKSTAY_MCP_TOKEN")
        with web.listen(host, port or 0, token) as listener:
            url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}{web.PATH}"
            shell.show({"url": url}, lambda _: output.line(f"Fencing {agent.name} at {url}"))
            web.serve_http(agent.worker, upstream, listener, token)
