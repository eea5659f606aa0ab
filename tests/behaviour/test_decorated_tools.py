"""`@backstay.tool` fences a function wherever it is called from."""

import asyncio
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import pytest

import backstay
from tests.support.project import schema, wait_until

SHOP = '''
    import asyncio
    from dataclasses import dataclass
    from datetime import date
    from decimal import Decimal

    import backstay
    from cluster import _post

    def post(**args):
        return _post("/launch", {"key": backstay.current().idempotency_key, "args": args})

    @backstay.tool
    def refund(order: str, cents: int = 5) -> dict:
        """Refunds an order."""
        if cents < 0:
            raise ValueError("cents must be positive")
        return post(order=order, cents=cents)

    @backstay.tool
    async def arefund(order: str, cents: int = 5) -> dict:
        return await asyncio.to_thread(post, order=order, cents=cents)

    @backstay.tool(tell_model=True)
    def credit(order: str, cents: int = 5) -> dict:
        if cents < 0:
            raise ValueError("cents must be positive")
        return post(order=order, cents=cents)

    @backstay.tool(tell_model=True)
    def close(order: str, cents: int = 5) -> dict:
        return credit(order, cents)

    @backstay.tool
    async def later(order: str, cents: int = 5):
        async def again():
            await proceed.wait()
            return await later(order, cents + 1)

        if cents == 5:
            tasks.append(asyncio.create_task(again()))
        return post(order=order, cents=cents)

    @backstay.tool
    def look(order: str, cents: int = 5):
        return f"{order} is open"

    def undo(effect):
        return refund(effect.args["order"], 1)

    tasks = []
    proceed = asyncio.Event()
'''
TYPED = """
    from dataclasses import dataclass
    from datetime import date
    from decimal import Decimal

    import backstay
    from shop import post

    @dataclass
    class Till:
        account: str

        @backstay.tool
        def pay(self, amount: Decimal, due=None, tags: list[str] = []) -> Decimal:
            tags.append("paid")
            post(account=self.account, amount=repr(amount), due=repr(due))
            return amount

    class AddNote:
        @staticmethod
        @backstay.tool(context="notes")
        def invoke(notes, text: str):
            notes[text] = True
            return "added"
"""
ORDER = schema({"order": {"type": "string"}, "cents": {"type": "integer", "default": 5}}, ["order"])
TOOLS = {
    name: {"python": f"shop:{name}", "schema": ORDER} for name in ("refund", "arefund", "credit", "close", "later")
}
TOOLS["look"] = {"python": "shop:look", "schema": ORDER, "effect": "read"}
TOOLS["refund"]["compensate"] = "shop:undo"


def module_of(agent, tool):
    """The module as the worker has loaded it, which is how the user's program would have it too."""
    spec = agent.worker.served(agent.worker.serves[0]).release.spec
    return sys.modules[agent.worker.attester.loader.tool(spec, tool).function.__module__]


@pytest.fixture
def agent(project):
    project.write("shop.py", SHOP)
    project.ship(tools=TOOLS)
    return project.connect()


@pytest.fixture
def shop(agent):
    return module_of(agent, "refund")


def sent(provider):
    return [request["args"] for request in provider.requests]


def ledger(project):
    return sorted((effect["tool"], effect["outcome"]) for effect in project.effects())


def test_a_retry_of_the_run_replays_calls_of_either_kind_however_they_are_spelt(agent, shop, provider):
    async def attempt():
        async with agent.run("job", again="replay"):
            return [shop.refund(order="A", cents="5"), await shop.arefund("B", 5)]

    with agent.run("job"):
        first = [shop.refund("A"), asyncio.run(shop.arefund("B"))]

    assert asyncio.run(attempt()) == first == [{"job": "job-1"}, {"job": "job-2"}]
    assert sent(provider) == [{"order": "A", "cents": 5}, {"order": "B", "cents": 5}]
    assert (shop.refund.__doc__, str(inspect.signature(shop.refund))) == (
        "Refunds an order.",
        "(order: str, cents: int = 5) -> dict",
    )


def test_outside_a_run_a_write_refuses_and_a_read_runs(agent, shop, provider):
    with agent.run("job"):
        pass

    with pytest.raises(backstay.Refused, match="refund was called outside a run"):
        shop.refund("A")
    assert (shop.look("A"), provider.requests) == ("A is open", [])


def test_a_refusal_raises_for_plain_code_and_is_told_to_a_model(project, agent, shop, provider):
    with agent.run("job"):
        project.cli("halt", "--reason", "an incident")
        with pytest.raises(backstay.OutcomeError) as raised:
            shop.refund("A")
        told = shop.credit("A")

    assert raised.value.result.code == backstay.RefusalCode.HALTED
    assert told.startswith("BLOCKED. The call was not sent")
    assert provider.requests == []


def test_a_tools_own_exception_reaches_its_caller(project, agent, shop, provider):
    provider.script.extend(["lose", "lose"])
    with agent.run("job"):
        for function in (shop.refund, shop.credit):
            with pytest.raises(ValueError, match="must be positive"):
                function("A", -1)
        with pytest.raises(Exception, match="backstay resolve") as lost:
            shop.refund("A")
        with pytest.raises(backstay.OutcomeError, match="UNKNOWN"):
            shop.refund("A")
        told = shop.credit("A")

    assert not isinstance(lost.value, backstay.BackstayError)
    assert told.startswith("UNKNOWN. Nobody knows")
    assert len(provider.requests) == 2


def test_a_model_that_rewords_a_retry_is_held_until_it_has_read_why(agent, shop, provider):
    with agent.run("job"):
        shop.credit("A")
        shop.credit("B")

    with agent.run("job", again="replay"):
        same_message = [shop.credit("a"), shop.credit("b")]
        assert len(provider.requests) == 2
        assert shop.credit("a") == {"job": "job-3"}

    assert all("Already done: credit" in told for told in same_message)


