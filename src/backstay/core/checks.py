"""Checklists: the gates of a promotion, the conditions of a rollback and the parts of a validation."""

from collections.abc import Collection
from typing import Literal

from msgspec.structs import replace

from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record

CheckStatus = Literal["passed", "failed", "waived", "warning", "off"]

PARTS_RUN = ("schemas", "code", "context", "runtime")
"""The parts of a validation that depend on the release alone. The server judges the rest, which can change."""


class Check(Record, frozen=True):
    """One line of a checklist."""

    name: str
    status: CheckStatus
    detail: str
    fix: str | None = None
    """The command that closes the gap."""

    @property
    def blocks(self) -> bool:
        """Whether it stops the action."""
        return self.status == "failed"


def check_waivable(names: Collection[str], waivable: Collection[str]) -> None:
    """Raises `InvalidInput` if one of the names is not that of a check that may be waived."""
    for name in names:
        if name not in waivable:
            raise InvalidInput(f"{name} can't be waived here", hint=f"These can: {', '.join(waivable)}.")


def apply_waivers(checks: list[Check], names: Collection[str], waivable: Collection[str]) -> list[Check]:
    """Returns the checklist with each of the named checks waived, if it had failed."""
    check_waivable(names, waivable)
    return [replace(check, status="waived") if check.blocks and check.name in names else check for check in checks]


def names_of(checks: list[Check], status: CheckStatus) -> list[str]:
    """Returns the names of the checks that have this status."""
    return [check.name for check in checks if check.status == status]


def refuse_if_blocked(action: str, checks: list[Check], /, **details: object) -> None:
    """Raises `Refused` if a check has failed. The error's details hold the whole checklist."""
    if failed := [check for check in checks if check.blocks]:
        raise Refused(
            f"{action} was refused: " + "; ".join(f"{check.name}: {check.detail}" for check in failed),
            hint="\n".join(dict.fromkeys(check.fix for check in failed if check.fix)) or None,
            details={"checks": checks, **details},
        )


class Validation(Record, frozen=True):
    """The result of validating a release where its code can run."""

    digest: str
    checks: list[Check]
    """One for each of `PARTS_RUN`."""
    credentials: list[str]
    """The declared names that were set and not empty where it ran."""
