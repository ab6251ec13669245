"""One request's passage through the gateway, from its checks to its line in the log."""

import json
import logging
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import attrs
from msgspec.structs import replace

from .._http.budget import BodyBudget
from .._http.machines.server import Request, ignore
from .._http.messages.heads import Headers, header_lines
from .._http.messages.origins import readable_by
from .._routing.calls import tracing
from .._routing.calls.call import CallSpec
from .bodies import SMALL_BYTES, Gathering, take_part, too_large
from .errors import GatewayError, as_gateway_error, new_request_id
from .headers import HeaderRules
from .keys import Keys, Tenant
from .relay import Relay
from .settings import GatewaySettings, Plan

logger = logging.getLogger("trio_longpoll.gateway")
access_logger = logging.getLogger("trio_longpoll.gateway.access")

#: The status that is counted and logged, as by nginx, when a caller leaves before its response.
CALLER_LEFT = 499


@attrs.define(eq=False)
class Shared:
    """What all of a gateway's requests share."""

    settings: GatewaySettings
    keys: Keys
    rules: HeaderRules
    budget: BodyBudget
    statuses: Counter[int] = attrs.Factory(Counter)
    errors: Counter[str] = attrs.Factory(Counter)


class Passage:
    """Reads as much of a request as routing needs, starts its relay, and accounts for its end."""

    __slots__ = (
        *("_admitted", "_began_at", "_gathering", "_shared", "_trace", "body", "id_line", "plan"),
        *("replica", "request", "sent_bytes", "has_events", "has_news", "status", "waited"),
    )

    plan: Plan
    #: Whether the replica's response is a stream of events, and how long it waited for a slot.
    has_events: bool
    waited: float

    def __init__(self, shared: Shared, request: Request) -> None:
        self._shared, self.request = shared, request
        self._began_at = request.connection.server.reactor.now
        self._trace = tracing.serve and tracing.serve(request)
        self._admitted: Tenant | None = None
        self._gathering: Gathering | None = None
        self.body: bytes | None = None
        #: A header line with the request's id, if that goes to the replica and the caller.
        self.id_line = b""
        #: For the log: the replica that was tried last, and what the caller has been sent.
        self.replica: str | None = None
        self.status = self.sent_bytes = 0
        #: Tells whether some whole lines of a stream have anything that ``pass_on`` must see.
        self.has_news: Callable[[bytes], object] | None = None

    def begin(self, plan: Plan) -> None:
        self.plan, request = plan, self.request
        length, limit = request.body_length, self._shared.settings.max_request_bytes
        if limit is not None and (length or 0) > limit:
            raise too_large(limit)
        if plan.tenant is not None:
            plan.tenant.admit(self._began_at)
            self._admitted = plan.tenant
        is_small = length is not None and length <= SMALL_BYTES
        if is_small and request.body_received:
            self.body = request.take_body()
        elif is_small or plan.reads_body:
            return self._start_gathering()
        return self.route()

    def _start_gathering(self) -> None:
        request, settings = self.request, self._shared.settings
        limit, name = self.plan.reads_body or SMALL_BYTES, "the most that is read for its model"
        if (given := settings.max_request_bytes) is not None and given < limit:
            limit, name = given, "max_request_bytes"
        if (request.body_length or 0) > limit:
            raise too_large(limit, name)
        self._gathering = Gathering(self._shared.budget, limit, name)
        request.on_change, request.connection.deadline.action = self._gather, self._time_out
        request.connection.deadline.set(self._began_at + settings.request_timeout)
        self._gather()

    def _gather(self) -> None:
        assert self._gathering is not None
        if self.request.is_gone:
            self.end()
            return
        try:
            self._gathering.add(take_part(self.request))
            if not self.request.body_received:
                self._gathering.assign_to(self.plan.spec.tenant)  # Its model is not known yet.
            else:
                self.body = self._gathering.take()
                self.route()
        except Exception as error:
            self.end(as_gateway_error(error))

    def _time_out(self) -> None:
        seconds = self._shared.settings.request_timeout
        detail = f"the request's body took longer than {seconds:g} s (request_timeout)"
        self.end(GatewayError(408, "request_timeout", detail))

    def route(self) -> None:
        """Send the request on its way. Raises GatewayError."""
        self._relay(self.plan.spec, self.request.head.target, self.body)

    def _relay(self, spec: CallSpec, target: bytes, body: bytes | None) -> None:
        if body is None or self._trace is not None:
            spec = replace(spec, request=self._trace, is_upload=body is None)
        Relay(self, spec, target, body, self._shared.settings, self._shared.rules)

    # What the relay asks and reports

    def has_another_way(self) -> bool:
        """Whether ``route`` would now do otherwise, for a request that finds no usable replica."""
        return False

    def pass_on(self, data: bytes, is_last: bool) -> None:
        """Take note of a part of the replica's response, which the caller is about to be sent."""
        self.sent_bytes += len(data)

    def drop_body(self) -> None:
        if self._gathering is not None:
            self._gathering.drop()
        self.body = self._gathering = None

    # The end

    def answer(self, status: int, headers: Headers, body: bytes = b"") -> None:
        """End with a response of the gateway's own."""
        self._send(status, header_lines(headers) + self.id_line, body)
        self.end()

    def end(self, error: GatewayError | None = None) -> None:
        """Answer with an error, if there is one and it is not too late. Then count and log."""
        request, shared, code = self.request, self._shared, None
        request.on_change = ignore  # The caller may yet leave, while the last of this is sent.
        if self._gathering is not None:
            self.drop_body()
        if self._admitted is not None:
            self._admitted.ongoing -= 1
        if error is not None:
            code = error.code
            self._fail(error)
        if not request.finished:
            code = code or ("caller_left" if request.started else None)
            request.break_off()  # That is how the caller learns that its response is not whole.
        shared.statuses[self.status or CALLER_LEFT] += 1
        if self.id_line or shared.settings.access_log or self._trace is not None:
            self._account(code)

    def _fail(self, error: GatewayError) -> None:
        self._shared.errors[error.code] += 1
        id = self.id_line.partition(b"\r")[0].partition(b" ")[2] or new_request_id()
        if error.private or self.request.started:
            what = "has broken off" if self.request.started else f"gets {error.status}"
            logger.warning("request %s %s: %s; %s", id.decode(), what, str(error), error.private)
        if not self.request.started:
            headers, body = self._encode(error, id)
            self._send(error.status, header_lines(headers), body)

    def _encode(self, error: GatewayError, id: bytes) -> tuple[Headers, bytes]:
        return error.as_problem(id)

    def _send(self, status: int, lines: bytes, body: bytes) -> None:
        shared, origin = self._shared, self.request.head.named.get(b"origin")
        if origin and (shared.keys.required or origin.decode("latin-1") in shared.rules.origins):
            lines += header_lines(readable_by(b"*"))
        self.status, self.sent_bytes = status, len(body)
        self.request.begin(status, lines, len(body))
        self.request.send(body, is_last=True)

    def _account(self, code: str | None) -> None:
        """Tell the access log and the trace. The query is left out, since it may hold a secret."""
        request, style = self.request, self._shared.settings.access_log
        seconds = request.connection.server.reactor.clock() - self._began_at
        status, facts = self.status or CALLER_LEFT, self._facts()
        facts = {"replica": self.replica, **facts, **({"error": code} if code else {})}
        if self._trace is not None:
            self._trace.end(self.status, facts)
        caller, method = request.connection.peer[0], request.head.method
        path = request.head.path.decode("ascii", "backslashreplace")
        if style == "json":
            time = datetime.now(UTC).isoformat(timespec="milliseconds")
            line = {"time": time, "caller": caller, "method": method, "path": path}
            line_end = {"status": status, "bytes": self.sent_bytes, "seconds": round(seconds, 4)}
            access_logger.info("%s", json.dumps(line | line_end | facts))
        elif style:
            start = caller, method, path.replace('"', "%22"), status, self.sent_bytes, seconds
            rest = " ".join(f"{name}={_as_word(value)}" for name, value in facts.items())
            access_logger.info('%s "%s %s" %d %d %.3fs %s', *start, rest)

    def _facts(self) -> dict[str, Any]:
        has_name = self._admitted is not None and self._shared.keys.are_several
        return {"tenant": self._admitted.name} if self._admitted and has_name else {}


def _as_word(value: object) -> str:
    """A name may have any character in it, and must not pass for another field or line."""
    text = repr("-" if value is None else str(value))
    return text if " " in text else text[1:-1]
