"""The public surface, pinned in surface.txt.

A line that goes or changes breaks someone's program. To record additions:

    python -m tests.test_surface > tests/surface.txt
"""

import argparse
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import attrs
import pytest
import trio

import trio_longpoll
from trio_longpoll._cli.program import build_parser
from trio_longpoll._server.api import StateAPI
from trio_longpoll._server.authorizer import Authorizer

PROTOCOL_METHODS = ("__call__", "__enter__", "__aenter__", "__aiter__", "__getitem__")

#: Users are given these, and do not construct them.
GIVEN = """Chunks Client Gateway Histogram Host Leadership Lease Listener PendingCall Registration
    ReplicaStatistics Router RouterStatistics ScriptedReplica ServedReplica Server Source
    SourceStatistics Value"""


def public_modules():
    yield trio_longpoll
    for found in pkgutil.walk_packages(trio_longpoll.__path__, "trio_longpoll."):
        if "._" not in found.name and hasattr(importlib.import_module(found.name), "__all__"):
            yield sys.modules[found.name]


def signature(function):
    parameters = []
    for each in inspect.signature(function).parameters.values():
        default = each.default
        if default is not each.empty and not isinstance(default, str | int | float | tuple | None):
            default = ...
        parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def describe_function(name, function):
    return f"{'async ' * inspect.iscoroutinefunction(function)}{name}{signature(function)}"


def describe_class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("trio_longpoll")]
    bases = [base.__name__ for base in cls.__mro__[1:] if is_public_base(base)]
    yield f"class {name}({', '.join(bases)})"
    members = {key: value for base in reversed(ours) for key, value in vars(base).items()}
    made_by_users = cls.__name__ not in GIVEN.split() and not getattr(cls, "_is_protocol", False)
    if made_by_users and "__init__" in members:
        yield describe_function(f"{name}.__init__", cls.__init__)
    fields = [field.name for field in attrs.fields(cls)] if attrs.has(cls) else []
    for key in sorted({*members, *fields}):
        if not key.startswith("_") or key in PROTOCOL_METHODS:
            is_method = inspect.isfunction(members.get(key))
            yield describe_function(f"{name}.{key}", members[key]) if is_method else f"{name}.{key}"


def is_public_base(base):
    outside = (Exception, OSError, ValueError, trio.abc.ReceiveChannel)
    return base in outside or getattr(trio_longpoll, base.__name__, None) is base


def describe_flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield from describe_flags(f"{name} {command}", subparser)
        else:
            yield f"{name} {' '.join(action.option_strings) or f'<{action.dest}>'}"


async def describe_routes():
    async with trio_longpoll.open_host() as host:
        routes = StateAPI(host, Authorizer(None, None, None, False, (), False), None, 10).routes
    lines = []
    for path, methods in routes.items():
        for method, route in methods.items():
            kind, _, some = route.right.value.partition(" ")
            lines.append(f"{method} {path.decode()} needs {kind}")
            if some:
                lines.append(f"{method} {path.decode()} takes a token for some keys")
    return lines


def surface():
    for module in public_modules():
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if module.__name__.endswith("testing") and key.islower():
                yield f"fixture {name}"
            elif inspect.isclass(value):
                yield from describe_class(name, value)
            else:
                yield describe_function(name, value)
    yield from describe_flags("trio-longpoll", build_parser())
    yield from trio.run(describe_routes)


def test_names_signatures_flags_and_routes_are_as_pinned():
    pinned = set((Path(__file__).parent / "surface.txt").read_text().splitlines())
    found = set(surface())
    assert not pinned - found, "these promises are broken"
    assert not found - pinned, "pin these additions"


def test_importing_the_package_imports_no_extra():
    program = (
        "from trio_longpoll import *; import sys, trio_longpoll.transports.http; "
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"grpc", "prometheus_client", "opentelemetry", "pytest", "google"} & set(loaded)


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        ("open_host", {"_client", "_gateway", "_http", "_routing", "_server"}),
        ("open_client", {"_gateway", "_routing", "_server", "_stores"}),
        ("open_router", {"_client", "_gateway", "_server", "_stores"}),
        ("blocking", {"_gateway", "_server", "_stores"}),
    ],
)
def test_a_program_loads_only_the_parts_that_it_uses(name, unused):
    program = f"import sys; from trio_longpoll import {name}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {f"trio_longpoll.{part}" for part in unused} & set(loaded)


def test_errors_are_named_as_users_import_them():
    errors = [name for name in trio_longpoll.__all__ if name.endswith("Error")]
    assert {getattr(trio_longpoll, name).__module__ for name in errors} == {"trio_longpoll"}


if __name__ == "__main__":
    print(*surface(), sep="\n")
