"""A real server on loopback, in a thread of the test's process."""

import threading

from backstay.client import open_backend
from backstay.control.tokens import create_token
from backstay.engine.operations import Role
from backstay.server.serving import Server
from backstay.store import open_store
from tests.support.project import AGENT


class ServerThread:
    def __init__(self, database_url, **options):
        self.store = open_store(database_url)
        self._for_other_roles = open_store(database_url)
        self._options = options
        self._backends = []
        self._port = 0
        self.start()

    def start(self):
        """After `stop`, it comes back on the same port."""
        self.server = Server(self.store, self._for_other_roles, port=self._port, **self._options)
        self.url = self.server.url
        self._port = int(self.url.rpartition(":")[2])
        self._thread = threading.Thread(target=self.server.run, daemon=True)
        self._thread.start()

    def stop(self):
        self.server.stop()
        self._thread.join()

    def token(self, role, agent=AGENT, **options):
        return create_token.function(self.server.access.context(agent, "a test"), Role(role), **options).token

    def backend(self, role, agent=AGENT, **options):
        self._backends.append(open_backend(agent, self.url, self.token(role, agent, **options)))
        return self._backends[-1]

    def close(self):
        for backend in self._backends:
            backend.close()
        self.stop()
        self.store.close()
        self._for_other_roles.close()
