"""A gateway to model servers, with affinity and streamed replies. It needs starlette and hypercorn.

    python model_gateway.py
    curl -iN 'http://127.0.0.1:8000/models/shout?session=1' -d 'the words come one by one'

A request goes to a replica that has its model loaded, and among those to the one that has seen its
session. Under load it spills over to another, which loads the model and says so in its record. The
three replicas run in this process to keep the example in one file; each could be anywhere.
"""

import argparse
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from functools import partial

import hypercorn.trio
import trio
from starlette.applications import Starlette
from starlette.requests import Request as Incoming
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from trio_longpoll import (
    BackPressureError,
    Chunks,
    ConsistentHash,
    ModelAffinity,
    NoReplicaError,
    ReplicaUnavailableError,
    Router,
    open_host,
    open_router,
)
from trio_longpoll.transports.http import (
    HTTPTransport,
    Request,
    Response,
    ServedReplica,
    open_replica,
)

#: Stand-ins for real models: each makes one token from each word.
MODELS: dict[str, Callable[[str], str]] = {
    "shout": str.upper,
    "mirror": lambda word: word[::-1],
    "title": str.title,
}
LOAD_SECONDS = 0.5
TOKEN_SECONDS = 0.05


class ModelServer:
    """One replica, which loads a model the first time that it is asked for it."""

    served: ServedReplica

    def __init__(self) -> None:
        self.app = Starlette(routes=[Route("/{model}", self.generate, methods=["POST"])])
        self._loading = trio.Lock()

    async def generate(self, request: Incoming) -> StreamingResponse:
        name = request.path_params["model"]
        words = (await request.body()).decode(errors="replace").split()
        if name not in self.served.replica.models:
            await self._load(name)

        async def tokens() -> AsyncIterator[str]:
            for word in words:
                await trio.sleep(TOKEN_SECONDS)
                yield MODELS[name](word) + "\n"

        headers = {"served-by": self.served.replica.id}
        return StreamingResponse(tokens(), headers=headers, media_type="text/plain")

    async def _load(self, name: str) -> None:
        async with self._loading:
            if name not in (loaded := self.served.replica.models):
                await trio.sleep(LOAD_SECONDS)
                await self.served.update(models=[*loaded, name])


class Gateway:
    """A plain ASGI endpoint, since the block that holds a slot must not span a `yield`."""

    def __init__(self, router: Router[Request, Response, bytes]) -> None:
        self._router = router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        incoming = Incoming(scope, receive)
        model = incoming.path_params["model"]
        if model not in MODELS:
            await PlainTextResponse(f"the models are {list(MODELS)}\n", 404)(scope, receive, send)
            return
        request = Request("POST", f"/{model}", body=await incoming.body())
        session = incoming.query_params.get("session")

        async with trio.open_nursery() as nursery, AsyncExitStack() as stack:
            nursery.start_soon(self._cancel_when_gone, receive, nursery.cancel_scope)
            stream = self._router.stream(request, model=model, key=session, idempotent=True)
            try:
                chunks = await stack.enter_async_context(stream)
            except (BackPressureError, NoReplicaError, ReplicaUnavailableError) as error:
                await PlainTextResponse(f"{error}\n", 503)(scope, receive, send)
            else:
                await self._pass_on(chunks, send)
            nursery.cancel_scope.cancel()

    async def _pass_on(self, chunks: Chunks[bytes], send: Send) -> None:
        head: Response = chunks.head
        headers = [each for each in head.headers.raw if each[0] in (b"content-type", b"served-by")]
        await send({"type": "http.response.start", "status": head.status, "headers": headers})
        async for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    async def _cancel_when_gone(self, receive: Receive, scope: trio.CancelScope) -> None:
        """A caller that hangs up frees its slot, and stops the replica's work."""
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.cancel()


async def main(port: int) -> None:
    async with open_host() as host, AsyncExitStack() as stack:
        signals = stack.enter_context(trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM))
        for id, model in {"a": "shout", "b": "shout", "c": "mirror"}.items():
            server = ModelServer()
            server.served = await stack.enter_async_context(
                open_replica(host, "llm", server.app, id=id, models=[model], max_ongoing_requests=4)
            )
        router = await stack.enter_async_context(
            open_router(host, "llm", HTTPTransport(), policy=ModelAffinity(then=ConsistentHash()))
        )
        app = Starlette(routes=[Route("/models/{model}", Gateway(router), methods=["POST"])])

        async def stopped() -> None:
            await anext(signals)

        config = hypercorn.Config.from_mapping(bind=[f"127.0.0.1:{port}"], errorlog=None)
        serve = partial(hypercorn.trio.serve, shutdown_trigger=stopped)
        async with trio.open_nursery() as nursery:
            [address] = await nursery.start(serve, app, config)
            print(f"The gateway is at {address}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A gateway to model servers.")
    parser.add_argument("--port", type=int, default=8000)
    trio.run(main, parser.parse_args().port)
