"""How a module declares a command, and the flags and exit codes that commands have in common."""

import argparse
from collections.abc import Awaitable, Callable
from enum import IntEnum

import attrs

from .connecting import DEFAULT_URL

PROGRAM = "trio-longpoll"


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


def add_list(to: argparse._ActionsContainer, flag: str, metavar: str, help: str) -> None:
    to.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{help}; may repeat")


def add_names(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("keys", nargs="*", metavar="KEY")
    add_list(parser, "--prefix", "PREFIX", "every key that starts with this")


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="write what is refused as doubtful")


def add_writing(parser: argparse.ArgumentParser) -> None:
    """The flags that ``commit`` reads."""
    parser.add_argument("--message", default="", metavar="TEXT", help="why, for the history")
    parser.add_argument("--dry-run", action="store_true", help="show the change, and make none")


def add_connection(parser: argparse.ArgumentParser) -> None:
    """The flags that ``connect`` reads."""
    add = parser.add_argument_group("connection", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--url",
        action="append",
        help=f"the server; repeat it to fail over (default: $TRIO_LONGPOLL_URL, or {DEFAULT_URL})",
    )
    add("--token", help="default: $TRIO_LONGPOLL_TOKEN, or $TRIO_LONGPOLL_READ_TOKEN")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="give up a server that is silent for this long (default: 5)",
    )
    add(
        "--allow-plaintext",
        action="store_true",
        help="send tokens and keys to other machines without TLS",
    )
    add("--tls-ca", metavar="FILE", help="trust this authority instead of the system's")
    add("--tls-cert", metavar="FILE", help="a client certificate")
    add("--tls-key", metavar="FILE", help="its key, unless the certificate's file has it")


def add_output(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output", argument_default=argparse.SUPPRESS).add_argument
    add("--json", action="store_true", help="print JSON, one object a line")
    add(
        "--log-level",
        choices=["debug", "info", "warning", "error"],
        help="what to log to standard error",
    )


@attrs.frozen
class Command:
    """One command. A module lists its own in ``COMMANDS``, and ``program.py`` gathers them.

    Attributes:
        run: Does the work, and gives the command its name. It may return an exit code. Errors of
            the library and of bad input become one line on standard error, and an exit code.
        summary: For ``--help``, in lower case and with no full stop.
        add_flags: Adds the command's own arguments.
        log_level: The default of ``--log-level``. With ``--watch`` it is "WARNING".
        connects: Whether it takes the flags that ``connect`` reads.
        token_variable: The variable to name when a server asks for a token.
    """

    run: Callable[[argparse.Namespace], Awaitable[int | None]]
    summary: str
    add_flags: Callable[[argparse.ArgumentParser], None]
    log_level: str = attrs.field(default="CRITICAL", kw_only=True)
    connects: bool = attrs.field(default=True, kw_only=True)
    token_variable: str = attrs.field(default="TRIO_LONGPOLL_TOKEN", kw_only=True)
