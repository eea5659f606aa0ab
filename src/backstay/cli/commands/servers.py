"""The commands that run a server: `serve`, with `token` for its callers, and `mcp`."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from backstay.cli import ids, options, output, progress
from backstay.cli.invocation import Group, Invocation, manifest_at, pass_invocation, show_list
from backstay.client import is_server, local_actor
from backstay.control.tokens import TRUST_SECONDS, NewToken, Token, create_token, list_tokens, revoke_token
from backstay.core.errors import InvalidInput, Refused, missing_extra
from backstay.engine.operations import Role
from backstay.manifest.reading import MANIFEST_NAME
from backstay.store import open_store

if TYPE_CHECKING:
    from backstay.integrations.mcp.upstream import Upstream
    from backstay.runtime.worker import Worker
    from backstay.server.serving import Server


@click.command("serve")
@click.option("--host", metavar="ADDRESS", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    metavar="PORT",
    type=options.PORT,
    default=8470,
    show_default=True,
    help="0 takes any free one.",
)
@click.option(
    "--tls", nargs=2, type=options.EXISTING_FILE, metavar="CERT KEY", help="Serve HTTPS with these PEM files."
)
@click.option(
    "--webhook",
    "webhooks",
    metavar="URL",
    multiple=True,
    envvar="BACKSTAY_WEBHOOKS",
    help="Send a program signed events there, such as approvals wanted, verdicts and halts. Repeats.",
)
@options.notify
@options.console_url
@click.option(
    "--rate", metavar="N", type=click.IntRange(1), default=1000, show_default=True, help="Requests a second, per token."
)
@click.option(
    "--watch-every",
    type=options.Seconds(0, 86400),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="Between rounds of `watch`. 0 leaves watching to another process.",
)
@click.option(
    "--no-release-code",
    is_flag=True,
    help="Run no reconciler, compensator or reader here. It turns `watch` off too, so run that elsewhere.",
)
@click.option(
    "--link/--no-link",
    default=None,
    help="Print a link that signs in to the console as an operator. By default, on loopback or at a terminal.",
)
@pass_invocation
def serve_command(
    cli: Invocation,
    host: str,
    port: int,
    tls: tuple[Path, Path] | None,
    webhooks: tuple[str, ...],
    notify: tuple[str, ...],
    console_url: str | None,
    rate: int,
    watch_every: float,
    no_release_code: bool,
    link: bool | None,
) -> None:
    """Serve every agent in the store over HTTP, with the console, to callers who have a token."""
    try:
        from backstay.client.wire import is_loopback
        from backstay.server import background
        from backstay.server.serving import Server, collect_garbage_less_often, take_out_of_the_environment
        from backstay.server.webhooks import SECRET, Webhook, signing_keys
    except ModuleNotFoundError as error:
        raise missing_extra("server", "`backstay serve`") from error
    if is_server(cli.url):
        raise InvalidInput("BACKSTAY_URL names a server", hint="For `serve`, set it to the database's URL or path.")
    keys = signing_keys(os.environ.get(SECRET, "")) if webhooks else []
    notifiers = options.notifiers(notify, console_url)
    actor = local_actor()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")

    database = take_out_of_the_environment(cli.url)
    with closing(open_store(database)) as store, closing(open_store(database, for_workers=True)) as for_other_roles:
        tasks = [Webhook(store, url, keys).task() for url in webhooks]
        tasks += [background.watching(watch_every)] if watch_every and not no_release_code else []
        tasks += map(background.notifying, notifiers)
        server = Server(
            store, for_other_roles, host, port, tls=tls, rate=rate, tasks=tasks, runs_code=not no_release_code
        )
        # A deployed server's output goes to a log, whose readers are not all operators.
        wanted = (is_loopback(host) or sys.stdout.isatty()) if link is None else link
        origin = server.url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        for notifier in notifiers:
            notifier.console_url = notifier.console_url or origin
        address = f"{origin}{server.console.sign_in_path(actor)}" if wanted else None
        cli.show({"url": server.url, "link": address}, lambda _: _announce(server, host, address))
        collect_garbage_less_often()
        with suppress(KeyboardInterrupt):
            server.run()


def _announce(server: "Server", host: str, link: str | None) -> None:
    from backstay.client.wire import is_loopback

    output.line(f"Serving {server.access.store.dialect.location} at {server.url}", bold=True)
    if server.url.startswith("http:") and not is_loopback(host):
        output.line("Clients use plain HTTP only on loopback. Put TLS in front of this, or pass --tls.", "yellow")
    output.line(f"Console: {link or server.url + '/console'}")
    if link:
        output.line("         That link signs in as an operator. It works once, within 10 minutes.")
    output.next_step("`backstay token create --role agent`; give the agent BACKSTAY_URL and that BACKSTAY_TOKEN.")


@click.group("token", cls=Group)
def token_command() -> None:
    """Make, list and revoke the server's tokens."""


