"""Making a scratch store's own database refuse every event, while all else can still be read."""

from backstay.store import Store, is_postgres

_REFUSE_ON_SQLITE = "CREATE TRIGGER drill BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'no room'); END"
_REFUSE_ON_POSTGRES = "ALTER TABLE events ADD CONSTRAINT drill CHECK (false) NOT VALID"


def set_writable(store: Store, writable: bool) -> None:
    if is_postgres(store.dialect.location):
        statement = "ALTER TABLE events DROP CONSTRAINT drill" if writable else _REFUSE_ON_POSTGRES
    else:
        statement = "DROP TRIGGER drill" if writable else _REFUSE_ON_SQLITE
    with store.dialect.writing("") as connection:
        connection.script(statement)
