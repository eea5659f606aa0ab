"""A large ledger that is quick to build: real runs under three budgets, copied by SQL over the last day.

Each copy has its own ids, times, hashes and spending, so the ledger verifies and every effect counts against budgets.
"""

import asyncio
import json
import time
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import backstay
from backstay.store import is_postgres, open_store
from benchmarks import harness
from benchmarks.harness import AGENT

CALLS_A_RUN, TENANTS = 10, 1000
BUDGETS = [
    {"tool": "budgeted*", "calls": 1000, "per": "run"},
    {"tool": "budgeted*", "sum": "cents", "max": 10**11, "per": "tenant", "window": "1d"},
    {"tool": "budgeted*", "calls": 10**8, "per": "release", "window": "1h", "then": "halt"},
]

_SECONDS = 23 * 3600
_TOOLS = """
def free(cents: int):
    return {"id": cents}

def budgeted(cents: int):
    return {"id": cents}

async def free_async(cents: int):
    return {"id": cents}

async def budgeted_async(cents: int):
    return {"id": cents}
"""


def write_agent(folder: Path) -> None:
    """Writes an agent with two equal tools, each also async, and a policy that puts one of them under three budgets."""
    tools = {tool: {"python": f"tools:{tool}"} for tool in ("free", "budgeted", "free_async", "budgeted_async")}
    manifest = {"agent": AGENT, "model": {"id": "anthropic/claude-sonnet-4-6"}, "tools": tools}
    (folder / "tools.py").write_text(_TOOLS)
    (folder / "backstay.yaml").write_text(json.dumps(manifest))
    (folder / "budgets.yaml").write_text(json.dumps({"budgets": BUDGETS}))


def ship(folder: Path, url: str) -> None:
    """Puts that agent and its policy in force."""
    harness.ship(folder, url)
    harness.backstay(folder, url, "policy", "set", "budgets.yaml")


def fill(folder: Path, url: str, effects: int) -> None:
    """Adds about this many effects: one real run for each tenant, and copies of those runs named `fill-COPY-TENANT`."""
    started, runs = time.perf_counter(), min(TENANTS, effects // CALLS_A_RUN)

    async def seed_run(agent: backstay.Agent, number: int) -> None:
        async with agent.run(f"seed-{number}", tenant=f"tenant-{number}") as run:
            for cents in range(CALLS_A_RUN):
                await run.acall("budgeted_async", {"cents": cents + 1})

    async def seed(agent: backstay.Agent) -> None:
        for first in range(0, runs, 250):
            await asyncio.gather(*(seed_run(agent, number) for number in range(first, min(first + 250, runs))))

    with backstay.connect(AGENT, manifest=folder, url=url) as agent:
        asyncio.run(seed(agent))
    copies = effects // (runs * CALLS_A_RUN)
    _copy_seed(url, copies)
    print(f"  {copies * runs * CALLS_A_RUN:,} effects added in {time.perf_counter() - started:.0f} s", flush=True)


def _copy_seed(url: str, copies: int) -> None:
    digest = "encode(sha256(convert_to({}, 'UTF8')), 'hex')" if is_postgres(url) else "sha256({})"
    seeds, statements = _seed_tables(digest), _copying(digest)
    with closing(open_store(url)) as store:
        with store.dialect.writing(AGENT) as connection:
            if not is_postgres(url):
                connection.database.create_scalar_function("sha256", lambda text: sha256(text.encode()).hexdigest())
            for name, query in seeds.items():
                connection.script(f"CREATE TABLE {name} AS {query}")
        for copy in range(1, copies):
            params = {"id": f"{copy:05}", "run": f"fill-{copy}-", "ago": _SECONDS * (copies - copy) // copies}
            with store.dialect.writing(AGENT) as connection:
                for statement in statements:
                    connection.execute(statement, params)
        with store.dialect.writing(AGENT) as connection:
            connection.script("".join(f"DROP TABLE {name};" for name in seeds))
    if is_postgres(url):
        import psycopg

        # Autovacuum would have done this while the rows came in, and must not start while something is being timed.
        with psycopg.connect(url, autocommit=True) as database:
            database.execute("VACUUM ANALYZE")
            database.execute("CHECKPOINT")


def _seed_tables(digest: str) -> dict[str, str]:
    """Returns the query for each scratch table. An intent's row there also has its two events, `a` and `b`."""
    events = ", ".join(
        f"{digest.format(f'{event}.salt || {event}.payload')} AS {event}_seal, "
        + ", ".join(f"{event}.{name} AS {event}_{name}" for name in ("kind", "at", "actor", "facts", "salt", "payload"))
        for event in "ab"
    )
    return {
        "seed_runs": "SELECT * FROM runs WHERE id LIKE 'seed-%'",
        "seed_counters": "SELECT * FROM budget_counters WHERE counter NOT LIKE '%:run-%'",
        "seed_intents": f"""SELECT i.*, {events} FROM intents i
            JOIN events a ON a.subject = i.id AND a.kind = 'cleared'
            JOIN events b ON b.subject = i.id AND b.kind = 'settled'
            WHERE i.run LIKE 'seed-%' ORDER BY i.id""",
    }


def _copying(digest: str) -> list[str]:
    """Returns the statements that make one copy. `:id` and `:run` start its ids, and it is `:ago` seconds older."""
    subject = ":id || substr(id, 6)"

    def renamed(column: str) -> str:
        return f"replace({column}, 'seed-', :run)"

    def event(name: str) -> list[str]:
        at = f"({name}_at - CAST(:ago AS BIGINT) * 1000000)"
        return ["agent", subject, f"{name}_kind", at, f"{name}_actor", renamed(f"{name}_facts")]

    def hash_of(name: str) -> str:
        previous = hash_of("a") if name == "b" else "''"
        return digest.format(" || '\n' || ".join([previous, *event(name), f"{name}_seal"]))

    def insert(table: str, same: str, times: str = "", **changed: str) -> str:
        values = {name: name for name in same.split()} | {name: f"{name} - :ago" for name in times.split()} | changed
        return f"INSERT INTO {table} ({', '.join(values)}) SELECT {', '.join(values.values())} FROM seed_{table}"

    runs = insert(
        "runs",
        "agent tenant release status worker bound_epoch",
        "created_at updated_at",
        id=renamed("id"),
        uncounted="coalesce(uncounted, '')",
    )
    intents = insert(
        "intents",
        """agent tenant turn slot digest keyed is_write tool release policy epoch outcome worker checkpoint attempts
        timeout amounts""",
        "created_at first_sent_at deadline returned_at",
        **dict.fromkeys(("id", "token", "idempotency_key"), subject),
        run=renamed("run"),
        charges=renamed("charges"),
        head=hash_of("b"),
    )
    events = (
        f"""INSERT INTO events (agent, subject, kind, at, actor, facts, hash, salt, payload)
        SELECT {", ".join(event(name))}, {hash_of(name)}, {name}_salt, {name}_payload FROM seed_intents"""
        for name in "ab"
    )
    counters = f"""INSERT INTO budget_counters (agent, counter, frees_at, units)
        SELECT agent, {renamed("counter")}, CASE frees_at WHEN 0 THEN 0 ELSE frees_at - :ago * 1000 END, units
        FROM seed_counters WHERE TRUE
        ON CONFLICT (agent, counter, frees_at) DO UPDATE SET units = budget_counters.units + excluded.units"""
    return [runs, intents, *events, counters]
