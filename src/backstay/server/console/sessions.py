"""Signing in and out. Sessions are in the store, so every replica knows them, and each stands for one token."""

import hmac
import secrets
from typing import NamedTuple

from backstay.client.wire import TokenRejected
from backstay.control.tokens import Token, create_token, digest_of, revoke_token, token_of
from backstay.engine.operations import Role
from backstay.server.access import Access
from backstay.store import console, tokens
from backstay.store.transaction import Transaction

ROOT = "/console"
LINK_SECONDS = 10 * 60
SESSION_SECONDS = 12 * 3600
NO_AGENT = ""


class Session(NamedTuple):
    """A signed-in browser: the secret in its cookie, and the token that it acts as."""

    secret: str
    token: Token

    @property
    def csrf(self) -> str:
        """The CSRF token in its forms. The cookie can't be derived from it."""
        return hmac.digest(self.secret.encode(), b"csrf", "sha256").hex()

    def issued(self, csrf: str) -> bool:
        """Returns whether a form's CSRF token is this session's."""
        return hmac.compare_digest(csrf.encode(), self.csrf.encode())

    @property
    def key(self) -> str:
        """The unguessable part of its path. Cookies are scoped to it, since browsers send them to every port."""
        return hmac.digest(self.secret.encode(), b"path", "sha256").hex()[:32]

    @property
    def root(self) -> str:
        """The path under which its pages are."""
        return f"{ROOT}/s/{self.key}"


class Sessions:
    """Makes, finds and ends sessions, and the links that start them."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._store = access.store

    def new_link(self, actor: str) -> str:
        """Returns the secret of a link that signs in as an operator. Only a process with the database can make one."""
        secret = secrets.token_urlsafe(32)
        with self._store.write(NO_AGENT, actor) as tx:
            console.add_link(tx, digest_of(secret), actor, LINK_SECONDS)
        return secret

    def begin_with_link(self, link: str, browser: str) -> Session:
        """Uses up a link, and starts a session with a new token. An unused link therefore leaves no token behind."""
        # Anyone can get this far, so a wrong link must take no lock.
        with self._store.read(NO_AGENT) as tx:
            actor = console.actor_of_link(tx, digest_of(link))
        if actor is not None:
            with self._store.write(NO_AGENT, "console") as tx:
                actor = console.use_link(tx, digest_of(link))
        if actor is None:
            raise TokenRejected("that link has been used, or has expired", hint="Sign in with a token.")
        context = self._access.context(NO_AGENT, actor)
        token = create_token.function(context, Role.OPERATOR, actor, SESSION_SECONDS, all_agents=True)
        return self.begin(token, browser, owns_token=True)

    def begin(self, token: Token, browser: str, *, owns_token: bool = False) -> Session:
        """Starts a session for a token. If it `owns_token`, signing out revokes that token."""
        secret = secrets.token_urlsafe(32)
        with self._store.write(NO_AGENT, token.actor) as tx:
            row = console.SessionRow(token.id, owns_token, digest_of(browser))
            console.add_session(tx, digest_of(secret), row, SESSION_SECONDS)
        return Session(secret, token)

    def find(self, secret: str) -> Session | None:
        """Returns the session of a cookie, unless it has ended or its token is no longer valid."""
        with self._store.read(NO_AGENT) as tx:
            row = console.session(tx, digest_of(secret))
            token = valid_token(tx, row.token) if row else None
        return Session(secret, token) if token else None

    def end(self, session: Session) -> None:
        """Ends every session of its browser, and revokes the tokens that links made for them."""
        actor = session.token.actor
        with self._store.write(NO_AGENT, actor) as tx:
            ended = console.end_sessions(tx, digest_of(session.secret))
        for row in ended:
            if row.owns_token:
                revoke_token.function(self._access.context(NO_AGENT, actor), row.token, "signed out")


def valid_token(tx: Transaction, token_id: str) -> Token | None:
    """Returns a token, unless it has expired or been revoked."""
    row = tokens.by_id(tx, token_id)
    token = token_of(row, tx.now) if row else None
    return token if token and token.state == "valid" else None
