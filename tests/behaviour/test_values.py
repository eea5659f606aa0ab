"""A call is judged by the values that its tool will receive, and a replay gives what the first call gave."""

import math
import textwrap
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID, uuid4

import pytest
from pydantic import SecretStr
from ruamel.yaml import YAML

from backstay.client import open_backend, store_url
from backstay.manifest.tool_types import signature_schema
from backstay.runtime.remote_calls import begin_call, end_call
from tests.support import payments
from tests.support.project import AGENT, failure

ORDER = "6f9619ff-8b86-4011-b42d-00c04fc964ff"
one_store = pytest.mark.parametrize("store_kind", ["sqlite"])


def ship(project, *names, **settings):
    """Each schema is the one that the signature gives, written out so that no child process is needed."""
    project.write("payments.py", Path(payments.__file__).read_text().replace("from tests.support import", "import"))
    schemas = {name: {"schema": signature_schema(getattr(payments, name))} for name in names}
    project.ship(tools={name: {"python": f"payments:{name}"} | schemas[name] | settings for name in names})
    return project.connect()


def received(provider):
    return [request["args"] for request in provider.requests]


def test_a_decimal_is_held_to_the_policy_however_it_is_written(project, provider):
    agent = ship(project, "pay")
    bound = {"pay": {"properties": {"amount": {"maximum": 500}}}}
    project.set_policy(arguments=bound, approval={"pay": {"properties": {"amount": {"minimum": 100}}}})

    with agent.run("shop") as run:
        for amount in ("9000.00", Decimal("9000.00"), 9000, "500.000000000000000001"):
            assert "maximum of 500" in failure(run, "pay", {"amount": amount}).reason
        assert run.plan("pay", {"amount": "9000.00"}).outcome == "BLOCKED"
        run.call("pay", {"amount": "5.00"})
        asked = failure(run, "pay", {"amount": "200.00"})
        project.cli("approve", asked.intent_id)
        run.call("pay", {"amount": Decimal("200.0")})

    assert received(provider) == [{"amount": "Decimal('5.00')"}, {"amount": "Decimal('200.0')"}]
    assert project.json("ledger", "verify")["ok"]


def test_text_for_a_number_is_converted_before_it_is_judged_and_recorded(project, provider):
    agent = ship(project, "charge")
    project.set_policy(approval={"charge": {"properties": {"force": {"const": True}}}})

    with agent.run("shop") as run:
        run.call("charge", {"cents": "500"})
        assert run.plan("charge", {"cents": "600"}).dispatch().outcome == "SUCCEEDED"
        assert failure(run, "charge", {"cents": 1, "force": "true"}).outcome == "AWAITING_APPROVAL"
        for bad in ({"cents": "five"}, {"cents": "5.5"}, {"cents": None}, {"cents": 5, "forse": False}):
            assert "invalid arguments" in failure(run, "charge", bad).reason
        assert failure(run, "launch", {"case_ids": "c-1"}).outcome == "BLOCKED"

    assert received(provider) == [{"cents": "500"}, {"cents": "600"}]
    assert project.effects("--outcome", "SUCCEEDED")[0]["args"] == {"cents": 500, "force": False}


SPELLINGS = [
    {"amount": "5.0", "order": ORDER.upper(), "at": "2027-01-02T10:00:00+01:00", "speed": "fast"},
    {"amount": "5.00", "order": ORDER, "at": "2027-01-02T09:00:00Z", "speed": "fast", "currency": "usd"},
    {"amount": 5, "order": ORDER, "at": 1798880400, "speed": "fast"},
    {"amount": Decimal(5), "order": UUID(ORDER), "at": datetime(2027, 1, 2, 9, tzinfo=UTC), "speed": "fast"},
]


def test_equal_values_are_one_call_in_a_retry_and_behind_an_unknown_effect(project, provider):
    agent = ship(project, "pay")
    for args in SPELLINGS:
        with agent.run("first", again="replay") as run:
            assert run.call("pay", args) == {"job": "job-1"}
    provider.script.append("lose")
    outcomes = []
    for number, args in enumerate(SPELLINGS):
        with agent.run(f"run-{number}") as run:
            outcomes.append(failure(run, "pay", args).outcome)

    assert outcomes == ["UNKNOWN", "BLOCKED", "BLOCKED", "BLOCKED"]
    assert len(provider.requests) == 2


