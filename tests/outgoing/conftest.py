import pytest

from tests.support.services import Api, MailServer


@pytest.fixture(scope="module")
def shared_api():
    api = Api()
    yield api
    api.close()


@pytest.fixture
def api(shared_api):
    shared_api.got.clear()
    shared_api.script.clear()
    return shared_api


@pytest.fixture
def mail():
    server = MailServer()
    yield server
    server.close()
