"""The gateway's own paths: health, readiness and metrics."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

from .._http.machines.server import Request
from .._routing.router import Router, door_of
from .errors import GatewayError
from .headers import APIKeys, HeaderRules
from .openai_api import JSON
from .paths import OWN_PREFIX

HEALTH_PATH = OWN_PREFIX + b"health"


class Monitoring:
    """Answers from the routers and the proxy's counts, without calling any replica."""

    def __init__(
        self,
        routers: Mapping[str, Router[Any, Any, Any]],
        keys: APIKeys,
        rules: HeaderRules,
        statuses: Mapping[int, int],
        errors: Mapping[str, int],
    ) -> None:
        self._routers = routers
        self._keys = keys
        self._rules = rules
        self._statuses = statuses
        self._errors = errors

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
        if name == b"ready":
            if request.connection.server.is_draining:
                raise GatewayError(503, "stopping", "the gateway is about to stop")
            self._check_ready(dict(parse_qsl(request.head.query.decode("latin-1"))).get("model"))
        request.answer(200, JSON, b'{"status":"ok"}\n')

    def _check_ready(self, model: str | None) -> None:
        """Every service must have a usable replica; for a model, some service must."""
        pools = {name: door_of(r).table.pool(model, None) for name, r in self._routers.items()}
        down = [name for name, pool in pools.items() if not pool.candidates]
        if down and (model is None or len(down) == len(pools)):
            what = "" if model is None else " for this model"
            raise GatewayError(503, "no_replica", f"{down[0]!r} has no usable replica{what}")

    def _answer_metrics(self, request: Request) -> None:
        self._rules.check_host(request.head.headers)
        if self._keys.required:
            self._keys.check(request.head.headers)
        try:
            from . import metrics
        except ModuleNotFoundError:
            detail = "metrics need prometheus-client: pip install 'trio-longpoll[prometheus]'"
            raise GatewayError(501, "no_metrics", detail) from None
        body = metrics.render(self._routers.values(), self._statuses, self._errors)
        request.answer(200, [(b"content-type", metrics.CONTENT_TYPE)], body)
