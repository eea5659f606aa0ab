"""The base of every record that is stored or crosses the protocol."""

import msgspec


class Record(msgspec.Struct, frozen=True):
    """Immutable, and convertible to and from JSON by its annotations."""
