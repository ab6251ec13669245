"""What becomes of each request: the checks of its head, its route, and the gateway's answers."""

import re
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from .._http.machines.server import Head, Request
from .._http.messages.origins import permission, preflight_method
from .._routing.calls.call import CallSpec
from .._routing.router import Router, door_of
from .errors import GatewayError, as_gateway_error, new_request_id
from .headers import count_down_max_forwards, offers_websocket, stated_patience
from .models.passage import ModelPassage, plan_for_models
from .models.service import ModelService
from .monitoring import HEALTH_PATH, Monitoring
from .passage import Passage, Shared
from .paths import OWN_PREFIX, Routes
from .settings import GatewaySettings, Plan

_is_priority = re.compile(rb"[+-]?\d{1,9}").fullmatch


class Proxy:
    """Takes each request from the server, and starts its passage."""

    def __init__(
        self,
        routes: Routes,
        routers: Mapping[str, Router[Any, Any, Any]],
        models: Mapping[str, ModelService],
        shared: Shared,
    ) -> None:
        self._routes, self._models, self._shared = routes, models, shared
        self._doors = {service: door_of(each) for service, each in routers.items()}
        self._monitoring = Monitoring(routers, models, shared)

    def handle(self, request: Request) -> None:
        head, no_room = request.head, request.connection.no_room
        if (plan := head.notes) is not None:
            is_for_models = plan.of_models is not None
        # A liveness check must not restart the busiest gateway.
        elif head.path.startswith(OWN_PREFIX) and (not no_room or head.path == HEALTH_PATH):
            try:
                self._monitoring.answer(request)
            except GatewayError as error:
                request.answer(error.status, *error.as_problem(new_request_id()))
            return
        else:
            is_for_models = bool(self._models) and self._is_for_models(head.path)
        passage = (ModelPassage if is_for_models else Passage)(self._shared, request)
        try:
            if no_room:
                raise GatewayError(503, "overloaded", str(no_room))
            if plan is None:
                plan = head.notes = self._plan(head, passage)
            if plan is not None:
                passage.begin(plan)
        except Exception as error:
            passage.end(as_gateway_error(error))

    def _is_for_models(self, path: bytes) -> bool:
        try:
            return self._routes.find(path) in self._models
        except GatewayError:
            return True  # Its error is then in the form that a model's client reads.

    def _plan(self, head: Head, passage: Passage) -> Plan | None:
        """Check a head, and work out what to do with it. None if it has been answered here."""
        settings, keys, rules = self._shared.settings, self._shared.keys, self._shared.rules
        named, headers, tenant = head.named, head.headers, None
        if not keys.required:
            if b"origin" in named:
                rules.check_origin(headers)
        elif method := preflight_method(head.method, headers):
            # It has no key, so it must not reach a replica. The request that follows needs one.
            passage.answer(204, permission(headers, method))
            return None
        else:
            tenant = keys.find(named)
        if head.method in ("OPTIONS", "TRACE"):
            if (onward := count_down_max_forwards(headers)) is None or head.path == b"*":
                _answer_as_last_hop(head, passage)
                return None
            headers = onward
        service = self._routes.find(head.path)
        key, model, stated, priority = _read_preferences(named, settings)
        whose = stated or (tenant.name if tenant else _name_of_unchecked_key(named))
        is_idempotent = head.method in settings.idempotent_methods
        spec = CallSpec(None, key, model, None, is_idempotent, priority, None, whose)
        of_models, reads_body = None, 0
        if (models := self._models.get(service)) is not None:
            of_models = plan_for_models(models, head, tenant, stated)
            headers, reads_body = of_models.headers_for_replica(headers), of_models.reads_body
        patience = stated_patience(named, settings.reply_timeout)
        is_websocket = head.upgrade is not None and offers_websocket(head)
        lines, has_host = rules.encode(head, headers)
        return Plan(
            *(self._doors[service], spec, tenant, patience, headers, lines, has_host),
            *(is_websocket, reads_body, of_models),
        )


def _read_preferences(
    named: Mapping[bytes, bytes], settings: GatewaySettings
) -> tuple[str | None, str | None, str | None, int]:
    """A request's key, model, tenant and priority, from the headers that the operator has named."""
    if not settings.reads_headers:
        return None, None, None, 0
    key, model, tenant = (
        named.get(name or b"", b"").decode(errors="replace") or None
        for name in (settings.key_header, settings.model_header, settings.tenant_header)
    )
    name = settings.priority_header or b""
    if not _is_priority(priority := named.get(name, b"0")):
        detail = f"the header {name.decode()} must be a whole number, such as 1 or -1"
        raise GatewayError(400, "bad_request", detail)
    return key, model, tenant, int(priority)


def _name_of_unchecked_key(named: Mapping[bytes, bytes]) -> str | None:
    """The replicas may check keys themselves. Each is then a tenant all the same."""
    key = named.get(b"authorization") or named.get(b"x-api-key")
    return sha256(key.rpartition(b" ")[2]).hexdigest()[:16] if key else None


def _answer_as_last_hop(head: Head, passage: Passage) -> None:
    """Answer an OPTIONS or a TRACE that is meant for the gateway itself (RFC 9110 §7.6.2)."""
    if head.method == "TRACE":
        allow = [(b"allow", b"OPTIONS")]
        raise GatewayError(405, "bad_request", "the gateway does not echo requests", allow)
    passage.answer(200, ())
