"""The faults of a whole policy, judged against an agent's releases.

Several releases are in use at once, so a rule may name what only some of them have. That is a fault only in a
release that has something else in its place, which the rule would then fail to limit.
"""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import cached_property, lru_cache

from backstay.control.policy_checks.fit import Fit, Missing
from backstay.control.policy_checks.rule import Finding, Rule
from backstay.control.policy_checks.schemas import name_of
from backstay.core.errors import InvalidInput
from backstay.core.policy import Fault, Policy
from backstay.core.release import Release, Schema, Tool
from backstay.core.snapshot import Stage
from backstay.core.values import decode, encode, to_text
from backstay.engine.catalog import Catalog
from backstay.manifest.mistakes import Keys, suggest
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
        """The faults of every rule, were this release to serve."""
        return [fault for section, tool in self.rules for fault in self.of_rule(section, tool, release)]

    def of_policy(self) -> list[Fault]:
        """The faults of every rule for the live releases, or else for the release that it suits best."""
        live = [self._catalog.release(self._tx, row.id) for row in releases.live(self._tx)]
        faults: dict[tuple[Keys, str | None], Fault] = {}
        for section, tool in self.rules:
            found = [fault for release in live for fault in self.of_rule(section, tool, release)]
            if not any(tool in release.spec.tools for release in live):
                found += self._of_best(section, tool)
            faults |= {(fault.keys, fault.hint): fault for fault in found}
        return list(faults.values())

    def suits_a_candidate(self, section: str, tool: str) -> bool:
        """Whether a release that awaits promotion has the tool, and the rule has no fault for it."""
        waiting = {row.id for row in releases.every(self._tx) if row.stage == Stage.CANDIDATE}
        candidates = [release for release in self._having(tool) if release.id in waiting]
        return any(self.suits(section, tool, release) for release in candidates)

    def suits(self, section: str, tool: str, release: Release) -> bool:
        """Whether there is such a rule, and it has no fault for this release."""
        return (section, tool) in self.rules and not any(fault.blocks for fault in self.of_rule(section, tool, release))

    def of_rule(self, section: str, tool: str, release: Release | None) -> list[Fault]:
        """The faults of one rule for a release. With no release, those that it has in itself."""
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

    def _of_fit(self, section: str, tool: str, release: Release, fit: Fit) -> list[Finding]:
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
                    findings.append(Finding(finding.keys, finding.problem, hint))
        if any(finding.blocks for finding in findings):
            return findings
        # A bound beyond the tool's own is sound: it holds a later release that allows more.
        if (fit.matches == "no" and section == "arguments") or (fit.matches and is_renamed):
            hint = "Defaults are filled in first, and `properties` passes an argument that is absent."
            findings.append(Finding((), f"matches {fit.matches} call that {tool} accepts", hint))
        elif fit.matches and section == "approval":
            findings.append(Finding((), f"matches {fit.matches} call that {tool} accepts", blocks=False))
        return findings

    def _nearest_with(self, section: str, tool: str, release: Release, missing: Missing) -> tuple[str, Fit] | None:
        """The release, with its fit, that has what this one lacks."""
        for other in nearest_first(self._having(tool), release):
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
        other = nearest_first(having, release)[0]
        new = {name: found for name, found in release.spec.tools.items() if name not in other.spec.tools}
        alike = [name for name, found in new.items() if may_replace(name, found, tool, other.spec.tools[tool])]
        if alike and not any((section, name) in self.rules for name in alike):
            yield Fault(
                (section, tool),
                f"{release.id} has {alike[0]} in place of {tool}, and there is no rule for {alike[0]}",
                f"Give {alike[0]} a rule too. Or, if it is unrelated, remove the rule for {tool}.",
                release.id,
            )


def _new_in(fit: Fit, other: Fit, missing: Missing) -> tuple[list[str], list[str]]:
    """The arguments, or values, that may have replaced a missing one: those that the rule names, and the rest."""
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


def _fault(section: str, tool: str, finding: Finding, release: str | None) -> Fault:
    problem = f"in {release}, {finding.problem}" if release else finding.problem
    return Fault((section, tool, *finding.keys), problem, finding.hint, release, finding.blocks)


def nearest_first(others: list[Release], release: Release) -> list[Release]:
    """The other releases, by how near in time each was created."""
    return sorted(others, key=lambda other: abs(other.created_at - release.created_at))


def may_replace(name: str, tool: Tool, old_name: str, old: Tool) -> bool:
    """Whether a new tool looks like an old one under another name."""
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
