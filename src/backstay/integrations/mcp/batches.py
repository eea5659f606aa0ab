"""Taking what a client sent, be it one message or a batch."""

from collections.abc import Callable

from backstay.integrations.mcp.messages import Message
from backstay.integrations.mcp.request import Request
from backstay.integrations.mcp.session import Session


def submit(session: Session, sent: Message | list[Message], write: Callable[[bytes], bool]) -> list[Request]:
    """Each message of a batch is served as if it had come alone, and the answers go back together."""
    if isinstance(sent, Message):
        request = session.accept(sent, lambda message: write(message.line()))
        return [request] if request else []
    answers: list[bytes] = []

    def gather(message: Message) -> bool:
        if message.method is not None:
            return write(message.line())
        answers.append(message.line())
        return True

    def flush(_: object) -> None:
        if answers and all(request.done.done() for request in requests):
            if not write(b"[" + b",".join(answers) + b"]"):
                for effect in filter(None, (request.effect for request in requests)):
                    session.note_undelivered(effect)
            answers.clear()

    requests = [request for message in sent if (request := session.accept(message, gather))]
    for request in requests:
        request.done.add_done_callback(flush)
    return requests
