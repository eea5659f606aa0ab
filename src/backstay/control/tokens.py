"""Makes, lists and revokes the server's tokens. An operator sees only those that reach no further than their own."""

import secrets
from hashlib import sha256
from typing import Literal

from msgspec.structs import asdict, replace

from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record
from backstay.core.values import checked_name, note
from backstay.engine.operations import Context, Role, operation
from backstay.manifest.reading import MAX_SECONDS, check_name
from backstay.store import agents as agent_rows
from backstay.store import events, tokens
from backstay.store.tokens import TokenRow

PREFIX = "backstay_"
TRUST_SECONDS = 0.5
"""How long a server may go on trusting a token that it has looked up."""
_MOST_AGENTS = 1000


class Token(Record, frozen=True):
    """A token for the server, without its secret."""

    id: str
    name: str
    role: Role
    agents: tuple[str, ...] | None
    """None for every agent, present and future."""
    state: Literal["valid", "expired", "revoked"]
    creator: str
    created_at: float
    expires_at: float | None

    @property
    def actor(self) -> str:
        """Who the ledger names. Names may repeat, so it holds the id too."""
        return f"{self.name}#{self.id}"

    def reaches(self, agent: str) -> bool:
        """Returns whether the token is for this agent."""
        return self.agents is None or agent in self.agents


class NewToken(Token, frozen=True):
    """A token that was just made, with its secret."""

    token: str
    """The secret. It is shown this once."""


@operation(Role.OPERATOR)
def create_token(
    context: Context,
    role: Role,
    name: str | None = None,
    expires_in: float | None = None,
    also: tuple[str, ...] = (),
    all_agents: bool = False,
) -> NewToken:
    """Make a token for this agent, `also` for others, or for all. It expires after `expires_in` seconds, if given."""
    name = checked_name(role.value if name is None else name, "a token's name")
    if expires_in is not None and not 0 < expires_in <= MAX_SECONDS:
        raise InvalidInput("a token expires after more than no time, and within ten years")
    if len(also) > _MOST_AGENTS:
        raise InvalidInput(f"a token can name at most {_MOST_AGENTS} agents", hint="Use --all-agents.")
    for agent in also:
        check_name(agent)
    scope = None if all_agents else tuple(sorted({context.agent, *also}))
    if not _within(scope, context.scope):
        raise Refused("a token can't be made for agents that your own token is not for")
    secret = PREFIX + secrets.token_hex(32)
    with context.read() as tx:
        now = tx.now
    expires_at = expires_in and now + expires_in
    stored_scope = None if scope is None else " ".join(scope)
    row = TokenRow(secrets.token_hex(4), name, role, stored_scope, context.actor, now, expires_at, None)
    token = token_of(row, now)
    # On the ledgers first, so that no token works without a record.
    record_token_event(context, token, "token_created", expires_at=expires_at)
    with context.write() as tx:
        tokens.insert(tx, row, digest_of(secret))
    return NewToken(**asdict(token), token=secret)


@operation(Role.OPERATOR)
def list_tokens(context: Context) -> list[Token]:
    """The tokens, oldest first and without their secrets."""
    with context.read() as tx:
        found = [token_of(row, tx.now) for row in tokens.every(tx)]
    return [token for token in found if _within(token.agents, context.scope)]


@operation(Role.OPERATOR)
def revoke_token(context: Context, token_id: str, reason: str = "") -> Token:
    """Revoke a token. Every replica refuses it within half a second."""
    token = next((token for token in list_tokens.function(context) if token.id == token_id), None)
    if token is None:
        raise InvalidInput("there is no token with that id", hint="`backstay token list` shows them.")
    with context.write() as tx:
        revoked = tokens.revoke(tx, token.id)
    if revoked:
        record_token_event(context, token, "token_revoked", reason=note(reason))
    return replace(token, state="revoked")


def digest_of(secret: str) -> str:
    """Returns what the store keeps in place of a token's secret."""
    return sha256(secret.encode(errors="replace")).hexdigest()


def token_of(row: TokenRow, now: float) -> Token:
    """Returns a stored token, with its state at this time."""
    expired = row.expires_at is not None and row.expires_at <= now
    state: Literal["valid", "expired", "revoked"] = "revoked" if row.revoked_at else "expired" if expired else "valid"
    scope = None if row.agents is None else tuple(row.agents.split())
    return Token(row.id, row.name, Role(row.role), scope, state, row.creator, row.created_at, row.expires_at)


def _within(scope: tuple[str, ...] | None, outer: tuple[str, ...] | None) -> bool:
    return outer is None or (scope is not None and set(scope) <= set(outer))


def record_token_event(context: Context, token: Token, kind: str, **facts: object) -> None:
    """Records an event on the ledger of each agent that the token reaches, naming none of the others."""
    with context.read() as tx:
        reached = token.agents or agent_rows.names(tx)
    for agent in reached:
        with context.store.write(agent, context.actor) as tx:
            events.record(tx, kind, token=token.id, name=token.name, role=token.role, **facts)
