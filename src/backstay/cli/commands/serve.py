import logging
import os
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from backstay.cli import notifying, options, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.client import is_server, local_actor
from backstay.core.errors import InvalidInput, missing_extra
from backstay.store import open_store

if TYPE_CHECKING:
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
@notifying.notify
@notifying.console_url
@click.option(
    "--rate", metavar="N", type=click.IntRange(1), default=1000, show_default=True, help="Requests a second, per token."
)
@click.option(
    "--watch-every",
    type=click.FloatRange(0, 86400),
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
    notifiers = notifying.notifiers(notify, console_url)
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
