"""The base of every record that is stored or crosses the protocol."""

from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
"""For a number from outside. One that the store refuses would fail every swap of its commit."""


class Record(msgspec.Struct, frozen=True):
    """Immutable, and convertible to and from JSON by its annotations."""