@token_command.command("create")
@click.option(
    "--role",
    type=click.Choice([role.value for role in Role]),
    metavar="ROLE",
    required=True,
    help=f"What it may do: {', '.join(Role)}.",
)
@click.option("--name", metavar="NAME", help="Who the ledger will name. The default is the role.")
@click.option(
    "--expires",
    metavar="TIME",
    callback=options.parse_duration,
    help="How long it lasts, such as 12h or 90d. The default is until revoked.",
)
@click.option("--also", metavar="AGENT", multiple=True, help="Another agent that it is for. Repeats.")
@click.option("--all-agents", is_flag=True, help="It is for every agent, present and future.")
@pass_invocation
def token_create(
    cli: Invocation, role: str, name: str | None, expires: int | None, also: tuple[str, ...], all_agents: bool
) -> None:
    """Make a token for this agent. Only its hash is kept, so it is shown this once."""

    def render(new: NewToken) -> None:
        # Only the secret goes to standard output, for `$(backstay token create ...)`.
        output.line(f"Token {new.id}: {new.role} of {_agents(new)}, expires {_expiry(new)}.", err=True)
        output.line("Give it to its holder as BACKSTAY_TOKEN. It is not shown again.", err=True)
        output.line(new.token)

    if all_agents:
        _allow_no_agent(cli)
    cli.show(cli.call(create_token, Role(role), name, expires, also, all_agents), render)


@token_command.command("list")
@options.limit
@pass_invocation
def token_list(cli: Invocation, limit: int | None) -> None:
    """List the tokens, without their secrets."""
    _allow_no_agent(cli)
    show_list(cli, cli.call(list_tokens), limit, _render_tokens, "No tokens.")


def _render_tokens(tokens: Sequence[Token]) -> None:
    output.table(
        ("id", "name", "role", "agents", "state", "expires", "by"),
        [(one.id, one.name, one.role, _agents(one), one.state, _expiry(one), one.creator) for one in tokens],
    )


@token_command.command("revoke")
@click.argument("token_id", metavar="TOKEN", type=ids.TOKEN)
@options.optional_reason
@pass_invocation
def token_revoke(cli: Invocation, token_id: str, reason: str) -> None:
    """Revoke a token. Once this returns, no replica accepts it."""
    _allow_no_agent(cli)
    revoked = cli.call(revoke_token, token_id, reason)
    time.sleep(TRUST_SECONDS)
    cli.show(revoked, lambda token: output.line(f"Token {token.id} ({token.name}) is revoked."))


def _allow_no_agent(cli: Invocation) -> None:
    """Lets a token command run with no manifest, as on the server's machine. Tokens belong to the store."""
    try:
        _ = cli.agent
    except InvalidInput:
        if is_server(cli.url):
            raise
        cli.agent = "any"


def _agents(token: Token) -> str:
    return ", ".join(token.agents or ["every agent"])


def _expiry(token: Token) -> str:
    return output.when(token.expires_at) if token.expires_at else "never"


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
    """Yields a connected worker, or raises if it can serve no live release."""
    from backstay.engine.chats import gateway_standing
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
