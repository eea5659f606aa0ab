"""Turns a draft into files that work as they stand, and into a first active release."""

import io
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAML

from backstay.control.policy import set_policy
from backstay.control.promotion import Promotion, prepare_and_promote
from backstay.control.releases import create_release
from backstay.control.status import status
from backstay.core.errors import InvalidInput, Refused
from backstay.core.policy import DEFAULT_POLICY_ID
from backstay.core.record import Record
from backstay.core.release import Bundle, Tool
from backstay.engine.operations import Backend
from backstay.evidence.probes import AT_IMPORT, PROBES_NAME
from backstay.evidence.probes.drafting import DraftedProbe, draft_probes
from backstay.evidence.probes.running import ProbedRelease
from backstay.integrations.init import UNKNOWN_MODEL, Draft
from backstay.integrations.init.credentials import find_credentials, is_credential
from backstay.manifest.build import build_bundle
from backstay.manifest.policy import read_policy
from backstay.manifest.reading import MANIFEST_NAME, suggest
from backstay.manifest.secrets import MODEL_KEYS, credentials_here

POLICY_NAME = "policy.yaml"
_FIRST_RELEASE_REASON = "the first release: the agent as it already ran"
_MOST_PROBE_ROUNDS = 6
# With a dot, since any other name is probably made of a probe's sample values.
_HOST = r"([\w-]+(?:\.[\w-]+)+|localhost)"
_UNDECLARED = re.compile(
    rf"a connection to {_HOST}(?::\d+)?, which is not a declared|\({_HOST} is not among the destinations"
)
_MANIFEST_HEADING = """\
# Everything here ships, and rolls back, as one release.
# A tool is a write unless it says `effect: read`. Give a write `reconcile` and `compensate` to settle and undo it.
"""
_POLICY_HEADING = """\
# The operator's rules, which no release can widen. `backstay policy set policy.yaml` puts them in force.
# Also: destinations, credentials, arguments, approval, evals, gates.
"""
# Verbs for what usually happens to a thing at most once. One such as `update` may rightly be repeated.
_ONCE = re.compile(
    "accept|approve|archive|block|cancel|capture|charge|close|decline|delete|exchange|fulfill?|merge|pay|redeem|refund"
    "|reject|remove|return|revoke|settle|ship|terminate|void"
)
_REQUEST_IDS = ("idempotency_key", "idempotency_token", "request_id", "client_token", "dedupe_key")
_ID_WORDS = ("id", "number", "no", "ref", "reference", "uuid")
_THINGS = ("order", "invoice", "ticket", "booking", "reservation", "payment", "charge", "subscription")

ReadEvidence = Literal["hint", "only_gets", "no_actions"]
"""Its server or framework marks it read-only; or its probe saw it send only GETs, or do nothing outside its process."""


class InitResult(Record, frozen=True):
    """What `init` wrote, and what is left for the user to do or decide."""

    agent: str
    written: list[str]
    tools: dict[str, str]
    """`read` or `write`, by name."""
    proposed_reads: list[str]
    read_evidence: dict[str, ReadEvidence]
    """Why each of those writes may be a read."""
    proposed_keys: dict[str, str]
    """Business keys for the user to consider, by tool."""
    unfenced: dict[str, str]
    unprobed: dict[str, str]
    """Probes that could not be recorded, and why."""
    notes: list[str]
    edits: dict[str, list[str]]
    change: list[str]
    is_ready: bool
    """No file of the release waits for an edit."""
    promotion: Promotion | None = None


def check_is_new(root: Path) -> None:
    """Raises if the folder has a manifest already."""
    if (root / MANIFEST_NAME).exists():
        raise Refused(
            f"there is a {MANIFEST_NAME} here already",
            hint="`backstay init --ship` makes it the first release, and `backstay release create --reason TEXT` a "
            "later one. Remove it to start again.",
        )


