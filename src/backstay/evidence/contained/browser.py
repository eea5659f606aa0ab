"""A mock browser, behind Playwright's, Selenium's and `webbrowser`'s own names. It records, and opens nothing."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from types import ModuleType
from typing import Any, Self
from urllib.parse import urlsplit

from backstay.engine.environment import profile_in, saw_profile

_MODULES = (
    "playwright",
    "playwright.sync_api",
    "playwright.async_api",
    "selenium",
    "selenium.common",
    "selenium.common.exceptions",
    "selenium.webdriver",
    *(f"selenium.webdriver.{part}" for part in ("chrome", "firefox", "edge", "common", "support")),
    *(f"selenium.webdriver.{name}.{part}" for name in ("chrome", "firefox", "edge") for part in ("options", "service")),
    *(f"selenium.webdriver.common.{part}" for part in ("by", "keys", "action_chains")),
    *(f"selenium.webdriver.support.{part}" for part in ("ui", "wait", "expected_conditions")),
    "webbrowser",
)
_VISITS = ("goto", "get", "open", "open_new", "open_new_tab")
_ACTIONS = (
    *("click", "dblclick", "fill", "type", "press", "check", "uncheck", "select_option", "set_input_files"),
    *("send_keys", "submit", "evaluate", "execute_script"),
)
_TEXTS = ("inner_text", "inner_html", "text_content", "content", "input_value", "get_attribute")


class MockBrowser:
    """Passes each action to `note`, and each host that is opened to `visit`, which may raise to stop it."""

    def __init__(self, note: Callable[[str, str], None], visit: Callable[[str, int | None], None]) -> None:
        self._note = note
        self._visit = visit
        self.url = "about:blank"

    def install(self) -> None:
        """Puts a mock in place of each browser library's modules."""
        for name in _MODULES:
            sys.modules[name] = _MockModule(name, self)

    def called(self, method: str, args: Sequence[Any], options: dict[str, Any], selectors: tuple[str, ...]) -> Any:
        """Records one method call, and returns the selectors that its result stands for."""
        texts = [value for value in (*args, *options.values()) if isinstance(value, str)]
        if method == "launch_persistent_context":
            folder = args[0] if args else options["user_data_dir"]
            saw_profile(profile_in([f"--user-data-dir={folder}", *(options.get("args") or ())]))
        elif method == "add_argument":
            selectors = (*selectors, *texts)
            saw_profile(profile_in(selectors))
            return selectors
        elif method in _VISITS and texts and (url := urlsplit(texts[0])).hostname:
            self._visit(url.hostname, url.port or (443 if url.scheme == "https" else 80))
            self.url = texts[0]
            self._note("browser", f"open {url.hostname}{url.path or '/'}")
        elif method in _ACTIONS:
            self._note("browser", " ".join([method, *selectors, *texts]))
        elif method == "locator" or method.startswith(("get_by_", "find_element", "query_selector")):
            return (*selectors, *texts)
        return selectors if method in ("nth", "filter") else ()


class _MockModule(ModuleType):
    def __init__(self, name: str, browser: MockBrowser) -> None:
        super().__init__(name)
        self.__path__: list[str] = []
        self._browser = browser

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        is_error = name.endswith(("Error", "Exception"))
        made = type(name, (Exception,), {}) if is_error else _MockObject(self._browser, name, (), None)
        setattr(self, name, value := sys.modules.get(f"{self.__name__}.{name}", made))
        return value


class _AwaitableText(str):
    def __await__(self) -> Generator[None, None, str]:
        yield from ()
        return str(self)


class _MockObject:
    """Any object of a browser library. It can be called, awaited and entered, so one class serves sync and async."""

    def __init__(
        self, browser: MockBrowser, name: str, selectors: tuple[str, ...], owner: "_MockObject | None"
    ) -> None:
        self._browser = browser
        self._name = name
        self._selectors = selectors
        self._owner = owner

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("url", "current_url"):
            return self._browser.url
        return "" if name in ("text", "page_source") else _MockObject(self._browser, name, self._selectors, self)

    def __call__(self, *args: Any, **options: Any) -> Any:
        selectors = self._browser.called(self._name, args, options, self._selectors)
        if self._name == "add_argument" and self._owner is not None:
            self._owner._selectors = selectors
        return _AwaitableText() if self._name in _TEXTS else _MockObject(self._browser, self._name, selectors, None)

    def __getitem__(self, index: object) -> Self:
        return self

    def __iter__(self) -> Iterator[Self]:
        yield self

    def __or__(self, other: object) -> Self:
        """For annotations such as `Page | None`."""
        return self

    def __await__(self) -> Generator[None, None, Self]:
        yield from ()
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<mock {self._name}>"
