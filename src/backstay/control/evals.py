"""Runs, records and compares evals, and decides whether a release is known-good."""

from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from shlex import quote

import msgspec
from msgspec.structs import replace

from backstay.core.calls import Outcome
from backstay.core.canonical import digest_value
from backstay.core.checks import Check
from backstay.core.errors import InvalidInput, Refused
from backstay.core.evidence import Case, CaseChange, EvalReport, Evidence, Tally, compare
from backstay.core.models import classify_all
from backstay.core.policy import EvalThresholds
from backstay.core.record import Record
from backstay.core.release import Release
from backstay.core.snapshot import Stage
from backstay.core.values import checked_name, checked_reason
from backstay.core.workers import by_problem
from backstay.engine.catalog import Catalog, find_release
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.store import intents, releases, workers
from backstay.store.releases import ReleaseRow
from backstay.store.scratch import scratch_store
from backstay.store.transaction import Transaction

KNOWN_GOOD_PARTS = ("eval", "pinned", "revoked")
_MOST_GAPS = 10
_MOST_COMPARED = 1000


def known_good(tx: Transaction, catalog: Catalog, row: ReleaseRow) -> list[Check]:
    """Returns the checks of known-good: the digest passed its evals, its model is pinned, and it is not revoked."""
    release = catalog.release(tx, row.id)
    return [
        check_evals(tx, release, catalog.snapshot(tx).policy.evals),
        check_pinned(release),
        _check_revoked(row),
    ]


def eval_results(tx: Transaction, digest: str) -> dict[str, Evidence]:
    """Returns, by suite, the results that count: the latest of each, unless it was withdrawn."""
    return {
        found.name: found for found in releases.latest_evidence(tx, digest, "eval") if "withdrawn" not in found.summary
    }


def where_made(found: Evidence) -> str:
    """Returns words to follow a result in a checklist, if it was imported."""
    return f" (in {made.store}, by {made.actor})" if (made := found.imported) else ""


def check_evals(tx: Transaction, release: Release, thresholds: EvalThresholds) -> Check:
    """Checks that a release has an eval result, and that every suite meets the policy's thresholds."""
    records = eval_results(tx, release.digest)
    results = {name: msgspec.convert(found.summary, Tally) for name, found in records.items()}
    failing = {name: gap for name, tally in results.items() if (gap := tally.shortfall(thresholds))}
    gaps = [f"suite {name}: {gap}" for name, gap in failing.items()]
    gaps += [f"suite {name} has no result" for name in thresholds.suites if name not in results]
    if results and not gaps:
        passes = (f"{name}: {tally.passed} passed{where_made(records[name])}" for name, tally in results.items())
        return Check("eval", "passed", "; ".join(passes))
    fixes = [
        f"Record a passing eval: `backstay eval run {release.id} -- COMMAND` or "
        f"`backstay eval import {release.id} FILE`. Or add --waive eval --reason TEXT."
    ]
    if failing and len(results) > 1:
        suite = quote(next(iter(failing)))
        fixes.append(f"If a suite no longer exists: `backstay eval withdraw {release.id} {suite} --reason TEXT`.")
    return Check("eval", "failed", "; ".join(gaps) or f"{release.id} has no eval record", "\n".join(fixes))


def check_pinned(release: Release) -> Check:
    """Checks that no model of a release can change under the same id."""
    model = classify_all(release.spec)
    if model.kind == "moving":
        return Check("pinned", "failed", model.reason, "Name a pinned model id. Or add --waive pinned --reason TEXT.")
    return Check("pinned", "passed" if model.kind == "pinned" else "warning", model.reason)


def _check_revoked(row: ReleaseRow) -> Check:
    if row.revoked:
        fix = f"Promote it again with `backstay promote {row.id}`. Or add --waive revoked --reason TEXT."
        return Check("revoked", "failed", f"{row.id} was rolled back from", fix)
    return Check("revoked", "passed", "never rolled back from since it was promoted")


class RecordedEval(Record, frozen=True):
    """A suite's result, as it was recorded and judged."""

    release: str
    digest: str
    suite: str
    tally: Tally
    passed: bool
    shortfall: str | None
    gaps: list[Case] = []
    """The first few cases that failed or errored."""
    unsent: int | None = None
    """Under `run_eval`: the writes that were recorded and not sent."""


