"""What a boundary is drilled on: a scratch store, a worker process and a provider that records its requests."""

import os
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from backstay.child_process import ChildError
from backstay.child_process.sandbox import require_containment
from backstay.control.effects import list_effects, list_unknown
from backstay.control.evals import KNOWN_GOOD_PARTS
from backstay.control.promotion import Promotion, apply_promotion
from backstay.control.releases import create_release
from backstay.control.rollback.plan import RollbackPlan, RollbackRequest
from backstay.control.rollback.procedure import roll_back
from backstay.control.status import status
from backstay.core.calls import Effect, Outcome, Result
from backstay.core.errors import InvalidInput
from backstay.core.record import Record
from backstay.core.release import Bundle, Contract, InFlight
from backstay.core.snapshot import Stage
from backstay.drill import sample
from backstay.engine.operations import BlockingIo, Context, LocalBackend, run_blocking
from backstay.engine.processes.release_process import ReleaseProcess
from backstay.engine.reconcile import Finding, ask_child, record_finding
from backstay.engine.run_state import Submission, submit
from backstay.evidence.contained.fake_api import Answer, FakeApi, fits
from backstay.evidence.probes import PROBES_NAME
from backstay.evidence.probes.file import Probe, ProbesFile, read_probes
from backstay.evidence.probes.running import ProbeWorkers
from backstay.manifest.build import build_bundle
from backstay.store import Store, is_postgres, open_store, runs

T = TypeVar("T")
REASON = "a drill"
_PATIENCE = 20.0
_READING = ("GET ", "HEAD ", "OPTIONS ")


Value = str | int | bool | None


class Observation(Record, frozen=True):
    """One value that the drill expected, beside what it observed."""

    what: str
    expected: Value
    observed: Value

    @property
    def holds(self) -> bool:
        """Whether the two are equal."""
        return self.expected == self.observed


class NotExercised(Record, frozen=True):
    """A part of a boundary that could not be drilled, and why."""

    what: str
    why: str


Observed = Observation | NotExercised


class BoundaryResult(Record, frozen=True):
    """How one boundary went, for the drill's own agent or for one of the user's tools."""

    boundary: str
    title: str
    tool: str | None
    status: Literal["passed", "failed", "not exercised"]
    observations: list[Observation]
    not_exercised: list[NotExercised]


@dataclass
class DrilledCall:
    """The call that a boundary makes."""

    bundle: Bundle
    tool: str
    args: dict[str, Any]
    request: str
    """The pattern of the request that makes the effect."""
    repeats: int = 1
    """How many such requests one call makes."""


