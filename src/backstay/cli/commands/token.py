import re
import time
from collections.abc import Sequence

import click

from backstay.cli import ids, options, output
from backstay.cli.groups import Group
from backstay.cli.listing import show_list
from backstay.cli.shell import Invocation, pass_invocation
from backstay.client import is_server
from backstay.control.tokens import TRUST_SECONDS, NewToken, Token, create_token, list_tokens, revoke_token
from backstay.core.errors import InvalidInput
from backstay.engine.operations import Role

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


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
@click.option("--expires", metavar="TIME", help="How long it lasts, such as 12h or 90d. The default is until revoked.")
@click.option("--also", metavar="AGENT", multiple=True, help="Another agent that it is for. Repeats.")
@click.option("--all-agents", is_flag=True, help="It is for every agent, present and future.")
@pass_invocation
def token_create(
    cli: Invocation, role: str, name: str | None, expires: str | None, also: tuple[str, ...], all_agents: bool
) -> None:
    """Make a token for this agent. Only its hash is kept, so it is shown this once."""

    def render(new: NewToken) -> None:
        # Only the secret goes to standard output, for `$(backstay token create ...)`.
        output.line(f"Token {new.id}: {new.role} of {_agents(new)}, expires {_expiry(new)}.", err=True)
        output.line("Give it to its holder as BACKSTAY_TOKEN. It is not shown again.", err=True)
        output.line(new.token)

    if all_agents:
        _need_no_agent(cli)
    cli.show(cli.call(create_token, Role(role), name, _lifetime_seconds(expires), also, all_agents), render)


@token_command.command("list")
@options.limit
@pass_invocation
def token_list(cli: Invocation, limit: int | None) -> None:
    """List the tokens, without their secrets."""
    _need_no_agent(cli)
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
    _need_no_agent(cli)
    revoked = cli.call(revoke_token, token_id, reason)
    time.sleep(TRUST_SECONDS)
    cli.show(revoked, lambda token: output.line(f"Token {token.id} ({token.name}) is revoked."))


def _need_no_agent(cli: Invocation) -> None:
    """Tokens belong to the store, and the server's machine may have no manifest. There, any name will do."""
    try:
        _ = cli.agent
    except InvalidInput:
        if is_server(cli.url):
            raise
        cli.agent = "any"


def _lifetime_seconds(duration: str | None) -> float | None:
    if duration is None:
        return None
    if match := re.fullmatch(r"([0-9]{1,9})([smhd])", duration):
        return int(match[1]) * _UNITS[match[2]]
    raise InvalidInput(f"--expires takes a whole number and a unit (s, m, h or d), such as 90d, not {duration}")


def _agents(token: Token) -> str:
    return ", ".join(token.agents or ["every agent"])


def _expiry(token: Token) -> str:
    return output.when(token.expires_at) if token.expires_at else "never"