class SuiteComparison(Record, frozen=True):
    """How the cases of one suite changed between two releases."""

    suite: str
    counts: dict[str, int]
    """Of each list in full. The lists hold the first thousand."""
    regressed: list[CaseChange]
    fixed: list[CaseChange]
    missing: list[Case]
    added: list[Case]


class EvalComparison(Record, frozen=True):
    """How the cases of every suite changed between two releases."""

    before: str
    after: str
    regressed: int
    suites: list[SuiteComparison]


@operation(Role.CI)
def record_eval(
    context: Context, release: str, report: EvalReport, attest: bool = False, command: str | None = None
) -> RecordedEval:
    """Record a suite's result, whether it passed or not. The latest of each suite counts.

    `command` is a digest of what was run. An earlier result of it is replaced, whatever its suite was called.
    """
    checked_name(report.suite, "a suite's name")
    tally = report.tally()
    summary = msgspec.structs.asdict(tally) | {"format": report.format, "attested": report.release_digest is None}
    if command is not None:
        summary["command"] = checked_name(command, "a command's digest")
    with context.write() as tx:
        row = find_release(tx, release)
        if report.release_digest is None and not attest:
            raise Refused(
                "the report carries no release_digest, so nothing shows which release it tested",
                hint=f"Have it carry {row.digest}, or vouch for it with --attest.",
            )
        check_is_of(report, row)
        for name, earlier in eval_results(tx, row.digest).items():
            if command and name != report.suite and earlier.summary.get("command") == command:
                _withdraw(tx, row.digest, name, f"its command was run again, as {report.suite}")
        releases.add_evidence(tx, row.digest, "eval", report.suite, summary, report.cases)
        shortfall = tally.shortfall(context.catalog.snapshot(tx).policy.evals)
    gaps = list(islice((case for case in report.cases if case.status in ("failed", "errored")), _MOST_GAPS))
    return RecordedEval(row.id, row.digest, report.suite, tally, shortfall is None, shortfall, gaps)


def check_is_of(report: EvalReport, release: ReleaseRow) -> None:
    """Raises `Refused` if a report names another release's digest."""
    if report.release_digest not in (None, release.digest):
        raise Refused(
            f"the report is of {report.release_digest}, and {release.id} is {release.digest}",
            hint=f"Run the eval on this release: `backstay eval run {release.id} -- COMMAND`.",
        )


@operation(Role.OPERATOR)
def withdraw_eval(context: Context, release: str, suite: str, reason: str) -> list[str]:
    """Stop counting a suite's result, on the record. Returns the suites that still count."""
    reason = checked_reason(reason)
    with context.write() as tx:
        row = find_release(tx, release)
        counted = eval_results(tx, row.digest)
        if suite not in counted:
            raise InvalidInput(f"{row.id} has no result of {suite}", hint=f"It has: {', '.join(counted) or 'none'}.")
        _withdraw(tx, row.digest, suite, reason)
    return [name for name in counted if name != suite]


def _withdraw(tx: Transaction, digest: str, suite: str, reason: str) -> None:
    releases.add_evidence(tx, digest, "eval", suite, {"withdrawn": reason})


@operation(Role.VIEWER)
def compare_evals(context: Context, before: str, after: str) -> EvalComparison:
    """How the cases of each suite changed between two releases."""
    with context.read() as tx:
        (old_id, old), (new_id, new) = _cases_of(tx, before), _cases_of(tx, after)
    if len(old) == len(new) == 1:
        # A suite that is named after what it holds is renamed when that changes.
        old = dict(zip(new, old.values(), strict=True))
    suites = []
    for suite in sorted(old.keys() | new.keys()):
        lists = msgspec.structs.asdict(compare(old.get(suite, []), new.get(suite, [])))
        counts = {name: len(found) for name, found in lists.items()}
        suites.append(SuiteComparison(suite, counts, *(found[:_MOST_COMPARED] for found in lists.values())))
    return EvalComparison(old_id, new_id, sum(suite.counts["regressed"] for suite in suites), suites)


