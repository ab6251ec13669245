"""The exit codes, and the kinds of flag that several commands have."""

import inspect
from argparse import SUPPRESS, ArgumentParser, _ActionsContainer
from collections.abc import Callable
from enum import IntEnum
from typing import Any

PROGRAM = "trio-longpoll"

#: For a flag that may also stand before the command. A default would overwrite it there.
SHARED: dict[str, Any] = {"default": SUPPRESS}
SECONDS: dict[str, Any] = {"type": float, "metavar": "SECONDS"}
COUNT: dict[str, Any] = {"type": int, "metavar": "N"}


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    NOT_FOUND = 3
    CONFLICT = 4
    DENIED = 5
    UNAVAILABLE = 6
    OUTCOME_UNKNOWN = 7
    # What a shell reports of a program that SIGINT or SIGPIPE ended.
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class NotFoundError(Exception):
    """What the command was asked to show does not exist."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_list(to: _ActionsContainer, flag: str, metavar: str, help: str) -> None:
    to.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{help}; may repeat")


def add_numbers(
    to: _ActionsContainer, meanings: dict[str, str], function: Callable[..., object]
) -> None:
    """Add a flag for each of these arguments of a function, with the function's default."""
    parameters = inspect.signature(function).parameters
    for name, meaning in meanings.items():
        default = parameters[name].default
        is_count = name.startswith("max_") and not name.endswith("_ttl")
        help = f"{meaning} (default: {'no limit' if default is None else default})"
        to.add_argument(flag(name), default=default, help=help, **COUNT if is_count else SECONDS)


def add_listening(parser: ArgumentParser, port: int) -> None:
    """The flags of a command that serves HTTP."""
    group = parser.add_argument_group("listening")
    add = group.add_argument
    add("--bind", default="127.0.0.1", metavar="ADDRESS", help="default: %(default)s")
    add("--port", type=int, default=port, help="0 picks a free one (default: %(default)s)")
    add("--tls-cert", metavar="FILE", help="serve HTTPS with this certificate chain", **SHARED)
    add("--tls-key", metavar="FILE", help="its key, unless the chain's file has it", **SHARED)
    add("--tls-client-ca", metavar="FILE", help="require client certificates from this authority")
    plain = "let secrets cross the network without TLS, from callers and onwards"
    add("--allow-plaintext", action="store_true", help=plain, **SHARED)
    add_list(group, "--allow-origin", "ORIGIN", "let web pages from this origin call")
