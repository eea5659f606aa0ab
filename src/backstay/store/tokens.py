"""The server's tokens. They belong to the store, not to one agent."""

from msgspec.structs import asdict

from backstay.core.record import Record
from backstay.store.transaction import Transaction, columns


class TokenRow(Record, frozen=True):
    """A token, less the digest of its secret."""

    id: str
    name: str
    role: str
    agents: str | None
    creator: str
    created_at: float
    expires_at: float | None
    revoked_at: float | None


_COLUMNS = columns(TokenRow)


def insert(tx: Transaction, row: TokenRow, digest: str) -> None:
    """Stores a token, with the digest of its secret."""
    values = ", ".join(f":{name}" for name in TokenRow.__struct_fields__)
    tx.execute(f"INSERT INTO tokens (digest, {_COLUMNS}) VALUES (:digest, {values})", digest=digest, **asdict(row))


def by_digest(tx: Transaction, digest: str) -> TokenRow | None:
    """Returns the token whose secret has this digest."""
    return tx.one(TokenRow, f"SELECT {_COLUMNS} FROM tokens WHERE digest = :digest", digest=digest)


def by_id(tx: Transaction, token_id: str) -> TokenRow | None:
    """Returns a token by its id."""
    return tx.one(TokenRow, f"SELECT {_COLUMNS} FROM tokens WHERE id = :id", id=token_id)


def every(tx: Transaction) -> list[TokenRow]:
    """Returns all tokens, oldest first."""
    return tx.all(TokenRow, f"SELECT {_COLUMNS} FROM tokens ORDER BY created_at, id")


def revoke(tx: Transaction, token_id: str) -> bool:
    """Revokes a token. Returns False if there is none, or it was revoked already."""
    return bool(tx.execute("UPDATE tokens SET revoked_at = {now} WHERE id = :id AND revoked_at IS NULL", id=token_id))
