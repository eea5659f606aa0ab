"""What `ship` found, as Markdown for a pull request."""

from collections.abc import Iterator

from backstay.control.diffs import Diff
from backstay.control.labels import describe_labels
from backstay.control.report.formatting import code, code_block, table
from backstay.control.shipping import Shipment
from backstay.core.wording import plural

# GitHub refuses a comment of more than 65,536 characters.
_MOST_CHARACTERS = 60_000
_MOST_LINES_OF_A_CHECK = 8
_MARKS = {"passed": "✅", "failed": "❌", "waived": "⚠️ waived", "warning": "⚠️", "off": "off"}


def headline(shipment: Shipment) -> str:
    """Returns one sentence that says how it ended."""
    release, stage = shipment.release.id, "the canary" if shipment.stage == "canary" else shipment.stage
    is_rollout = shipment.promotion and shipment.promotion.outgoing
    failed = ", ".join(check.name for check in shipment.checks if check.blocks)
    return {
        "promoted": f"{release} is {stage}{', and rolling out' if is_rollout else ''}.",
        "unchanged": f"Nothing changed: this content is {release}, which is {stage} already.",
        "ready": f"{release} is ready to ship. It was not promoted.",
        "refused": f"{release} was not promoted. It fails: {failed}.",
    }[shipment.status]


def shipment_markdown(shipment: Shipment) -> str:
    """Returns the checklist, the failed eval cases, and as much of the diff as fits in a comment."""
    text = ""
    for block in _blocks(shipment):
        if len(text) + len(block) > _MOST_CHARACTERS:
            return f"{text}The rest is left out; `backstay release diff` shows the whole change.\n"
        text += f"{block}\n\n"
    return text


def _blocks(shipment: Shipment) -> Iterator[str]:
    release = shipment.release
    yield f"### {code(shipment.agent)}: {headline(shipment)}"
    yield code(release.digest) + (f" from {code(describe_labels(release.labels))}" if release.labels else "")
    if shipment.checks:
        rows = []
        for check in shipment.checks:
            fix = check.fix.split("\n") if check.fix and check.status in ("failed", "warning") else []
            lines = [*check.detail.split("\n")[:_MOST_LINES_OF_A_CHECK], *fix]
            rows.append((_MARKS[check.status], check.name, "<br>".join(map(code, lines))))
        yield table(("", "Check", "Result"), rows)
    if shipment.eval and shipment.eval.gaps:
        gaps = [(code(case.name), case.status, code(case.detail)) for case in shipment.eval.gaps]
        yield table(("Eval case", "Result", "Detail"), gaps)
    if shipment.diff:
        yield from _changes(shipment.diff)


def _changes(diff: Diff) -> Iterator[str]:
    yield f"#### {plural(len(diff.components), 'component')} changed since {diff.before}"
    for change in diff.components:
        yield f"{code(change.component)} ({change.change})\n\n{code_block(change.lines, 'diff')}"
