import itertools
from textwrap import dedent

import pytest

from backstay.core.errors import InvalidInput
from backstay.manifest.build import build_bundle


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