def test_equal_values_have_one_business_key(project, provider):
    agent = ship(project, "pay", key="pay:{order}:{at}:{amount}")
    for number, args in enumerate(SPELLINGS):
        with agent.run(f"run-{number}") as run:
            assert run.call("pay", args) == {"job": "job-1"}

    assert [effect["request_key"] for effect in project.effects()] == [f"pay:{ORDER}:2027-01-02T09:00:00Z:5"]
    assert project.json("ledger", "verify")["ok"]


def ship_with_plain_text(project, **settings):
    """A later release, whose schema has no decimal, UUID or time, and another default."""
    properties = {name: {"type": "string"} for name in SPELLINGS[0]} | {"currency": {"default": "eur"}}
    schema = {"type": "object", "properties": properties}
    project.ship(tools={"pay": {"python": "payments:pay", "schema": schema} | settings})
    return project.connect()


def test_an_unknown_effect_holds_the_same_words_after_a_release_changes_their_types(project, provider):
    calls = [SPELLINGS[0], {"amount": "7", "currency": "usd"}]
    provider.script += ["lose", "lose"]
    agent = ship(project, "pay")
    for number, args in enumerate(calls):
        with agent.run(f"before-{number}") as run:
            assert failure(run, "pay", args).outcome == "UNKNOWN"

    with ship_with_plain_text(project).run("after") as run:
        assert [failure(run, "pay", args).code for args in calls] == ["equal_unsettled"] * 2
        assert run.plan("pay", calls[0]).dispatch().code == "equal_unsettled"
        run.call("pay", {"amount": "7", "currency": "gbp"})

    assert len(provider.requests) == 3


@pytest.mark.parametrize("key", ["pay:{order}:{at}:{amount}", "pay:{speed}"])
def test_a_business_key_replays_the_same_words_after_a_release_changes_their_types(project, provider, key):
    args = SPELLINGS[0] | {"currency": "usd"}
    with ship(project, "pay", key=key).run("before") as run:
        run.call("pay", args)

    with ship_with_plain_text(project, key=key).run("after") as run:
        assert run.call("pay", args) == {"job": "job-1"}
        # Under the first release, leaving the currency out meant dollars. Now it doesn't.
        in_euros = {"amount": "9", "order": str(uuid4()), "at": "2027-01-02T09:00:00Z", "speed": "slow"}
        run.call("pay", in_euros)
        assert failure(run, "pay", in_euros | {"currency": "usd"}).code == "key_taken"

    assert len(provider.requests) == 2


def test_a_nested_model_is_judged_as_validation_leaves_it(project, provider):
    agent = ship(project, "order")
    line = {"properties": {"sku": {"not": {"const": "GOLD"}}, "price": {"maximum": 500}}}
    project.set_policy(arguments={"order": {"properties": {"lines": {"items": line}}}})

    for given in (
        {"sku": "a", "price": "1.0", "tags": ["y", "x"], "colour": "red"},
        {"sku": "A", "price": 1, "tags": ["x", "y", "x"]},
        {"sku": "a", "price": Decimal(1), "tags": {"x", "y"}},
    ):
        with agent.run("shop", again="replay") as run:
            assert run.call("order", {"lines": [given]}) == {"job": "job-1"}
    with agent.run("other") as run:
        assert "GOLD" in failure(run, "order", {"lines": [{"sku": "gold", "price": 1}]}).reason
        assert "9000" in failure(run, "order", {"lines": [{"sku": "a"}]}).reason
        assert "9000" in failure(run, "order", {"lines": [payments.Line(sku="a")]}).reason
        run.call("order", {"lines": [payments.Line(sku="b", price=Decimal("2.50"))]})

    assert received(provider) == [
        {"lines": "[('A', Decimal('1.0'), ['x', 'y'])]"},
        {"lines": "[('B', Decimal('2.50'), [])]"},
    ]


