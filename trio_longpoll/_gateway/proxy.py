"""What becomes of each request: the checks, the route, and the gateway's own answers."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from .._http.budget import BodyBudget
from .._http.machines.server import Head, Request
from .._http.messages.heads import Headers
from .._http.messages.origins import permission, preflight_method, readable_by
from .._routing.calls import tracing
from .._routing.calls.call import CallSpec
from .._routing.router import Router, door_of
from ..transports.http._messages import parsed_headers
from . import openai_api
from .bodies import SMALL_BYTES, Gathering, take_part, too_large
from .errors import GatewayError
from .headers import (
    APIKeys,
    HeaderRules,
    count_down_max_forwards,
    offers_websocket,
    stated_patience,
)
from .monitoring import HEALTH_PATH, Monitoring
from .paths import OWN_PREFIX, Routes
from .plan import Plan
from .relay import Relay
from .settings import GatewaySettings

logger = logging.getLogger("trio_longpoll.gateway")
access_logger = logging.getLogger("trio_longpoll.gateway.access")

#: The status that is counted and logged, as by nginx, when a caller leaves before its response.
CALLER_LEFT = 499

_is_priority = re.compile(rb"[+-]?\d{1,9}").fullmatch


class Proxy:
    """What all of a gateway's requests share."""

    def __init__(
        self,
        routes: Routes,
        routers: Mapping[str, Router[Any, Any, Any]],
        settings: GatewaySettings,
        keys: APIKeys,
        rules: HeaderRules,
    ) -> None:
        self.routes, self.settings, self.keys, self.rules = routes, settings, keys, rules
        self.doors = {service: door_of(each) for service, each in routers.items()}
        self.budget = BodyBudget(settings.max_buffered_bytes)
        self.statuses = defaultdict[int, int](int)
        self.errors = defaultdict[str, int](int)
        self._monitoring = Monitoring(routers, keys, rules, self.statuses, self.errors)

    def handle(self, request: Request) -> None:
        head, no_room = request.head, request.connection.no_room
        # A liveness check must not restart the busiest gateway.
        is_own = head.notes is None and head.path.startswith(OWN_PREFIX)
        if is_own and (not no_room or head.path == HEALTH_PATH):
            try:
                self._monitoring.answer(request)
            except GatewayError as error:
                request.answer(error.status, *error.as_problem())
            return
        passage = Passage(self, request)
        try:
            if no_room:
                raise GatewayError(503, "overloaded", str(no_room))
            if head.notes is None:
                head.notes = self._plan(head, passage)
            if head.notes is not None:
                passage.begin(head.notes)
        except GatewayError as error:
            passage.end(error)

    def _plan(self, head: Head, passage: "Passage") -> Plan | None:
        """Check a head, and work out what to do with it. None if it has been answered here."""
        settings, named, headers = self.settings, head.named, head.headers
        if not self.keys.required:
            if b"origin" in named:
                self.rules.check_origin(headers)
        elif method := preflight_method(head.method, headers):
            # It has no key, so it must not reach a replica. The request that follows needs one.
            passage.answer(204, permission(headers, method))
            return None
        else:
            self.keys.check(headers)
        if head.method in ("OPTIONS", "TRACE"):
            if (onward := count_down_max_forwards(headers)) is None or head.path == b"*":
                _answer_as_last_hop(head, passage)
                return None
            headers = onward
        door = self.doors[self.routes.find(head.path)]
        key = model = tenant = None
        priority = 0
        if settings.reads_headers:
            key, model, tenant, priority = _read_preferences(named, settings)
        if settings.tenant_header is None and (api_key := named.get(b"authorization")):
            tenant = sha256(api_key.split()[-1]).hexdigest()[:16]
        is_idempotent = head.method in settings.idempotent_methods
        is_api = settings.openai and openai_api.is_api_path(head.path)
        lines, has_host = self.rules.encode(head, headers)
        if is_api and head.method in ("GET", "HEAD"):
            table = door.table
            if models := openai_api.describe_models(head.path, table.models, table.service):
                passage.answer(200, openai_api.JSON, models)
                return None
        return Plan(
            door,
            CallSpec(None, key, model, None, is_idempotent, priority, None, tenant),
            stated_patience(named, settings.reply_timeout),
            headers,
            lines,
            has_host,
            head.upgrade is not None and offers_websocket(head),
            is_api and openai_api.may_name_a_model(head),
        )


