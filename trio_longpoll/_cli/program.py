"""From the command line to one command, and from its end to an exit code."""

import importlib.metadata
import logging
import sys
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Awaitable, Callable, Iterator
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
from .command import PROGRAM, SECONDS, Exit, NotFoundError, add_list
from .connecting import DEFAULT_URL
from .output import LogFormatter, printable

#: The flags that may stand before the command as well as after it, with their defaults.
SHARED_DEFAULTS = {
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
            code: int | None = await options.run(options)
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
        advice = f"set TRIO_LONGPOLL_{'RELAY_TOKEN' if options.run is serving.serve else 'TOKEN'}"
        return str(error).replace("send `Authorization: Bearer TOKEN`", advice)
    return str(error)


def _log_level(options: Namespace) -> str:
    if options.log_level is not None:
        return str(options.log_level).upper()
    if options.run in (serving.serve, gateway.gateway, registering.register, discovering.discover):
        return "INFO"
    return "WARNING" if options.run is reading.watch or vars(options).get("watch") else "CRITICAL"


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
    """Return the options, with the command as ``run``. After help, raise SystemExit."""
    parser = build_parser()
    options, end = Namespace(**SHARED_DEFAULTS), len(arguments)
    # What argparse makes of "--" differs between versions of Python, and it may drop a second one.
    # So the program that register is to run is set aside before argparse sees it.
    if "--" in arguments and _names_register(arguments[: arguments.index("--")]):
        end = arguments.index("--")
    parser.parse_args(arguments[:end] or ["--help"], options)
    if "run" not in options:
        parser.error("name a command")
    options.program = arguments[end + 1 :]
    return options


def _names_register(arguments: list[str]) -> bool:
    shared = Parser(prog=PROGRAM, add_help=False, parents=[_connection_flags(), _output_flags()])
    return shared.parse_known_args(arguments)[1][:1] == ["register"]


def _connection_flags() -> Parser:
    """The flags that ``connect`` reads."""
    parser = Parser(add_help=False)
    add = parser.add_argument_group("connection", argument_default=SUPPRESS).add_argument
    server = f"the server; repeat it to fail over (default: $TRIO_LONGPOLL_URL, or {DEFAULT_URL})"
    add("--url", action="append", help=server)
    add("--token", help="default: $TRIO_LONGPOLL_TOKEN, or $TRIO_LONGPOLL_READ_TOKEN")
    add("--timeout", help="give up a server that is silent for this long (default: 5)", **SECONDS)
    add("--allow-plaintext", action="store_true", help="send tokens to other machines without TLS")
    add("--tls-ca", metavar="FILE", help="trust this authority instead of the system's")
    add("--tls-cert", metavar="FILE", help="a client certificate")
    add("--tls-key", metavar="FILE", help="its key, unless the certificate's file has it")
    return parser


def _output_flags() -> Parser:
    parser = Parser(add_help=False)
    add = parser.add_argument_group("output", argument_default=SUPPRESS).add_argument
    add("--json", action="store_true", help="print JSON, one object a line")
    levels = ["debug", "info", "warning", "error"]
    add("--log-level", choices=levels, help="what to log to standard error")
    return parser


def build_parser() -> Parser:
    """Declare the commands, in the order of ``--help``. Each is named after its function."""
    connection, output = _connection_flags(), _output_flags()
    about = "Serve, read, change and watch shared state."
    parser = Parser(prog=PROGRAM, description=about, parents=[connection, output])
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(
        run: Callable[[Namespace], Awaitable[int | None]],
        summary: str,
        *parents: Parser,
        connects: bool = True,
    ) -> Parser:
        each = commands.add_parser(
            run.__name__,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            parents=[*parents, connection, output] if connects else [*parents, output],
        )
        each.set_defaults(run=run)
        return each

    # Arguments that several commands have. argparse copies them from these "parents".
    service, names, stale, writes, force = (Parser(add_help=False) for _ in range(5))
    service.add_argument("service", metavar="SERVICE")
    names.add_argument("keys", nargs="*", metavar="KEY")
    add_list(names, "--prefix", "PREFIX", "every key that starts with this")
    stale.add_argument(
        "--allow-stale", action="store_true", help="take a cut-off relay's last state"
    )
    writes.add_argument("--message", default="", metavar="TEXT", help="why, for the history")
    writes.add_argument("--dry-run", action="store_true", help="show the change, and make none")
    force.add_argument("--force", action="store_true", help="write what is refused as doubtful")

    about = "run a server, and print its URL once it is ready"
    serving.add_flags(command(serving.serve, about, connects=False))
    about = "pass HTTP requests on to replicas, and print its URL once it is ready"
    gateway.add_flags(command(gateway.gateway, about, connects=False))
    about = "list a server as a replica while it is well, and run it if a command is given"
    registering.add_flags(command(registering.register, about, service))
    about = "list the replicas that addresses, DNS or Kubernetes name, until stopped"
    discovering.add_flags(command(discovering.discover, about, service))

    command(reading.get, "print the values of keys", names, stale)

    each = command(reading.watch, "print keys as they change; all of them, if none is named", names)
    each.add_argument("--since", metavar="ID", help="start after the batch with this snapshot id")

    command(reading.replicas, "list the replicas of a service", service, stale)

    each = command(reading.export, "print a backup of the state, as JSON that load takes", stale)
    add_list(each, "--prefix", "PREFIX", "only the keys that start with this")
    about = "also print keys under a lease, such as replicas; a backup must not have them"
    each.add_argument("--leased", action=BooleanOptionalAction, default=False, help=about)

    each = command(writing.put, "set a key", force, writes)
    each.add_argument("key", metavar="KEY")
    each.add_argument("value", metavar="JSON", help="the value, or - for standard input")
    condition = each.add_mutually_exclusive_group()
    condition.add_argument("--expect", metavar="ID", help="only if the key has this snapshot id")
    condition.add_argument("--expect-absent", action="store_true", help="only if it is absent")

    each = command(writing.delete, "remove keys, in one step", names, force, writes)
    each.add_argument("--expect", metavar="ID", help="only if the key has this snapshot id")

    about = "publish the top-level keys of a JSON or TOML file, in one step"
    each = command(loading.load, about, force, writes)
    add = each.add_argument
    add("file", metavar="FILE", help="the file, or - for standard input")
    add("--format", choices=["json", "toml"], help="default: toml for *.toml, else json")
    add("--watch", action="store_true", help="follow the file; keys that leave it are removed")
    add_list(each, "--prune", "PREFIX", "remove keys under this prefix that the file lacks")
    about = "leave out registered replicas, routers' reports and leaders' claims"
    add("--skip-leased", action="store_true", help=about)

    each = command(history.history, "show who changed what, when and why", names, writes)
    each.add_argument("--limit", type=int, default=20, metavar="N", help="entries (default: 20)")
    each.add_argument("--before", metavar="ID", help="only entries older than this one")
    each.add_argument("--forget", metavar="KEY", help="erase this key's values from the history")

    each = command(history.rollback, "undo a publish, in one new publish", force, writes)
    each.add_argument("id", metavar="ID", help="the publish, as history shows it")

    each = command(status.status, "show the health and the traffic of replicas")
    each.add_argument("service", nargs="?", metavar="SERVICE", help="default: every service")
    each.add_argument("--watch", action="store_true", help="keep it up to date")

    edits = service, force, writes
    each = command(steering.split, "share a service's calls among its versions", *edits)
    each.add_argument("shares", nargs="*", metavar="VERSION=SHARE", help="as in v1=90 v2=10")
    each.add_argument("--clear", action="store_true", help="take the split out")

    each = command(steering.drain, "send replicas no new calls", *edits)
    each.add_argument("ids", nargs="+", metavar="REPLICA")
    each.add_argument("--undo", action="store_true", help="put them back")

    each = command(steering.configure, "tune the routers of a service, field by field", *edits)
    each.add_argument("fields", nargs="*", metavar="FIELD=JSON", help="as in attempt_timeout=30")
    add_list(each, "--clear", "FIELD", "take this field out, so that routers use their own")
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version(PROGRAM)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
