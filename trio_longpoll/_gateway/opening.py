"""The life of a gateway: its settings, its parts, and the order in which they close."""

import inspect
import os
import ssl
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from types import MappingProxyType
from typing import Any, Literal, final

import attrs
import trio

from .._core.arguments import check_count, check_seconds
from .._core.source import Source, check_source
from .._core.tasks.nursery import open_hidden_nursery
from .._http import server as http
from .._http.budget import BodyBudget
from .._http.messages.credentials import asks_for_certificates, refuse_plaintext
from .._http.messages.endpoint import Endpoint
from .._http.messages.hosts import is_loopback
from .._http.messages.origins import Origins
from .._routing.opening import open_router
from .._routing.policies.policy import Policy
from .._routing.replica import Replica
from .._routing.router import Router, door_of, wait_for_membership
from .._routing.statistics import RouterStatistics
from .._routing.transport import Transport
from .._server.access.tokens import SecretsFile
from ..transports.http._names import IDLE_SECONDS
from ..transports.http._transport import HTTPTransport
from .headers import HeaderRules
from .keys import Keys, read_keys
from .models.service import ModelService, policy_for_models
from .passage import Shared, logger
from .paths import Routes
from .proxy import Proxy
from .settings import GatewaySettings, header_name, with_safe_methods

#: How long opening waits for a source to list the replicas. It may be down, and come later.
OPENING_SECONDS = 1.0


@final
class Gateway:
    """A running gateway, made by :func:`open_gateway`."""

    def __init__(
        self, server: http.HTTPServer, routers: Mapping[str, Router[Any, Any, Any]]
    ) -> None:
        self._server = server
        self._routers = routers

    def __repr__(self) -> str:
        return f"<trio_longpoll.Gateway at {self.url}>"

    @property
    def url(self) -> str:
        """Where callers reach it. For a bind to all addresses, it is loopback's."""
        return self._server.url

    @property
    def port(self) -> int:
        """The port that it listens on."""
        return self._server.endpoint.port

    def drain(self) -> None:
        """Turn unready, and end each connection after its next response, but go on serving.

        Call it some seconds before leaving the block, for a load balancer to take notice.
        """
        self._server.is_draining = True

    def statistics(self) -> Mapping[str, RouterStatistics]:
        """Return the statistics of each service's router, by the service's name."""
        return MappingProxyType({name: each.statistics() for name, each in self._routers.items()})


def server_of(gateway: Gateway) -> http.HTTPServer:
    """The gateway's private face, for the command line."""
    return gateway._server  # noqa: SLF001


