"""A TCP proxy on loopback that cuts connections just as they commit."""

import random
import socket
import threading
import time
from contextlib import suppress


class CuttingProxy:
    """Of the messages that hold one of `marks`, a share is cut: lost, left unanswered, or delivered late."""

    def __init__(self, port, marks):
        self.share = 0.0
        self.ways = ("lost", "unanswered", "late")
        self.cuts = 0
        self._upstream, self._marks, self._random = ("127.0.0.1", port), marks, random.Random(0)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        _in_background(self._accept)

    def _accept(self):
        with suppress(OSError):
            while True:
                _in_background(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(self._upstream) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answering = _in_background(self._answer, server, client)
            with suppress(OSError):
                while message := client.recv(1 << 16):
                    if any(mark in message for mark in self._marks) and self._random.random() < self.share:
                        self._cut(client, server, message)
                        break
                    server.sendall(message)
            server.shutdown(socket.SHUT_RDWR)
            answering.join()

    def _cut(self, client, server, message):
        self.cuts += 1
        way = self._random.choice(self.ways)
        client.shutdown(socket.SHUT_RDWR)
        if way == "late":
            time.sleep(0.2)
        if way != "lost":
            server.sendall(message)
            time.sleep(0.1)

    def _answer(self, server, client):
        with suppress(OSError):
            while message := server.recv(1 << 16):
                client.sendall(message)
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def _in_background(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
