"""What becomes of each request: the checks, the route, and the gateway's own answers."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

import trio

from .._http.exchange import Exchange
from .._http.heads import Headers, find_header
from .._http.refusal import Refusal
from .._routing.replica import Replica
from .._routing.router import Router, driver_of
from .._routing.tasks.driver import Driver
from . import cors, openai_api
from .bodies import SMALL_BYTES, BufferBudget, too_large
from .errors import GatewayError
from .headers import APIKeys, HeaderRules, count_down_max_forwards
from .monitoring import HEALTH_PATH, Monitoring
from .paths import OWN_PREFIX, Routes
from .proxied import ProxiedRequest
from .settings import GatewaySettings

logger = logging.getLogger("trio_longpoll.gateway")
access_logger = logging.getLogger("trio_longpoll.gateway.access")

#: The status that is counted and logged, as by nginx, when a caller leaves before its response.
CALLER_LEFT = 499

_is_priority = re.compile(rb"[+-]?\d{1,9}").fullmatch


class Proxy:
    """Handles every request. It owns the counts of statuses and errors, and the bodies' budget."""

    def __init__(
        self,
        routes: Routes,
        routers: Mapping[str, Router[Any, Any, Any]],
        settings: GatewaySettings,
        keys: APIKeys,
        rules: HeaderRules,
    ) -> None:
        self._routes = routes
        self._drivers = {service: driver_of(each) for service, each in routers.items()}
        self._settings = settings
        self._keys = keys
        self._rules = rules
        self._budget = BufferBudget(settings.max_buffered_bytes)
        self._statuses = defaultdict[int, int](int)
        self._errors = defaultdict[str, int](int)
        self._monitoring = Monitoring(routers, keys, rules, self._statuses, self._errors)
        self._reads_headers = any(
            [
                settings.key_header,
                settings.model_header,
                settings.priority_header,
                settings.tenant_header,
            ]
        )

    async def handle(self, exchange: Exchange) -> None:
        if exchange.path.startswith(OWN_PREFIX):
            try:
                await self._monitoring.answer(exchange)
            except GatewayError as error:
                await exchange.respond(error.status, *error.as_problem())
            return
        request = ProxiedRequest(exchange, self._settings, self._rules, self._budget)
        began = trio.current_time() if self._settings.access_log else 0.0
        code = None
        try:
            await self._forward(exchange, request)
        except GatewayError as error:
            code = error.code
            request.body.drop()
            await self._refuse(exchange, request, error)
        finally:
            if not exchange.finished:
                exchange.break_off()
            request.body.drop()
            self._statuses[request.status or CALLER_LEFT] += 1
            if self._settings.access_log:
                _log(exchange, request, code, trio.current_time() - began)

    async def turn_away(self, exchange: Exchange, refusal: Refusal) -> None:
        """Answer a connection that is past ``max_connections``."""
        if exchange.path == HEALTH_PATH:  # A liveness check must not restart the busiest gateway.
            await self.handle(exchange)
            return
        self._statuses[503] += 1
        error = GatewayError(503, "overloaded", str(refusal))
        await self._refuse(
            exchange, ProxiedRequest(exchange, self._settings, self._rules, self._budget), error
        )

    async def _forward(self, exchange: Exchange, request: ProxiedRequest) -> None:
        settings = self._settings
        if self._keys.required:
            if (permission := cors.answer_to_preflight(exchange)) is not None:
                request.status = 204
                await exchange.respond(204, permission)
                return
            self._keys.check(exchange.headers)
        else:
            self._rules.check_origin(exchange.headers)
        if exchange.method in ("OPTIONS", "TRACE") and await _answer_last_hop(exchange, request):
            return
        driver = self._drivers[self._routes.find(exchange.path)]
        if self._reads_headers:
            self._take_preferences(exchange, request.routing)
        if settings.tenant_header is None and (
            key := find_header(exchange.headers, b"authorization")
        ):
            request.routing["tenant"] = sha256(key.split()[-1]).hexdigest()[:16]
        length, limit = exchange.body_length, settings.max_request_bytes
        if limit is not None and (length or 0) > limit:
            raise too_large(limit)

        is_api = settings.openai and openai_api.is_api_path(exchange.path)
        if is_api and openai_api.may_name_a_model(exchange):
            await self._read_prompt(exchange, request, driver)
        elif is_api and await self._answer_models(exchange, request, driver):
            return
        elif length is not None and length <= SMALL_BYTES:
            await request.body.read(exchange, settings.request_timeout)
        await request.run(driver)

    async def _read_prompt(
        self, exchange: Exchange, request: ProxiedRequest, driver: Driver
    ) -> None:
        """Read the whole body, since its model may be the last thing in it."""
        limit, limit_name = openai_api.MAX_BODY_BYTES, "the most that is read for its model"
        if (given := self._settings.max_request_bytes) is not None and given < limit:
            limit, limit_name = given, "max_request_bytes"
        await request.body.read(exchange, self._settings.request_timeout, limit, limit_name)
        model, request.routing["prefix"] = openai_api.read_body(request.body.data or b"")
        if model is not None:
            openai_api.check_model(model, driver.door.table.models)
            request.routing |= {"model": model, "needs_model": True}
        request.body.assign_to((driver, model, request.routing.get("tenant")))

    async def _answer_models(
        self, exchange: Exchange, request: ProxiedRequest, driver: Driver
    ) -> bool:
        if exchange.method not in ("GET", "HEAD"):
            return False
        self._rules.check_host(exchange.headers)
        service = driver.door.table.service
        body = openai_api.describe_models(exchange.path, _replicas_of(driver), service)
        if body is not None:
            await self._answer(exchange, request, 200, openai_api.JSON, body)
        return body is not None

    def _take_preferences(self, exchange: Exchange, routing: dict[str, Any]) -> None:
        settings = self._settings
        fields = {
            settings.key_header: "key",
            settings.model_header: "model",
            settings.tenant_header: "tenant",
        }
        for name, value in exchange.headers:
            if name in fields and value:
                routing[fields[name]] = value.decode(errors="replace")
            if name == settings.priority_header:
                if not _is_priority(value):
                    detail = f"the header {name.decode()} must be a whole number, such as 1 or -1"
                    raise GatewayError(400, "bad_request", detail)
                routing["priority"] = int(value)

    async def _refuse(
        self, exchange: Exchange, request: ProxiedRequest, error: GatewayError
    ) -> None:
        self._errors[error.code] += 1
        if error.private or exchange.started:
            what = "has broken off" if exchange.started else f"gets {error.status}"
            logger.warning(
                "request %s %s: %s; %s", error.request_id, what, str(error), error.private
            )
        if exchange.started:
            return  # With the response unfinished, this cuts the connection, and the caller knows.
        if self._settings.openai and openai_api.is_api_path(exchange.path):
            headers, body = openai_api.encode_error(error)
        else:
            headers, body = error.as_problem()
        await self._answer(exchange, request, error.status, headers, body)

    async def _answer(
        self,
        exchange: Exchange,
        request: ProxiedRequest,
        status: int,
        headers: Headers,
        body: bytes,
    ) -> None:
        """Send a response of the gateway's own."""
        origin = find_header(exchange.headers, b"origin")
        if origin and (self._keys.required or origin.decode("latin-1") in self._rules.origins):
            headers = [*headers, *cors.READABLE]
        request.status, request.sent_bytes = status, len(body)
        await exchange.respond(status, headers, body)


def _replicas_of(driver: Driver) -> Iterator[Replica]:
    return (member.replica for member in driver.door.table.members.values())


async def _answer_last_hop(exchange: Exchange, request: ProxiedRequest) -> bool:
    """Answer an OPTIONS or a TRACE that is meant for the gateway itself (RFC 9110 §7.6.2)."""
    if count_down_max_forwards(exchange) and exchange.path != b"*":
        return False
    if exchange.method == "TRACE":
        allow = [(b"allow", b"OPTIONS")]
        raise GatewayError(405, "bad_request", "the gateway does not echo requests", allow)
    request.status = 200
    await exchange.respond(200, ())
    return True


def _log(exchange: Exchange, request: ProxiedRequest, code: str | None, seconds: float) -> None:
    """The query is left out, since it may hold a secret."""
    access_logger.info(
        '%s "%s %s" %d %d %.3fs replica=%s%s',
        (exchange.peer or "-")[0],
        exchange.method,
        exchange.path.decode("ascii", "backslashreplace").replace('"', "%22"),
        request.status or CALLER_LEFT,
        request.sent_bytes,
        seconds,
        repr(request.replica or "-")[1:-1],  # A record's id may have any character in it.
        "" if code is None else f" error={code}",
    )
