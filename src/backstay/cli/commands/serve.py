import logging
from contextlib import closing, suppress
from pathlib import Path

import click

from backstay.cli import output
from backstay.cli.shell import Shell, with_shell
from backstay.client import is_server
from backstay.core.errors import InvalidInput, missing_extra
from backstay.store import open_store

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8470, show_default=True, help="0 takes any free one.")
@click.option("--tls", nargs=2, type=_FILE, metavar="CERT KEY", help="Serve HTTPS with these PEM files.")
@with_shell
def command(shell: Shell, host: str, port: int, tls: tuple[Path, Path] | None) -> None:
    """Serve every agent in the store over HTTP, to callers who have a token."""
    try:
        from backstay.server.serving import Server
    except ModuleNotFoundError as error:
        raise missing_extra("server", "`backstay serve`") from error
    if is_server(shell.url):
        raise InvalidInput("BACKSTAY_URL names a server", hint="For `serve`, set it to the database's URL or path.")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")

    with closing(open_store(shell.url)) as store:
        server = Server(store, host, port, tls=tls)

        def render(_: object) -> None:
            output.line(f"Serving {store.dialect.location} at {server.url}", bold=True)
            output.next_step("`backstay token create --role agent`, then set BACKSTAY_URL and BACKSTAY_TOKEN.")

        shell.show({"url": server.url}, render)
        with suppress(KeyboardInterrupt):
            server.run()
