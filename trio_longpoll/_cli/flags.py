"""From the command line to a command and its options."""

import argparse
import importlib.metadata
from typing import Any, NoReturn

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
from .command import PROGRAM, add_connection, add_output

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


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would be broken by the next flag.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        # argparse quotes the arguments that it cannot place, and one may be an address.
        message = " ".join(map(hide_password, message.split(" ")))
        raise ValueError(f"{message} (see {self.prog} --help)")


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """The options, with the command as ``chosen``.

    Raises ValueError for bad arguments, and SystemExit after printing help.
    """
    parser = build_parser()
    options, trailing = argparse.Namespace(**SHARED), None
    # What argparse makes of "--" differs between versions of Python, and it may drop a second one.
    # So the arguments of another program are set aside before it sees them.
    if "--" in arguments and (attribute := _trailing_attribute(arguments)) is not None:
        end = arguments.index("--")
        arguments, trailing = arguments[:end], {attribute: arguments[end + 1 :]}
    parser.parse_args(arguments or ["--help"], options)
    if "chosen" not in options:
        parser.error("name a command")
    vars(options).update(trailing or {})
    return options


def _trailing_attribute(arguments: list[str]) -> str | None:
    """The ``trailing`` of the command that the arguments name."""
    shared = Parser(prog=PROGRAM, add_help=False)
    add_connection(shared)
    add_output(shared)
    _, rest = shared.parse_known_args(arguments[: arguments.index("--")])
    return next((each.trailing for each in COMMANDS if [each.run.__name__] == rest[:1]), None)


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
        each.set_defaults(chosen=command, **({command.trailing: []} if command.trailing else {}))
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
