"""One verdict on a release, from all the measures and rates of its health."""

from msgspec.structs import replace

from backstay.core.health import Counts
from backstay.core.rates import Rate, compare_rates
from backstay.core.record import Record
from backstay.core.sequential import HealthVerdict, Margins, Measure, compare_measures

_OPENINGS: dict[HealthVerdict, str] = {
    "worse": "worse on",
    "changed": "changed in",
    "inconclusive": "too early to tell on",
    "better": "better on",
    "no worse": "within the margin on",
}
"""In the order in which one verdict overrules another."""


class ComparisonSettings(Record, frozen=True):
    """How two releases are to be compared."""

    margins: Margins = Margins()
    steps: int = 1
    """How many steps of a ramp share the chance of a false alarm."""
    least_gap: float = 0.0
    """How much worse a measure must be to count."""
    with_rates: bool = True
    noticed: frozenset[str] = frozenset()
    """The rates that were found to have changed, and stay so until a person accepts that."""
    accepted: dict[str, float] = {}
    """By measure or rate: the difference that a person has accepted."""
    names: tuple[str, str] = ("the canary", "the active release")


class Judgement(Record, frozen=True):
    """A verdict, and the figures behind it."""

    verdict: HealthVerdict
    reason: str
    measures: list[Measure]
    rates: list[Rate]


_DEFAULT = ComparisonSettings()


def judge(new: Counts, old: Counts, how: ComparisonSettings = _DEFAULT) -> Judgement:
    """Judges the new side. It is worse if any measure is, and no worse once each is shown to be within its margin."""
    measures = [
        replace(each, verdict="no worse") if each.verdict == "worse" and _is_accepted(each, how) else each
        for each in compare_measures(new, old, how.margins, how.steps, how.least_gap)
    ]
    rates = [
        replace(each, changed=each.name in how.noticed or (each.changed and not _is_accepted(each, how)))
        for each in (compare_rates(new, old, how.steps) if how.with_rates else ())
    ]
    found: list[tuple[HealthVerdict, Measure | Rate]] = [(each.verdict, each) for each in measures]
    found += [("changed", each) for each in rates if each.changed]
    verdict = next(verdict for verdict in _OPENINGS if any(verdict == each for each, _ in found))
    deciding = "; ".join(_describe(figure, how.names) for each, figure in found if each == verdict)
    return Judgement(verdict, f"{_OPENINGS[verdict]} {deciding}", measures, rates)


def difference(figure: Measure | Rate) -> float:
    """Returns how far the judged release is above the other."""
    return (figure.canary or 0) - (figure.active or 0)


def _is_accepted(figure: Measure | Rate, how: ComparisonSettings) -> bool:
    """An acceptance covers a difference in the same direction, up to twice as large."""
    accepted = how.accepted.get(figure.name)
    return bool(accepted and 0 <= difference(figure) / accepted <= 2)


def _describe(figure: Measure | Rate, names: tuple[str, str]) -> str:
    new, old = figure.sides()
    return f"{figure.label}: {new} on {names[0]}, {old} on {names[1]}"
