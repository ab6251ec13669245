"""The routes for operators."""

from .._core.source import Source
from .._http.refusal import Refusal
from .access import Right
from .call import Call
from .table import Route, Routes


class Pages:
    def __init__(self, source: Source) -> None:
        self._source = source

    def routes(self) -> Routes:
        return {b"/healthz": {"GET": Route(Right.NONE, self.health)}}

    async def health(self, call: Call) -> None:
        hub = self._source._hub
        if hub.guard.closed or hub.failure is not None:
            raise Refusal(503, "this server's source is closed or has failed")
        if not hub.changes.snapshot_id:
            raise Refusal(503, "this server has not yet synced with its own source")
        await call.reply({"status": "ok"})
