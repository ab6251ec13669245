"""The ``gateway`` command: its flags, and how signals stop it."""

import gc
import logging
import signal
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

import trio

from .._core.arguments import check_number
from .._core.source import Source
from .._core.tasks.nursery import open_hidden_nursery
from .._gateway.models.service import policy_for_models
from .._gateway.opening import open_gateway, open_to_anyone, server_of
from .._http.messages.credentials import refuse_plaintext
from .._routing.discovery.discovering import discover
from .._routing.discovery.targets import Target
from .._routing.opening import open_router
from .._routing.policies.affinity import ConsistentHash, ModelAffinity
from .._routing.policies.balancing import PeakEWMA, RandomChoice, RoundRobin
from .._routing.policies.policy import Policy
from .._routing.policies.prefix import PrefixAffinity
from .._routing.settings import Ejection, Hedge, RetryBudget
from .._stores.memory import open_host
from .command import COUNT, SECONDS, SHARED, Exit, add_list, add_listening, add_numbers, flag
from .connecting import DEFAULT_URL, client_context, connect, server_context, variable
from .daemon import catch_reloads, raise_open_file_limit
from .discovering import TARGET, add_target_flags, given
from .output import json_line, show
from .serving import open_own_state

logger = logging.getLogger("trio_longpoll.cli")

#: The service's name, in logs and metrics, where ``--replica`` comes with none.
DEFAULT_SERVICE = "default"

POLICIES: dict[str, Callable[[], Policy] | None] = {
    "two-choices": None,
    "peak-ewma": PeakEWMA,
    "round-robin": RoundRobin,
    "random": RandomChoice,
}

#: Numbers that go to ``open_gateway`` under their own names, and by way of it to ``open_router``.
LIMITS = {
    "request_timeout": "for a caller to send a head, and again a body that is read whole",
    "reply_timeout": "from a whole request to the head of its response, queueing included",
    "stall_timeout": "for which a streamed body may stand still",
    "drain_timeout": "for requests under way to finish when it stops",
    "replica_connect_timeout": "for a replica to take a connection",
    "replica_idle_timeout": "for which an idle connection to a replica is kept",
    "max_connections": "callers' connections",
    "max_request_bytes": "the length of a request's body",
    "max_buffered_bytes": "all the large bodies that --openai holds at once",
}
ROUTING = {
    "max_queued_requests": "requests that may wait for a slot",
    "no_replica_timeout": "for which a request waits while no replica is usable",
    "attempt_timeout": "for one replica to begin its response",
    "probe_timeout": "for a replica to answer a probe",
    "reset_grace": "for which a replica is kept that the state has lost",
    "slow_start": "over which a new replica's share rises",
}
PASSED_ON = (
    *("bind", "port", "allow_anonymous", "allow_plaintext", "openai", "keys", "fail_fast"),
    *("trust_forwarded", "rewrite_host", *LIMITS, *ROUTING),
    *("key_header", "model_header", "priority_header", "tenant_header"),
)


async def gateway(options: Namespace) -> int:
    routes = _read_routes(options)
    arguments = _read_arguments(options, routes)
    raise_open_file_limit()
    _set_up_access_log(arguments["access_log"])
    delay = check_number(options.drain_delay, "--drain-delay", 0)
    code = Exit.OK

    async def wait_for_ctrl_c() -> None:
        """A second SIGTERM is ignored: a supervisor may signal both a process and its group."""
        while await anext(signals) != signal.SIGINT:
            pass

    async def cut_at_ctrl_c(cut: Callable[[], None]) -> None:
        nonlocal code
        await wait_for_ctrl_c()
        logger.warning("cutting the requests under way")
        code = Exit.INTERRUPTED
        cut()

    # The first signal cancels nothing, so that requests under way still hear of new replicas.
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with catch_reloads(), open_hidden_nursery() as nursery, AsyncExitStack() as stack:
            source = await _open_source(stack, options, routes)
            store = await _open_store(stack, options, arguments["api_keys"])
            opening = open_gateway(source, routes, store=store, **arguments)
            running = await stack.enter_async_context(opening)
            # Requests make almost no cyclic garbage, and every collection delays all the tokens.
            gc.freeze()
            gc.set_threshold(20_000)
            logger.info("routing %s", ", ".join(f"{p} to {s!r}" for p, s in routes.items()))
            await show([json_line({"url": running.url}) if options.json else running.url])
            if await anext(signals) == signal.SIGTERM:
                running.drain()
                logger.info("unready, and serving for %g s more (--drain-delay)", delay)
                with trio.move_on_after(delay):
                    await wait_for_ctrl_c()
            logger.info("finishing the requests under way; Ctrl-C cuts them")
            nursery.start_soon(cut_at_ctrl_c, server_of(running).cut_connections)
    logger.info("stopped")
    return code


