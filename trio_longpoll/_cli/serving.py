"""The ``serve`` command: its flags, and the source that they ask for."""

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from typing import Any

import platformdirs
import trio

from .. import (
    Limits,
    Source,
    StoreError,
    open_client,
    open_etcd,
    open_host,
    open_server,
    open_sqlite,
)
from .._core.arguments import check_count
from .._core.source import backend_of
from .._core.tasks.signals import until_signalled
from .._http.messages.hosts import is_loopback
from .._server.access.callers import write_log
from .._server.access.tokens import open_access
from .command import PROGRAM, SECONDS, SHARED, add_list, add_listening, add_numbers, flag
from .connecting import client_context, server_context, split_urls, variable
from .daemon import catch_reloads, raise_open_file_limit, short_collections
from .output import json_line, show

logger = logging.getLogger("trio_longpoll.cli")

LIMITS = {
    "max_key_bytes": "the length of a key",
    "max_value_bytes": "the length of a value",
    "max_depth": "how deep a value nests",
    "max_request_bytes": "the length of a request's body",
    "max_keys": "keys and prefixes in one request or stream",
    "max_connections": "open connections",
    "max_leases": "live leases",
    "max_lease_ttl": "the longest ttl of a lease",
    "request_timeout": "the time to send a request's head, and again its body",
    "max_buffered_bytes": "the bodies of large requests in memory at once; others wait",
    "max_queued_requests": "large requests that wait for that memory",
    "max_state_bytes": "all keys and values together",
}

#: Flags that mean something only beside one of some others.
NEEDS = {
    "relay_token": ["relay"],
    "relay_cache": ["relay"],
    "etcd_namespace": ["etcd"],
    "etcd_username": ["etcd"],
    "etcd_password": ["etcd"],
    "upstream_tls_ca": ["relay", "etcd"],
    "upstream_tls_cert": ["relay", "etcd"],
    "upstream_tls_key": ["relay", "etcd"],
}


async def serve(options: Namespace) -> None:
    # An empty token is passed on, to be refused: an unset shell variable must not open the server.
    token = variable("TOKEN") if options.token is None else options.token
    read_token = variable("READ_TOKEN") if options.read_token is None else options.read_token
    _check_flags(options)
    if token is None and read_token is None and options.access is None:
        _check_anonymous(options)
    limits = Limits(**{name: getattr(options, name) for name in LIMITS})
    ssl_context = server_context(options.tls_cert, options.tls_key, options.tls_client_ca)
    raise_open_file_limit()
    if options.log_writes:
        write_log.setLevel(logging.INFO)  # It was asked for, whatever --log-level says.

    async with (
        until_signalled(),
        catch_reloads(),
        nullcontext() if options.access is None else open_access(options.access) as access,
        _open_source(options) as (source, what),
        short_collections(),
        open_server(
            source,
            bind=options.bind,
            port=options.port,
            token=token,
            read_token=read_token,
            access=access,
            log_writes=options.log_writes,
            ssl_context=ssl_context,
            allow_anonymous=options.allow_anonymous,
            allow_plaintext=options.allow_plaintext,
            allow_origins=options.allow_origin,
            limits=limits,
            heartbeat=options.heartbeat,
        ) as server,
    ):
        logger.info("serving %s", what)
        await show([json_line({"url": server.url}) if options.json else server.url])
        await trio.sleep_forever()
    logger.info("stopped")


def _check_flags(options: Namespace) -> None:
    for name in ("url", "timeout", "tls_ca"):
        if getattr(options, name) is not None:
            raise ValueError(f"serve takes no {flag(name)}; see --bind, --port and --relay")
    for name in ("data", "access"):
        if getattr(options, name) == "":
            raise ValueError(f"{flag(name)} needs the name of a file")
    check_count(options.port, "--port", 0, 65535)  # Checked now, since it names a file.
    if options.relay and options.history is not None:
        raise ValueError("a relay keeps no history of its own; pass --history to its server")
    for name, others in NEEDS.items():
        given = getattr(options, name) not in (None, False)
        if given and not any(getattr(options, other) for other in others):
            raise ValueError(f"{flag(name)} needs {' or '.join(map(flag, others))}")


def _check_anonymous(options: Namespace) -> None:
    """Refuse what a server with no token would give away, unless that is asked for."""
    if options.allow_anonymous:
        return
    if not is_loopback(options.bind):
        risk = f"with no token, anyone who can reach {options.bind!r} could read and write"
    elif _has_credentials(options) and options.tls_client_ca is None:
        whose = "the relay's" if options.relay else "etcd's"
        risk = f"with no token to ask for, anyone on this machine could use {whose} credentials"
    else:
        return
    raise ValueError(f"{risk}; set TRIO_LONGPOLL_TOKEN, or pass --access or --allow-anonymous")


def _has_credentials(options: Namespace) -> bool:
    if options.relay:
        return bool(options.upstream_tls_cert or _secret(options, "relay_token"))
    return bool(options.etcd and (options.upstream_tls_cert or _secret(options, "etcd_password")))


def _secret(options: Namespace, name: str) -> str | None:
    return getattr(options, name) or variable(name.upper()) or None


