import html
import os
import re
from contextlib import ExitStack, closing

import httpx
import pytest

from tests.console.browsers import Page, TlsProxy, start_browser
from tests.support.project import AGENT
from tests.support.server import ServerThread

HOME = f"/console/agents/{AGENT}"
on_sqlite = pytest.mark.parametrize("store_kind", ["sqlite"])


@pytest.fixture(scope="session")
def browser():
    driver = start_browser(os.environ.get("TEST_BROWSER", "chromium"))
    yield driver
    driver.quit()


@pytest.fixture
def page(browser, server, store_kind, database_url, tmp_path):
    """A tab on the console. On PostgreSQL it reaches two replicas by turns, through a TLS proxy.

    In Chromium, which keeps a log, a script error or a breach of the content policy fails the test.
    """
    with ExitStack() as stack:
        url = server.url
        if store_kind == "postgres":
            replica = stack.enter_context(closing(ServerThread(database_url)))
            url = stack.enter_context(closing(TlsProxy(tmp_path / "proxy", [url, replica.url]))).url
        page = Page(browser, url, server)
        page.resize(1400)
        yield page
        browser.get("about:blank")
    log = browser.get_log("browser") if browser.name == "chrome" else []
    assert [entry["message"] for entry in log if entry["source"] != "network"] == []


class Visitor(httpx.Client):
    """What a browser without script does. Paths are under the agent, unless they start at /console.

    Once signed in, it puts its session's key into them, as the links of its pages do.
    """

    def __init__(self, url):
        super().__init__(base_url=url, trust_env=False, follow_redirects=True, timeout=60)

    @property
    def root(self):
        return next((each.path for each in self.cookies.jar if each.name.startswith("backstay_session")), "/console")

    def request(self, method, url, **options):
        return super().request(method, re.sub("^/console(?=/agents/|/sign-out|/theme)", self.root, url), **options)

    def sign_in(self, token):
        return self.post("/console/sign-in", data={"token": token})

    def page(self, path=""):
        return self.get(path if path.startswith("/console") else HOME + path)

    def act(self, path, **fields):
        """Posts without the page's form, as someone who was not offered it could."""
        csrf = re.search(r'name="csrf" value="(\w+)"', self.page("/releases").text)[1]
        return self.post(path if path.startswith("/console") else HOME + path, data={"csrf": csrf} | fields)

    def submit(self, page, form_id, **fields):
        action, body = re.search(
            rf'<form[^>]* id="{form_id}"[^>]* action="(.*?)">(.*?)</form>', page.text, re.S
        ).groups()
        hidden = {}
        for name, value in re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', body):
            hidden.setdefault(name, []).append(html.unescape(value))
        return self.post(html.unescape(action), data=hidden | fields)


@pytest.fixture
def visitor(server):
    visitors = []

    def visitor(role=None, **options):
        visitors.append(Visitor(server.url))
        if role:
            visitors[-1].sign_in(server.token(role, **options))
        return visitors[-1]

    yield visitor
    for each in visitors:
        each.close()
