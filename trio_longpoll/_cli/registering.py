"""The ``register`` command: list any server as a replica, and run it if asked to.

Such a server cannot refuse a request as draining, as ``open_replica`` does. So the order of the
steps is all that keeps requests from failing: it is listed only once its check passes, and it is
told to stop only after it has been unlisted and the routers have let go of it.
"""

import json
import logging
import signal
import socket
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import AsyncExitStack
from typing import Any

import trio

from .._core.arguments import LARGEST, check_count, check_number, check_seconds
from .._core.tasks.nursery import open_hidden_nursery
from .._core.tasks.signals import until_signalled
from .._routing.discovery.naming import default_id
from .._routing.replica import Replica, check_service, prefix_of, to_record
from .._wire.values import encode_value
from .command import SECONDS, add_list, flag
from .connecting import connect
from .daemon import catch_reloads
from .sidecar.checks import Checker, endpoint_of, parse_check
from .sidecar.child import Child, open_child
from .sidecar.listing import ServerListing

logger = logging.getLogger("trio_longpoll.register")

PORT = "{port}"

#: The fields of the record whose flags have the same names.
FIELDS = ["max_ongoing_requests", "weight", "version", "node", "zone", "metadata"]


async def register(options: Namespace) -> int:
    service = check_service(options.service)
    for name in ("ttl", "check_interval", "check_timeout", "stop_timeout"):
        check_seconds(getattr(options, name), flag(name))
    for name in ("drain_delay", "drain_timeout"):
        check_number(getattr(options, name), flag(name), 0, LARGEST)
    port = str(_choose_port(options))
    replica = _describe(options, options.address.replace(PORT, port))
    named = options.check and options.check.replace(PORT, port)
    check = parse_check(named, replica.address, options.check_tls_ca)
    failures = check_count(options.check_failures, "--check-failures", 1)
    checker = Checker(check, options.check_interval, options.check_timeout, failures)
    command = [word.replace(PORT, port) for word in options.program]
    variables = {"PORT": port} if PORT in options.address else {}
    child: Child | None = None

    def pass_on(number: signal.Signals) -> None:
        if child is not None:
            child.send_signal(number)

    async with (
        connect(options) as client,
        until_signalled(lambda signal: logger.info("shutting down on %s", signal.name)),
        catch_reloads(pass_on),
        AsyncExitStack() as stack,
    ):
        if command:
            running = open_child(command, variables, options.stop_signal, options.stop_timeout)
            child = await stack.enter_async_context(running)
        listing = ServerListing(client, service, replica, options.ttl)
        exited = trio.Event() if child is None else child.exited
        try:
            async with open_hidden_nursery() as nursery:
                nursery.start_soon(listing.follow, checker)
                await exited.wait()
        finally:
            with trio.CancelScope(shield=True):
                await listing.drain(options, exited)
    return 0 if child is None else child.exit_code


def _choose_port(options: Namespace) -> int:
    if PORT not in options.address:
        return endpoint_of(options.address).port
    if not options.program:
        raise ValueError(
            f"{PORT} stands for a free port on which to start a command, and there is none: "
            "name one after --, or put the running server's port in the address"
        )
    # The server may listen on any of this machine's addresses, so the port is free on them all.
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _describe(options: Namespace, address: str) -> Replica:
    fields = {name: value for name in FIELDS if (value := vars(options)[name]) is not None}
    replica_id = default_id(options.address) if options.id is None else options.id
    replica = Replica(replica_id, address, models=options.model, **fields)
    # A record that cannot be written should be refused now, and not once a model has loaded.
    encode_value(prefix_of(options.service) + replica.id, to_record(replica))
    return replica


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s SERVICE ADDRESS [options] [-- COMMAND...]"
    parser.add_argument(
        "address",
        metavar="ADDRESS",
        help=f"a URL or host:port; {PORT}, here and in the command, stands for a free port",
    )

    def add_seconds(name: str, default: float, help: str) -> None:
        add(name, default=default, help=f"{help} (default: {default})", **SECONDS)

    record = parser.add_argument_group("the record")
    add = record.add_argument
    add("--id", help=f"its name in the service (default: from the address; random with {PORT})")
    add("--max-ongoing-requests", type=int, metavar="N", help="its capacity (default: 100)")
    add("--weight", type=_number, metavar="N", help="its share of the traffic (default: 1)")
    add("--version", help="the version that it runs, by which traffic can be split")
    add("--node", help="the machine that it runs on")
    add("--zone", help="the zone that it runs in")
    add_list(record, "--model", "NAME", "a model that it has loaded")
    add("--metadata", type=_json, metavar="JSON", help="anything else")
    add_seconds("--ttl", 10, "how long it stays listed if this program dies")

    add = parser.add_argument_group("the check").add_argument
    add(
        "--check",
        help="a path or a URL that answers GET with 2xx; grpc or grpc:SERVICE for gRPC health "
        "(grpcs with TLS); or tcp, a connect (default: tcp for host:port, and for a URL a GET that "
        "is answered with any status under 500)",
    )
    add_seconds("--check-interval", 1, "the time between checks")
    add_seconds("--check-timeout", 5, "the time that a check may take")
    why = "mark the server unhealthy after N failures in a row (default: 3)"
    add("--check-failures", type=int, default=3, metavar="N", help=why)
    add("--check-tls-ca", metavar="FILE", help="the authority of the server's certificate")

    add = parser.add_argument_group("stopping").add_argument
    add_seconds("--drain-delay", 1, "the time for routers to hear of the removal")
    add_seconds("--drain-timeout", 30, "the longest wait for routers to finish with it")
    add(
        "--stop-signal",
        type=_signal,
        default=signal.SIGTERM,
        metavar="NAME",
        help="what stops the command gracefully (default: TERM)",
    )
    add_seconds("--stop-timeout", 30, "the time after that until it is killed")


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a number") from None
    return int(number) if number.is_integer() else number


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ArgumentTypeError(f"{text!r} is not JSON: {error}") from None


def _signal(name: str) -> signal.Signals:
    try:
        return signal.Signals["SIG" + name.upper().removeprefix("SIG")]
    except KeyError:
        raise ArgumentTypeError(f"{name!r} is not a signal's name, such as TERM or QUIT") from None
