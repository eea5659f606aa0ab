"""Workers serve the agent's own code only as it was released, from a repository or an install."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.project import AGENT, MODEL, schema
from tests.support.shipping import promote

APP = f"""
    import sys

    import backstay
    import click

    from shop import tools

    STEPS = 1
    agent = backstay.connect({AGENT!r})

    def main():
        try:
            with agent.run(sys.argv[-1]) as run:
                print(run.release.id, run.call("refund", {{"cents": 5}}))
        except backstay.BackstayError as error:
            print(error)

    if __name__ == "__main__":
        main()
"""
TOOLS = """
    from pathlib import Path

    RATE = int(Path(__file__).with_name("rate.txt").read_text())

    def refund(cents):
        return cents * RATE
"""
IMPORTED = ("-c", "from shop.app import main; main()")
REFUND = {"python": "shop.tools:refund", "schema": schema({"cents": {"type": "integer"}}, ["cents"])}
MANIFEST = {"agent": AGENT, "model": {"id": MODEL}, "tools": {"refund": REFUND}, "files": ["src/shop/rate.txt"]}


class Shop:
    """An agent in a `src` layout, and a folder that stands for the site-packages of a deployment."""

    def __init__(self, project):
        self.project = project
        self.site = project.root.parent / "site-packages"
        self.elsewhere = project.root.parent / "deployed"
        self.elsewhere.mkdir()
        self.runs = 0
        for name, text in {"__init__.py": "", "app.py": APP, "tools.py": TOOLS, "rate.txt": "1"}.items():
            project.write(f"src/shop/{name}", text)

    def ship(self, **manifest):
        self.project.write("backstay.yaml", MANIFEST | manifest)
        release = self.project.json("release", "create", "--reason", "a test")["id"]
        self.project.record_eval(release)
        promote(self.project, release)

    def install(self, *edit):
        """Lays the package out as pip does. `edit` is a file's name, some of its text, and what replaces that."""
        shutil.rmtree(self.site, ignore_errors=True)
        shutil.copytree(self.project.root / "src/shop", self.site / "shop")
        record = self.site / "my_shop-1.0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: my-shop\nVersion: 1.0\n")
        (record / "RECORD").write_text("".join(f"shop/{name}.py,,\n" for name in ("__init__", "app", "tools")))
        (record / "direct_url.json").write_text('{"url": "file:///dist/my_shop.whl", "archive_info": {}}')
        if edit:
            file = self.site / "shop" / edit[0]
            file.write_text(file.read_text().replace(*edit[1:]))

    def python(self, *arguments, cwd=None, path=None):
        environment = os.environ | {"PYTHONPATH": str(path or self.site), "PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=cwd or self.elsewhere, env=environment, capture_output=True, text=True)
        return done.stdout.strip() + done.stderr

    def serve(self, *arguments, **where):
        self.runs += 1
        return self.python(*arguments or IMPORTED, f"run-{self.runs}", **where)


@pytest.fixture
def shop(project):
    return Shop(project)


def test_an_edited_agent_is_refused_until_it_is_released(shop, project):
    shop.ship(entry="shop.app:agent")
    repository = {"cwd": project.root, "path": project.root / "src"}
    assert shop.serve("src/shop/app.py", **repository) == "r1 5"
    project.write("src/shop/app.py", APP.replace("STEPS = 1", "STEPS = 2"))
    assert "can't serve r1: entry: src/shop/app.py, as this process loaded it, differs" in shop.serve(**repository)
    shop.ship(entry="shop.app:agent")
    assert shop.serve("-m", "shop.app", **repository) == "r2 5"


def test_only_an_identical_install_serves_a_release_from_the_repository(shop, project):
    shop.ship(entry="shop.app:agent")
    shop.install()
    assert shop.serve() == "r1 5"
    assert shop.serve(path=project.root / "src") == "r1 5"
    shop.install("tools.py", "cents * RATE", "cents * RATE * 100")
    assert "can't serve r1: tools.refund, entry: src/shop/tools.py" in shop.serve()
    shop.install("rate.txt", "1", "100")
    assert "can't serve r1: files: src/shop/rate.txt" in shop.serve()
    assert project.outcomes() == ["SUCCEEDED"] * 2


def test_the_copy_that_runs_is_checked_when_the_repository_is_there_too(shop, project):
    shop.ship(entry="shop.app:agent")
    shop.install("app.py", "STEPS = 1", "STEPS = 2")
    assert str(shop.site / "shop/app.py") in shop.serve(cwd=project.root)
    shop.install()
    assert shop.serve(cwd=project.root) == "r1 5"
    project.write("src/shop/app.py", APP.replace("STEPS = 1", "STEPS = 2"))
    assert "can't serve r1: entry" in shop.serve("src/shop/app.py", cwd=project.root)


@pytest.mark.parametrize("entry", [{"entry": "shop.app:agent"}, {}], ids=["with an entry", "without"])
def test_a_release_made_from_an_install_holds_its_content(shop, project, entry):
    shop.ship(**entry)
    shutil.copy(project.root / "backstay.yaml", shop.elsewhere)
    create = ("-m", "backstay", "release", "create", "--reason", "a test", "--json")
    shop.install()
    first = json.loads(shop.python(*create))
    assert first["id"] == ("r1" if entry else "r2")
    shop.install("tools.py", "cents * RATE", "cents * RATE * 100")
    assert json.loads(shop.python(*create))["digest"] != first["digest"]
    assert "can't serve r1" in shop.serve()


def test_a_change_to_an_installed_data_file_is_drift(shop, project):
    shop.ship(entry="shop.app:agent")
    shop.install()
    edit = f"open({str(shop.site / 'shop/rate.txt')!r}, 'w').write('100')"
    assert "rate.txt was edited" in shop.serve("-c", f"from shop.app import main; {edit}; main()")
    assert project.outcomes() == ["BLOCKED"]


def test_a_worker_with_another_version_of_an_imported_package_is_refused(shop):
    shop.ship(entry="shop.app:agent")
    shop.install()
    (shop.site / "click-0.1.dist-info").mkdir()
    (shop.site / "click-0.1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: click\nVersion: 0.1\n")
    assert "entry: the release needs click==" in shop.serve()


def test_exec_runs_the_releases_code_and_not_the_installed_copy(shop, project):
    shop.ship(entry="shop.app:agent")
    shop.install("tools.py", "cents * RATE", "cents * RATE * 100")
    assert "r1 5" in shop.serve("-m", "backstay", "exec", "--", sys.executable, "-m", "shop.app", cwd=project.root)


def test_a_data_file_that_the_release_lacks_is_named_once(shop, project):
    project.write("backstay.yaml", MANIFEST | {"files": [], "tools": {f"refund_{n}": REFUND for n in range(30)}})
    project.cli("release", "create", "--reason", "a test")
    output = " ".join(project.cli("validate", "r1", status=1).output.split())
    assert output.count("rate.txt") == 1
    assert len(project.cli("promote", "r1", status=1).output) < 3000
    assert "src/shop/rate.txt is missing, and the code reads it: list it under `files`" in output
