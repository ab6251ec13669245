"""The ``discover`` command."""

import logging
from argparse import ArgumentParser, Namespace, _ActionsContainer
from typing import Any

import trio

from .._core.tasks.signals import until_signalled
from .._routing.discovery import discovering
from .connecting import connect
from .daemon import catch_reloads

logger = logging.getLogger("trio_longpoll.cli")

TARGET = "a URL; dns+http://NAME:PORT; or k8s+http://SERVICE.NAMESPACE:PORT"


async def discover(options: Namespace) -> None:
    service, arguments = options.service, given(options, "ttl") | {"wait_for_source": True}
    async with (
        until_signalled(),
        catch_reloads(),
        connect(options) as client,
        discovering.discover(client, service, *options.targets, **arguments),
    ):
        logger.info("listing the replicas of %r, from %s", service, ", ".join(options.targets))
        await trio.sleep_forever()
    logger.info("stopped")


def add_target_flags(to: _ActionsContainer) -> None:
    add = to.add_argument
    add("--max-ongoing-requests", type=int, metavar="N", help="each one's capacity (default: 100)")
    add("--dns-interval", type=float, metavar="SECONDS", help="between look-ups (default: 10)")


def given(options: Namespace, *more: str) -> dict[str, Any]:
    """Those of these flags that were given, as arguments for ``discover``."""
    names = ("max_ongoing_requests", "dns_interval", *more)
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("targets", nargs="+", metavar="TARGET", help=TARGET)
    add_target_flags(parser)
    lasting = "how long they stay listed if this program dies (default: 10)"
    parser.add_argument("--ttl", type=float, metavar="SECONDS", help=lasting)
