"""Tools with the types that people give them. Each tells the provider the very values that it received."""

import enum
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Annotated
from uuid import UUID

from pydantic import BaseModel, BeforeValidator, Field, SecretStr

from tests.support import cluster


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Line(BaseModel):
    sku: Annotated[str, BeforeValidator(str.upper)]
    price: Decimal = Decimal("9000.00")
    tags: set[str] = set()


class Refund(BaseModel):
    job: str
    amount: Decimal = Field(serialization_alias="total")
    at: datetime
    rate: float = 1.0
    note: str = ""


@dataclass
class Parcel:
    job: str
    label: bytes
    size: tuple[int, int]


def _send(**received):
    return cluster.launch(**{name: repr(value) for name, value in received.items() if value is not None})


def pay(
    amount: Decimal,
    order: UUID | None = None,
    at: datetime | None = None,
    speed: Speed | None = None,
    currency: str = "usd",
) -> dict:
    """Pay."""
    return _send(amount=amount, order=order, at=at, speed=speed, currency=None if currency == "usd" else currency)


def charge(cents: int, force: bool = False) -> dict:
    """Charge."""
    return _send(cents=cents, force=force or None)


def order(lines: list[Line]) -> dict:
    return _send(lines=[(line.sku, line.price, sorted(line.tags)) for line in lines])


def scaled(cents: Annotated[int, BeforeValidator(lambda dollars: dollars * 100)], pin: SecretStr) -> dict:
    return _send(cents=cents, pin=pin.get_secret_value())


def refund(amount: Decimal, note_length: int = 0) -> Refund:
    """Refund."""
    job, at = _send(amount=amount)["job"], datetime(2027, 1, 2, 9)
    return Refund(job=job, amount=amount, at=at, rate=float("inf"), note="x" * note_length)


def post() -> list[Parcel]:
    return [Parcel(_send()["job"], b"\xff\x00", (2, 3))]


def with_extra(kind: str) -> dict:
    """Launch, and return something beside the job's id."""
    return _send() | {"extra": {"nan": float("nan"), "object": object(), "large": "x" * 2**21}[kind]}
