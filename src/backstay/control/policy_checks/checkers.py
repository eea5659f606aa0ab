"""Finds the faults of a policy's rules and budgets, judged against an agent's releases.

Several releases are in use at once, so a rule may name what only some of them have. That is a fault only in a
release that has something else in its place, which the rule would then fail to limit.
"""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import cached_property, lru_cache

from backstay.compat.document import SchemaDocument
from backstay.control.policy_checks.fit import Fit, Missing
from backstay.control.policy_checks.rule import ITEM, Argument, Path, Rule, RuleFinding, name_of
from backstay.core.budgets import Meter, meters_of
from backstay.core.errors import InvalidInput
from backstay.core.policy import Fault, Policy
from backstay.core.release import Release, Schema, Tool
from backstay.core.snapshot import Stage
from backstay.core.values import decode, encode, to_text
from backstay.engine.catalog import Catalog
from backstay.manifest.reading import Keys, suggest
from backstay.store import releases
from backstay.store.transaction import Transaction


class RuleChecker:
    """Finds the faults of one policy. It reads other releases only when a rule doesn't fit the one asked about."""

    def __init__(self, tx: Transaction, catalog: Catalog, policy: Policy) -> None:
        self._tx, self._catalog = tx, catalog
        self.rules: dict[tuple[str, str], bool | Schema] = {
            **{("arguments", tool): rule for tool, rule in policy.arguments.items()},
            **{("approval", tool): rule for tool, rule in policy.approval.items()},
        }
        """By section and tool."""

    def of_release(self, release: Release) -> list[Fault]:
        """Returns the faults of every rule, were this release to serve."""
        return [fault for section, tool in self.rules for fault in self.of_rule(section, tool, release)]

    def of_policy(self) -> list[Fault]:
        """Returns the faults of every rule for the live releases, or else for the release that it suits best."""
        live = [self._catalog.release(self._tx, row.id) for row in releases.live(self._tx)]
        faults: dict[tuple[Keys, str | None], Fault] = {}
        for section, tool in self.rules:
            found = [fault for release in live for fault in self.of_rule(section, tool, release)]
            if not any(tool in release.spec.tools for release in live):
                found += self._of_best(section, tool)
            faults |= {(fault.keys, fault.hint): fault for fault in found}
        return list(faults.values())

    def suits_a_candidate(self, section: str, tool: str) -> bool:
        """Returns whether a release that awaits promotion has the tool, and the rule has no fault for it."""
        waiting = {row.id for row in releases.every(self._tx) if row.stage == Stage.CANDIDATE}
        candidates = [release for release in self._having(tool) if release.id in waiting]
        return any(self.suits(section, tool, release) for release in candidates)

    def suits(self, section: str, tool: str, release: Release) -> bool:
        """Returns whether there is such a rule, and it has no fault for this release."""
        return (section, tool) in self.rules and not any(fault.blocks for fault in self.of_rule(section, tool, release))

    def of_rule(self, section: str, tool: str, release: Release | None) -> list[Fault]:
        """Returns the faults of one rule for a release. With no release, those that it has in itself."""
        rule = self.rules[section, tool]
        if isinstance(rule, dict) and (own := _rule(section, encode(rule)).faults):
            return [_fault(section, tool, finding, None) for finding in own]
        if release is None:
            return []
        if tool not in release.spec.tools:
            return list(self._missing_tool(section, tool, release))
        fit = self._fit(section, tool, release)
        findings = self._of_fit(section, tool, release, fit) if fit else []
        return [_fault(section, tool, finding, release.id) for finding in findings]

    def _of_fit(self, section: str, tool: str, release: Release, fit: Fit) -> list[RuleFinding]:
        missing = [finding for finding in fit.findings if isinstance(finding, Missing)]
        findings, is_renamed = [finding for finding in fit.findings if not isinstance(finding, Missing)], False
        for finding in missing:
            if not (other := self._nearest_with(section, tool, release, finding)):
                findings += [finding] if finding.blocks else []
            elif not finding.kind:
                other_id, other_fit = other
                named, unnamed = _new_in(fit, other_fit, finding)
                lost = {(each.path, each.value) for each in missing if other_fit.has(each)}
                is_renamed |= bool(named)
                if unnamed and len(named) < len(lost):
                    old = finding.value or name_of(finding.path)
                    new = (get_close_matches(old, unnamed, 1) or unnamed)[0]
                    advice = "" if finding.value else " If the new one needs no limit, give it `true`."
                    hint = f"{other_id} has {old}, and {release.id} has {new}. Name both in the rule.{advice}"
                    findings.append(RuleFinding(finding.keys, finding.problem, hint))
        if any(finding.blocks for finding in findings):
            return findings
        # A bound beyond the tool's own is sound: it holds a later release that allows more.
        if (fit.matches == "no" and section == "arguments") or (fit.matches and is_renamed):
            hint = "Defaults are filled in first, and `properties` passes an argument that is absent."
            findings.append(RuleFinding((), f"matches {fit.matches} call that {tool} accepts", hint))
        elif fit.matches and section == "approval":
            findings.append(RuleFinding((), f"matches {fit.matches} call that {tool} accepts", blocks=False))
        return findings

    def _nearest_with(self, section: str, tool: str, release: Release, missing: Missing) -> tuple[str, Fit] | None:
        """Returns the release, with its fit, that has what this one lacks."""
        for other in _nearest_first(self._having(tool), release):
            if (fit := self._fit(section, tool, other)) and fit.has(missing):
                return other.id, fit
        return None

    @cached_property
    def _every(self) -> list[Release]:
        """Newest first."""
        return [self._catalog.release(self._tx, row.id) for row in reversed(releases.every(self._tx))]

    def _having(self, tool: str) -> list[Release]:
        return [release for release in self._every if tool in release.spec.tools]

    def _of_best(self, section: str, tool: str) -> list[Fault]:
        among: list[Release | None] = [*(self._having(tool) or self._every[:1])]
        found = [self.of_rule(section, tool, release) for release in among or [None]]
        return min(found, key=lambda faults: any(fault.blocks for fault in faults))

    def _fit(self, section: str, tool: str, release: Release) -> Fit | None:
        rule = self.rules[section, tool]
        if isinstance(rule, bool):
            return None
        return _fit(section, encode(rule), tool, encode(release.spec.tools[tool].schema))

    def _missing_tool(self, section: str, tool: str, release: Release) -> Iterator[Fault]:
        if not (having := self._having(tool)):
            names = dict.fromkeys(name for other in self._every for name in other.spec.tools)
            hint = f"{suggest(tool, names) or ''} For a new tool, create its release first.".lstrip()
            yield Fault((section, tool), f"no release has a tool {tool}", hint)
            return
        if self.rules[section, tool] is False:
            return
        other = _nearest_first(having, release)[0]
        new = {name: found for name, found in release.spec.tools.items() if name not in other.spec.tools}
        alike = [name for name, found in new.items() if _may_replace(name, found, tool, other.spec.tools[tool])]
        if alike and not any((section, name) in self.rules for name in alike):
            yield Fault(
                (section, tool),
                f"{release.id} has {alike[0]} in place of {tool}, and there is no rule for {alike[0]}",
                f"Give {alike[0]} a rule too. Or, if it is unrelated, remove the rule for {tool}.",
                release.id,
            )