def write_draft(
    draft: Draft, root: Path, name: str | None, reads: Collection[str], observe: bool, model: str | None = None
) -> InitResult:
    """Writes the draft's files and records its probes. It overwrites nothing, and keeps an existing policy or probe."""
    tools = {tool: dict(entry) for tool, entry in draft.manifest["tools"].items()}
    for tool in reads:
        if tool not in tools:
            raise InvalidInput(f"there is no tool {tool}", hint=suggest(tool, tools) or f"It has: {', '.join(tools)}.")
        tools[tool]["effect"] = "read"
    manifest: dict[str, Any] = draft.manifest | {"agent": name or draft.manifest["agent"], "tools": tools}
    edits = dict(draft.edits)
    if model:
        manifest["model"] = manifest.get("model", {}) | {"id": model}
        edits.pop(MANIFEST_NAME, None)
    files = {MANIFEST_NAME: _MANIFEST_HEADING + _yaml(manifest)} | draft.files
    if not (root / POLICY_NAME).exists():
        policy = {"mode": "observe" if observe else "enforce", "tools": list(tools)}
        files[POLICY_NAME] = _POLICY_HEADING + _yaml(policy)
    elif observe:
        raise Refused(f"there is a {POLICY_NAME} here already", hint="Add `mode: observe` to it yourself.")
    written = _write_new(root, files)

    bundle = build_bundle(root / MANIFEST_NAME)
    keys = {
        tool: key
        for tool, entry in bundle.spec.tools.items()
        if (key := propose_key(tool, entry, draft.context_fields.get(tool, ())))
    }
    evidence_of = partial(_read_evidence, draft.proposed_reads, keys)
    bundle, probes, notes = _probe_and_declare(root, manifest, bundle, evidence_of)
    if probes:
        written.append(PROBES_NAME)
    evidence: dict[str, ReadEvidence] = {tool: "hint" for tool in draft.proposed_reads if tool not in reads}
    evidence |= {each.probe.tool: found for each in probes if each.probe.tool and (found := evidence_of(each))}
    return InitResult(
        agent=bundle.spec.agent,
        written=written,
        tools={tool: entry.effect for tool, entry in bundle.spec.tools.items()},
        proposed_reads=list(evidence),
        read_evidence=evidence,
        proposed_keys=keys,
        unfenced=draft.unfenced,
        unprobed={probe.name: probe.problems[0] for probe in probes if probe.problems},
        notes=[*draft.notes, *notes],
        edits=edits,
        change=draft.change,
        is_ready=not edits.keys() & {MANIFEST_NAME, *bundle.spec.stored_files()},
    )


def _read_evidence(hinted: Collection[str], keyed: Collection[str], drafted: DraftedProbe) -> ReadEvidence | None:
    """Returns what suggests that the probe's tool is a read. A probe takes only one path, so it proves nothing."""
    tool, seen = drafted.probe.tool, drafted.seen
    writes = [call for call in seen.calls if call.tool == tool and call.effect == "write"]
    if writes and not (drafted.problems or seen.databases or seen.browser or seen.uncontained):
        if all(call.only_gets for call in writes):
            return "only_gets"
        # A tool such as `cancel_order` may well have done nothing because the sample order doesn't exist.
        if all(call.no_actions for call in writes) and not seen.requests and tool not in keyed and tool not in hinted:
            return "no_actions"
    return "hint" if writes and tool in hinted else None


def _probe_and_declare(
    root: Path, manifest: dict[str, Any], bundle: Bundle, may_be_read: Callable[[DraftedProbe], object]
) -> tuple[Bundle, list[DraftedProbe], list[str]]:
    """Adds to `manifest` what its tools turn out to use, and returns the new bundle, the probes and a note for each.

    A probe stops at its first undeclared host, so it is run again in a further round once that is declared.
    """
    found = find_credentials(bundle)
    if notes := [note for tool, names in found.items() for note in _declare_credentials(manifest, tool, names)]:
        bundle = _rewrite(root, manifest)
    again: list[str] = []
    latest: dict[str, DraftedProbe] = {}
    policy, import_hosts = read_policy(root / POLICY_NAME), set[str]()
    for rounds_left in reversed(range(_MOST_PROBE_ROUNDS)):
        release = ProbedRelease("r1", bundle, policy)
        probes = draft_probes(release, root / PROBES_NAME, again, sorted(import_hosts), may_be_read)
        latest |= {each.name: each for each in probes}
        declared = {each.name: _declare(manifest, each, import_hosts) for each in probes if rounds_left}
        if not (again := [name for name, news in declared.items() if news]):
            break
        notes += chain(*declared.values())
        bundle = _rewrite(root, manifest)
    if unset := sorted(bundle.spec.credential_names() - {*credentials_here(bundle.spec)}):
        notes.append(f"Not set here: {', '.join(unset)}. Set each to ship, or remove an optional one from the draft.")
    return bundle, list(latest.values()), list(dict.fromkeys(notes))


def _rewrite(root: Path, manifest: dict[str, Any]) -> Bundle:
    (root / MANIFEST_NAME).write_bytes((_MANIFEST_HEADING + _yaml(manifest)).encode())
    return build_bundle(root / MANIFEST_NAME)


