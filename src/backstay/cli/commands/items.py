from collections.abc import Iterator

import click

from backstay.cli import output
from backstay.cli.listing import SHOWN
from backstay.cli.shell import Shell, with_shell
from backstay.control.compensation.items import Item, close_items, list_items
from backstay.control.compensation.ledger import PAGE_SIZE
from backstay.control.paging import every_page
from backstay.core.errors import InvalidInput
from backstay.core.undoing import ItemStatus
from backstay.core.wording import plural


@click.group("items")
def command() -> None:
    """List and close the effects that only their owner can put right."""


def _pages(shell: Shell, release: str | None, owner: str | None, status: ItemStatus) -> Iterator[list[Item]]:
    return every_page(
        lambda last: shell.call(list_items, release, owner, status, PAGE_SIZE, False, last.id if last else None)
    )


@command.command("list")
@click.option("--release", metavar="R", help="Only this release's.")
@click.option("--owner", metavar="NAME", help="Only this owner's.")
@click.option("--closed", is_flag=True, help="The closed ones, with their notes.")
@with_shell
def list_(shell: Shell, release: str | None, owner: str | None, closed: bool) -> None:
    """List the open items, oldest first. `backstay compensate --yes` opens them."""
    status: ItemStatus = "closed" if closed else "open"
    if shell.as_json:
        output.json_list(_pages(shell, release, owner, status))
        return
    found = shell.call(list_items, release, owner, status, SHOWN + 1)
    if not found:
        output.line(f"No item is {status}.")
        return
    output.table(
        ("id", "release", "tool", "owner", "since", "arguments", "note" if closed else "receipt"),
        [
            (
                item.id,
                item.effect.release,
                item.effect.tool,
                item.owner,
                output.when(item.since),
                "(erased)" if item.effect.erased else output.brief(item.effect.args),
                None if (last := item.note if closed else item.effect.receipt) is None else output.brief(last),
            )
            for item in found[:SHOWN]
        ],
    )
    if len(found) > SHOWN:
        output.line(f"These are the first {SHOWN}; --json gives them all.")
    if not closed:
        output.next_step("once one is put right, `backstay items close ID --note TEXT`.")


@command.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--release", metavar="R", help="Every open item of this release.")
@click.option("--owner", metavar="NAME", help="With --release: only this owner's.")
@click.option("--note", metavar="TEXT", required=True, help="What was done, for the record.")
@with_shell
def close(shell: Shell, ids: tuple[str, ...], release: str | None, owner: str | None, note: str) -> None:
    """Close items with a note. Any effect that stands can be closed, and is not compensated after that."""
    if bool(ids) == bool(release) or (ids and owner):
        raise InvalidInput("say what to close", hint="Give either the effects' ids or --release R [--owner NAME].")
    batches = [ids] if ids else (tuple(item.id for item in page) for page in _pages(shell, release, owner, "open"))
    closed = sum(len(shell.call(close_items, batch, note)) for batch in batches)
    shell.show({"closed": closed}, lambda _: output.line(f"Closed {plural(closed, 'item')}."))
