"""The routes for operators."""

import attrs

from ..._core.source import Source, backend_of
from ..._http.messages.refusal import Refusal
from ..call import RouteCall
from ..page import build_page
from .listening import Listening
from .status import Status


class OperatorRoutes:
    """Answers the routes that only report, from a status that their callers share."""

    def __init__(self, source: Source, listening: Listening) -> None:
        self._source = source
        self._hub = backend_of(source).hub
        self._listening = listening
        self._status = Status(backend_of(source))

    async def page(self, call: RouteCall) -> None:
        document, headers = build_page()
        await call.respond(200, b"text/html; charset=utf-8", document, headers=headers)

    async def status(self, call: RouteCall) -> None:
        self._check_health()
        await self._status.answer(call)

    async def statistics(self, call: RouteCall) -> None:
        await call.reply(attrs.asdict(self._source.statistics()))

    async def metrics(self, call: RouteCall) -> None:
        try:
            from .. import metrics
        except ModuleNotFoundError:
            detail = "metrics need prometheus-client: pip install 'trio-longpoll[prometheus]'"
            raise Refusal(501, detail) from None
        await call.respond(200, metrics.CONTENT_TYPE, metrics.render(self._source))

    async def health(self, call: RouteCall) -> None:
        self._check_health()
        await call.reply({"status": "ok"})

    async def readiness(self, call: RouteCall) -> None:
        self._check_health()
        if self._listening.closed:
            raise Refusal(503, "this server is shutting down")
        freshness = self._hub.freshness
        if freshness.reason is not None:
            # This route needs no token, and the reason may name other machines.
            raise Refusal(
                503,
                f"for {freshness.seconds():.0f} s this server has been cut off from its own "
                "source, so its state may be stale; /v1/statistics has the reason",
            )
        await call.reply({"status": "ok"})

    def _check_health(self) -> None:
        hub = self._hub
        if hub.guard.closed or hub.failure is not None:
            raise Refusal(503, "this server's source is closed or has failed")
        if not hub.changes.snapshot_id:
            raise Refusal(503, "this server has not yet synced with its own source")
