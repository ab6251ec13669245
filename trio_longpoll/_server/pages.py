"""The routes for operators."""

import attrs

from .._core.source import Source
from .._http.refusal import Refusal
from .access import Right
from .call import Call
from .page import build_page
from .table import Route, Routes


class Pages:
    def __init__(self, source: Source) -> None:
        self._source = source

    def routes(self) -> Routes:
        return {
            b"/v1/statistics": {"GET": Route(Right.READ, self.statistics)},
            b"/healthz": {"GET": Route(Right.NONE, self.health)},
            b"/metrics": {"GET": Route(Right.READ, self.metrics)},
            # The page holds no data: it asks for a token, and then reads as any caller does.
            b"/": {"GET": Route(Right.NONE, self.page)},
        }

    async def page(self, call: Call) -> None:
        document, headers = build_page()
        await call.respond(200, b"text/html; charset=utf-8", document, headers=headers)

    async def statistics(self, call: Call) -> None:
        await call.reply(attrs.asdict(self._source.statistics()))

    async def metrics(self, call: Call) -> None:
        try:
            from . import metrics
        except ModuleNotFoundError:
            detail = "metrics need prometheus-client: pip install 'trio-longpoll[prometheus]'"
            raise Refusal(501, detail) from None
        await call.respond(200, metrics.CONTENT_TYPE, metrics.render(self._source))

    async def health(self, call: Call) -> None:
        hub = self._source._hub
        if hub.guard.closed or hub.failure is not None:
            raise Refusal(503, "this server's source is closed or has failed")
        if not hub.changes.snapshot_id:
            raise Refusal(503, "this server has not yet synced with its own source")
        await call.reply({"status": "ok"})
