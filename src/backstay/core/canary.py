"""Which work a canary takes."""

from hashlib import sha256
from itertools import pairwise

from msgspec.structs import replace

from backstay.core.errors import InvalidInput
from backstay.core.record import Record
from backstay.core.runs import Place
from backstay.core.values import checked_name
from backstay.core.workers import is_same_place


class CanaryScope(Record, frozen=True):
    """Work that matches any one of these goes to the canary."""

    percent: float = 0
    tenants: list[str] = []
    workers: list[str] = []
    workspaces: list[str] = []
    ramp: list[float] = []
    """The percentages still to come."""

    def covers(self, release: str, run: str, tenant: str | None, place: Place) -> bool:
        if tenant in self.tenants or place.worker in self.workers or self.has_workspace(place.workspace):
            return True
        # Salted by the release, so that the same runs don't meet every canary.
        bucket = int.from_bytes(sha256(f"{release}\n{run}".encode()).digest()[:4]) / 2**32
        return bucket * 100 < self.percent

    def has_workspace(self, workspace: str | None) -> bool:
        return workspace is not None and any(is_same_place(workspace, wanted) for wanted in self.workspaces)

    def check(self) -> None:
        steps = [self.percent, *self.ramp]
        if not (self.percent or self.tenants or self.workers or self.workspaces):
            raise InvalidInput(
                "a canary needs a scope", hint="Give --percent, --ramp 5,25,100, --tenant, --worker or --workspace."
            )
        if not 0 <= self.percent < 100:
            raise InvalidInput(f"a canary starts above 0% and below 100%, not at {self.percent:g}%")
        if not all(step < following <= 100 for step, following in pairwise(steps)):
            raise InvalidInput("each step of a ramp must be above the one before, and at most 100")
        for name in (*self.tenants, *self.workers, *self.workspaces):
            checked_name(name, "a name in a canary's scope")

    def widened(self) -> "CanaryScope | None":
        """The ramp's next step, or None if that is all the work."""
        return None if self.ramp[0] == 100 else replace(self, percent=self.ramp[0], ramp=self.ramp[1:])

    def describe(self) -> str:
        named = {"tenants": self.tenants, "workers": self.workers, "workspaces": self.workspaces}
        parts = [f"{self.percent:g}% of runs"] if self.percent else []
        parts += [f"{kind} {', '.join(names)}" for kind, names in named.items() if names]
        return "; ".join(parts) + "".join(f", then {step:g}%" for step in self.ramp)
