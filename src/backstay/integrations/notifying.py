"""Tells people what happened, through Apprise: Slack, PagerDuty, e-mail and the rest."""

from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from backstay.control.notifications import Notification, finish_news, take_news
from backstay.core.errors import BackstayError, InvalidInput, missing_extra
from backstay.engine.operations import Backend, new_id

_LONGEST_TEXT = 600
_SEVERITIES = ("failure", "warning", "info")
# Chat services take these for mentions and links, and a run's id may be anyone's text.
_AS_TEXT = str.maketrans({"<": "\u2039", ">": "\u203a", "@": "@\u200b", "[": "(", "]": ")"})


class _Item(NamedTuple):
    headline: str
    detail: str
    page: str
    """The console's page that acts on it, below the agent's."""
    command: str
    severity: str = "warning"


class Notifier:
    """Notifies one recipient. Any number of processes may have the same, and only one of them sends each message."""

    def __init__(self, url: str, console_url: str | None) -> None:
        try:
            import apprise
        except ModuleNotFoundError as error:
            raise missing_extra("notify", "--notify") from error
        # Most such URLs are secrets, so no message, log or table gets one.
        self._service = url.partition("://")[0][:20] if "://" in url else "no service"
        self._apprise = apprise.Apprise()
        if not self._apprise.add(url):
            raise InvalidInput(
                f"Apprise can't use the --notify URL that names {self._service}",
                hint="Write it as slack://TOKEN/#channel, pagerduty://KEY@API_KEY or mailtos://USER:PASSWORD@HOST.",
            )
        self.console_url = console_url
        """Where links lead. With none, a message has only a command."""
        self._recipient = sha256(f"notify {url}".encode()).hexdigest()
        self._sender = new_id()

    def step(self, backend: Backend) -> None:
        """Sends one message with all that is new for an agent. It raises if the service did not take it."""
        delivery = backend.call(take_news, self._recipient, self._sender)
        if delivery is None:
            return
        items, is_sent = [_item(news) for news in delivery.news], False
        first = min(reversed(items), key=lambda item: _SEVERITIES.index(item.severity))
        more = f" (and {len(items) - 1} more)" if len(items) > 1 else ""
        body = "\n\n".join(self._paragraph(backend.agent, item) for item in items)
        try:
            title = f"{backend.agent}: {_as_text(first.headline)}{more}"
            is_sent = bool(self._apprise.notify(body, title, notify_type=first.severity, body_format="text"))
        finally:
            topics = [news.topic for news in delivery.news]
            backend.call(finish_news, self._recipient, self._sender, topics, delivery.last_event if is_sent else None)
        if not is_sent:
            raise BackstayError(f"a notification to {self._service} was not taken; it will be tried again")

    def _paragraph(self, agent: str, item: _Item) -> str:
        lines = [_as_text(f"{item.headline}{': ' * bool(item.detail)}{item.detail}")]
        if self.console_url:
            lines.append(f"{self.console_url}/console/agents/{quote(agent, safe='')}{item.page}")
        return "\n".join([*lines, f"backstay --agent {agent} {item.command}"])


def checked_console_url(url: str | None) -> str | None:
    """Returns the server's address as people reach it, with no path of the console's."""
    if not url:
        return None
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = None
    if not (parts and parts.scheme in ("http", "https") and parts.hostname) or "@" in url or "?" in url:
        raise InvalidInput("--console-url must be an address such as https://backstay.example.com")
    return url.rstrip("/").removesuffix("/console")


def _as_text(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_TEXT].translate(_AS_TEXT)


def _item(news: Notification) -> _Item:
    facts, count = news.facts, news.count
    if news.topic in ("approval", "unknown"):
        return _calls_item(news)
    item = _event_item(news.kind, facts)
    return item._replace(headline=f"{item.headline} (the latest of {count:,})") if count > 1 else item


def _calls_item(news: Notification) -> _Item:
    is_approval, intent = news.topic == "approval", news.facts.get("intent", "")
    call = f"{news.facts.get('tool', 'a tool')} under {news.facts.get('release', 'a release')}"
    if news.count == 1:
        headline = "A call wants approval" if is_approval else "A write has an unknown outcome"
        return _Item(headline, call, f"/effects/{intent}", f"why {intent}")
    outcome = "AWAITING_APPROVAL" if is_approval else "UNKNOWN"
    headline = f"{news.count:,} {'calls want approval' if is_approval else 'writes have an unknown outcome'}"
    return _Item(headline, f"the latest is of {call}", f"/effects?outcome={outcome}", f"effects --outcome {outcome}")


def _event_item(kind: str, facts: dict[str, Any]) -> _Item:
    release, reason = facts.get("release"), facts.get("reason") or ""
    match kind:
        case "halted":
            return _Item("All writes are halted", reason, "", "status", "failure")
        case "resumed":
            return _Item("Writes are sent again", reason, "", "status", "info")
        case "rolled_back":
            revoked = facts["revoked"][0] if facts["revoked"] else release
            headline = f"Rolled back from {', '.join(facts['revoked']) or 'nothing'} to {release}"
            return _Item(headline, reason, f"/compensation?release={revoked}", f"report {revoked}")
        case "budget_exhausted":
            detail = f"{facts['budget']}, at a call of {facts['tool']} under {release}; then: {facts['then']}"
            return _Item("A budget is spent", detail, "", "status")
        case "drift":
            whose = "that run's" if facts.get("run") else "its"
            detail = f"{facts['source']} differs{' in a run' * bool(facts.get('run'))}, so {whose} writes are blocked"
            return _Item(f"{release} has drifted", detail, f"/releases/{release}", "status")
    name = f"Canary {release}" if kind == "canary_verdict" else release
    reason = reason.removeprefix("worse on ").removeprefix("changed in ")
    if facts["verdict"] == "changed":
        return _Item(f"{name} behaves differently", reason, "", f"accept {release} --reason TEXT")
    is_left_to_a_person = facts.get("then") in ("alert", "halt")
    page, command = ("/rollback", "rollback --dry-run") if is_left_to_a_person else ("", "status")
    return _Item(f"{name} is worse", reason, page, command, "failure")
