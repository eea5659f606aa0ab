"""Two releases that keep their state, or their queue, in different forms."""

from contextlib import suppress

import pytest

from tests.support.project import schema

BOTH_STORES = pytest.mark.parametrize("store_kind", ["sqlite", "postgres"])
ONE_STORE = pytest.mark.parametrize("store_kind", ["sqlite"])
OVER_HTTP = pytest.mark.parametrize("store_kind", ["http"])
V1 = schema({"done": {"type": "integer"}}, ["done"])
V2 = schema({"finished": {"type": "array"}}, [])
READER = """
    def read(state):
        return state["done"] + 1
"""


class Interruption(Exception):
    pass


def save(agent, run_id, state, *, finish=False, **options):
    with suppress(Interruption), agent.run(run_id, **options) as run:
        run.save(state)
        if not finish:
            raise Interruption


def ship_two_versions(project, kind="state"):
    project.ship(contract={kind: {"writes": 1, "schema": V1}})
    project.ship(contract={kind: {"writes": 2, "reads": [1, 2], "schema": V2}})
    return project.connect()


def ship_with_reader(project):
    """Both write version 1, and only the first has a reader."""
    project.write("reading.py", READER)
    project.ship(contract={"state": {"reader": "reading:read"}})
    project.ship("Keep a list.")
    return project.connect()


def everything(project):
    """All that a refusal must leave as it was."""
    tables = {"states": "run", "payloads": "run", "runs": "id", "releases": "id", "events": "id"}
    return [project.sql(f"SELECT * FROM {table} ORDER BY {key}") for table, key in tables.items()]


def active(project):
    return project.json("status")["active"]
