"""Runs a release's probes, and checks their results for a promotion."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from backstay.control.evals import where_made
from backstay.control.policy import show_policy
from backstay.core.canonical import digest_value, without_defaults
from backstay.core.checks import Check
from backstay.core.policy import Policy
from backstay.core.record import Record
from backstay.core.release import Environment, Release
from backstay.core.values import checked_name
from backstay.core.wording import first_few, plural
from backstay.engine.catalog import find_release
from backstay.engine.operations import Backend, Context, Role, operation
from backstay.engine.releases import get_bundle, get_release
from backstay.evidence.probes import ProbeResult
from backstay.store import agents, releases
from backstay.store.transaction import Transaction

if TYPE_CHECKING:
    from backstay.evidence.probes.drafting import DraftedProbe
    from backstay.evidence.probes.running import ProbedRelease

_MOST_NAMED = 8
_RULES_ON_CALLS = ("tools", "destinations", "credentials", "limits", "arguments", "approval", "mode")


class ProbeSummary(Record, frozen=True):
    """The result of one run of all the probes. It goes on the ledger, so it holds only names."""

    policy: str
    passed: int
    failed: list[str]
    covered: list[str]
    """Tools that the fence cleared in a passing probe."""
    attested: list[str]
    """The parts of the environment that some probe saw."""
    rules: str | None = None
    """In an imported result, whose `policy` is another store's: a digest of that policy's rules on calls."""


class ProbeReport(Record, frozen=True):
    """Each probe's result, and the gate's verdict on them."""

    release: str
    results: list[ProbeResult]
    check: Check


def run_probes(backend: Backend, release_id: str, probes_file: Path | None) -> ProbeReport | None:
    """Runs each probe on the caller's side and records the result. With no file it does nothing."""
    if probes_file is None or not probes_file.is_file():
        return None
    from backstay.evidence.probes.running import run_file

    subject, policy = _subject(backend, release_id)
    results = run_file(subject, probes_file)
    return ProbeReport(subject.release, results, backend.call(record_probes, subject.release, policy, results))


def record_expectations(
    backend: Backend, release_id: str, path: Path, again: Collection[str] = ()
) -> "list[DraftedProbe]":
    """Drafts probes for a stored release, under today's policy."""
    from backstay.evidence.probes.drafting import draft_probes

    return draft_probes(_subject(backend, release_id)[0], path, again)


def _subject(backend: Backend, release_id: str) -> "tuple[ProbedRelease, str]":
    """Returns what to probe, and the id of the policy in force."""
    from backstay.evidence.probes.running import ProbedRelease

    release, revision = backend.call(get_release, release_id), backend.call(show_policy)
    return ProbedRelease(release.id, backend.call(get_bundle, release.id), revision.policy), revision.id


@operation(Role.CI)
def record_probes(context: Context, release: str, policy: str, results: list[ProbeResult]) -> Check:
    """Record one run of all the probes, which takes the place of the one before."""
    passed = [result for result in results if result.status == "passed"]
    cleared = {call.tool for result in passed for call in result.seen.calls if call.decision != "blocked"}
    parts = Environment.__struct_fields__
    with context.write() as tx:
        found = context.catalog.release(tx, find_release(tx, release).id)
        summary = ProbeSummary(
            policy=checked_name(policy, "a policy's id"),
            passed=len(passed),
            failed=[checked_name(result.name, "a probe's name") for result in results if result.status == "failed"],
            covered=sorted(cleared & found.spec.tools.keys()),
            attested=[part for part in parts if any(getattr(result.seen.environment, part) for result in passed)],
        )
        releases.add_evidence(tx, found.digest, "probe", "probes", msgspec.structs.asdict(summary), results)
        return check_probes(tx, found)


def check_probes(tx: Transaction, release: Release) -> Check:
    """Fails while a probe fails, or a write tool has no passing probe in which the fence cleared it."""
    waiver = "Or add --waive probe --reason TEXT."
    writes = [name for name, tool in release.spec.tools.items() if tool.effect == "write"]
    latest = next(iter(releases.latest_evidence(tx, release.digest, "probe")), None)
    summary = msgspec.convert(latest.summary, ProbeSummary) if latest else None
    if latest and summary and summary.failed:
        results = msgspec.json.decode(releases.evidence_detail(tx, latest), type=list[ProbeResult])
        lines = [f"{found.name}: {'; '.join(found.problems[:1])}" for found in results if found.status == "failed"]
        detail = "\n".join([f"{plural(len(lines), 'probe')} failed", *lines[:_MOST_NAMED]])
        return Check("probe", "failed", detail, f"`backstay probe {release.id}` shows each difference. {waiver}")
    if bare := [name for name in writes if summary is None or name not in summary.covered]:
        detail = f"no passing probe sends {first_few(bare, _MOST_NAMED)}"
        return Check("probe", "failed", detail, f"Draft one: `backstay probe {release.id} --record`. {waiver}")
    if latest is None or summary is None:
        return Check("probe", "passed", "it has no write tool")
    detail = (
        f"{plural(summary.passed, 'probe')} passed, covering {plural(len(writes), 'write tool')}{where_made(latest)}"
    )
    today = agents.get(tx).policy
    if rules_of_probes(tx, summary) != _rules_on_calls(agents.policy(tx, today)):
        detail = f"its probes ran under {summary.policy}{where_made(latest)}, and {today} has other rules on calls"
        return Check("probe", "failed", detail, f"Run them again: `backstay probe {release.id}`. {waiver}")
    declared = [part for part in Environment.__struct_fields__ if getattr(release.spec.environment, part)]
    if unseen := [part for part in declared if part not in summary.attested]:
        fix = f"Call backstay.attest({unseen[0]}=...) where the agent's code opens it."
        return Check("probe", "warning", f"{detail}; nothing attested its {', '.join(unseen)}", fix)
    return Check("probe", "passed", detail)


def rules_of_probes(tx: Transaction, summary: ProbeSummary) -> str | None:
    """Returns a digest of the rules on calls that the probes ran under."""
    return summary.rules or _rules_on_calls(agents.policy(tx, summary.policy))


def _rules_on_calls(policy: Policy | None) -> str | None:
    """Returns a digest of the policy, less what no probe can notice."""
    if policy is None:
        return None
    return digest_value({name: rule for name, rule in without_defaults(policy).items() if name in _RULES_ON_CALLS})
