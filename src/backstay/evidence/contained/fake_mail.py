"""The fake API's side of an SMTP session. It accepts any login, and delivers nothing."""

import email.policy
import socket
from collections.abc import Callable
from typing import Any

_GREETING = b"250-backstay\r\n250-STARTTLS\r\n250-8BITMIME\r\n250-SMTPUTF8\r\n250 AUTH PLAIN\r\n"
_REPLIES = {b"EHLO": _GREETING, b"AUTH": b"235 accepted\r\n", b"QUIT": b"221 bye\r\n"}


def serve_mail(
    connection: socket.socket,
    secure: Callable[[socket.socket], socket.socket],
    accept: Callable[[dict[str, Any]], int | None],
) -> socket.socket:
    """Serves one client, and returns its socket for the caller to close.

    `accept` is given each mail. It returns an HTTP status, or None to drop the connection with no answer.
    """
    lines = connection.makefile("rb")
    recipients: list[str] = []
    connection.sendall(b"220 backstay\r\n")
    while line := lines.readline():
        verb = line[:4].upper()
        if verb == b"STAR":
            connection.sendall(b"220 ready\r\n")
            lines.close()
            connection = secure(connection)
            lines = connection.makefile("rb")
        elif verb == b"DATA":
            connection.sendall(b"354 go on\r\n")
            content = bytearray()
            while (line := lines.readline()) not in (b".\r\n", b""):
                content += line.removeprefix(b".")
            if not line or (status := accept(_summary(recipients, bytes(content)))) is None:
                break
            connection.sendall(
                b"250 ok\r\n" if status < 400 else b"550 refused\r\n" if status < 500 else b"451 later\r\n"
            )
        else:
            if verb == b"MAIL":
                recipients = []
            elif verb == b"RCPT":
                recipients.append(line.partition(b"<")[2].rpartition(b">")[0].decode(errors="replace"))
            connection.sendall(_REPLIES.get(verb, b"250 ok\r\n"))
    lines.close()
    return connection


def _summary(recipients: list[str], content: bytes) -> dict[str, Any]:
    message = email.message_from_bytes(content, policy=email.policy.default)
    body = message.get_body(("plain", "html"))
    text = str(body.get_content()).replace("\r\n", "\n").strip() if body else ""
    return {"to": recipients, "subject": str(message["subject"] or ""), "text": text}
