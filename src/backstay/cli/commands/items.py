from collections.abc import Sequence

import click

from backstay.cli import ids, options, output
from backstay.cli.groups import Group
from backstay.cli.listing import show_pages
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.compensation.plan import Item, close_items, list_items
from backstay.control.paging import every_page
from backstay.core.errors import InvalidInput
from backstay.core.undoing import ItemStatus
from backstay.core.wording import plural


@click.group("items", cls=Group)
def items_command() -> None:
    """List and close the effects that only their owner can put right."""


@items_command.command("list")
@options.only_release
@click.option("--owner", metavar="NAME", help="Only this owner's.")
@click.option("--closed", is_flag=True, help="The closed ones, with what was done about each.")
@options.limit
@pass_invocation
def items_list(cli: Invocation, release: str | None, owner: str | None, closed: bool, limit: int | None) -> None:
    """List the open items. `backstay compensate --yes` opens them."""
    status: ItemStatus = "closed" if closed else "open"

    def page(size: int, newest_first: bool, last: Item | None) -> list[Item]:
        return cli.call(list_items, release, owner, status, size, newest_first, last.id if last else None)

    show_pages(cli, page, limit, lambda items: _render_items(items, closed), f"No {status} items.")


def _render_items(items: Sequence[Item], closed: bool) -> None:
    rows = []
    for item in items:
        effect = item.effect
        detail = item.note if closed else effect.receipt
        shown = None if detail is None else output.brief(detail)
        rows.append(
            (item.id, output.when(item.since), effect.release, effect.tool, item.owner, output.arguments(effect), shown)
        )
    output.table(("id", "when", "release", "tool", "owner", "arguments", "reason" if closed else "receipt"), rows)
    if not closed:
        output.next_step("once one is put right, `backstay items close EFFECT --reason TEXT`.")


@items_command.command("close")
@click.argument("effects", metavar="[EFFECT]...", nargs=-1, type=ids.OPEN_ITEM)
@click.option("--release", type=ids.RELEASE, help="Every open item of this release.")
@click.option("--owner", metavar="NAME", help="With --release: only this owner's.")
@click.option("--reason", metavar="TEXT", required=True, help="What was done about it, for the record.")
@pass_invocation
def items_close(cli: Invocation, effects: tuple[str, ...], release: str | None, owner: str | None, reason: str) -> None:
    """Say what was done about items. Any effect that stands can be closed, and is not compensated after that."""
    if bool(effects) == bool(release) or (effects and owner):
        raise InvalidInput("say what to close", hint="Give either the effects' ids or --release R [--owner NAME].")

    def page_after(last: Item | None) -> list[Item]:
        return cli.call(list_items, release, owner, beyond=last.id if last else None)

    batches = [effects] if effects else (tuple(item.id for item in page) for page in every_page(page_after))
    closed = sum(len(cli.call(close_items, batch, reason)) for batch in batches)
    cli.show({"closed": closed}, lambda _: output.line(f"Closed {plural(closed, 'item')}."))
