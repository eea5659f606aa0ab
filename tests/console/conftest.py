import html
import re
import shutil

import httpx
import pytest

from tests.support.project import AGENT

HOME = f"/console/agents/{AGENT}"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def chromium():
    """For one module at a time: Playwright keeps an event loop running in this thread, which other tests can't have."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[*FLAGS, "--disable-sync"])
        yield browser
        browser.close()


@pytest.fixture
def new_page(chromium):
    """A tab in a browser of its own. A script error or a breach of the content policy fails the test."""
    contexts, faults = [], []

    def new_page(**options):
        contexts.append(chromium.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        return page

    yield new_page
    for context in contexts:
        context.close()
    assert faults == []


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
        csrf = re.search(r'name="csrf" value="(\w+)"', self.page("/pulse").text)[1]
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