def _declare(manifest: dict[str, Any], drafted: DraftedProbe, import_hosts: set[str]) -> list[str]:
    """Gives a probe's tool the hosts that it asked for, and the secrets that it read. It returns the notes.

    A host that is asked for as a module is imported belongs to no tool, and is added to `import_hosts`.
    """
    if not (tool := drafted.probe.tool):
        return []
    entry, notes = manifest["tools"][tool], []
    lines = (each.request for each in drafted.probe.expect.requests or ())
    hosts = import_hosts & {line.partition(" ")[2].partition("/")[0] for line in lines}
    if drafted.problems and (found := _UNDECLARED.search(drafted.problems[0])):
        host = found[1] or found[2]
        if AT_IMPORT in drafted.problems[0]:
            import_hosts.add(host)
            notes.append(f"A module asked for {host} as it was imported, so that is under hosts in {PROBES_NAME}.")
        else:
            hosts.add(host)
    for host in sorted(hosts - {*entry.get("destinations", ())}):
        entry["destinations"] = [*entry.get("destinations", ()), host]
        notes.append(f"{tool} asked for {host}, so that is among its destinations.")
    return notes + _declare_credentials(manifest, tool, filter(is_credential, drafted.probe.env))


def _declare_credentials(manifest: dict[str, Any], tool: str, variables: Iterable[str]) -> list[str]:
    """Adds the variables to the tool's credentials, and returns a note for each that is new."""
    entry, notes = manifest["tools"][tool], []
    for variable in variables:
        if variable not in entry.get("credentials", ()):
            entry["credentials"] = entry.get("credentials", {}) | {variable: []}
            notes.append(f"{tool} read {variable}, so that is among its credentials.")
            if variable in MODEL_KEYS:
                # An eval is not given a credential that only write tools declare, and its model may need this one.
                runtime = manifest.setdefault("runtime", {})
                runtime["credentials"] = sorted({*runtime.get("credentials", ()), variable})
    return notes


def ship_first_release(backend: Backend, root: Path) -> Promotion:
    """Makes the manifest the first active release. The evidence that it lacks is waived, on the record."""
    found = backend.call(status)
    if found.active:
        raise Refused(
            f"{found.agent} has an active release already, so the draft was not shipped",
            hint="Run `backstay release create --reason TEXT`, and promote it through the gates.",
        )
    bundle = build_bundle(root / MANIFEST_NAME)
    if bundle.spec.model.id == UNKNOWN_MODEL:
        raise Refused(
            f"{MANIFEST_NAME} doesn't say which model the agent calls, so the draft was not shipped",
            hint="Set model.id there, as PROVIDER/MODEL, and run `backstay init --ship` again.",
        )
    if found.policy == DEFAULT_POLICY_ID and (root / POLICY_NAME).exists():
        backend.call(set_policy, read_policy(root / POLICY_NAME), _FIRST_RELEASE_REASON)
    release = backend.call(create_release, bundle, _FIRST_RELEASE_REASON).id
    probes = root / PROBES_NAME
    plan = prepare_and_promote(backend, release, probes_file=probes, dry_run=True)
    lacking = {check.name for check in plan.checks if check.blocks} & {"eval", "pinned", "probe"}
    return prepare_and_promote(
        backend, release, waive=sorted(lacking), reason=_FIRST_RELEASE_REASON, probes_file=probes
    )


def _write_new(root: Path, files: dict[str, str]) -> list[str]:
    new = {path: text for path, text in files.items() if not (root / path).exists()}
    for path in files.keys() - new.keys():
        if (root / path).read_bytes() != files[path].encode():
            raise Refused(f"the draft would overwrite {path}, so nothing was written", hint="Move it aside first.")
    for path, text in new.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(text.encode())
    return list(new)


def _yaml(data: dict[str, Any]) -> str:
    yaml, stream = YAML(), io.StringIO()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width = 120
    yaml.dump(data, stream)
    return stream.getvalue()


def propose_key(name: str, tool: Tool, context_fields: Iterable[str] = ()) -> str | None:
    """Returns a key template for a write whose name and required arguments suggest one."""
    if tool.effect != "write" or tool.key:
        return None
    required = [each for each in tool.schema.get("required", ()) if each.isidentifier()]
    if given := [each for each in required if "_".join(_words(each)) in _REQUEST_IDS]:
        return f"{{{given[0]}}}"
    words = _words(name)
    # A prefix may name the service, as in `stripe_refund`.
    if not any(map(_ONCE.fullmatch, words[:2])) or words[0] in ("get", "list", "find", "check", "update", "set"):
        return None
    ids = [each for each in required if _is_id(each)] or [f"context.{each}" for each in context_fields if _is_id(each)]
    of_its_object = [each for each in ids if _words(each.removeprefix("context."))[0] in words]
    return ":".join(f"{{{each}}}" for each in of_its_object or ids) or None


def _is_id(name: str) -> bool:
    words = _words(name)
    return bool(words) and (words[-1] in _ID_WORDS or name in _THINGS)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", name)] or [name]
