"""Who is calling, and what they may do. The API and the console both come through here."""

import math
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache

from backstay.client.wire import HOW_TO_GET_A_TOKEN, AnyOperation, Forbidden, TokenRejected
from backstay.control.tokens import TRUST_SECONDS, Token, digest_of, token_of
from backstay.engine.catalog import Catalog
from backstay.engine.operations import Context, HotOperation, Io, Operation, P, RequestT, Role, T
from backstay.manifest.reading import check_name
from backstay.server import guards
from backstay.store import Store, agents, tokens

_CACHED_AGENTS = 1024


class Access:
    """Authenticates tokens, and gives each a backend that is limited to its role and its agents."""

    def __init__(self, store: Store, for_other_roles: Store) -> None:
        """Takes one store that is opened twice, so that other roles' long reads leave operators their connections."""
        self.store = store
        self._for_other_roles = for_other_roles
        self._trusted: dict[str, tuple[Token, float]] = {}
        self._catalog: Callable[[str], Catalog] = lru_cache(_CACHED_AGENTS)(lambda agent: Catalog())

    def recall(self, secret: str) -> Token | None:
        """Returns the token if it was looked up a moment ago. It never waits for the store."""
        token, until = self._trusted.get(digest_of(secret), (None, 0.0))
        return token if time.monotonic() < until else None

    def authenticate(self, secret: str) -> Token:
        """Returns the valid token that has this secret, or raises `TokenRejected`. It may wait for the store."""
        if token := self.recall(secret):
            return token
        digest, asked_at = digest_of(secret), time.monotonic()
        with self.store.read("") as tx:
            row, now = tokens.by_digest(tx, digest), tx.now
        if row is None:
            raise TokenRejected("the server knows no such token", hint=HOW_TO_GET_A_TOKEN)
        token = token_of(row, now)
        if token.state != "valid":
            self._trusted.pop(digest, None)
            raise TokenRejected(f"token {token.id} is {token.state}", hint=HOW_TO_GET_A_TOKEN)
        seconds_left = (token.expires_at or math.inf) - now
        self._trusted[digest] = token, asked_at + min(TRUST_SECONDS, seconds_left)
        return token

    def agents(self, token: Token | None = None) -> list[str]:
        """Returns the agents in the store or, given a token, those that it is for."""
        with self.store.read("") as tx:
            return [name for name in agents.names(tx) if token is None or token.reaches(name)]

    def backend(self, token: Token, agent: str) -> "CheckedBackend":
        """Returns a backend that acts on an agent as this token. Raises `Forbidden` if the token is not for it."""
        check_name(agent)
        # The same answer whether or not that agent exists.
        if not token.reaches(agent):
            raise Forbidden(f"token {token.id} is not for the agent {agent}", hint=HOW_TO_GET_A_TOKEN)
        store = self.store if token.role == Role.OPERATOR else self._for_other_roles
        return CheckedBackend(Context(store, agent, token.actor, self._catalog(agent), token.agents), token.role)

    def context(self, agent: str, actor: str) -> Context:
        """Returns a context with no role check, for what the server does on its own authority."""
        return Context(self.store, agent, actor, self._catalog(agent))


class CheckedBackend:
    """A `Backend` that checks its caller's role and arguments before each operation."""

    def __init__(self, context: Context, role: Role) -> None:
        self._context = context
        self.agent = context.agent
        self.role = role

    def may(self, operation: AnyOperation) -> bool:
        """Returns whether the role allows the operation."""
        return self.role.includes(operation.role)

    def require(self, operation: AnyOperation) -> None:
        """Raises `Forbidden` unless the role allows the operation."""
        if not self.may(operation):
            raise Forbidden(
                f"{operation.name} needs the role {operation.role}, and this token has the role {self.role}",
                hint=f"Ask someone whose token has the role {operation.role}.",
            )

    def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Checks and carries out an operation."""
        self.require(operation)
        arguments = guards.checked_arguments(self._context, self.role, operation, args, kwargs)
        function: Callable[..., T] = operation.function
        return function(self._context, **arguments)

    def perform(self, io: Io, operation: HotOperation[RequestT, T], request: RequestT) -> Awaitable[T]:
        """Checks and carries out a hot operation."""
        self.require(operation)
        guards.check_record(self._context, request)
        return operation.function(self._context, io, request)

    def close(self) -> None:
        """Does nothing, since the server owns the store."""
