"""The commands that say what is allowed: `policy`, `approve`, `reject` and `withdraw`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
from msgspec.structs import asdict

from backstay.cli import ids, options, output
from backstay.cli.invocation import Group, Invocation, pass_invocation
from backstay.control.approvals import approve, reject, withdraw_approval
from backstay.control.policy import PolicyChange, PolicyRevision, describe_fault, set_policy, show_policy
from backstay.core.canonical import without_defaults
from backstay.core.checks import Check
from backstay.core.errors import InvalidInput
from backstay.core.policy import Fault, Policy
from backstay.core.wording import plural
from backstay.manifest.reading import dotted

if TYPE_CHECKING:
    from backstay.control.policy_trials import PolicyTrial, Suggestion
    from backstay.manifest.documents import Document


@click.group("policy", cls=Group)
def policy_command() -> None:
    """Set, show and draft the operator's rules."""


@policy_command.command("set")
@click.argument("source", metavar="(FILE | POLICY)", type=click.Path())
@click.option("--dry-run", is_flag=True, help="Only check it, and say what it would have stopped last week.")
@options.optional_reason
@pass_invocation
def policy_set(cli: Invocation, source: str, dry_run: bool, reason: str) -> None:
    """Put a policy file in force, or an earlier policy such as p1. Plans made before it go stale."""
    from backstay.control.policy_trials import try_policy
    from backstay.control.validation import invalid_releases
    from backstay.manifest.policy import load_policy

    is_id = re.fullmatch(r"p\d+", source) and not Path(source).exists()
    document = None if is_id else load_policy(Path(source))
    try:
        policy = document.value if document else cli.call(show_policy, source).policy
        if dry_run:
            cli.show(cli.call(try_policy, policy), lambda trial: _render_trial(trial, document))
            return
        change = cli.call(set_policy, policy, reason)
    except InvalidInput as error:
        if document is None or "faults" not in (error.details or ()):
            raise
        faults = msgspec.convert(msgspec.to_builtins(error.details["faults"]), list[Fault])
        first = {"file": source, "line": document.line_of(faults[0].keys), "key": dotted(faults[0].keys)}
        message = "\n".join(_located(document, fault) for fault in faults)
        raise InvalidInput(message, hint="The policy was not set.", details=first | error.details) from None
    invalid = cli.call(invalid_releases)
    cli.show(asdict(change) | {"invalid": invalid}, lambda _: _render_change(change, invalid, document))


@policy_command.command("show")
@click.argument("policy_id", metavar="[POLICY]", required=False)
@pass_invocation
def policy_show(cli: Invocation, policy_id: str | None) -> None:
    """Show the policy in force, or an earlier one."""
    cli.show(cli.call(show_policy, policy_id), _render_policy)


@policy_command.command("suggest")
@click.option("--days", type=click.IntRange(1, 3650), default=30, show_default=True, help="How far back to look.")
@pass_invocation
def policy_suggest(cli: Invocation, days: int) -> None:
    """Draft budgets from what the ledger shows, to paste into a policy file."""
    from backstay.control.policy_trials import suggest_budgets

    cli.show(cli.call(suggest_budgets, days), lambda found: _render_suggestions(found, days))


def _render_suggestions(found: list[Suggestion], days: int) -> None:
    if not found:
        output.line(f"# No write was sent in the last {plural(days, 'day')}, so there is nothing to go by.")
        return
    output.line(f"# About twice the most that was spent in the last {plural(days, 'day')}.")
    output.line("budgets:")
    for each in found:
        fields = without_defaults(each.budget).items()
        text = ", ".join(f"{name}: {_yaml(value)}" for name, value in fields)
        output.line(f"  - {{{text}}}  # at most {each.peak:,f}")


def _yaml(value: object) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"(?!(?i:true|false|null)$)([A-Za-z_][\w-]*|1[hd])", value)
    return str(value) if is_word else output.json_text(value)


def _render_trial(trial: PolicyTrial, document: Document[Policy] | None) -> None:
    for fault in trial.faults:
        output.warning(_located(document, fault))
    sent = f"{plural(trial.calls, 'call')} sent in the last {plural(trial.days, 'day')}"
    stopped = sum(each.calls for each in trial.objections)
    output.line(f"Of {sent}, this policy would have stopped {f'{stopped:,}' if stopped else 'none'}.")
    if trial.objections:
        output.table(
            ("rule", "then", "calls", "runs", "first", "such as"),
            [
                (
                    each.rule,
                    each.then,
                    f"{each.calls:,}",
                    f"{each.runs:,}",
                    output.when(each.first_at),
                    each.examples[0],
                )
                for each in trial.objections
            ],
        )
    if trial.erased:
        output.warning(f"the arguments of {plural(trial.erased, 'call')} are erased, so they passed rules on arguments")
    output.line("Nothing was changed.")


def _located(document: Document[Policy] | None, fault: Fault) -> str:
    place = f"{document.path}, line {document.line_of(fault.keys)}: " if document else ""
    return place + describe_fault(fault)


def _render_change(change: PolicyChange, invalid: dict[str, Check], document: Document[Policy] | None) -> None:
    if change.id == change.previous:
        output.line(f"{change.id} is in force already.")
    else:
        output.line(
            f"{change.id} is in force, after {change.previous}; {plural(change.replanned, 'run')} to be replanned."
        )
    for release, breaches in change.breaches.items():
        for breach in breaches:
            output.warning(f"{release} is live, and is now refused this: {breach}")
    for release, check in invalid.items():
        if release not in change.breaches:
            output.warning(f"{release} fails validation: {'; '.join(check.detail.splitlines())}")
    for fault in change.faults:
        output.warning(_located(document, fault))
    output.on_the_wire(change.on_the_wire)


def _render_policy(revision: PolicyRevision) -> None:
    output.line(f"# {revision.id}  {revision.digest}")
    rules = without_defaults(revision.policy)
    if not rules:
        output.line("# A release may use what it declares, and every gate is on.")
    for name, rule in rules.items():
        output.line(f"{name}: {output.json_text(rule)}")


@click.command("approve")
@click.argument("effect", type=ids.WAITING_EFFECT)
@options.optional_reason
@pass_invocation
def approve_command(cli: Invocation, effect: str, reason: str) -> None:
    """Allow a call that awaits approval, with exactly its recorded arguments."""
    cli.show(cli.call(approve, effect, reason), output.decision)


@click.command("reject")
@click.argument("effect", type=ids.WAITING_EFFECT)
@options.optional_reason
@pass_invocation
def reject_command(cli: Invocation, effect: str, reason: str) -> None:
    """Forbid a call that awaits approval. Its run can't send it, even under a later release."""
    cli.show(cli.call(reject, effect, reason), output.decision)


@click.command("withdraw")
@click.argument("effect", type=ids.APPROVED_EFFECT)
@options.optional_reason
@pass_invocation
def withdraw_command(cli: Invocation, effect: str, reason: str) -> None:
    """Take back the approval of a call that has not been sent. It then needs a new one."""
    found = cli.call(withdraw_approval, effect, reason)
    cli.show(found, lambda _: output.line(f"{found.id} is not approved, and won't be sent until it is."))
