"""Which work a canary takes."""

from hashlib import sha256

from backstay.core.record import Record
from backstay.core.runs import Place


class Scope(Record, frozen=True):
    """Work that matches any one of these goes to the canary."""

    percent: float = 0
    tenants: list[str] = []
    workers: list[str] = []
    workspaces: list[str] = []
    ramp: list[float] = []
    """The percentages still to come."""

    def covers(self, release: str, run: str, tenant: str | None, place: Place) -> bool:
        if tenant in self.tenants or place.worker in self.workers or place.workspace in self.workspaces:
            return True
        # Salted by the release, so that the same runs don't meet every canary.
        bucket = int.from_bytes(sha256(f"{release}\n{run}".encode()).digest()[:4]) / 2**32
        return bucket * 100 < self.percent

    def describe(self) -> str:
        named = {"tenants": self.tenants, "workers": self.workers, "workspaces": self.workspaces}
        parts = [f"{self.percent:g}% of runs"] * bool(self.percent)
        parts += [f"{kind} {', '.join(names)}" for kind, names in named.items() if names]
        return "; ".join(parts) + "".join(f", then {step:g}%" for step in self.ramp)
