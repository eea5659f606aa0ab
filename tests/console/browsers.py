"""The system's Chromium and Firefox behind one interface, and a TLS proxy to put in front of replicas."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress

import trustme
from selenium import webdriver
from selenium.common.exceptions import WebDriverException
from selenium.webdriver.common.by import By

from tests.support.project import AGENT, wait_until

_CHROMIUM_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_FIREFOX_SETTINGS = {
    "app.normandy.enabled": False,
    "browser.region.update.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "toolkit.telemetry.unified": False,
}
_NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}; proxy_temp_path {folder};
    fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
    upstream replicas {{ {servers} }}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {folder}/site.pem; ssl_certificate_key {folder}/site.pem;
        location / {{ proxy_pass http://replicas; }}
    }}
}}
"""


def _program(*names):
    path = f"{os.environ['PATH']}:/usr/sbin"
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    assert found, f"{names[0]} is not on PATH; `make test` and `make test-firefox` install what they need"
    return found


def start_browser(name):
    """Each driver is named outright, so Selenium downloads none and reports nothing."""
    if name == "firefox":
        options = webdriver.FirefoxOptions()
        options.add_argument("--headless")
        for setting, value in _FIREFOX_SETTINGS.items():
            options.set_preference(setting, value)
        options.binary_location, options.accept_insecure_certs = _program("firefox-esr", "firefox"), True
        return webdriver.Firefox(options, webdriver.FirefoxService(_program("geckodriver")))
    options = webdriver.ChromeOptions()
    for flag in _CHROMIUM_FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.binary_location, options.accept_insecure_certs = _program("chromium"), True
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    return webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))


class TlsProxy:
    """nginx, which gives each request to the next replica and tells it nothing of the browser's address."""

    def __init__(self, folder, replicas):
        folder.mkdir()
        trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "site.pem")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        servers = " ".join(f"server {url.removeprefix('http://')};" for url in replicas)
        (folder / "nginx.conf").write_text(_NGINX.format(folder=folder, port=port, servers=servers))
        self._process = subprocess.Popen([_program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"])
        self.url = f"https://127.0.0.1:{port}"
        wait_until((folder / "nginx.pid").exists)

    def close(self):
        self._process.terminate()
        self._process.wait()


class Page:
    """What a person does in one tab. Elements are named by CSS selector, and buttons and links by their words."""

    def __init__(self, driver, url, server):
        self.driver = driver
        self.url = url
        self.home = f"{url}/console/agents/{AGENT}"
        self._server = server

    def sign_in(self, role, path="", **options):
        """Through the form, even if the browser has a session already."""
        self.driver.get(f"{self.url}/console/sign-in?form=lost&next=/agents/{AGENT}{path}")
        self.fill("[name=token]", self._server.token(role, **options))
        self.press("Sign in")
        self.home = self.driver.current_url.partition("/agents/")[0] + f"/agents/{AGENT}"
        return self

    def open(self, path=""):
        self.driver.get(self.home + path)
        return self

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def text(self, selector="body"):
        """Only what can be seen."""
        return self.run("return [...document.querySelectorAll(arguments[0])].map((e) => e.innerText)", selector)

    def has(self, words, selector="body"):
        return any(words in " ".join(text.split()) for text in self.text(selector))

    def wait_for(self, words, selector="body"):
        try:
            self.until(lambda: self.has(words, selector))
        except AssertionError:
            raise AssertionError(f"no {words!r} in {selector} of: {self.text()}") from None

    def until(self, condition):
        def holds():
            with suppress(WebDriverException):
                return condition()

        return wait_until(holds)

    def fill(self, selector, text):
        field = self.find(selector)
        field.clear()
        field.send_keys(text)

    def click(self, element):
        """Scrolls it clear of the bar first."""
        element = self.find(element) if isinstance(element, str) else element
        self.run("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()

    def control(self, words):
        return self.driver.find_element(By.XPATH, f'(//button|//a)[normalize-space()="{words}"]')

    def press(self, words):
        self.and_load(lambda: self.click(self.control(words)))

    def and_load(self, act):
        """Does something that leads to a page, and waits for that page."""
        self.run("window.isOld = true")
        act()
        self.until(lambda: self.run("return !window.isOld && document.readyState === 'complete'"))

    def submit(self, words, reason):
        """Fills in the reason of the form that has this button, and presses it."""
        field = self.run("return arguments[0].form.elements.reason", self.control(words))
        field.clear()
        field.send_keys(reason)
        self.press(words)

    def poll(self):
        """Makes a live update now."""
        self.driver.execute_async_script("refresh().then(arguments[0])")

    def stop_updates(self):
        """Leaves the page as it is, as in the seconds between two updates."""
        self.run("window.fetch = () => new Promise(() => {})")

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def resize(self, width):
        self.driver.set_window_size(width, 900)