class Passage:
    """One request's passage through the gateway, from its checks to its line in the log."""

    __slots__ = (
        *("_began_at", "_gathering", "_proxy", "body", "plan", "replica", "request"),
        *("sent_bytes", "status"),
    )

    plan: Plan

    def __init__(self, proxy: Proxy, request: Request) -> None:
        self._proxy, self.request = proxy, request
        self._began_at = request.connection.wire.reactor.now
        self._gathering: Gathering | None = None
        self.body: bytes | None = None
        #: For the log: the replica that was tried last, and what the caller has been sent.
        self.replica: str | None = None
        self.status = self.sent_bytes = 0

    def begin(self, plan: Plan) -> None:
        """Read as much of the body as routing the request needs."""
        self.plan, request = plan, self.request
        length, limit = request.body_length, self._proxy.settings.max_request_bytes
        if limit is not None and (length or 0) > limit:
            raise too_large(limit)
        is_small = length is not None and length <= SMALL_BYTES
        if is_small and request.body_received:
            self.body = request.take_body()
        elif is_small or plan.names_model:
            return self._start_gathering()  # The model may be the last thing in it.
        return self._route()

    def _start_gathering(self) -> None:
        request, settings = self.request, self._proxy.settings
        limit, name = openai_api.MAX_BODY_BYTES, "the most that is read for its model"
        if (given := settings.max_request_bytes) is not None and given < limit:
            limit, name = given, "max_request_bytes"
        if (request.body_length or 0) > limit:
            raise too_large(limit, name)
        self._gathering = Gathering(self._proxy.budget, limit, name)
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
            if self.request.body_received:
                self.body = bytes(self._gathering.data)
                self._gathering.data.clear()
                self._route()
        except GatewayError as error:
            self.end(error)

    def _time_out(self) -> None:
        seconds = self._proxy.settings.request_timeout
        detail = f"the request's body took longer than {seconds:g} s (request_timeout)"
        self.end(GatewayError(408, "request_timeout", detail))

    def _route(self) -> None:
        plan = self.plan
        spec = plan.spec if self.body is not None else replace(plan.spec, is_upload=True)
        if plan.names_model:
            model, prefix = openai_api.read_body(self.body or b"")
            spec = replace(spec, prefix=prefix)
            if model is not None:
                openai_api.check_model(model, plan.door.table.models)
                spec = replace(spec, model=model, needs_model=True)
            if self._gathering is not None:
                self._gathering.assign_to((plan.door, spec.model, spec.tenant))
        if tracing.begin is not None:  # A trace reads the headers, and rewrites them.
            spec = replace(spec, request=parsed_headers(plan.headers))
        Relay(self, spec, self._proxy.settings, self._proxy.rules)

    def drop_body(self) -> None:
        if self._gathering is not None:
            self._gathering.drop()
        self.body = self._gathering = None

    def end(self, error: GatewayError | None = None) -> None:
        """Answer with an error, if there is one and it is not too late. Then count and log."""
        request, proxy = self.request, self._proxy
        if self._gathering is not None:
            self.drop_body()
        code = None if request.finished or not request.started else "caller_left"
        if error is not None:
            code = error.code
            proxy.errors[code] += 1
            if error.private or request.started:
                what = "has broken off" if request.started else f"gets {error.status}"
                logger.warning(
                    "request %s %s: %s; %s", error.request_id, what, str(error), error.private
                )
            if not request.started:
                is_api = proxy.settings.openai and openai_api.is_api_path(request.head.path)
                encoded = openai_api.encode_error(error) if is_api else error.as_problem()
                self._send(error.status, *encoded)
        if not request.finished:
            request.break_off()  # That is how the caller learns that its response is not whole.
        proxy.statuses[self.status or CALLER_LEFT] += 1
        if proxy.settings.access_log:
            self._log(code)

    def answer(self, status: int, headers: Headers, body: bytes = b"") -> None:
        self._send(status, headers, body)
        self.end()

    def _send(self, status: int, headers: Headers, body: bytes) -> None:
        """Send a response of the gateway's own."""
        proxy, origin = self._proxy, self.request.head.named.get(b"origin")
        if origin and (proxy.keys.required or origin.decode("latin-1") in proxy.rules.origins):
            headers = [*headers, *readable_by(b"*")]
        self.status, self.sent_bytes = status, len(body)
        self.request.answer(status, headers, body)

    def _log(self, code: str | None) -> None:
        """The query is left out, since it may hold a secret."""
        request = self.request
        access_logger.info(
            '%s "%s %s" %d %d %.3fs replica=%s%s',
            request.connection.peer[0],
            request.head.method,
            request.head.path.decode("ascii", "backslashreplace").replace('"', "%22"),
            self.status or CALLER_LEFT,
            self.sent_bytes,
            request.connection.wire.reactor.clock() - self._began_at,
            repr(self.replica or "-")[1:-1],  # A record's id may have any character in it.
            "" if code is None else f" error={code}",
        )


def _read_preferences(
    named: Mapping[bytes, bytes], settings: GatewaySettings
) -> tuple[str | None, str | None, str | None, int]:
    """A request's key, model, tenant and priority, from the headers that the operator has named."""
    key, model, tenant = (
        named.get(name or b"", b"").decode(errors="replace") or None
        for name in (settings.key_header, settings.model_header, settings.tenant_header)
    )
    name = settings.priority_header or b""
    if not _is_priority(priority := named.get(name, b"0")):
        detail = f"the header {name.decode()} must be a whole number, such as 1 or -1"
        raise GatewayError(400, "bad_request", detail)
    return key, model, tenant, int(priority)


def _answer_as_last_hop(head: Head, passage: Passage) -> None:
    """Answer an OPTIONS or a TRACE that is meant for the gateway itself (RFC 9110 §7.6.2)."""
    if head.method == "TRACE":
        allow = [(b"allow", b"OPTIONS")]
        raise GatewayError(405, "bad_request", "the gateway does not echo requests", allow)
    passage.answer(200, ())
