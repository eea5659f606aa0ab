"""A value that the ledger can't keep spoils only itself."""

import dataclasses
import math
import random

import pytest
from pydantic import BaseModel, ConfigDict

from backstay.core.receipts import cut_receipt, is_whole, receipt_json, with_floats
from backstay.core.values import MAX_RECEIPT_BYTES, check_json, decode

LARGE = '"x' * 2**20


class Client:
    def __init__(self):
        self.id, self.api_key = "re_1", "sk-secret"


class Unprintable:
    def __repr__(self):
        raise RuntimeError

    def __getattr__(self, name):
        raise RuntimeError


class Proxy:
    __slots__ = ()

    def __getattr__(self, name):
        raise KeyError(name)


class Model(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    id: int
    extra: object


@dataclasses.dataclass
class Data:
    id: int
    extra: object


def stored(receipt):
    text = cut_receipt(receipt_json(receipt))
    assert len(text) <= MAX_RECEIPT_BYTES
    check_json(value := decode(text))
    return value


def nested(depth, value):
    for _ in range(depth):
        value = [value]
    return value


def tangle():
    nodes = [[] for _ in range(30)]
    for node in nodes:
        node += nodes
    return nodes


ODD = {
    "nan": lambda: math.nan,
    "object": Client,
    "unprintable": Unprintable,
    "proxy": Proxy,
    "surrogate": lambda: "\ud800",
    "long integer": lambda: 10**5000,
    "deep": lambda: nested(500, 1),
    "deep and large": lambda: nested(99, LARGE),
    "tangle": tangle,
    "text": lambda: LARGE,
    "rows": lambda: [{"row": "x" * 100}] * 20_000,
    "wide": lambda: {f"{n:0100}": n for n in range(20_000)},
}


@pytest.mark.parametrize("odd", ODD)
def test_the_id_beside_it_is_kept(odd):
    receipt = stored({"extra": ODD[odd](), "job": {"id": 17}})
    assert receipt["job"] == {"id": 17}
    assert not is_whole(receipt)


@pytest.mark.parametrize("kind", [Model, Data])
@pytest.mark.parametrize("odd", ["nan", "object", "surrogate", "deep", "text"])
def test_the_id_of_a_model_is_kept(kind, odd):
    assert stored(kind(id=17, extra=ODD[odd]()))["id"] == 17


def test_an_object_keeps_its_data_or_its_id_and_no_other_attribute():
    class Resource:
        def to_dict(self):
            return {"id": "re_1", (1, 2): math.inf}

    assert with_floats(stored(Resource())) == {"id": "re_1", "(1, 2)": math.inf}
    assert stored(Client())["id"] == "re_1"
    assert "sk-secret" not in str(stored(Client()))


def test_only_as_much_is_cut_as_must_be():
    receipt = stored({"pdf": LARGE, "text": "y" * 700_000, **{f"{n:090}": 0 for n in range(20)}})
    assert (receipt["text"], receipt["pdf"]["$truncated"], len(receipt)) == ("y" * 700_000, True, 22)
    assert stored({f"{n:0100}": 0 for n in range(20_000)} | {"id": "re_1"})["id"] == "re_1"
    *first, marker = stored([f"{n:0100}" for n in range(20_000)])
    assert (first, marker["$truncated"]) == ([f"{n:0100}" for n in range(len(first))], True)


def test_any_receipt_is_cut_to_the_limit(monkeypatch):
    monkeypatch.setattr("backstay.core.receipts.MAX_RECEIPT_BYTES", 3000)
    rng = random.Random(1)

    def value(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice('x"é\n') * rng.choice([1, 30, 900])
        items = [value(depth - 1) for _ in range(rng.choice([1, 3, 120] if depth == 1 else [1, 4]))]
        return items if rng.random() < 0.5 else {"k" * rng.randrange(60) + str(n): x for n, x in enumerate(items)}

    assert max(len(cut_receipt(receipt_json(value(3)))) for _ in range(200)) <= 3000