@one_store
def test_a_value_that_would_not_read_back_reaches_the_tool_as_it_was_given(project, provider):
    with ship(project, "scaled").run("shop") as run:
        run.call("scaled", {"cents": 5, "pin": "1234"})
        assert "reads back" in failure(run, "scaled", {"cents": 5, "pin": SecretStr("1234")}).reason

    assert received(provider) == [{"cents": "500", "pin": "'1234'"}]


@one_store
def test_a_signature_converts_what_a_written_schema_leaves_open(project, provider):
    agent = ship(project, "charge", schema={"type": "object"})
    project.set_policy(arguments={"charge": {"properties": {"force": {"not": {"const": True}}}}})
    with agent.run("shop") as run:
        assert failure(run, "charge", {"cents": 1, "force": "yes"}).outcome == "BLOCKED"
        run.call("charge", {"cents": "500"})

    assert received(provider) == [{"cents": "500"}]


def test_a_replay_has_the_type_that_the_tool_declares(project, provider):
    agent = ship(project, "refund", "post")
    receipts = []
    for _ in range(2):
        with agent.run("shop", again="replay") as run:
            planned = run.plan("refund", {"amount": 2}).dispatch().receipt
            receipts.append([run.call("refund", {"amount": "5.00"}), run.call("post"), planned])

    assert receipts[0] == receipts[1]
    assert repr(receipts[0]) == repr(receipts[1])
    assert len(provider.requests) == 3


def test_a_value_that_cannot_be_stored_spoils_only_itself(project, provider):
    agent = ship(project, "with_extra", "refund", compensate="cluster:cancel")
    for _ in range(2):
        with agent.run("shop", again="replay") as run:
            receipts = [run.call("with_extra", {"kind": kind}) for kind in ("nan", "object", "large")]
            refund = run.call("refund", {"amount": "5.00", "note_length": 2**21})

    assert [receipt["job"] for receipt in receipts] == ["job-1", "job-2", "job-3"]
    assert math.isnan(receipts[0]["extra"])
    assert (refund.job, refund.amount, refund.note["$truncated"]) == ("job-4", Decimal("5.00"), True)
    project.cli("compensate", "--release", "r1", "--yes")
    assert sorted(each["job"] for each in provider.cancellations) == ["job-1", "job-2", "job-3", "job-4"]


CARDS = """
    import cluster
    import backstay
    from pydantic_ai import RunContext

    def block(ctx: RunContext) -> dict:
        return cluster.launch(customer=str(ctx.deps.customer.id))

    def find(effect):
        return backstay.Found({"job": f"of {effect.context['customer']['id']}"})
"""


def ship_block(project, **settings):
    project.write("cards.py", CARDS)
    project.ship(tools={"block": {"python": "cards:block", "schema": {"type": "object"}} | settings})
    return project.connect()


def context_of(customer):
    return {"customer": {"id": customer}, "token": "never recorded"}


def test_a_call_with_context_is_equal_only_within_its_run_or_its_tenant(project, provider):
    agent = ship_block(project)
    provider.script += ["lose"] * 4
    outcomes = []
    for run_id, tenant in [("a", None), ("a", None), ("b", None), ("c", "acme"), ("d", "acme")]:
        with agent.run(run_id, tenant=tenant) as run:
            outcomes.append(failure(run, "block", {}, context=context_of(run_id)).outcome)

    assert outcomes == ["UNKNOWN"] * 4 + ["BLOCKED"]
    assert received(provider) == [{"customer": each} for each in "abc"]
    assert project.json("ledger", "verify")["ok"]


def test_a_key_names_the_context_and_a_reconciler_reads_it(project, provider):
    agent = ship_block(project, key="block:{context.customer.id}", reconcile="cards:find")
    provider.script.append("lose")
    with agent.run("first") as run:
        assert failure(run, "block", {}, context=context_of(UUID(ORDER))).outcome == "UNKNOWN"
        assert "context has no field customer.id" in failure(run, "block", {}).reason
    with agent.run("second") as run:
        assert run.call("block", context=context_of(ORDER)) == {"job": f"of {ORDER}"}
        planned = run.plan("block", context=context_of("bob"))
        assert run.intent(planned.id).dispatch().outcome == "SUCCEEDED"

    assert received(provider) == [{"customer": ORDER}, {"customer": "bob"}]
    assert "never recorded" not in str(project.sql("SELECT payload FROM events"))
    assert project.json("ledger", "verify")["ok"]


