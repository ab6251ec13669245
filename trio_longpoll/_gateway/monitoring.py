"""The gateway's own paths: health, readiness and metrics."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.json import encode

from .._http.machines.server import Request
from .._routing.router import Router, door_of
from .errors import GatewayError
from .models.apis import JSON
from .models.reading import model_in_query
from .models.service import ModelService
from .passage import Shared
from .paths import OWN_PREFIX

HEALTH_PATH = OWN_PREFIX + b"health"


class Monitoring:
    """Answers from the routers and the proxy's counts, without calling any replica."""

    def __init__(
        self,
        routers: Mapping[str, Router[Any, Any, Any]],
        models: Mapping[str, ModelService],
        shared: Shared,
    ) -> None:
        self._routers, self._models, self._shared = routers, models, shared

    def answer(self, request: Request) -> None:
        name = request.head.path.removeprefix(OWN_PREFIX)
        if name not in (b"health", b"ready", b"metrics"):
            detail = "the gateway's own paths are /_gateway/health, /ready and /metrics"
            raise GatewayError(404, "no_route", detail)
        if request.head.method not in ("GET", "HEAD"):
            raise GatewayError(405, "bad_request", "use GET", [(b"allow", b"GET, HEAD")])
        if name == b"metrics":
            self._answer_metrics(request)
            return
        body: dict[str, object] = {"status": "ok"}
        if name == b"ready":
            if request.connection.server.is_draining:
                raise GatewayError(503, "stopping", "the gateway is about to stop")
            self._check_ready(model_in_query(request.head.query))
            if catalogs := [each.catalog for each in self._models.values()]:
                with suppress(GatewayError):
                    self._check_may_see_all(request)
                    body["models"] = {m: self._has(m) for each in catalogs for m in each.names()}
        request.answer(200, JSON, encode(body) + b"\n")

    def _check_ready(self, model: str | None) -> None:
        """Every service must have a usable replica; for a model, some service must."""
        if model is not None and not self._has(model):
            raise GatewayError(503, "no_replica", "there is no usable replica for this model")
        for name, router in self._routers.items() if model is None else ():
            if not door_of(router).table.everyone.candidates:
                raise GatewayError(503, "no_replica", f"{name!r} has no usable replica")

    def _has(self, model: str) -> bool:
        tables = [door_of(router).table for router in self._routers.values()]
        return any(
            table.pool(each, None).candidates
            for table in tables
            for each in table.aliases.get(model, [model])
        )

    def _check_may_see_all(self, request: Request) -> None:
        """A tenant is not to learn who else there is, or which models it may not use."""
        head, keys = request.head, self._shared.keys
        self._shared.rules.check_host(head.headers)
        if keys.required and not (head.path + b"/").startswith(keys.find(head.named).rights.paths):
            detail = 'this key may not read this; an operator can add "/_gateway" to its `paths`'
            raise GatewayError(403, "forbidden_path", detail)

    def _answer_metrics(self, request: Request) -> None:
        self._check_may_see_all(request)
        try:
            from . import metrics
        except ModuleNotFoundError:
            detail = "metrics need prometheus-client: pip install 'trio-longpoll[prometheus]'"
            raise GatewayError(501, "no_metrics", detail) from None
        usage = {service: each.usage for service, each in self._models.items()}
        body = metrics.render(self._routers.values(), self._shared, usage)
        request.answer(200, [(b"content-type", metrics.CONTENT_TYPE)], body)