def _new_in(fit: Fit, other: Fit, missing: Missing) -> tuple[list[str], list[str]]:
    """Returns what may have replaced a missing argument or value: those that the rule names, and the rest."""
    if missing.value:
        ours, theirs = fit.arguments.at(missing.path), other.arguments.at(missing.path)
        new = [to_text(value) for value in ours.values if value not in theirs.values] if ours and theirs else []
        named = fit.named_values(missing.path)
    else:
        paths = set(fit.arguments.paths()) - set(other.arguments.paths())
        # A new mapping counts once, and not again for each of its fields.
        new = sorted(name_of(path) for path in paths if paths.isdisjoint(path[:end] for end in range(len(path))))
        named = set(map(name_of, fit.named))
    return [name for name in new if name in named], [name for name in new if name not in named]


def _fault(section: str, tool: str, finding: RuleFinding, release: str | None) -> Fault:
    problem = f"in {release}, {finding.problem}" if release else finding.problem
    return Fault((section, tool, *finding.keys), problem, finding.hint, release, finding.blocks)


def _nearest_first(others: list[Release], release: Release) -> list[Release]:
    """Returns the other releases, by how near in time each was created."""
    return sorted(others, key=lambda other: abs(other.created_at - release.created_at))


def _may_replace(name: str, tool: Tool, old_name: str, old: Tool) -> bool:
    """Returns whether a new tool looks like an old one under another name."""
    arguments, old_arguments = (set(each.schema.get("properties", ())) for each in (tool, old))
    is_alike = old_name in name or name in old_name or bool(get_close_matches(name, [old_name], 1, 0.8))
    has_same_code = tool.python is not None and tool.python == old.python
    return tool.effect == old.effect and (is_alike or has_same_code or bool(arguments and arguments == old_arguments))


# Cached, because a promotion asks again under the agent's lock, and most releases share their tools' schemas.
@lru_cache(maxsize=4096)
def _rule(section: str, rule: bytes) -> Rule:
    return Rule(decode(rule), allows=section == "arguments")


@lru_cache(maxsize=4096)
def _fit(section: str, rule: bytes, tool: str, schema: bytes) -> Fit | None:
    try:
        return Fit(_rule(section, rule), tool, decode(schema))
    except InvalidInput:
        return None  # The tool's schema is past the limits of a comparison.


class BudgetChecker:
    """Finds budgets that would count nothing, or that a release would get past."""

    def __init__(self, tx: Transaction, catalog: Catalog, policy: Policy) -> None:
        self._tx, self._catalog, self._meters = tx, catalog, meters_of(policy)

    def of_release(self, release: Release) -> list[Fault]:
        """Returns the faults of every budget, were this release to serve."""
        return [fault for meter in self._meters for fault in self._faults(meter, [release])]

    def of_policy(self) -> list[Fault]:
        """Returns every budget's faults for the live releases, or else for the newest release that has its tool."""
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
        for other in _nearest_first(others, release)[:1]:
            new = [name for name in tools if name not in other.spec.tools and not self._has_budget(name)]
            for old, old_tool in _covered(meter, other).items():
                alike = [name for name in new if old not in tools and _may_replace(name, tools[name], old, old_tool)]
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
        document = SchemaDocument(tool.schema, "tool")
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
