import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from backstay.cli import options, output, progress
from backstay.cli.shell import Invocation, manifest_at, pass_invocation
from backstay.core.errors import InvalidInput, Refused, missing_extra
from backstay.manifest.locate import MANIFEST_NAME

if TYPE_CHECKING:
    from backstay.integrations.mcp.upstream import Upstream
    from backstay.runtime.worker import Worker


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
@pass_invocation
def mcp_command(
    cli: Invocation,
    server: tuple[str, ...],
    manifest: Path | None,
    port: int | None,
    host: str,
    headers: tuple[str, ...],
    only_list: bool,
) -> None:
    """Stand between an MCP client and a server, and fence each tool call."""
    from backstay.integrations.mcp import stdio
    from backstay.integrations.mcp.upstream import Upstream, fetch_tools

    progress.end()
    if manifest:
        cli.manifest = manifest_at(manifest).resolve()
    upstream = Upstream.of(list(server), headers, cli.project if manifest else None)
    if only_list:
        tools = fetch_tools(upstream).items()
        output.json({name: {"description": t.get("description"), "schema": t.get("inputSchema")} for name, t in tools})
    elif port is None:
        streams = stdio.take_standard_streams()
        with _worker(cli) as worker:
            stdio.serve_stdio(worker, upstream, streams)
    else:
        _serve_http(cli, upstream, host, port)


def _serve_http(cli: Invocation, upstream: "Upstream", host: str, port: int) -> None:
    try:
        from backstay.integrations.mcp import web
    except ModuleNotFoundError:
        raise missing_extra("mcp", "`backstay mcp --port`") from None
    token = os.environ.get("BACKSTAY_MCP_TOKEN")
    with _worker(cli) as worker, web.listen(host, port, token) as listener:
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}{web.PATH}"
        cli.show({"url": url}, lambda _: output.line(f"Fencing {cli.agent} at {url}"))
        web.serve_http(worker, upstream, listener, token)


@contextmanager
def _worker(cli: Invocation) -> "Iterator[Worker]":
    """One that can serve a release that takes work."""
    from backstay.engine.gateway import gateway_standing
    from backstay.runtime.agent import connect

    if cli.manifest is None and not cli.named_agent:
        # A desktop client starts it in a folder of its own choosing.
        raise InvalidInput(
            f"there is no {MANIFEST_NAME} in {Path.cwd()} or above it", hint="Name the agent's folder: --manifest DIR."
        )
    with connect(cli.agent, url=cli.url, manifest=cli.manifest) as agent:
        active = agent.worker.backend.call(gateway_standing).active
        if active is None:
            hint = "`backstay init --ship` makes the manifest the first release."
            raise Refused(f"no release of {agent.name} is active", hint=hint)
        if not agent.ready():
            agent.worker.check(active)
        yield agent.worker
