"""What a policy allows of a release, and what one release may do that another could not."""

import pytest

from backstay.core.mixes import widenings
from backstay.core.policy import Policy
from backstay.core.release import Limits, Spec, Tool


def spec(default_timeout=30.0, **settings):
    return Spec("shop", {"pay": Tool({}, **settings)}, limits=Limits(timeout=default_timeout))


@pytest.mark.parametrize(
    ("allowed", "destination", "is_allowed"),
    [
        ("*.example.com", "pay.example.com", True),
        ("*.example.com", "https://pay.example.com", True),
        ("https://pay.example.com/*", "https://pay.example.com/v1", True),
        ("*example.com*", "pay.example.com:8443", True),
        ("*.example.com", "other.test", False),
        ("*.example.com", "other.test/via/pay.example.com", False),
        ("*example.com*", "https://other.test/example.com/v1", False),
    ],
)
def test_a_destination_is_allowed_only_for_its_host(allowed, destination, is_allowed):
    assert (Policy(destinations=[allowed]).breaches(spec(destinations=[destination])) == []) == is_allowed


def test_a_tool_that_loses_its_short_timeout_is_widened():
    assert widenings(spec(timeout=5), spec()) == ["pay may take 30 s, up from 5 s"]
    assert widenings(spec(timeout=60), spec()) == []


def test_a_longer_default_timeout_is_said_once():
    assert widenings(spec(), spec(60.0)) == ["limits.timeout rises from 30 to 60"]
