"""Callers on plain sockets, who state no deadline and close their connection when they give up."""

import json
import random
from contextlib import suppress

import trio

REQUEST = (
    "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ntenant: {tenant}\r\n"
    "content-type: application/json\r\ncontent-length: {length}\r\n\r\n{body}"
)


async def is_answered(port, request, patience):
    with trio.move_on_after(patience), suppress(OSError), trio.socket.socket() as sock:
        await sock.connect(("127.0.0.1", port))
        await trio.SocketStream(sock).send_all(request)
        return (await sock.recv(4096)).startswith(b"HTTP/1.1 200")
    return False


async def offer(url, traffic, seed):
    """For each kind of traffic: when each call was due, and when it was answered, if it was.

    A kind's ``rates`` pair each time with the calls a second until then.
    """
    port, start = int(url.rpartition(":")[2]), trio.current_time()

    async def send(calls, rates, patience=1, tries=1, tenant="all", model="a"):
        async def call(due):
            answered_at = None
            for _ in range(tries):
                if await is_answered(port, request, patience):
                    answered_at = trio.current_time() - start
                    break
            calls.append((due, answered_at))

        body, draw, due = json.dumps({"model": model}), random.Random(f"{seed}{tenant}{model}"), 0
        request = REQUEST.format(tenant=tenant, length=len(body), body=body).encode()
        for until, rate in rates:
            while rate and (due := due + draw.expovariate(rate)) < until:
                if start + due > trio.current_time():
                    await trio.sleep_until(start + due)
                nursery.start_soon(call, due)
            due = until

    results = [[] for _ in traffic]
    async with trio.open_nursery() as nursery:
        for calls, kind in zip(results, traffic, strict=True):
            nursery.start_soon(lambda calls=calls, kind=kind: send(calls, **kind))
    return results
