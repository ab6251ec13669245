"""The floor for a server on trio: a task and a SocketStream a connection, and no protocol."""

from contextlib import suppress
from functools import partial

import trio

from .reporting import asked, report


async def handle(channels, stream):
    with suppress(trio.BrokenResourceError):
        async for line in stream:
            if line == b"listen\n":
                await forward(channels, stream)
            for channel in channels:
                channel.send_nowait(line)


async def forward(channels, stream):
    send, receive = trio.open_memory_channel(1)
    channels.add(send)
    try:
        await stream.send_all(b"listening\n")
        async for line in receive:
            await stream.send_all(line)
    finally:
        channels.remove(send)


async def main():
    async with trio.open_nursery() as nursery:
        serve = partial(trio.serve_tcp, partial(handle, set()), 0, host="127.0.0.1")
        [listener] = await nursery.start(serve)
        report(port=listener.socket.getsockname()[1])
        await asked()
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main)
