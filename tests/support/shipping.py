"""Promoting a release in a test that is about something else."""

from unittest.mock import patch

from backstay.core.canonical import digest_value
from backstay.evidence.validation.code import code_findings

_loaded = {}


def _findings_once(bundle):
    """Most tests ship the same code, so one child process loads it for them all."""
    spec = bundle.spec
    tools = {name: [tool.references(), tool.code, tool.packages] for name, tool in spec.tools.items()}
    key = digest_value([tools, spec.files, spec.runtime, spec.contract.code, spec.contract.references()])
    if key not in _loaded or any(finding.blocks for finding in _loaded[key]):
        _loaded[key] = code_findings(bundle)
    return _loaded[key]


def promote(project, release, *options):
    """Through the real command, with the gates that need probes and deployed workers waived."""
    with patch("backstay.evidence.validation.code_findings", _findings_once):
        return project.cli("promote", release, "--waive", "probe", "--waive", "workers", "--reason", "a test", *options)
