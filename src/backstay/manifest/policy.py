"""A policy file to a `Policy`."""

from pathlib import Path

from msgspec.structs import replace

from backstay.core.policy import Policy
from backstay.manifest.checks import check_count, check_seconds
from backstay.manifest.documents import Document, load_document, locating
from backstay.manifest.limits import check_name
from backstay.manifest.mistakes import Keys, Mistake, under


def read_policy(path: Path) -> Policy:
    """The policy in a file."""
    return load_policy(path).value


def load_policy(path: Path) -> Document[Policy]:
    """The policy in a file, with the line of each key. Its rules are checked when it is set."""
    document = load_document(path, Policy)
    with locating(path, document.lines):
        _check_not_emptied(document.value, document.lines)
        return Document(path, document.text, checked_policy(document.value), document.lines)


def _check_not_emptied(policy: Policy, lines: dict[Keys, int]) -> None:
    """Commenting out an allowlist's last entry, or a truncated file, must not allow everything."""
    if not lines:
        raise Mistake((), "the policy is empty", hint="To set every default, write: mode: enforce")
    for name in ("tools", "destinations", "credentials"):
        if (name,) in lines and getattr(policy, name) is None:
            empty = "{}" if name == "credentials" else "[]"
            raise Mistake((name,), "is empty", hint=f"Write {empty} to allow none, or remove the key to allow all.")


def checked_policy(policy: Policy) -> Policy:
    """The policy with its hosts in lower case. Raises `Mistake` for a name or a number that can't be right."""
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
    rate = policy.evals.min_pass_rate
    if rate is not None and not 0 <= rate <= 1:
        raise Mistake(("evals", "min_pass_rate"), "must be from 0 to 1", hint="Write 95% as 0.95.")
    return replace(policy, destinations=policy.destinations and [host.lower() for host in policy.destinations])
