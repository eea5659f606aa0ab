import pytest


@pytest.fixture
def store_kind():
    """These tests are of what runs on the operator's side."""
    return "sqlite"
