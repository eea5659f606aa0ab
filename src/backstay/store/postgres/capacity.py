"""Keeps workers from taking the last of PostgreSQL's connections, which `halt` needs."""

from backstay.store.pool import NoRoom
from backstay.store.postgres.connection import PostgresConnection

_KEPT_FOR_OPERATORS = 3

# An ordinary role sees the database and the role of every session, but not its type. Background processes lack one of
# the two. A limit of -1 is none, and a role's limit doesn't apply to a superuser.
_LIMITS_AND_USE = """
    WITH sessions AS (SELECT datname, usename FROM pg_stat_activity WHERE datid IS NOT NULL AND usesysid IS NOT NULL)
    SELECT 'the server', (SELECT count(*) FROM sessions),
        CAST(current_setting('max_connections') AS int) - CAST(current_setting('superuser_reserved_connections') AS int)
            - coalesce(CAST(current_setting('reserved_connections', true) AS int), 0)
    UNION ALL SELECT 'the database', (SELECT count(*) FROM sessions WHERE datname = current_database()), datconnlimit
        FROM pg_database WHERE datname = current_database() AND datconnlimit >= 0
    UNION ALL SELECT 'the role', (SELECT count(*) FROM sessions WHERE usename = session_user), rolconnlimit
        FROM pg_roles WHERE rolname = session_user AND rolconnlimit >= 0 AND NOT rolsuper"""

# libpq gives no SQLSTATE for a refused connection. These are PostgreSQL's words, and then PgBouncer's.
_REFUSALS = ("too many clients", "too many connections", "remaining connection slots", "no more connections allowed")

HINT = "Raise the limit, or put PgBouncer or `backstay serve` between the workers and the database."


def is_full(error: Exception) -> bool:
    """Return whether a connection was refused because the limit was reached."""
    return any(words in str(error) for words in _REFUSALS)


def check_room(connection: PostgresConnection, location: str) -> None:
    """Raise `NoRoom` if this new connection of a worker is one of the last few that any limit allows."""
    if connection.is_pooled:
        # It holds no connection of the server's, and a pooler serves its clients in turn.
        return
    for scope, used, limit in connection.query(_LIMITS_AND_USE, {}):
        kept = max(1, min(_KEPT_FOR_OPERATORS, limit // 2))
        if used > limit - kept:
            raise NoRoom(
                f"the store at {location} has no connection for a worker: {scope} allows {limit}, "
                f"of which the last {kept} are kept for commands such as `backstay halt`",
                hint=HINT,
            )