def _set_up_access_log(style: object) -> None:
    log = logging.getLogger("trio_longpoll.gateway.access")
    if style:
        log.setLevel(logging.INFO)
    if style == "json":  # Nothing may come before the object on its line.
        log.addHandler(logging.StreamHandler())
        log.propagate = False


async def _open_store(stack: AsyncExitStack, options: Namespace, keys: list[str]) -> Source | None:
    """With no state server, the gateway itself must keep which tenant has stored what."""
    has_tenants = options.keys or options.tenant_header or len(keys) > 1
    if options.replica and options.openai and has_tenants:
        store, where = await open_own_state(stack, options, "gateway-", history=False)
        logger.info("noting who stores what in %s", where)
        return store
    if options.data or options.memory:
        raise ValueError("--data and --memory are for --openai with --replica and several tenants")
    return None


def _read_routes(options: Namespace) -> dict[str, str]:
    routes = {} if options.service is None else {"/": options.service}
    for route in options.route:
        prefix, _, service = route.rpartition("=")
        if not prefix or not service:
            raise ValueError(f"--route takes PREFIX=SERVICE, such as /v1=llm, not {route!r}")
        if prefix in routes:
            raise ValueError(f"the route {prefix!r} is given twice")
        routes[prefix] = service
    if not routes and not options.replica:
        raise ValueError("name a service, or pass --route or --replica (see gateway --help)")
    return routes or {"/": DEFAULT_SERVICE}


def _read_arguments(options: Namespace, routes: dict[str, str]) -> dict[str, Any]:
    # An empty key is passed on, to be refused: an unset shell variable must not open the gateway.
    keys = options.api_key or ([] if (text := variable("API_KEY")) is None else text.split(","))
    is_guarded = keys or options.keys or options.tls_client_ca
    if options.replica_tls_cert and not (is_guarded or options.allow_anonymous):
        raise open_to_anyone("--replica-tls-cert", "on this machine use that certificate")
    replica_api_key = options.replica_api_key or variable("REPLICA_API_KEY") or None
    for target in map(Target.parse, options.replica):
        if target.is_grpc:
            raise ValueError(f"the gateway speaks HTTP/1.1, so it cannot use {target.text}")
        if replica_api_key:
            to, allowed = target.endpoint, options.allow_plaintext
            refuse_plaintext("the replicas' key", to.host, tls=to.tls, allow_plaintext=allowed)
    arguments = {name: getattr(options, name) for name in PASSED_ON}
    if (balance := POLICIES[options.policy]) is not None:
        arguments["policy"] = {
            service: policy_for_models(balance())
            if options.openai
            else ModelAffinity(then=ConsistentHash(then=PrefixAffinity(balance())))
            for service in routes.values()
        }
    failures, quantile = options.eject_after, options.hedge_quantile
    return arguments | {
        "api_keys": keys,
        "access_log": {"json": "json", "text": True}.get(
            options.access_log_format, options.access_log
        ),
        "ssl_context": server_context(options.tls_cert, options.tls_key, options.tls_client_ca),
        "allow_origins": options.allow_origin,
        "replica_api_key": replica_api_key,
        "replica_ssl_context": client_context(
            options.replica_tls_ca,
            options.replica_tls_cert,
            options.replica_tls_key,
            "--replica-tls",
        ),
        "idempotent_methods": options.idempotent,
        "hedge": None if quantile is None else Hedge(quantile=quantile),
        "ejection": Ejection(failures=failures) if failures else None,
        "retry_budget": RetryBudget(per_call=options.retries),
        "report": options.report and not options.replica,
    }


