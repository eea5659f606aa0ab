"""Budgeted calls that share a commit spend exactly what each would spend alone."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from backstay.core.budgets import Charge
from backstay.core.values import to_text
from backstay.store import agents, budgets, events, intents, open_store, pruning, runs
from backstay.store.cas_statements import ADMIT_AND_SPEND
from tests.support.project import wait_until

LIMIT = 100
RUN = str(uuid.UUID(int=1))


@pytest.fixture
def store(database_url):
    with closing(open_store(database_url)) as store:
        for agent in ("ops", "desk"):
            with store.write(agent, "a test") as tx:
                runs.insert(tx, RUN, None, "r1", agents.raise_epoch(tx))
                runs.update(tx, RUN, status="RUNNING", holder="h")
        yield store


def call(units, tenant="a", agent="ops", **changes):
    name = uuid.uuid4().hex
    charges = [Charge(f"sum:{tenant}", 3600, units, LIMIT), Charge(f"calls:{RUN}", 0, 1, 1000)]
    params = events.new_event(agent, "a test", name[:21], "", "cleared", "{}", None)
    params |= {"run": RUN, "holder": "h", "worker": name[:21], "tenant": RUN, "turn": 0, "tool": "refund"}
    params |= {"slot": name, "hold": name, "digest": name, "keyed": 0, "is_write": 1, "checkpoint": 0, "timeout": 30.0}
    params |= {"release": "r1", "policy": "p1", "epoch": 1, "outcome": "SENDING", "attempts": 1}
    params |= {"charges": to_text(charges), "amounts": None}
    return ADMIT_AND_SPEND, params | changes


@pytest.mark.parametrize(
    ("batch", "applied", "spent"),
    [
        pytest.param([call(60), call(40), call(7, "b")], [1, 1, 1], 100, id="room for all"),
        pytest.param([call(60), call(41), call(7, "b"), call(40)], [1, 0, 1, 1], 100, id="no room for one"),
        pytest.param([call(5, hold="x"), call(6, hold="x"), call(7, epoch=0), call(8)], [1, 0, 0, 1], 13, id="misses"),
        pytest.param([call(5), call(6, attempts=0, outcome="AUTHORIZED")], [1, 1], 5, id="a plan"),
        pytest.param([call(5), call(6, agent="desk")], [1, 1], 5, id="two agents"),
        pytest.param([*(call(10**18) for _ in range(10)), call(5)], [0] * 10 + [1], 5, id="past 64 bits"),
    ],
)
def test_a_commit_charges_only_the_calls_that_it_clears(store, batch, applied, spent):
    assert store.dialect.commit(batch) == list(map(bool, applied))

    with store.write("ops", "a test") as tx:
        sent = [intent for intent in intents.open_ones(tx) if intent.attempts]
        assert budgets.total(tx, f"calls:{RUN}") == len(sent)
        assert budgets.total(tx, "sum:a") == sum(units for _, units in budgets.to_free(tx, "sum:a")) == spent
        for intent in sent:
            budgets.give_back(tx, budgets.charges_in(intent.charges), intent.first_sent_at)
        assert tx.rows("SELECT DISTINCT units FROM budget_counters WHERE agent = :agent") == [(0,)]


def test_a_sum_must_fit_beside_what_was_spent_before(store):
    assert store.dialect.commit([call(90)]) == [True]
    assert store.dialect.commit([call(6), call(6)]) == [True, False]


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_a_budgeted_intent_with_long_names_takes_no_page_of_its_own(store):
    assert store.dialect.commit([call(1, tenant=RUN)]) == [True]

    with store.read("ops") as tx:
        assert tx.rows("SELECT pagetype FROM dbstat WHERE name = 'intents'") == [("leaf",)]


@pytest.mark.parametrize("store_kind", ["postgres"])
@pytest.mark.parametrize("others", [(0, 0), (0, 40), (40, 0), (40, 40), (3, 3)], ids=str)
def test_commits_of_any_size_never_both_take_a_counters_last_room(store, database_url, others):
    batches = [[call(60), *(call(1, str(number)) for number in range(count))] for count in others]
    with ThreadPoolExecutor(2) as threads, psycopg.connect(database_url) as blocker:
        # The first commit has seen that there is room by the time it waits for this.
        blocker.execute("INSERT INTO backstay.budget_counters VALUES ('ops', 'sum:a', 0, 0)")
        commits = []
        for batch in batches:
            commits.append(threads.submit(store.dialect.commit, batch))
            waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
            wait_until(lambda waiting=waiting: blocker.execute(waiting).fetchone()[0] >= len(commits))
        blocker.rollback()

    assert [commit.result()[0] for commit in commits] == [True, False]


@pytest.mark.parametrize("store_kind", ["sqlite"])
def test_one_counter_is_refreshed_and_dropped_without_reading_the_others(store):
    assert all(store.dialect.commit([call(1, str(number)) for number in range(900)]))
    steps = []
    with store.write("ops", "a test") as tx:
        tx.execute("UPDATE budget_counters SET frees_at = 1 WHERE frees_at > 0 AND counter < 'sum:5'")
        tx._connection.database.set_progress_handler(lambda: bool(steps.append(1)), 1)
        assert budgets.refresh(tx, "sum:1") == 0
        pruning.drop_counters(tx, ["sum:2"])

    assert 0 < len(steps) < 500
