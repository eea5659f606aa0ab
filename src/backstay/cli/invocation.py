"""What every command shares: finding the agent and its store, printing one result, and exit statuses."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, Concatenate, NoReturn
from urllib.parse import urlsplit

import click
import msgspec

from backstay.cli import output, progress
from backstay.client import is_server, open_backend, store_url
from backstay.control.paging import MAX_PAGE
from backstay.core.checks import Check
from backstay.core.errors import BackstayError, InvalidInput
from backstay.engine.io import P, T
from backstay.engine.operations import Backend, Operation
from backstay.manifest.reading import MANIFEST_NAME, agent_name, find_manifest
from backstay.store import Store, is_postgres, open_store, sqlite_path


class Group(click.Group):
    """Its help lists commands in the order in which they are declared, each with the whole of its first sentence."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def sections(self, ctx: click.Context) -> dict[str, list[str]]:
        return {"Commands": self.list_commands(ctx)}

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for title, names in self.sections(ctx).items():
            found = {name.ljust(width): self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl([(name, one.get_short_help_str(200)) for name, one in found.items() if one])


_INTERRUPTED = 130


class Invocation:
    """One invocation of one command."""

    def __init__(self, context: click.Context, agent: str | None, as_json: bool) -> None:
        self.context = context
        self.named_agent = context.find_root().params.get("agent") or agent
        self.as_json = as_json

    @cached_property
    def manifest(self) -> Path | None:
        """A command that is given a manifest sets this before it uses the backend."""
        return find_manifest(Path.cwd())

    @property
    def required_manifest(self) -> Path:
        """The manifest, for a command that can't work without one."""
        if self.manifest is None:
            raise InvalidInput(
                f"there is no {MANIFEST_NAME} in this folder or above it", hint="`backstay init` drafts one."
            )
        return self.manifest

    def probes_file(self, given: Path | None) -> Path | None:
        """Returns the file that `--probes` names, which must exist, or else the one beside the manifest."""
        from backstay.evidence.probes import PROBES_NAME

        if given and not given.is_file():
            raise InvalidInput(f"there is no {given}", hint="Draft it: `backstay probe R --record`.")
        return given or (self.project and self.project / PROBES_NAME)

    @property
    def project(self) -> Path | None:
        """The manifest's folder."""
        return self.manifest and self.manifest.parent

    @property
    def folder(self) -> Path:
        """The manifest's folder or, with no manifest, the current one."""
        return self.project or Path.cwd()

    @cached_property
    def url(self) -> str:
        return store_url(self.manifest)

    @property
    def store_file(self) -> str | None:
        """The store's path from any folder, if it is a file. Any other address may hold a password."""
        return None if is_server(self.url) or is_postgres(self.url) else str(sqlite_path(self.url))

    @property
    def location(self) -> str:
        """The store's address, with no user or password."""
        return urlsplit(self.url).netloc.rpartition("@")[2] if is_server(self.url) else self.store.dialect.location

    @cached_property
    def agent(self) -> str:
        if self.named_agent:
            return self.named_agent
        if self.manifest is None:
            raise InvalidInput(
                "there is no backstay.yaml in this folder or above it",
                hint="Go to the agent's folder, pass --agent NAME, or draft a manifest with `backstay init`.",
            )
        return agent_name(self.manifest)

    @cached_property
    def backend(self) -> Backend:
        backend = open_backend(self.agent, self.url)
        self.context.call_on_close(backend.close)
        return backend

    @cached_property
    def store(self) -> Store:
        """For the commands that concern every agent, and that no token allows."""
        if is_server(self.url):
            hint = "For this command, set it to the database's URL or path."
            raise InvalidInput("BACKSTAY_URL names a server", hint=hint)
        store = open_store(self.url)
        self.context.call_on_close(store.close)
        return store

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.backend.call(operation, *args, **kwargs)

    def show(self, value: T, render: Callable[[T], None], *, ok: bool = True) -> None:
        """Prints the command's one result. It exits with status 1 if a check failed."""
        if self.as_json:
            output.json(value)
        else:
            render(value)
        if not ok:
            sys.exit(1)

    def tell(self, value: T, render: Callable[[T], None]) -> None:
        """Prints something besides the result, for a person alone."""
        if not self.as_json:
            render(value)

    def fail(self, error: BackstayError) -> NoReturn:
        details = msgspec.to_builtins(error.details)
        if self.as_json:
            output.failure(error)
        elif isinstance(details, dict) and "checks" in details:
            output.checklist(msgspec.convert(details["checks"], list[Check]))
            output.error(error.message.partition(": ")[0] + ". Nothing changed.", None)
            sys.exit(error.exit_status)
        output.error(error.message, error.hint)
        sys.exit(error.exit_status)


def pass_invocation(function: Callable[Concatenate[Invocation, P], None]) -> Callable[..., None]:
    """Adds `--json`, `--agent` and progress, and passes the command an `Invocation`. It goes above the function."""

    @click.option("--agent", metavar="NAME", envvar="BACKSTAY_AGENT", help="The agent, if not this folder's.")
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")
    @wraps(function)
    def run(agent: str | None, as_json: bool, *args: Any, **params: Any) -> None:
        cli = Invocation(click.get_current_context(), agent, as_json)
        try:
            with nullcontext() if as_json else progress.shown(cli.context.command_path):
                function(cli, *args, **params)
        except BackstayError as error:
            cli.fail(error)
        except KeyboardInterrupt:
            output.error("interrupted", "Each change is all or nothing; `backstay status` shows where things stand.")
            sys.exit(_INTERRUPTED)
        except BrokenPipeError:
            # The reader, such as `head`, has what it wanted.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:
            cli.fail(InvalidInput(f"{error.filename}: {error.strerror}" if error.filename else str(error)))

    return run


def manifest_at(path: Path) -> Path:
    """Wherever a manifest can be named, so can its folder."""
    return (path / MANIFEST_NAME if path.is_dir() else path).absolute()


Render = Callable[[Sequence[T]], None]
Page = Callable[[int, bool, T | None], list[T]]
"""Takes a size, whether the newest come first, and the last item of the page before."""

SHOWN = 50


def show_list(cli: Invocation, found: Sequence[T], limit: int | None, render: Render[T], if_empty: str) -> None:
    """`found` is oldest first."""
    latest = found if cli.as_json and limit is None else found[-(limit or SHOWN) :]
    cli.show(latest, render if latest else lambda _: output.line(if_empty))
    if limit is None and len(latest) < len(found):
        output.line(f"These are the latest {SHOWN}; --limit N or --json gives more.")


def show_pages(cli: Invocation, page: Page[T], limit: int | None, render: Render[T], if_empty: str) -> None:
    """For a list too long to fetch at once."""
    if cli.as_json and limit is None:
        output.json_list(_pages(page, newest_first=False))
        return
    latest = [item for items in _pages(page, newest_first=True, most=limit or SHOWN + 1) for item in items]
    show_list(cli, latest[::-1], limit, render, if_empty)


def _pages(page: Page[T], *, newest_first: bool, most: int | None = None) -> Iterator[list[T]]:
    last, fetched = None, 0
    while size := MAX_PAGE if most is None else min(most - fetched, MAX_PAGE):
        yield (items := page(size, newest_first, last))
        if len(items) < size:
            return
        last, fetched = items[-1], fetched + size