def test_of_a_models_equal_calls_at_once_one_is_sent(agent, shop, provider):
    provider.script.append("hang")
    with agent.run("job"), ThreadPoolExecutor() as pool:
        first = pool.submit(shop.credit, "A")
        wait_until(lambda: provider.requests)
        threading.Timer(0.5, provider.proceed.set).start()
        second = shop.credit("A")

    assert (first.result(), len(provider.requests)) == ({"job": "job-1"}, 1)
    assert "equal call at the same time" in second


def test_a_shared_pools_jobs_belong_to_the_runs_that_submit_them(project, agent, shop):
    with ThreadPoolExecutor(1) as pool, agent.run("first"):
        pool.submit(shop.refund, "A").result()
        with agent.run("second"):
            pool.submit(shop.refund, "B").result()
        thread = threading.Thread(target=shop.refund, args=["C"])
        thread.start()
        thread.join()
        from_no_run = []
        daemon = threading.Thread(target=lambda: from_no_run.append(pool.submit(shop.refund, "D")), daemon=True)
        daemon.start()
        daemon.join()
        assert isinstance(from_no_run[0].exception(), backstay.Refused)

    runs = {effect["args"]["order"]: effect["run"] for effect in project.effects()}
    assert runs == {"A": "first", "B": "second", "C": "first"}


def test_run_call_and_a_compensation_fence_a_decorated_function_once(project, agent, provider):
    with agent.run("job") as run:
        run.call("refund", {"order": "A"})
        run.call("arefund", {"order": "B"})
    assert ledger(project) == [("arefund", "SUCCEEDED"), ("refund", "SUCCEEDED")]

    [refunded] = [effect["id"] for effect in project.effects() if effect["tool"] == "refund"]
    project.cli("compensate", refunded, "--yes")

    assert sent(provider)[2:] == [{"order": "A", "cents": 1}]


def test_a_tool_that_another_calls_has_its_own_approval(project, provider):
    project.write("shop.py", SHOP)
    project.ship(tools=TOOLS | {"credit": TOOLS["credit"] | {"approval": True}})
    shop = module_of(agent := project.connect(), "refund")

    with agent.run("job"):
        assert "AWAITING_APPROVAL" in shop.close("A")
        assert (ledger(project), provider.requests) == ([("close", "FAILED"), ("credit", "AWAITING_APPROVAL")], [])
        project.cli("approve", next(effect["id"] for effect in project.effects() if effect["tool"] == "credit"))
        assert shop.close("A") == {"job": "job-1"}


def test_a_task_that_outlives_its_tool_is_fenced_again(project, agent, shop, provider):
    async def work():
        async with agent.run("job"):
            await shop.later("A")
            project.cli("halt", "--reason", "an incident")
            shop.proceed.set()
            await shop.tasks[0]

    with pytest.raises(backstay.OutcomeError, match="BLOCKED"):
        asyncio.run(work())
    assert len(provider.requests) == 1


def test_a_function_that_only_has_a_tools_name_or_is_no_tool_is_not_run(agent):
    ran = []
    impostor = backstay.tool(name="refund")(lambda order: ran.append(order))
    stranger = backstay.tool(name="wire")(lambda order: ran.append(order))

    with agent.run("job"):
        for function, code in ((stranger, "no_such_tool"), (impostor, "drift")):
            with pytest.raises(backstay.OutcomeError) as raised:
                function("A")
            assert raised.value.result.code == code
    assert ran == []


def test_a_closure_is_found_by_its_name_and_watched(project):
    project.ship(tools={"wire": {"schema": ORDER}})

    @backstay.tool
    def wire(order, cents):
        raise ValueError(f"{cents} is too little")

    with project.connect().run("job"), pytest.raises(ValueError, match="7 is too little"):
        wire("A", "7")
    assert project.outcomes() == ["FAILED"]


@pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
def test_methods_keep_their_objects_and_only_the_models_arguments_are_recorded(project, provider):
    project.write("shop.py", SHOP)
    project.write("typed.py", TYPED)
    pay = {"python": "typed:Till.pay", "key": "{context.account}:{amount}"}
    project.ship(tools={"pay": pay, "add_note": {"python": "typed:AddNote.invoke"}})
    typed = module_of(agent := project.connect(), "pay")
    tags, notes = [], {}

    with agent.run("job") as run:
        typed.Till("eu").pay(Decimal("1.50"), date(2027, 1, 2), tags)
        typed.Till("us").pay("1.50")
        assert typed.Till("us").pay(Decimal("1.50")) == Decimal("1.50")
        run.call("pay", {"amount": "2"}, context={"account": "uk"})
        typed.AddNote.invoke(notes=notes, text="hello")
        run.call("add_note", {"text": "again"}, context={"notes": notes})

    assert [list(args.values()) for args in sent(provider)] == [
        ["eu", "Decimal('1.50')", "datetime.date(2027, 1, 2)"],
        ["us", "Decimal('1.50')", "None"],
        ["uk", "Decimal('2')", "None"],
    ]
    assert (tags, notes) == (["paid"], {"hello": True, "again": True})
    assert [list(effect["args"]) for effect in project.effects() if effect["tool"] == "add_note"] == [["text"]] * 2


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (staticmethod(len), {}, "directly above the `def`"),
        (lambda: (yield), {}, "is a generator"),
        (lambda *orders: None, {}, "can't be given by name"),
        (lambda order: None, {"context": "db"}, "has no parameter db"),
    ],
)
def test_what_cannot_be_fenced_is_refused_where_it_is_decorated(target, options, message):
    with pytest.raises(TypeError, match=message):
        backstay.tool(**options)(target)
