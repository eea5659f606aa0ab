"""One line of a checklist: a gate of a promotion, or a condition of a rollback."""

from collections.abc import Collection
from typing import Literal

from msgspec.structs import replace

from backstay.core.errors import InvalidInput, Refused
from backstay.core.record import Record


class Check(Record, frozen=True):
    name: str
    status: Literal["passed", "failed", "waived", "warning", "off"]
    detail: str
    fix: str | None = None
    """The command that closes the gap."""

    @property
    def blocks(self) -> bool:
        return self.status == "failed"


def waive(checks: list[Check], names: Collection[str], waivable: Collection[str]) -> list[Check]:
    for name in names:
        if name not in waivable:
            raise InvalidInput(f"{name} can't be waived here", hint=f"These can: {', '.join(waivable)}.")
    return [replace(check, status="waived") if check.blocks and check.name in names else check for check in checks]


def refuse_if_blocked(action: str, checks: list[Check]) -> None:
    """The refusal's details hold the whole checklist."""
    if failed := [check for check in checks if check.blocks]:
        raise Refused(
            f"{action} was refused: " + "; ".join(f"{check.name}: {check.detail}" for check in failed),
            hint="\n".join(dict.fromkeys(check.fix for check in failed if check.fix)) or None,
            details={"checks": checks},
        )
