"""The faults of a policy's budgets, judged against an agent's releases."""

from collections.abc import Iterator
from functools import cached_property

from backstay.compat.document import Document
from backstay.control.policy_checks.releases import may_replace, nearest_first
from backstay.control.policy_checks.schemas import ITEM, Argument, Path, name_of
from backstay.core.budgets import Meter, meters_of
from backstay.core.errors import InvalidInput
from backstay.core.policy import Fault, Policy
from backstay.core.release import Release, Tool
from backstay.engine.catalog import Catalog
from backstay.manifest.mistakes import suggest
from backstay.store import releases
from backstay.store.transaction import Transaction


class BudgetChecker:
    """Finds budgets that would count nothing, or that a release would get past."""

    def __init__(self, tx: Transaction, catalog: Catalog, policy: Policy) -> None:
        self._tx, self._catalog, self._meters = tx, catalog, meters_of(policy)

    def of_release(self, release: Release) -> list[Fault]:
        """The faults of every budget, were this release to serve."""
        return [fault for meter in self._meters for fault in self._faults(meter, [release])]

    def of_policy(self) -> list[Fault]:
        """The faults of every budget for the live releases, or else for the newest release that has its tool."""
        live = [self._catalog.release(self._tx, row.id) for row in releases.live(self._tx)]
        faults: list[Fault] = []
        for meter in self._meters:
            is_live = any(_covered(meter, release) for release in live)
            newest = [] if is_live else [release for release in self._every if _covered(meter, release)][:1]
            faults += self._faults(meter, live + newest) if live or self._every else []
        return faults

    @cached_property
    def _every(self) -> list[Release]:
        """Newest first."""
        return [self._catalog.release(self._tx, row.id) for row in reversed(releases.every(self._tx))]

    def _faults(self, meter: Meter, among: list[Release]) -> list[Fault]:
        if unknown := list(self._unknown_tools(meter)):
            return unknown
        faults = [fault for release in among for fault in self._renamed_tools(meter, release)]
        for release in among if meter.paths else ():
            for name, tool in _covered(meter, release).items():
                faults += self._of_sum(meter, release, name, tool)
        return faults if any(fault.blocks for fault in faults) else faults + list(self._unknown_arguments(meter))

    def _unknown_tools(self, meter: Meter) -> Iterator[Fault]:
        names = dict.fromkeys(name for release in self._every for name in release.spec.tools)
        for pattern in meter.unused_patterns(names):
            hint = f"{suggest(pattern, names) or ''} For a new tool, create its release first.".lstrip()
            yield Fault(("budgets", meter.position, "tool"), f"no release has a tool {pattern}", hint)

    def _renamed_tools(self, meter: Meter, release: Release) -> Iterator[Fault]:
        tools = release.spec.tools
        others = [other for other in self._every if _covered(meter, other).keys() - tools.keys()]
        for other in nearest_first(others, release)[:1]:
            new = [name for name in tools if name not in other.spec.tools and not self._has_budget(name)]
            for old, old_tool in _covered(meter, other).items():
                alike = [name for name in new if old not in tools and may_replace(name, tools[name], old, old_tool)]
                if alike:
                    yield Fault(
                        ("budgets", meter.position, "tool"),
                        f"{release.id} has {alike[0]} in place of {old}, and no budget counts {alike[0]}",
                        f"Name both: tool: [{', '.join([*meter.patterns, alike[0]])}]",
                        release.id,
                    )

    def _has_budget(self, tool: str) -> bool:
        return any(meter.covers(tool) for meter in self._meters)

    def _of_sum(self, meter: Meter, release: Release, name: str, tool: Tool) -> Iterator[Fault]:
        def fault(problem: str, hint: str | None, *, blocks: bool = True) -> Fault:
            return Fault(("budgets", meter.position, "sum"), f"in {release.id}, {problem}", hint, release.id, blocks)

        if (arguments := _arguments(tool)) is None:
            return
        found = {path: argument for path in meter.paths.values() if (argument := arguments.at(path))}
        if not found:
            yield fault(f"{name} has no argument {' or '.join(meter.paths)}", self._what_to_sum(meter, arguments))
        for path, argument in found.items():
            if argument.kinds.isdisjoint({"number", "string"}):
                inside = [name_of(each) for each in (*_numeric(arguments), (*path, ITEM)) if each[: len(path)] == path]
                hint = f"Did you mean {inside[0]}?" if argument.kinds & {"array", "object"} else None
                yield fault(f"{name_of(path)} of {name} is no number", hint)
            elif len(found) == 1 and _may_be_absent(arguments, path, argument):
                problem = f"{name_of(path)} of {name} may be null or left out, and the budget then refuses the call"
                yield fault(problem, None, blocks=False)

    def _what_to_sum(self, meter: Meter, arguments: Argument) -> str | None:
        numeric = [name_of(path) for path in _numeric(arguments)]
        if numeric and any(self._having(meter, path) for path in meter.paths.values()):
            return f"If it was renamed, name both: sum: [{', '.join([*meter.paths, numeric[0]])}]"
        return suggest(next(iter(meter.paths)), numeric or map(name_of, arguments.paths()))

    def _unknown_arguments(self, meter: Meter) -> Iterator[Fault]:
        for name, path in meter.paths.items():
            if not self._having(meter, path):
                problem = f"no release has an argument {name} in {', '.join(meter.patterns)}"
                yield Fault(("budgets", meter.position, "sum"), problem, "For a new one, create its release first.")

    def _having(self, meter: Meter, path: Path) -> bool:
        every = (_arguments(tool) for release in self._every for tool in _covered(meter, release).values())
        return any(arguments is None or arguments.at(path) for arguments in every)


def _covered(meter: Meter, release: Release) -> dict[str, Tool]:
    return {name: tool for name, tool in release.spec.tools.items() if meter.covers(name)}


def _arguments(tool: Tool) -> Argument | None:
    try:
        document = Document(tool.schema, "tool")
    except InvalidInput:
        return None  # The tool's schema is past the limits of a comparison.
    return Argument(document, [document.root])


def _numeric(arguments: Argument) -> list[Path]:
    return [path for path in arguments.paths() if (found := arguments.at(path)) and "number" in found.kinds]


def _may_be_absent(arguments: Argument, path: Path, argument: Argument) -> bool:
    holder = arguments.at(path[:-1])
    defaults = [member["default"] for member in argument.members if "default" in member]
    is_given = path[-1] == ITEM or (holder is not None and holder.requires(path[-1])) or bool(defaults)
    return not is_given or None in defaults or ("null" in argument.kinds and "object" not in argument.kinds)