def _cases_of(tx: Transaction, release: str) -> tuple[str, dict[str, list[Case]]]:
    row = find_release(tx, release)
    if not (results := eval_results(tx, row.digest)):
        raise Refused(f"{row.id} has no eval record", hint=f"Make one: `backstay eval run {row.id} -- COMMAND`.")
    details = {name: releases.evidence_detail(tx, found) for name, found in results.items()}
    if "null" in details.values():
        raise Refused(
            f"the cases of {row.id} were erased", hint=f"Run them again: `backstay eval run {row.id} -- COMMAND`."
        )
    return row.id, {name: msgspec.json.decode(detail, type=list[Case]) for name, detail in details.items()}


@operation(Role.VIEWER)
def released_paths(context: Context, with_entries: bool = True) -> list[str]:
    """Every path at which some release has a file. Without `with_entries`, less those held only as an entry's code."""
    from backstay.manifest.checks import schema_files

    paths: set[str] = set()
    with context.read() as tx:
        for row in releases.every(tx):
            spec = context.catalog.release(tx, row.id).spec
            spec = spec if with_entries else replace(spec, entry=None)
            paths.update(spec.stored_files(), (prompt.path for prompt in spec.prompts.values()))
            paths.update(path for _, path, _ in schema_files(spec))
    return sorted(paths)


def run_eval(
    backend: Backend,
    release_id: str,
    command: Sequence[str],
    *,
    project: Path | None = None,
    report: Path | None = None,
    suite: str | None = None,
    keep: Collection[str] = (),
) -> RecordedEval:
    """Runs a command as `run_suite` does, and records its result."""
    found, unsent = run_suite(backend, release_id, command, project, report, suite, keep)
    recorded = backend.call(record_eval, release_id, found, False, digest_value([*command, suite]))
    return replace(recorded, unsent=unsent)


def run_suite(
    backend: Backend,
    release_id: str,
    command: Sequence[str],
    project: Path | None,
    report: Path | None,
    suite: str | None,
    keep: Collection[str],
) -> tuple[EvalReport, int]:
    """Runs a command on a checkout, on the caller's side. Returns its report, and how many writes it left unsent.

    `project` is the manifest's folder, whose other files the command may use. `keep` names credentials not to withhold.
    """
    from tempfile import TemporaryDirectory

    from backstay.child_process.sandbox import require_containment
    from backstay.control.policy import show_policy
    from backstay.engine.releases import get_bundle, get_release
    from backstay.evidence.evals import EvalFolder, run_command

    if not command:
        raise InvalidInput("there is no command to run", hint=f"Write it after --: eval run {release_id} -- pytest")
    if suite is not None:
        checked_name(suite, "a suite's name")
    require_containment()
    release, bundle = backend.call(get_release, release_id), backend.call(get_bundle, release_id)
    with TemporaryDirectory(prefix="backstay-", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        # A release with no entry runs under whatever agent the project has, even if a later release holds that.
        left_out = backend.call(released_paths, bundle.spec.entry is not None)
        folder = EvalFolder(bundle, scratch / "release", project, left_out)
        with scratch_store(scratch / "eval.db", release, bundle, backend.call(show_policy).policy) as store:
            found = run_command(release, folder, scratch / "eval.db", command, report, keep)
            with store.read(backend.agent) as tx:
                _check_ran_under(tx, release)
                unsent = intents.count_writes(tx, release.id).get(Outcome.SUCCEEDED, 0)
    return replace(found, suite=suite or found.suite), unsent


def _check_ran_under(scratch: Transaction, release: Release) -> None:
    """Refuses the result if the eval's store shows that anything but the release was put to work."""
    if others := [row.id for row in releases.every(scratch) if row.id != release.id and row.stage != Stage.CANDIDATE]:
        raise Refused(
            f"the command put {others[0]} in the place of {release.id}, so nothing was recorded",
            hint="Have the eval leave releases alone.",
        )
    for worker in workers.live(scratch, since=0):
        if problems := worker.attestation.refusals.get(release.digest):
            raise Refused(
                f"a worker that the command started couldn't serve {release.id}, so nothing was recorded: "
                + "; ".join(f"{component}: {why}" for component, why in by_problem(problems).items()),
                hint="Start workers and gateways by relative paths, so that they get the release's files.",
            )