@asynccontextmanager
async def _open_source(options: Namespace) -> AsyncIterator[tuple[Source, str]]:
    """Give the source, and how the log describes it."""
    history = True if options.history is None else options.history
    if urls := split_urls(options.relay or options.etcd):
        async with _open_upstream(options, urls, history) as source:
            # The flags show whether there is a client certificate, which its SSLContext does not.
            backend_of(source).has_credentials = _has_credentials(options)
            what = "as a relay of" if options.relay else "the state in etcd at"
            yield source, f"{what} {', '.join(urls)}"
    else:
        async with AsyncExitStack() as stack:
            yield await open_own_state(stack, options, "", history=history)


async def open_own_state(
    stack: AsyncExitStack, options: Namespace, prefix: str, *, history: int
) -> tuple[Source, str]:
    """Open the state that ``--data`` and ``--memory`` ask for, or else that of the port."""
    enter = stack.enter_async_context
    if (file := options.data) is not None:
        return await enter(open_sqlite(file, history=history)), f"the state in {file}"
    if options.memory or options.port == 0:
        what = "a state in memory, which ends with this process"
        return await enter(open_host(history=history)), what
    try:
        directory = platformdirs.user_state_path(PROGRAM, appauthor=False)
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The name leaves out --bind, so that a server keeps its state when its address changes.
        file = directory / f"{prefix}{options.port}.sqlite"
        return await enter(open_sqlite(file, history=history)), f"the state in {file}"
    except (OSError, RuntimeError, StoreError) as error:  # RuntimeError: there is no home.
        raise StoreError(
            f"cannot keep the state of port {options.port} ({error}); pass --data FILE to "
            "keep it elsewhere, or --memory to lose it when the server stops"
        ) from None


def _open_upstream(
    options: Namespace, urls: list[str], history: int
) -> AbstractAsyncContextManager[Source]:
    common: dict[str, Any] = {
        "allow_plaintext": options.allow_plaintext,
        "ssl_context": client_context(
            options.upstream_tls_ca,
            options.upstream_tls_cert,
            options.upstream_tls_key,
            "--upstream-tls",
        ),
    }
    if options.relay:
        token = _secret(options, "relay_token")
        return open_client(*urls, token=token, cache=options.relay_cache, **common)
    if options.etcd_namespace is not None:
        common["namespace"] = options.etcd_namespace
    username, password = _secret(options, "etcd_username"), _secret(options, "etcd_password")
    if (username is None) != (password is None):
        missing = "username" if username is None else "password"
        raise ValueError(
            f"etcd's {missing} is needed as well; "
            f"set TRIO_LONGPOLL_ETCD_{missing.upper()}, or pass --etcd-{missing}"
        )
    return open_etcd(*urls, username=username, password=password, history=history, **common)


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [--data FILE | --memory | --etcd URL | --relay URL] [options]"
    add_listening(parser, 7411)
    beat = "the time between signs of life on a stream (default: 10)"
    parser.add_argument("--heartbeat", default=10.0, help=beat, **SECONDS)

    state = parser.add_argument_group(
        "where the state lives (default: in PORT.sqlite, in the user's state directory)"
    )
    where = state.add_mutually_exclusive_group()
    where.add_argument("--data", metavar="FILE", help="in this SQLite file")
    where.add_argument(
        "--memory", action="store_true", help="in memory, until it stops (the default for --port 0)"
    )
    add_list(where, "--etcd", "URL", "in an etcd cluster")
    add_list(where, "--relay", "URL", "on another server")
    add = state.add_argument
    add("--history", type=int, metavar="N", help="publishes to keep a history of (default: 1000)")
    add("--etcd-namespace", metavar="PREFIX", help="default: trio-longpoll/")
    add("--etcd-username", metavar="NAME", help="default: $TRIO_LONGPOLL_ETCD_USERNAME")
    add("--etcd-password", metavar="PASSWORD", help="default: $TRIO_LONGPOLL_ETCD_PASSWORD")
    add("--relay-token", metavar="TOKEN", help="default: $TRIO_LONGPOLL_RELAY_TOKEN")
    add("--relay-cache", metavar="FILE", help="keep a copy, to start while the other is down")
    add("--upstream-tls-ca", metavar="FILE", help="the authority of etcd or of the other server")
    add("--upstream-tls-cert", metavar="FILE", help="a client certificate to show them")
    add("--upstream-tls-key", metavar="FILE", help="its key")

    add = parser.add_argument_group("access").add_argument
    add("--token", help="allows reading and writing (default: $TRIO_LONGPOLL_TOKEN)", **SHARED)
    add("--read-token", metavar="TOKEN", help="allows reading (default: $TRIO_LONGPOLL_READ_TOKEN)")
    add("--access", metavar="FILE", help="named tokens and their prefixes; the file is followed")
    add("--log-writes", action="store_true", help="log each write's token name and keys")
    add(
        "--allow-anonymous",
        action="store_true",
        help="with no token, serve other machines, or lend the relay's or etcd's credentials",
    )

    add_numbers(parser.add_argument_group("limits"), LIMITS, Limits)