@dataclass
class Harness:
    """The store, worker and provider of one boundary, with the steps that boundaries are written in."""

    drilled: DrilledCall
    store: Store
    process: ReleaseProcess
    provider: FakeApi
    answers: list[Answer]
    """The provider's script. Its first entry is the drill's, and matches nothing unless a boundary sets it."""
    folder: Path
    stopping: threading.Event

    def __post_init__(self) -> None:
        self.context = Context(self.store, self.drilled.bundle.spec.agent, "drill")
        self.backend = LocalBackend(self.context)
        self._asked_by_reconcilers = 0

    def create(self, bundle: Bundle | None = None, **changes: Any) -> str:
        """Stores a release with these changes to its spec, and returns its id."""
        bundle = bundle or self.drilled.bundle
        return self.backend.call(create_release, replace(bundle, spec=replace(bundle.spec, **changes)), REASON).id

    def variant(self, **changes: Any) -> str:
        """Stores a new release with the same tools. A queue limit that no other has makes its digest new."""
        limits = changes.pop("limits", self.drilled.bundle.spec.limits)
        return self.create(limits=replace(limits, queue=1000 + len(self.backend.call(status).stages)), **changes)

    def ship(self, **changes: Any) -> str:
        """Stores a new release and makes it active."""
        return self.activate(self.variant(**changes))

    def activate(self, release: str) -> str:
        """Makes the release active, as a promotion does but without its gates."""
        with self.context.write() as tx:
            in_flight = self.context.catalog.release(tx, release).spec.contract.in_flight
            apply_promotion(
                tx, self.context.catalog, Promotion(release, Stage.ACTIVE, None, None, [], in_flight, True), (), None
            )
        return release

    def submit(self, run: str, payload: object) -> None:
        """Queues a run."""
        run_blocking(self.backend.perform(BlockingIo(), submit, Submission(run, payload)))

    def roll_back(self, in_flight: InFlight = "replan", *, park: bool = False, dry_run: bool = False) -> RollbackPlan:
        """Rolls back to r1, waiving every part of known-good."""
        return roll_back(
            self.backend, RollbackRequest("r1", in_flight, KNOWN_GOOD_PARTS, park), REASON, dry_run=dry_run
        )

    def worker(self, function: str, *args: Any) -> Any:
        """Calls a function of `drill.worker` in the worker. If that has died, a new process takes its place."""
        self._check_stopping()
        return self.process.call(f"backstay.drill.worker:{function}", *args)

    def dies_in(self, function: str, *args: Any) -> bool:
        """Calls a function in the worker, and says whether the process died of it."""
        try:
            self.worker(function, *args)
        except ChildError as error:
            if error.cause != "exited":
                raise
            return True
        return False

    def call(self, run: str, fault: str | None = None) -> Result:
        """Has the worker make the drilled call, with one of the faults that `drill.worker.call` names."""
        return msgspec.convert(self.worker("call", run, self.drilled.tool, self.drilled.args, fault), Result)

    def script(self, answer: Answer | None) -> None:
        """Puts this answer ahead of the provider's others, or takes it away."""
        self.answers[0] = answer or Answer(request="")

    def requests(self) -> int:
        """Counts the requests for the effect that the provider has received."""
        return sum(fits(self.drilled.request, one.line) for one in self.provider.requests) - self._asked_by_reconcilers

    def effect(self) -> Effect:
        """Returns the latest effect."""
        return self.backend.call(list_effects, limit=1)[0]

    def run_status(self, run: str) -> str | None:
        """Returns a run's status, or None if there is no such run."""
        with self.context.read() as tx:
            row = runs.get(tx, run)
        return row.status.value if row else None

    def reconcile(self, *, record: bool = True) -> Finding:
        """Asks the release's reconciler about the unknown effect."""
        [unknown], before = self.backend.call(list_unknown), self.requests()
        finding = ask_child(self.process, self.drilled.bundle.spec, unknown.effect)
        self._asked_by_reconcilers += self.requests() - before
        if record:
            self.backend.call(record_finding, unknown, finding)
        return finding

    def wait_for(self, expected: T, observe: Callable[[], T]) -> T:
        """Polls until it observes what is expected or gives up, and returns what it last observed."""
        give_up_at = time.monotonic() + _PATIENCE
        while (observed := observe()) != expected and time.monotonic() < give_up_at:
            self._check_stopping()
            time.sleep(0.1)
        return observed

    def _check_stopping(self) -> None:
        if self.stopping.is_set():
            raise KeyboardInterrupt


@contextmanager
def scratch_url(folder: Path, postgres: str | None) -> Iterator[str]:
    """Yields the URL of a new store. On PostgreSQL that is a schema of its own, which has its own locks too."""
    if postgres is None:
        yield str(folder / "backstay.db")
        return
    if not is_postgres(postgres):
        raise InvalidInput("--postgres takes a postgresql:// URL", hint="Without it, the drill runs on SQLite.")
    url = f"{postgres}{'&' if '?' in postgres else '?'}schema=backstay_drill_{secrets.token_hex(8)}"
    with closing(open_store(url)) as store:
        from backstay.store.postgres import Postgres

        assert isinstance(store.dialect, Postgres)
        # The schema is made, and an idle connection would only take a place from the workers.
        store.close()
        try:
            yield url
        finally:
            store.dialect.drop_schema()


