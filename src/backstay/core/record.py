"""The base of every record that is stored or crosses the protocol."""

from typing import Annotated

import msgspec

LARGEST_COUNT = 2**53

Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_COUNT)]
"""A count that comes from a client. One that the store refused would fail every statement in its commit."""


class Record(msgspec.Struct, frozen=True):
    """Immutable, and convertible to and from JSON by its annotations."""