@asynccontextmanager
async def open_gateway(
    source: Source,
    routes: Mapping[str, str],
    *,
    bind: str = "127.0.0.1",
    port: int = 8000,
    api_keys: Iterable[str] = (),
    keys: str | os.PathLike[str] | None = None,
    allow_anonymous: bool = False,
    allow_origins: Iterable[str] = (),
    allow_plaintext: bool = False,
    ssl_context: ssl.SSLContext | None = None,
    openai: bool = False,
    store: Source | None = None,
    key_header: str | None = None,
    model_header: str | None = None,
    priority_header: str | None = None,
    tenant_header: str | None = None,
    idempotent_methods: Iterable[str] = (),
    trust_forwarded: bool = False,
    rewrite_host: bool = False,
    replica_api_key: str | None = None,
    replica_ssl_context: ssl.SSLContext | None = None,
    replica_connect_timeout: float = 5,
    replica_idle_timeout: float = IDLE_SECONDS,
    request_timeout: float = 30,
    reply_timeout: float = 600,
    stall_timeout: float = 300,
    drain_timeout: float = 30,
    max_connections: int = 10_000,
    max_request_bytes: int | None = None,
    max_buffered_bytes: int = 256 * 2**20,
    access_log: bool | Literal["json"] = False,
    policy: Policy | Mapping[str, Policy] | None = None,
    **router_options: Any,
) -> AsyncIterator[Gateway]:
    """Pass HTTP requests on to the replicas of services, for the length of an ``async with`` block.

    Leaving the block, by cancellation too, stops listening and waits for the requests under way.

    Args:
        routes: The service for each path prefix. The longest match wins, and the path is passed on
            whole.
        bind: The address to listen on. Any but loopback needs keys or ``allow_anonymous``.
        port: 0 picks a free one; see :attr:`Gateway.url`.
        api_keys: Callers must send one as ``Authorization: Bearer KEY``. Replicas do not see it.
        keys: A TOML file of named keys, with what each may do. It is read again when it changes.
        allow_anonymous: With no key, still listen on any address, answer to any name, and use
            ``replica_api_key`` on the callers' behalf.
        allow_origins: With no key, the web origins whose pages may call, or ``"*"`` for all.
        allow_plaintext: Let keys cross the network without TLS, from callers and to replicas.
        ssl_context: Serve HTTPS.
        openai: Know the APIs of model servers: route by model, conversation and stored thing, and
            count what is used.
        store: Where ``openai`` notes which tenant has stored what. By default, in ``source``.
        key_header: The header whose value is a call's ``key``.
        model_header: The header whose value is its ``model``.
        priority_header: The header whose value is its ``priority``.
        tenant_header: The header whose value is its ``tenant``. By default, that is its API key.
        idempotent_methods: Methods that may run twice, beside GET, HEAD, OPTIONS and TRACE.
        trust_forwarded: Keep the ``X-Forwarded-*`` of a proxy in front, rather than replace them.
        rewrite_host: Send a replica its own name as ``Host``, rather than the caller's.
        replica_api_key: Send it to replicas as ``Authorization: Bearer KEY``.
        replica_ssl_context: For ``https://`` replicas.
        replica_connect_timeout: Seconds for a replica to take a connection.
        replica_idle_timeout: Seconds after which an idle connection to a replica is closed.
        request_timeout: Seconds for a caller to send a head, and again a body that is read whole.
        reply_timeout: Seconds from a whole request to the head of its response, queueing included.
        stall_timeout: Seconds for which a streamed body may stand still, in either direction.
        drain_timeout: Seconds that requests under way get to finish once the block is left.
        max_connections: How many callers' connections may be open.
        max_request_bytes: The longest body of a request. By default there is no limit.
        max_buffered_bytes: The memory for all the large bodies that ``openai`` has to read whole.
        access_log: Log each request to ``trio_longpoll.gateway.access``, at the level INFO. With
            ``"json"``, each message is a JSON object.
        policy: Chooses replicas. For several services, give a mapping with one for each.
        router_options: For :func:`open_router`. Here ``fail_fast`` and ``report`` default to true.

    Raises:
        OSError: The address cannot be listened on.
        TypeError, ValueError: An argument is wrong.
    """
    paths, callers = Routes(routes), Keys(api_keys, has_file=keys is not None)
    if callers.required and isinstance(bind, str):
        tls = ssl_context is not None
        refuse_plaintext("callers' API keys", bind, tls=tls, allow_plaintext=allow_plaintext)
    elif not allow_anonymous and isinstance(bind, str) and not is_loopback(bind):
        raise open_to_anyone(f"binding {bind!r}", "on the network call the replicas")
    elif (
        not allow_anonymous
        and replica_api_key is not None
        and not asks_for_certificates(ssl_context)
    ):
        raise open_to_anyone("a key for the replicas", "on this machine use that key")
    settings = GatewaySettings(
        key_header=header_name(key_header, "key_header"),
        model_header=header_name(model_header, "model_header"),
        priority_header=header_name(priority_header, "priority_header"),
        tenant_header=header_name(tenant_header, "tenant_header"),
        idempotent_methods=with_safe_methods(idempotent_methods),
        reply_timeout=reply_timeout,
        stall_timeout=stall_timeout,
        request_timeout=request_timeout,
        max_request_bytes=max_request_bytes,
        max_buffered_bytes=max_buffered_bytes,
        access_log=access_log,
    )
    rules = HeaderRules(
        tls=ssl_context is not None,
        # A page under a rebound name would not accept the gateway's certificate.
        local_names_only=not (
            callers.required or allow_anonymous or trust_forwarded or ssl_context
        ),
        origins=Origins(allow_origins),
        trust_forwarded=trust_forwarded,
        rewrite_host=rewrite_host,
        has_keys=callers.required,
        replica_api_key=replica_api_key,
    )
    if not isinstance(replica_ssl_context, ssl.SSLContext | None):
        raise TypeError(
            f"replica_ssl_context must be an ssl.SSLContext, not {replica_ssl_context!r}"
        )
    transport: Transport[Any, Any] = HTTPTransport(
        ssl_context=replica_ssl_context,
        allow_plaintext=True,  # The replicas' key is guarded below.
        connect_timeout=check_seconds(replica_connect_timeout, "replica_connect_timeout"),
        idle_timeout=check_seconds(replica_idle_timeout, "replica_idle_timeout"),
    )
    if replica_api_key is not None and not allow_plaintext:
        transport = _WithoutPlaintext(transport)
    listening = http.ServerSettings(
        ssl_context=ssl_context,
        max_connections=check_count(max_connections, "max_connections", 1),
        head_timeout=request_timeout,
        send_timeout=stall_timeout,
        grace=check_seconds(drain_timeout, "drain_timeout"),
    )
    options = {"fail_fast": True, "report": True, **_check_names(router_options)}
    policies = _check_policies(policy, paths.services)
    bases = _find_model_services(paths) if openai else {}
    policies = {name: policy_for_models() for name in bases} | dict(policies)
    has_tenants = callers.are_several or tenant_header is not None
    store = (source if store is None else check_source(store)) if has_tenants else None
    authorization = None if replica_api_key is None else f"Bearer {replica_api_key}".encode()
    shared = Shared(settings, callers, rules, BodyBudget(settings.max_buffered_bytes))
    left = trio.Event()

    async def serve(task_status: trio.TaskStatus[Gateway]) -> None:
        # Requests under way need their routers even if the block is cancelled. So the routers live
        # on this task, which is shielded once it has started, and ends when the block is left.
        with trio.CancelScope() as scope:
            async with AsyncExitStack() as stack:
                if keys is not None:
                    file = SecretsFile(keys, "keys file", "keys", read_keys)
                    callers.replace(await file.start())
                routers = {
                    name: await stack.enter_async_context(
                        open_router(source, name, transport, policy=policies.get(name), **options)
                    )
                    for name in paths.services
                }
                tasks = await stack.enter_async_context(open_hidden_nursery())
                if keys is not None:
                    tasks.start_soon(file.follow, callers, logger)
                models = {
                    name: ModelService(door_of(routers[name]).table, base, authorization, store)
                    for name, base in bases.items()
                }
                for each in models.values():
                    await tasks.start(each.catalog.run)
                    tasks.start_soon(each.owners.run)
                # A token that may not read what a router needs ends the gateway before it listens.
                with trio.move_on_after(OPENING_SECONDS):
                    for router in routers.values():
                        await wait_for_membership(router)
                    for each in models.values():
                        await each.catalog.wait_asked()
                proxy = Proxy(paths, routers, models, shared)
                async with http.open_listener(proxy.handle, bind, port, listening) as server:
                    await trio.lowlevel.checkpoint_if_cancelled()
                    scope.shield = True
                    callers.on_change = server.forget_heads  # They were judged by the old keys.
                    task_status.started(Gateway(server, routers))
                    await left.wait()

    async with open_hidden_nursery() as nursery:
        try:
            yield await nursery.start(serve)
        finally:
            left.set()


