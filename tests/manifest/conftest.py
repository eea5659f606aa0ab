import itertools
import sys
from textwrap import dedent

import pytest

from backstay.core.errors import InvalidInput
from backstay.manifest.build import build_bundle


@pytest.fixture(autouse=True)
def _no_modules_of_earlier_tests(monkeypatch, tmp_path_factory):
    """A build looks modules up in this process, where an earlier test's agent may have left one of the same name."""
    base = str(tmp_path_factory.getbasetemp())
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if not str(entry).startswith(base)])
    for name, module in list(sys.modules.items()):
        if "." not in name and str(getattr(module, "__dict__", {}).get("__file__")).startswith(base):
            monkeypatch.delitem(sys.modules, name)


@pytest.fixture
def project(tmp_path):
    """Writes a new folder from a manifest and files, and gives the manifest's path."""
    numbers = itertools.count()

    def write(manifest, files=()):
        root = tmp_path / f"project-{next(numbers)}"
        for path, content in {"backstay.yaml": manifest, **dict(files)}.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        return root / "backstay.yaml"

    return write


@pytest.fixture
def build(project):
    return lambda manifest, files=(): build_bundle(project(manifest, files))


@pytest.fixture
def refusal(build):
    def message(manifest, files=()):
        with pytest.raises(InvalidInput) as caught:
            build(manifest, files)
        return str(caught.value)

    return message
