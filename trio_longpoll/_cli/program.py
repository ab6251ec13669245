"""From the command line to one command, and from its end to an exit code."""

import importlib.metadata
import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import trio

from .._core import errors
from .._http.messages.credentials import hide_password
from . import (
    discovering,
    gateway,
    history,
    loading,
    reading,
    registering,
    serving,
    status,
    steering,
    writing,
)
from .command import PROGRAM, Exit, NotFoundError, add_connection, add_output
from .output import LogFormatter, printable

#: In the order of ``--help``.
COMMANDS = [
    *serving.COMMANDS,
    *gateway.COMMANDS,
    *registering.COMMANDS,
    *discovering.COMMANDS,
    *reading.COMMANDS,
    *writing.COMMANDS,
    *loading.COMMANDS,
    *history.COMMANDS,
    *status.COMMANDS,
    *steering.COMMANDS,
]

#: The flags that may stand before the command as well as after it, with their defaults.
SHARED = {
    **dict.fromkeys(["url", "token", "timeout", "tls_ca", "tls_cert", "tls_key", "log_level"]),
    "allow_plaintext": False,
    "json": False,
}


def main() -> int:
    """Run the command in ``sys.argv``, and return its exit code."""
    try:
        return trio.run(run, sys.argv[1:])
    except KeyboardInterrupt:
        return Exit.INTERRUPTED


async def run(arguments: list[str]) -> int:
    options = Namespace()
    try:
        options = parse_arguments(arguments)
        with _logging_to_stderr(_log_level(options)):
            code: int | None = await options.chosen.run(options)
    except BrokenPipeError:
        return Exit.PIPE_CLOSED
    except (errors.LongPollError, NotFoundError, ValueError, OSError) as error:
        print(f"{PROGRAM}: {printable(_explain(error, options))}", file=sys.stderr)
        return _exit_code_of(error)
    return Exit.OK if code is None else code


def _exit_code_of(error: Exception) -> Exit:
    match error:
        case NotFoundError() | errors.HistoryError():
            return Exit.NOT_FOUND
        case errors.ConflictError():
            return Exit.CONFLICT
        case errors.AuthError():
            return Exit.DENIED
        case errors.SourceUnavailableError():
            return Exit.OUTCOME_UNKNOWN if error.maybe_applied else Exit.UNAVAILABLE
        case ValueError() | errors.LimitError():
            return Exit.BAD_INPUT
        case _:
            return Exit.FAILED


def _explain(error: Exception, options: Namespace) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    if isinstance(error, errors.AuthError):
        # The server's advice is for those who write HTTP requests, and would not help here.
        advice = f"set {options.chosen.token_variable}"
        return str(error).replace("send `Authorization: Bearer TOKEN`", advice)
    return str(error)


def _log_level(options: Namespace) -> str:
    if options.log_level is not None:
        return str(options.log_level).upper()
    return "WARNING" if vars(options).get("watch") else str(options.chosen.log_level)


@contextmanager
def _logging_to_stderr(level: str) -> Iterator[None]:
    logger = logging.getLogger("trio_longpoll")
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    before = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


class Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would be broken by the next flag.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        # argparse quotes the arguments that it cannot place, and one may be an address.
        message = " ".join(map(hide_password, message.split(" ")))
        raise ValueError(f"{message} (see {self.prog} --help)")


def parse_arguments(arguments: list[str]) -> Namespace:
    """Return the options, with the command as ``chosen``. After help, raise SystemExit."""
    parser = build_parser()
    options, end = Namespace(**SHARED), len(arguments)
    # What argparse makes of "--" differs between versions of Python, and it may drop a second one.
    # So the program that register is to run is set aside before argparse sees it.
    if "--" in arguments and _names_register(arguments[: arguments.index("--")]):
        end = arguments.index("--")
    parser.parse_args(arguments[:end] or ["--help"], options)
    if "chosen" not in options:
        parser.error("name a command")
    options.program = arguments[end + 1 :]
    return options


def _names_register(arguments: list[str]) -> bool:
    shared = Parser(prog=PROGRAM, add_help=False)
    add_connection(shared)
    add_output(shared)
    return shared.parse_known_args(arguments)[1][:1] == ["register"]


def build_parser() -> Parser:
    parser = Parser(prog=PROGRAM, description="Serve, read, change and watch shared state.")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    add_connection(parser)
    add_output(parser)
    for command in COMMANDS:
        summary = command.summary
        description = f"{summary[0].upper()}{summary[1:]}."
        each = commands.add_parser(command.run.__name__, help=summary, description=description)
        each.set_defaults(chosen=command)
        command.add_flags(each)
        if command.connects:
            add_connection(each)
        add_output(each)
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version(PROGRAM)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
