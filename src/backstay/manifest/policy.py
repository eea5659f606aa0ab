"""Reads a policy file, and checks its names and numbers."""

import re
from pathlib import Path

from msgspec.structs import replace

from backstay.core.budgets import as_number
from backstay.core.policy import Budget, Duration, Policy, seconds_in
from backstay.manifest.checks import check_count, check_seconds
from backstay.manifest.documents import Document, load_document, locating
from backstay.manifest.reading import MAX_SECONDS, Keys, Mistake, check_name, under

_MOST_BUDGETS = 200
_MOST_NAMES = 50
_ARGUMENT = re.compile(r"[^.\[\]\x00]{1,128}(\[\])*(\.[^.\[\]\x00]{1,128}(\[\])*){0,16}")
_PATTERN = re.compile(r"[\w.*?\[\]!:/-]{1,128}")


def read_policy(path: Path) -> Policy:
    """Returns the policy in a file."""
    return load_policy(path).value


def load_policy(path: Path) -> Document[Policy]:
    """Returns the policy in a file, with the line of each key. Its rules are checked when it is set."""
    document = load_document(path, Policy)
    with locating(path, document.lines):
        _check_not_emptied(document.value, document.lines, document.text)
        return Document(path, document.text, checked_policy(document.value), document.lines)


def _check_not_emptied(policy: Policy, lines: dict[Keys, int], text: str) -> None:
    """Refuses an empty file or allowlist, since commenting out the last entry must not allow everything."""
    if not lines:
        raise Mistake((), "the policy is empty", hint="To set every default, write: mode: enforce")
    for name in ("tools", "destinations", "credentials"):
        if (name,) in lines and getattr(policy, name) is None:
            empty = "{}" if name == "credentials" else "[]"
            raise Mistake((name,), "is empty", hint=f"Write {empty} to allow none, or remove the key to allow all.")
    if ("repeats",) in lines and policy.repeats is None and not re.search(r"repeats\W+null", text):
        raise Mistake(("repeats",), "is empty", hint="Write null for no limit, or remove the key for the default.")


def checked_policy(policy: Policy) -> Policy:
    """Returns the policy with its hosts in lower case. Raises `Mistake` for a name or a number that can't be right."""
    for section, rules in (("arguments", policy.arguments), ("approval", policy.approval)):
        for tool in rules:
            if "*" in tool or "?" in tool:
                raise Mistake((section, tool), "takes one tool's name, not a pattern", hint="Give each tool its rule.")
            with under(section, tool):
                check_name(tool)
    check_seconds(policy.limits.timeout, "limits", "timeout")
    check_seconds(policy.drain_timeout, "drain_timeout")
    check_seconds(policy.offline or None, "offline")
    for name in ("retries", "queue"):
        check_count(getattr(policy.limits, name), "limits", name)
    for name in ("min_passed", "max_failed", "max_errored"):
        check_count(getattr(policy.evals, name), "evals", name)
    check_count(policy.repeats, "repeats", least=1)
    if len(policy.budgets) > _MOST_BUDGETS:
        raise Mistake(("budgets",), f"there are more than {_MOST_BUDGETS}")
    for position, budget in enumerate(policy.budgets):
        _check_budget(budget, ("budgets", position))
    _check_duration(policy.health.window, ("health", "window"))
    for name in ("reads", "payloads", "runs"):
        _check_duration(getattr(policy.retention, name), ("retention", name))
    rate = policy.evals.min_pass_rate
    if rate is not None and not 0 <= rate <= 1:
        raise Mistake(("evals", "min_pass_rate"), "must be from 0 to 1", hint="Write 95% as 0.95.")
    return replace(policy, destinations=policy.destinations and [host.lower() for host in policy.destinations])


def _check_budget(budget: Budget, keys: Keys) -> None:
    _check_names(budget.tool, _PATTERN, (*keys, "tool"), "a tool's name, or a pattern such as launch_*")
    _check_duration(budget.window, (*keys, "window"))
    if (budget.calls is None) == (budget.sum is None):
        hint = "Write `calls: 3`, or `sum: cents, max: 500000`. To limit both, write two budgets."
        raise Mistake(keys, "needs either calls or sum", hint=hint)
    if budget.sum is None:
        if budget.max is not None:
            raise Mistake((*keys, "max"), "goes with sum, and calls is a limit itself", hint="Remove max.")
        if not 0 <= (budget.calls or 0) <= 10**15:
            raise Mistake((*keys, "calls"), "must be from 0 to 10^15")
        return
    _check_names(budget.sum, _ARGUMENT, (*keys, "sum"), "an argument, such as cents, order.total or lines[].cents")
    if budget.max is None:
        raise Mistake(keys, "needs max, the most that the sum may reach")
    if (most := as_number(budget.max)) is None or most <= 0:
        raise Mistake((*keys, "max"), "must be a number above 0", hint="Write it as the tool gets it: 500000 or 99.50.")


def _check_names(names: str | list[str], form: re.Pattern[str], keys: Keys, expected: str) -> None:
    listed = [names] if isinstance(names, str) else names
    if not 0 < len(listed) <= _MOST_NAMES or not all(map(form.fullmatch, listed)):
        raise Mistake(keys, f"expected {expected}, or a list of up to {_MOST_NAMES}")


def _check_duration(duration: Duration | None, keys: Keys) -> None:
    if duration is not None and not 0 < (seconds_in(duration) or 0) <= MAX_SECONDS:
        raise Mistake(keys, "must be above 0 and at most ten years", hint="Write seconds, or 90m, 12h, 7d or 2w.")