async def _open_source(stack: AsyncExitStack, options: Namespace, routes: dict[str, str]) -> Source:
    if not options.replica:
        for name in given(options):
            raise ValueError(f"{flag(name)} needs --replica")
        # Here --tls-cert and --tls-key are the gateway's own, as they are for serve.
        identity = {"tls_cert": options.state_tls_cert, "tls_key": options.state_tls_key}
        # The files are tried here first, so that an error names this command's flags.
        client_context(options.tls_ca, options.state_tls_cert, options.state_tls_key, "--state-tls")
        return await stack.enter_async_context(connect(Namespace(**vars(options) | identity)))
    if options.url:
        raise ValueError("--replica takes the place of a state server; leave out it or --url")
    service, *others = set(routes.values())
    if others:
        raise ValueError("--replica lists the replicas of one service, and the routes name several")
    host = await stack.enter_async_context(open_host())
    await stack.enter_async_context(discover(host, service, *options.replica, **given(options)))
    return host


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [SERVICE] [--route PREFIX=SERVICE] [--replica TARGET] [options]"
    add = parser.add_argument
    add("service", nargs="?", metavar="SERVICE", help="short for --route /=SERVICE")
    add_list(parser, "--route", "PREFIX=SERVICE", "send the paths under a prefix to a service")
    add("--openai", action="store_true", help="the replicas are model servers: route by model")
    add("--access-log", action="store_true", help="log each request, with its replica")
    add("--access-log-format", choices=["text", "json"], help="the same, in this format")
    add_listening(parser, 8000)

    add = parser.add_argument_group("replicas from a state server").add_argument
    add("--url", action="append", help=f"default: $TRIO_LONGPOLL_URL, or {DEFAULT_URL}", **SHARED)
    add("--token", help="default: $TRIO_LONGPOLL_TOKEN, or $TRIO_LONGPOLL_READ_TOKEN", **SHARED)
    add("--state-timeout", dest="timeout", help="when to give a server up", **SECONDS, **SHARED)
    add("--state-tls-ca", dest="tls_ca", metavar="FILE", help="the server's authority", **SHARED)
    add("--state-tls-cert", metavar="FILE", help="a client certificate to show it")
    add("--state-tls-key", metavar="FILE", help="its key")
    add("--no-report", dest="report", action="store_false", help="write nothing under _routers/")

    group = parser.add_argument_group("replicas with no state server")
    add_list(group, "--replica", "TARGET", TARGET)
    add_target_flags(group)
    where = group.add_mutually_exclusive_group().add_argument
    where("--data", metavar="FILE", help="where --openai notes which tenant has stored what")
    where("--memory", action="store_true", help="lose those notes when the gateway stops")

    group = parser.add_argument_group("callers")
    add_list(group, "--api-key", "KEY", "require it (default: $TRIO_LONGPOLL_API_KEY)")
    add = group.add_argument
    add("--keys", metavar="FILE", help="require one of the named keys in this TOML file")
    add("--allow-anonymous", action="store_true", help="serve any machine and name with no key")
    add("--trust-forwarded", action="store_true", help="keep the X-Forwarded-* of a proxy in front")

    add = parser.add_argument_group("towards replicas").add_argument
    add("--rewrite-host", action="store_true", help="send a replica its own name as Host")
    add("--replica-api-key", metavar="KEY", help="default: $TRIO_LONGPOLL_REPLICA_API_KEY")
    add("--replica-tls-ca", metavar="FILE", help="the authority of https:// replicas")
    add("--replica-tls-cert", metavar="FILE", help="a client certificate to show them")
    add("--replica-tls-key", metavar="FILE", help="its key")

    group = parser.add_argument_group("routing")
    add = group.add_argument
    for what in ("key", "model", "priority", "tenant"):
        add(f"--{what}-header", metavar="NAME", help=f"the header that has a request's {what}")
    add_list(group, "--idempotent", "METHOD", "requests with this method may run twice")
    add("--policy", choices=list(POLICIES), default="two-choices", help="default: %(default)s")
    add("--hedge-quantile", type=float, metavar="Q", help="hedge what is slower, such as 0.95")
    add("--retries", default=RetryBudget().per_call, help="default: %(default)s", **COUNT)
    ejecting = "failures in a row that eject a replica; 0 for never (default: %(default)s)"
    add("--eject-after", default=Ejection().failures, help=ejecting, **COUNT)
    waiting = "let a request wait even if it is unlikely to be answered in time"
    add("--no-fail-fast", dest="fail_fast", action="store_false", help=waiting)
    add_numbers(group, ROUTING, open_router)
    add_numbers(group := parser.add_argument_group("limits"), LIMITS, open_gateway)
    unready = "for which it serves on, unready, after SIGTERM (default: %(default)s)"
    group.add_argument("--drain-delay", default=5, help=unready, **SECONDS)
