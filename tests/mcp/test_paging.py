"""Listing the tools of a server that gives an empty cursor."""

import asyncio

import pytest

from backstay.integrations.mcp.connection import NoAnswer
from backstay.integrations.mcp.messages import VERSION, Message, error
from backstay.integrations.mcp.upstream import list_tools


class Pages:
    """Answers each cursor with a tool's name and the next cursor, and refuses any other."""

    def __init__(self, pages):
        self.pages = pages

    async def ask(self, method, params, seconds):
        if (cursor := params.get("cursor")) not in self.pages:
            return error(1, -32602, "invalid cursor")
        name, following = self.pages[cursor]
        return Message.of(id=1, result={"tools": [{"name": name}], "nextCursor": following})


def listed(pages, envelope=None):
    return list(asyncio.run(list_tools(Pages(pages), envelope or {})).tools)


def test_an_empty_cursor_is_followed():
    assert listed({None: ("a", ""), "": ("b", "2"), "2": ("c", None)}) == ["a", "b", "c"]


def test_an_older_server_may_end_its_list_with_one():
    assert listed({None: ("a", "2"), "2": ("b", ""), "": ("a", "2")}) == ["a", "b"]
    assert listed({None: ("a", "")}) == ["a"]


def test_a_newer_server_that_refuses_its_own_cursor_gives_no_partial_list():
    with pytest.raises(NoAnswer, match="invalid cursor"):
        listed({None: ("a", "")}, {VERSION: "2026-07-28"})
