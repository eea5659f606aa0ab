"""The gateway's connection to a server at a URL, against a server that can send any bytes."""

import asyncio

import pytest

from backstay.integrations.mcp.connection import NeverSent, NoAnswer
from backstay.integrations.mcp.upstream import Upstream

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def ask(*responses):
    """Returns the answer to a request, and the heads of all that the server got. A response is a list of chunks."""
    waiting, heads = list(responses), []

    async def respond(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        if heads[-1].startswith(b"POST"):
            await reader.readuntil(b"}}")
        chunks = waiting.pop(0)
        if chunks is not None:
            writer.write(HEAD + b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""]))
        writer.close()

    async def main():
        async with await asyncio.start_server(respond, "127.0.0.1", 0) as server:
            connection = await Upstream(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}").connect()
            try:
                return await connection.ask("ping", {}, 30)
            finally:
                await connection.close()

    return asyncio.run(main()), heads


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 1000])
def test_an_event_is_read_whatever_its_line_ends_and_chunks(end, size):
    lines = ['\ufeffdata:{"jsonrpc":"2.0","id":1,', ": a comment", 'data: "result":{"text":"a\u2028b\x85é"}}', "", ""]
    stream = end.join(line.encode() for line in lines)

    answer, _ = ask([stream[start : start + size] for start in range(0, len(stream), size)])

    assert answer.result == {"text": "a\u2028b\x85é"}


def test_a_stream_that_is_cut_is_resumed_after_its_last_whole_event_and_nothing_is_posted_again():
    event = b'id: 2\ndata: {"jsonrpc":"2.0","id":1,"result":{"done":true}}\n\n'

    answer, (posted, resumed) = ask([b"id: 1\nretry: 0\ndata:\n\n", event[:20]], [event])

    assert (answer.result, posted[:4], resumed[:3]) == ({"done": True}, b"POST", b"GET")
    assert b"last-event-id: 1\r\n" in resumed


def test_a_request_that_is_dropped_may_have_arrived():
    with pytest.raises(NoAnswer, match=r"broke: \w") as raised:
        ask(None)
    assert not isinstance(raised.value, NeverSent)
