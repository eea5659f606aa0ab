import click

from backstay.cli import ids, output
from backstay.cli.shell import Invocation, pass_invocation
from backstay.control.bisection import Matrix, Mix, matrix
from backstay.core.mixes import Conflict
from backstay.core.wording import first_few, plural

_SCREENFUL = 32
_MOST_COLUMNS = 6
_MOST_CONFLICTS = 8
_MOST_NAMES = 8


@click.command("matrix")
@click.argument("before", type=ids.RELEASE)
@click.argument("after", type=ids.RELEASE)
@pass_invocation
def matrix_command(cli: Invocation, before: str, after: str) -> None:
    """List the mixes of two releases' components: evaluated, incompatible or untested."""
    found = cli.call(matrix, before, after)
    cli.show(found.mixes, lambda _: _render_matrix(found))
    if cli.as_json and len(found.mixes) < found.total:
        output.line(f"{_summary(found)} Only those that are stored releases are listed.", err=True)


def _render_matrix(found: Matrix) -> None:
    if not found.components and not found.independent:
        output.line(f"{found.first} and {found.second} are the same release, so there is nothing to mix.")
        return
    output.line(
        f"{found.first} and {found.second} differ in {_names(found.components + found.independent)}.", bold=True
    )
    if found.independent:
        output.line(f"Declared independent, so left out of the mixes: {_names(found.independent)}.")
    output.line()
    whole = found.total <= _SCREENFUL
    _render_mixes(found, found.mixes if whole else [mix for mix in found.mixes if mix.release][:_SCREENFUL])
    output.line()
    output.line(_summary(found) + ("" if whole else " The table has only those that are stored releases."), bold=True)
    _render_conflicts("Incompatible:", found.conflicts, "red")
    _render_conflicts("Hazards, which only an eval can settle:", found.hazards, "yellow")
    if found.total > 2:
        output.line()
        output.next_step(
            f"`backstay bisect {found.first} {found.second} -- COMMAND` finds the change at fault; "
            f"`backstay release compose {found.second} --take {found.components[0]}={found.first}` makes a mix."
        )


def _render_mixes(found: Matrix, mixes: list[Mix]) -> None:
    if len(found.components) <= _MOST_COLUMNS:
        rows = [(*mix.components.values(), mix.verdict, mix.release) for mix in mixes]
        output.table((*found.components, "verdict", "release"), rows, "  ")
        return
    taken = [[name for name, source in mix.components.items() if source == found.second] for mix in mixes]
    output.table(
        ("release", "verdict", f"taken from {found.second}"),
        [
            (mix.release, mix.verdict, "everything" if names == found.components else _names(names) or "nothing")
            for mix, names in zip(mixes, taken, strict=True)
        ],
        "  ",
    )


def _summary(found: Matrix) -> str:
    never = found.total - found.passed - found.failed
    counts = f"{found.passed} passed, {found.failed} failed" if found.failed else f"{found.passed} passed"
    if found.total.bit_length() > 40:
        return f"2^{len(found.components)} tuples: {counts}, the rest never evaluated."
    some = "some" if found.incompatible is None else f"{found.incompatible:,}"
    which = f", of which {some} can't work" if found.incompatible != 0 else ""
    return f"{plural(found.total, 'tuple')}: {counts}, {never:,} never evaluated{which}."


def _render_conflicts(title: str, conflicts: list[Conflict], colour: str) -> None:
    if conflicts:
        output.line()
        output.line(title, colour)
    for one in conflicts[:_MOST_CONFLICTS]:
        first, second = (_names(names, " or ") for names in (one.first_components, one.second_components))
        output.line(f"  {one.first}'s {first} with {one.second}'s {second}")
        output.line(f"    {one.reason}")
        if one.call:
            output.line(f"    It would reject a real call: `backstay why {one.call}`.")
    output.and_more(len(conflicts) - _MOST_CONFLICTS, None)


def _names(names: list[str], joint: str = ", ") -> str:
    return first_few(names, _MOST_NAMES, joint)
