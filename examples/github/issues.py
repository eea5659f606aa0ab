"""Tools that comment on and close GitHub issues, each with a reconciler and a compensator.

GITHUB_TOKEN is the token of an account that only this agent uses, and GITHUB_LOGIN that account's name.
"""

import os
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any

from pydantic import Field

import backstay
from backstay import Absent, Effect, Found
from backstay.integrations import http

Repository = Annotated[str, Field(pattern=r"^[\w-]+/[\w.-]*[\w-][\w.-]*$", description="OWNER/NAME")]
CLOCK_SKEW_SECONDS = 60


def comment_on_issue(repository: Repository, number: int, text: str) -> dict[str, Any]:
    """Add a comment to an issue."""
    body = f"{text}\n\n{_marker(backstay.current())}"
    with _github() as github:
        return _receipt(github.post(f"/repos/{repository}/issues/{number}/comments", json={"body": body}).json())


def find_comment(effect: Effect) -> Found | Absent:
    with _github() as github:
        for comment in _every(github, f"{_issue(effect)}/comments"):
            # Anyone who quotes the comment copies its marker.
            if _is_us(comment["user"]) and _marker(effect) in comment["body"]:
                return Found(_receipt(comment))
    return Absent()


def delete_comment(effect: Effect) -> dict[str, Any]:
    # Looked up afresh: an operator who settled the effect may have given no receipt.
    found = find_comment(effect)
    if isinstance(found, Absent):
        return {"deleted": False, "why": "it is gone already"}
    with _github() as github:
        github.delete(f"/repos/{effect.args['repository']}/issues/comments/{found.receipt['id']}")
    return {"deleted": True}


def close_issue(repository: Repository, number: int) -> dict[str, Any]:
    """Close an issue."""
    path = f"/repos/{repository}/issues/{number}"
    with _github() as github:
        # GitHub answers 200 either way, and undoing this effect must not undo someone else's.
        if github.get(path).json()["state"] == "closed":
            raise backstay.Failed("the issue is closed already")
        return {"closed_at": github.patch(path, json={"state": "closed"}).json()["closed_at"]}


def find_closing(effect: Effect) -> Found | Absent | None:
    """That the issue is closed doesn't show that we closed it. Its events do."""
    with _github() as github:
        ours = [
            event["created_at"]
            for event in _every(github, f"{_issue(effect)}/events")
            if event["event"] == "closed" and _is_us(event["actor"])
        ]
    ages = {at: datetime.fromisoformat(at).timestamp() - int(effect.created_at) for at in ours}
    recent = [at for at in ours if ages[at] > -CLOCK_SKEW_SECONDS]
    if not recent:
        return Absent()
    # One that seems to precede the effect is an earlier closing or a slow clock, and there is no telling which.
    return Found({"closed_at": recent[0]}) if len(recent) == 1 and ages[recent[0]] >= 0 else None


def reopen_issue(effect: Effect) -> dict[str, Any]:
    with _github() as github:
        issue = github.get(_issue(effect)).json()
        if issue["state"] == "open":
            return {"reopened": False, "why": "it is open already"}
        if not _is_us(issue["closed_by"]):
            raise backstay.Failed("someone else has closed the issue since")
        github.patch(_issue(effect), json={"state": "open"})
    return {"reopened": True}


def _github() -> http.Client:
    headers = {
        "Accept": "application/vnd.github+json",
        "Authorization": f"Bearer {_setting('GITHUB_TOKEN')}",
        "X-GitHub-Api-Version": "2022-11-28",
    }
    # GitHub takes no idempotency key, so a comment carries it as a hidden marker.
    return http.Client(
        base_url=os.environ.get("GITHUB_API_URL", "https://api.github.com"), headers=headers, key_header=None
    )


def _setting(name: str) -> str:
    if not os.environ.get(name):
        raise backstay.NotSent(f"{name} is not set")
    return os.environ[name]


def _every(github: http.Client, path: str) -> Iterator[dict[str, Any]]:
    url: str | None = f"{path}?per_page=100"
    while url:
        page = github.get(url)
        yield from page.json()
        url = page.links.get("next", {}).get("url")


def _issue(effect: Effect) -> str:
    return f"/repos/{effect.args['repository']}/issues/{effect.args['number']}"


def _marker(effect: Effect) -> str:
    return f"<!-- backstay {effect.idempotency_key} -->"


def _is_us(user: dict[str, Any] | None) -> bool:
    """A deleted account is null."""
    return user is not None and user["login"].lower() == _setting("GITHUB_LOGIN").lower()


def _receipt(comment: dict[str, Any]) -> dict[str, Any]:
    return {"id": comment["id"], "url": comment["html_url"]}
