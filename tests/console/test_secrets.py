import html
import re

from tests.console.conftest import HOME
from tests.support.project import failure

SECRET = "tok_9f8e7d6c5b4a3921"
TOOL = """
def tool(token, fail=False):
    if fail:
        raise ValueError(f"401 for {token}")
    return {"echo": token}
"""


def test_no_page_shows_a_credential_or_a_token(project, server, visitor, monkeypatch):
    monkeypatch.setenv("CLUSTER_TOKEN", SECRET)
    project.write("local.py", TOOL)
    tool = {"python": "local:tool", "schema": {"type": "object"}, "credentials": {"CLUSTER_TOKEN": ["jobs.write"]}}
    project.ship(tools={"local": tool})
    project.ship("A new prompt.", tools={"local": tool})
    with project.connect().run("nightly") as run:
        run.call("local", {"token": SECRET})
        failure(run, "local", {"token": SECRET, "fail": True})
    browser, token = visitor(), server.token("operator")
    browser.sign_in(token)

    pages, waiting = {}, [HOME]
    while waiting and len(pages) < 100:
        if (path := waiting.pop(0)) not in pages:
            pages[path] = browser.get(path).text
            waiting += map(html.unescape, re.findall(r'<a [^>]*href="(/console/[^"#]*/agents/[^"#]*)"', pages[path]))

    assert sum("[redacted CLUSTER_TOKEN]" in page for page in pages.values()) >= 4
    assert [path for path, page in pages.items() if SECRET in page or token in page] == []
