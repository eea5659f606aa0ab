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
from backstay.engine.operations import Backend, Operation, P, T
from backstay.manifest.reading import MANIFEST_NAME, agent_name, find_manifest
from backstay.store import Store, is_postgres, open_store, sqlite_path

_INTERRUPTED = 130
SHOWN = 50


class Group(click.Group):
    """A group whose help lists its commands in the order of their declaration, each with its whole first sentence."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Returns the names unsorted."""
        return list(self.commands)

    def sections(self, ctx: click.Context) -> dict[str, list[str]]:
        """Returns the names of the commands, by the heading under which the help lists them."""
        return {"Commands": self.list_commands(ctx)}

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Writes each section, with the names of all sections aligned."""
        width = max(map(len, self.list_commands(ctx)))
        for title, names in self.sections(ctx).items():
            found = {name.ljust(width): self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl([(name, one.get_short_help_str(200)) for name, one in found.items() if one])


class Invocation:
    """One run of one command. It finds the manifest, the agent and the store when each is first needed."""

    def __init__(self, context: click.Context, agent: str | None, as_json: bool) -> None:
        self.context = context
        self.named_agent = context.find_root().params.get("agent") or agent
        self.as_json = as_json

    @cached_property
    def manifest(self) -> Path | None:
        """The nearest manifest. A command that is given another sets this before it uses the backend."""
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
        """The address of the store or the server."""
        return store_url(self.manifest)

    @property
    def store_file(self) -> str | None:
        """The store's absolute path, if it is a file. Any other address may hold a password."""
        return None if is_server(self.url) or is_postgres(self.url) else str(sqlite_path(self.url))

    @property
    def location(self) -> str:
        """The store's address, with no user or password."""
        return urlsplit(self.url).netloc.rpartition("@")[2] if is_server(self.url) else self.store.dialect.location

    @cached_property
    def agent(self) -> str:
        """The agent's name, from `--agent` or else from the manifest."""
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
        """Runs the agent's operations, on the store or through the server."""
        backend = open_backend(self.agent, self.url)
        self.context.call_on_close(backend.close)
        return backend

    @cached_property
    def store(self) -> Store:
        """The store itself, for commands that concern every agent and so can't go through a server."""
        if is_server(self.url):
            hint = "For this command, set it to the database's URL or path."
            raise InvalidInput("BACKSTAY_URL names a server", hint=hint)
        store = open_store(self.url)
        self.context.call_on_close(store.close)
        return store

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs an operation on the backend."""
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
        """Prints something besides the result, unless `--json` was given."""
        if not self.as_json:
            render(value)

    def fail(self, error: BackstayError) -> NoReturn:
        """Prints the error, and exits with its status."""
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
    """Returns the manifest's absolute path, given that or its folder."""
    return (path / MANIFEST_NAME if path.is_dir() else path).absolute()


Render = Callable[[Sequence[T]], None]
Page = Callable[[int, bool, T | None], list[T]]
"""Takes a size, whether the newest come first, and the last item of the page before."""


def show_list(cli: Invocation, found: Sequence[T], limit: int | None, render: Render[T], if_empty: str) -> None:
    """Prints the latest items of `found`, which is oldest first so that the newest is beside the prompt."""
    latest = found if cli.as_json and limit is None else found[-(limit or SHOWN) :]
    cli.show(latest, render if latest else lambda _: output.line(if_empty))
    if limit is None and len(latest) < len(found):
        output.line(f"These are the latest {SHOWN}; --limit N or --json gives more.")


def show_pages(cli: Invocation, page: Page[T], limit: int | None, render: Render[T], if_empty: str) -> None:
    """Does what `show_list` does, for a list that is fetched a page at a time."""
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
