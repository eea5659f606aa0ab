"""The demo's scenes. Each result in them comes from a real command, a real worker or the cluster's own count."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from backstay.core.record import Record
from backstay.demo.cluster import Counts
from backstay.demo.project import CommandStep, DemoProject

_ADVICE = re.compile(r"Next:| {8,}.*`backstay ")


class NoteStep(Record, frozen=True, tag="note"):
    """A sentence of narration."""

    text: str


class WorkStep(Record, frozen=True, tag="work"):
    """What a worker said of the runs that it was given."""

    worker: str
    said: str


class CountStep(Record, frozen=True, tag="cluster"):
    """The cluster's counts at this point."""

    counts: Counts


Step = NoteStep | CommandStep | WorkStep | CountStep


class Scene(NamedTuple):
    """One titled part of the demo. `play` does its steps, and yields each to be shown."""

    name: str
    title: str
    play: Callable[[DemoProject], Iterator[Step]]


def _ship(project: DemoProject) -> Iterator[Step]:
    yield NoteStep("The agent reads each night's eval results, and launches a cluster job for each flaky case.")
    yield NoteStep("Its model, sampling, prompt and tool ship as one release, and only on evidence.")
    project.put("r1")
    yield _run(project, "release create --reason 'first release'")
    yield _run(project, "eval run r1 -- python evals.py")
    yield _run(project, "promote r1")
    yield NoteStep("An ordinary night takes about 60 jobs. The policy gives a release 200 a day.")
    yield _run(project, "policy set policy.yaml")
    project.start_worker("worker-1")
    yield _work(project, "worker-1", "monday", last=30)
    project.stop_worker("worker-1")
    project.cluster.finish_jobs()
    yield _count(project)


def _regress(project: DemoProject) -> Iterator[Step]:
    yield NoteStep("r2 changes all four. Its tool now needs eval_set_sha, and its prompt says: re-run whatever failed.")
    project.put("r2")
    yield _run(project, "release create --reason 'pin the eval set'")
    yield _run(project, "eval run r2 -- python evals.py")
    project.start_worker("worker-2")
    yield _run(project, "promote r2", fold="✓")
    yield NoteStep("It passed every gate, but no eval had broken cases. Tonight each suite has 38. One answer is lost.")
    project.cluster.lose_answer("c-217")
    yield _work(project, "worker-2", "tuesday")
    yield _count(project)


def _reconcile(project: DemoProject) -> Iterator[Step]:
    yield NoteStep("Did that job launch? A blind retry could launch it twice, so Backstay asks the cluster.")
    yield _run(project, "reconcile")
    yield NoteStep("Now the queue delivers the whole run again. Each receipt is replayed from the ledger.")
    yield _work(project, "worker-2", "tuesday")
    yield _count(project)


def _flood(project: DemoProject) -> Iterator[Step]:
    yield NoteStep("Nobody is looking, and no call has failed. But Backstay compares r2 with the release before it.")
    yield _work(project, "worker-2", "tuesday", first=2, last=5)
    yield _run(project, "watch --once")
    yield NoteStep("With --notify, that would have paged someone. Meanwhile r2 goes on, and meets its budget.")
    yield _work(project, "worker-2", "tuesday", first=6, last=7)
    yield _count(project)
    yield _run(project, "health", fold="^(?!ALL|runs|calls|blocked|unknown|writes)")


def _revert_prompt(project: DemoProject) -> Iterator[Step]:
    yield NoteStep(
        "The tempting fix is to put the old prompt back. But that makes a third agent, which nobody has run."
    )
    project.put("r1", "system.md")
    yield _run(project, "release create --reason 'revert the prompt'", fold="! mix")
    yield _run(project, "promote r3", status=1, fold="✓")
    yield NoteStep("Four parts changed, so there are 16 ways to mix r1 and r2. Which of them are known to work?")
    yield _run(project, "matrix r1 r2", fold=" -$")


def _roll_back(project: DemoProject) -> Iterator[Step]:
    yield _run(project, "rollback --reason 'r2 re-runs broken cases'", fold="✓ (pinned|revoked|policy)")
    yield _count(project)
    yield NoteStep("A rollback doesn't undo what r2 did. And a worker that still has r2's tool can't pass for r1.")
    yield _work(project, "worker-2", "wednesday")
    project.stop_worker("worker-2")


def _compensate(project: DemoProject) -> Iterator[Step]:
    yield NoteStep("Undoing is a step of its own, run by r2's stored code. It is safe to run twice.")
    for again in (False, True):
        yield _run(project, "compensate --release r2 --yes", fold="^ +(RELEASE|r2) " if again else None)
        yield _count(project)


def _recover(project: DemoProject) -> Iterator[Step]:
    yield NoteStep("A worker on r1's own files takes the work. All of this is on the ledger, which shows any edit.")
    yield _run(project, "release checkout r1 deployed")
    project.start_worker("worker-3", "deployed")
    yield _work(project, "worker-3", "wednesday")
    yield _run(project, "ledger verify")


INCIDENT = (
    Scene("ship", "Ship a release", _ship),
    Scene("regress", "Ship a bad one", _regress),
    Scene("reconcile", "Settle a lost answer", _reconcile),
    Scene("flood", "Notice the flood, and stop it", _flood),
    Scene("revert", "Try to revert only the prompt", _revert_prompt),
)
"""After these, r2 is still active and its worker live. A caller may stop here and leave the rest to a person."""
RECOVERY = (
    Scene("rollback", "Roll back as a whole", _roll_back),
    Scene("compensate", "Undo the jobs", _compensate),
    Scene("recover", "Carry on", _recover),
)
STORY: Sequence[Scene] = (*INCIDENT, *RECOVERY)


def _run(project: DemoProject, arguments: str, *, status: int = 0, fold: str | None = None) -> CommandStep:
    """Runs a command, and leaves blank lines and advice out of its output. `fold` hides the lines that match it."""
    command = project.backstay(arguments, status=status)
    lines = [line for line in command.output if line.strip() and not _ADVICE.match(line)]
    return replace(command, output=_folded(lines, fold) if fold else lines)


def _folded(lines: list[str], pattern: str) -> list[str]:
    """Replaces the lines that match, and those indented under them, with one ellipsis."""
    kept: list[str] = []
    folded_indent = None
    for line in lines:
        indent = len(line) - len(line.lstrip())
        if folded_indent is not None and indent > folded_indent:
            continue
        folded_indent = indent if re.search(pattern, line) else None
        if folded_indent is None:
            kept.append(line)
        elif kept[-1:] != ["  …"]:
            kept.append("  …")
    return kept


def _work(project: DemoProject, worker: str, night: str, first: int = 1, last: int = 1) -> WorkStep:
    return WorkStep(worker, project.work(worker, night, first, last))


def _count(project: DemoProject) -> CountStep:
    return CountStep(project.cluster.counts())
