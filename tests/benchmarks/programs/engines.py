"""Modelled language model servers, and a caller of them. Both are lean, on asyncio's protocols.

An engine keeps the blocks of the prompts that it has read in a bounded cache. It reads one prompt
at a time, at a cost for each character that is not cached, and then streams tokens for all its
requests at once. Each token says when it was sent, and how much of its prompt was cached.
"""

import asyncio
import json
import time
from collections import OrderedDict

import httptools

from ..wrk import KEY
from .reporting import arguments, report

BLOCK = 64
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


class Engine:
    def __init__(self, cache_chars, seconds_a_char, token_seconds):
        self.room, self.seconds_a_char = cache_chars // BLOCK, seconds_a_char
        self.token_seconds = token_seconds
        self.cache, self.free_at = OrderedDict(), 0.0

    def read(self, prompt):
        """Return when the first token is due, and how many characters were cached."""
        blocks = [0]
        for start in range(0, len(prompt) - BLOCK + 1, BLOCK):
            blocks.append(hash((blocks[-1], prompt[start : start + BLOCK])))
        missing = (n for n, block in enumerate(blocks[1:]) if block not in self.cache)
        cached = BLOCK * next(missing, len(blocks) - 1)
        for block in reversed(blocks[1:]):
            self.cache[block] = None
            self.cache.move_to_end(block)
        while len(self.cache) > self.room:
            self.cache.popitem(last=False)
        start = max(self.free_at, time.monotonic())
        self.free_at = start + (len(prompt) - cached) * self.seconds_a_char
        return self.free_at, cached


class Serving(asyncio.Protocol):
    def __init__(self, engine):
        self.engine, self.body = engine, b""
        self.parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.url = url

    def on_body(self, part):
        self.body += part

    def on_message_complete(self):
        body, self.body = self.body, b""
        if self.url in (b"/v1/completions", b"/v1/chat/completions"):
            request = json.loads(body)
            prompt = request.get("prompt") or "".join(e["content"] for e in request["messages"])
            due, cached = self.engine.read(prompt)
            self.transport.write(HEAD)
            asyncio.get_running_loop().call_at(due, self.send, due, cached, request["max_tokens"])
        elif self.url == b"/v1/completions/render":  # vllm-router has its prompts tokenized.
            text = json.loads(body)["prompt"].encode()
            self.answer([{"token_ids": memoryview(text[: len(text) // 4 * 4]).cast("i").tolist()}])
        else:
            self.answer({"data": [{"id": "m"}]})

    def answer(self, value):
        body = json.dumps(value).encode()
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self.transport.write(head % len(body) + body)

    def send(self, due, cached, left):
        if self.transport.is_closing():
            return
        event = b'data: {"sent": %.6f, "cached": %d}\n\n' % (time.monotonic(), cached)
        self.transport.write(b"%x\r\n%b\r\n" % (len(event), event) + b"0\r\n\r\n" * (left == 1))
        if left > 1:
            due += self.engine.token_seconds
            asyncio.get_running_loop().call_at(due, self.send, due, cached, left - 1)


class Reading(asyncio.Protocol):
    def __init__(self):
        self.tokens, self.text = [], b""
        self.done = asyncio.get_running_loop().create_future()
        self.parser = httptools.HttpResponseParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_body(self, part):
        *events, self.text = (self.text + part).split(b"\n\n")
        self.tokens += [(time.monotonic(), event) for event in events]

    def on_message_complete(self):
        self.done.set_result(self.parser.get_status_code())

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_result(None)


async def chat_with(port, prompt, max_tokens):
    """When each event came, and what it said. A prompt is a text, or a list of messages."""
    field, path = ("prompt", b"") if isinstance(prompt, str) else ("messages", b"chat/")
    body = json.dumps({"model": "m", field: prompt, "max_tokens": max_tokens, "stream": True})
    loop = asyncio.get_running_loop()
    transport, reading = await loop.create_connection(Reading, "127.0.0.1", port)
    transport.write(
        b"POST /v1/%bcompletions HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer %b\r\n"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
        % (path, KEY.encode(), len(body), body.encode())
    )
    status = await reading.done
    transport.close()
    if status != 200:
        raise RuntimeError(f"status {status}: {reading.text!r}")
    events = [(at, event.removeprefix(b"data: ")) for at, event in reading.tokens]
    return [(at, json.loads(event)) for at, event in events if event != b"[DONE]"]


async def complete(port, prompt, max_tokens):
    if len(tokens := await chat_with(port, prompt, max_tokens)) != max_tokens:
        raise RuntimeError(f"{len(tokens)} tokens of {max_tokens}")
    return tokens


async def main(count, **model):
    loop, ports = asyncio.get_running_loop(), []
    for engine in [Engine(**model) for _ in range(count)]:
        server = await loop.create_server(lambda e=engine: Serving(e), "127.0.0.1", backlog=2048)
        ports.append(server.sockets[0].getsockname()[1])
    report(ports=ports)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(**arguments()))