@contextmanager
def sample_harness(postgres: str | None, stopping: threading.Event) -> Iterator[Harness]:
    """Yields a harness for the drill's own agent."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="backstay-drill-")))
        url = stack.enter_context(scratch_url(folder, postgres))
        store = stack.enter_context(closing(open_store(url)))
        answers = [Answer(request="")]
        provider = stack.enter_context(closing(sample.SampleProvider(answers)))
        drilled = DrilledCall(sample.bundle_in(folder), sample.TOOL, sample.ARGUMENTS, sample.REQUEST)
        env = {name: value for name, value in os.environ.items() if not name.startswith(("BACKSTAY_", "OTEL_"))}
        env |= {"BACKSTAY_URL": url, "DRILL_PORT": str(provider.port)}
        # The worker has the files of every release that a boundary makes.
        process = stack.enter_context(ReleaseProcess(sample.bundle_in(folder, scale="gpu:scale"), env))
        yield Harness(drilled, store, process, provider, answers, folder, stopping)


class UserTool(NamedTuple):
    """One of the user's write tools, with the probe whose call is drilled."""

    drilled: DrilledCall
    probe: Probe
    workers: ProbeWorkers


@contextmanager
def user_tools(manifest: Path) -> Iterator[dict[str, UserTool | NotExercised]]:
    """Yields each write tool of the user's agent, or why it can't be drilled. The agent's store is not opened."""
    bundle, path = build_bundle(manifest), manifest.with_name(PROBES_NAME)
    file = read_probes(path) if path.is_file() else ProbesFile()
    # Readers and outside checks would look at the user's real state when the drill rolls back.
    contract = Contract(migrations=bundle.spec.contract.migrations, code=bundle.spec.contract.code)
    bundle = replace(bundle, spec=replace(bundle.spec, contract=contract))
    writes = [name for name, tool in bundle.spec.tools.items() if tool.effect == "write"]
    if any(bundle.spec.tools[name].python for name in writes):
        require_containment()
    with closing(ProbeWorkers(bundle, file, manifest.parent, "backstay.drill.worker")) as workers:
        yield {name: _user_tool(bundle, name, workers) for name in writes}


def _user_tool(bundle: Bundle, name: str, workers: ProbeWorkers) -> UserTool | NotExercised:
    if bundle.spec.tools[name].python is None:
        return _not_drilled("it names no Python function, and the drill starts no MCP server")
    probes = [
        probe
        for probe in workers.file.probes.values()
        if probe.tool == name and all(call.ending == Outcome.SUCCEEDED for call in probe.expect.calls or ())
    ]
    if not probes:
        return _not_drilled("no probe makes a call of it that succeeds; `backstay probe --record` drafts one")
    for probe in probes:
        if requests := [expected.request for expected in probe.expect.requests or ()]:
            # A tool may log in or look something up first.
            effect = ([line for line in requests if not line.startswith(_READING)] or requests)[-1]
            repeats = sum(fits(effect, line) for line in requests)
            return UserTool(DrilledCall(bundle, name, probe.args, effect, repeats), probe, workers)
    return _not_drilled("its probe expects no HTTP request, so there is nothing for the fake to count or to lose")


def _not_drilled(why: str) -> NotExercised:
    return NotExercised("any of them", why)


@contextmanager
def user_harness(tool: UserTool, stopping: threading.Event) -> Iterator[Harness]:
    """Yields a harness that runs one of the user's tools in a contained worker."""
    drilled, probe, workers = tool
    answers = [Answer(request=""), *probe.answers]
    with (
        workers.open(probe, answers) as worker,
        closing(open_store(str(worker.scratch / "backstay.db"))) as store,
    ):
        yield Harness(drilled, store, worker, worker.api, answers, worker.scratch, stopping)