def test_a_caller_in_another_language_is_judged_alike_and_told_what_to_send(project):
    ship(project, "pay", "charge", python=None)
    project.set_policy(arguments={"pay": {"properties": {"amount": {"maximum": 500}}}})

    with closing(open_backend(AGENT, store_url(None))) as backend:

        def begin(run, tool, args, ending="UNKNOWN", **options):
            begun = backend.call(begin_call, call := str(uuid4()), run, tool, args, **options)
            backend.call(end_call, call, ending, begun.intent_id)
            return begun.send, begun.args

        assert begin("a", "pay", {"amount": "9000.00"}) == (False, None)
        assert begin("a", "pay", {"amount": "5.0"}) == (True, None)
        assert begin("b", "pay", {"amount": "5.00", "currency": "usd"}) == (False, None)
        assert begin("c", "charge", {"cents": "500"}) == (True, {"cents": 500})
        assert begin("d", "charge", {"cents": 500}) == (False, None)
        for run in ("ann", "bob"):
            assert begin(run, "charge", {"cents": 1}, context={"customer": run}) == (True, None)


@one_store
def test_a_probe_gives_a_tool_its_context(project, provider):
    source = """
        from types import SimpleNamespace

        def block(ctx: RunContext) -> dict:
            return cluster.launch(customer=ctx.deps.customer)

        def deps():
            return SimpleNamespace(customer="built")
    """
    project.write("cards.py", f"import cluster\nfrom pydantic_ai import RunContext\n{textwrap.dedent(source)}")
    block = {"python": "cards:block", "schema": {"type": "object"}, "key": "{context.shop}"}
    project.record_eval(project.create(launch=block | {"destinations": ["127.0.0.1"]}))

    project.cli("probe", "--record")
    assert "context: {shop: shop-1, customer: customer-1}" in (project.root / "probes.yaml").read_text()
    assert {check["name"]: check["status"] for check in project.json("promote", "r1")["checks"]}["probe"] == "passed"

    project.create(launch=block | {"destinations": ["127.0.0.1"], "key": None})
    expect = {"requests": [{"request": "POST *", "body": {"args": {"customer": "built"}}}]}
    probes = {"built": {"tool": "launch", "context": "cards:deps", "expect": expect}, "none": {"tool": "launch"}}
    project.write("probes.yaml", {"probes": probes})
    built, none = project.json("probe", "r2", status=1)["results"]
    assert (built["problems"], "give customer under context" in none["problems"][0]) == ([], True)
    assert provider.requests == []


@one_store
def test_a_drafted_probe_stands_in_for_the_methods_of_a_tools_dependencies(project):
    source = """
        async def balance(ctx: RunContext) -> str:
            amount = await ctx.deps.db.balance(id=ctx.deps.customer)
            return f"{amount:.2f}"
    """
    project.write("bank.py", f"from pydantic_ai import RunContext\n{textwrap.dedent(source)}")
    project.create(launch={"python": "bank:balance", "schema": {"type": "object"}})

    project.cli("probe", "--record")

    drafted = YAML(typ="safe").load(project.root / "probes.yaml")["probes"]["launch"]
    assert drafted["context"] == {"db": {"balance": {"awaited": 1}}, "customer": "customer-1"}
    project.cli("probe", "r1")


@one_store
def test_a_secret_that_a_key_names_is_not_recorded_and_its_mark_is_never_sent(project, provider, monkeypatch):
    monkeypatch.setenv("BANK_TOKEN", secret := "tok_9f8e7d6c5b4a")
    with ship_block(project, key="block:{context.customer.id}").run("shop") as run:
        planned = run.plan("block", context=context_of(secret))
        assert run.intent(planned.id).dispatch().outcome == "BLOCKED"
        assert planned.dispatch().outcome == "SUCCEEDED"

    assert received(provider) == [{"customer": secret}]
    assert secret not in str(project.sql("SELECT payload FROM events"))