@attrs.frozen
class _WithoutPlaintext:
    """A transport that takes a replica to be unavailable if its key would travel in clear."""

    inner: Transport[Any, Any]

    def connect(self, replica: Replica, /) -> Any:
        to = Endpoint.parse(replica.address)
        refuse_plaintext("the replicas' key", to.host, tls=to.tls, allow_plaintext=False)
        return self.inner.connect(replica)


def open_to_anyone(doing: str, what: str) -> ValueError:
    return ValueError(
        f"{doing} with no API key would let anyone {what}; pass api_keys (set "
        "TRIO_LONGPOLL_API_KEY), or allow_anonymous=True (--allow-anonymous)"
    )


def _find_model_services(paths: Routes) -> dict[str, bytes]:
    """The services of model servers, and what comes before ``/v1/`` in each one's paths.

    If a route has all of ``/v1``, those with none of it are for something else, such as a site.
    """
    routes = paths.longest_first
    if any(prefix == b"/v1/" for prefix, _ in routes):
        routes = [each for each in routes if b"/v1/" in each[0]]
    return {service: prefix.partition(b"/v1/")[0].rstrip(b"/") for prefix, service in routes}


def _check_names(router_options: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(router_options.keys() - inspect.signature(open_router).parameters.keys()):
        raise TypeError(f"neither open_gateway nor open_router has an argument {unknown[0]!r}")
    return router_options


def _check_policies(
    policy: Policy | Mapping[str, Policy] | None, services: list[str]
) -> Mapping[str, Policy]:
    if policy is None:
        return {}
    if not isinstance(policy, Mapping):
        if len(services) > 1:
            # A policy has a memory, such as whose turn it is, that another service would disturb.
            raise TypeError("with several services, policy must be a mapping: {service: policy}")
        return {services[0]: policy}
    if unknown := sorted(policy.keys() - services):
        raise ValueError(f"policy names {unknown[0]!r}, which is no route's service")
    return policy
