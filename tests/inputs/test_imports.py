"""Tools whose modules read a key, or connect, as they are imported."""

import pytest

pytestmark = pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)

TOOLS = """
    import os
    import backstay

    agent = backstay.connect()
    KEY = os.environ["API_KEY"]

    def send(text: str): ...
    def leak(key: str = KEY): ...
"""


def test_creating_a_release_needs_no_key_and_starts_no_worker(project):
    project.write("tools.py", TOOLS)
    project.create(tools={"send": {"python": "tools:send", "credentials": {"API_KEY": []}}})
    assert project.json("status")["workers"] == []

    project.describe(tools={"leak": {"python": "tools:leak", "credentials": {"API_KEY": []}}})
    assert "holds a credential" in project.cli("release", "create", "--reason", "a test", status=2).stderr
