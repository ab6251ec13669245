"""Making the functions of ``blocking`` from those of ``aio``, with their types.

The classes of both add nothing but methods to the same handles, so a method of ``aio`` also runs on
an object of ``blocking``. There its waits block the thread, and it never has to suspend.
"""

import inspect
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from types import GenericAlias
from typing import Any, Concatenate, ParamSpec, TypeVar, get_origin

from .blocks import BlockingBlock
from .forks import Reopener
from .handles import Handle, let_reopen

P = ParamSpec("P")
T = TypeVar("T")


def waits(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The blocking form of an async method."""

    def run(*args: Any, **options: Any) -> Any:
        try:
            method(*args, **options).send(None)
        except StopIteration as end:
            return end.value
        raise RuntimeError(f"{method.__qualname__} must wait only through its handle")

    return _described(run, method, method.__annotations__["return"])


def makes(
    method: Callable[Concatenate[Any, P], Handle[Any]], gives: Callable[..., T]
) -> Callable[Concatenate[Any, P], T]:
    """The form of a method that returns an object of ``blocking`` in place of one of ``aio``."""

    def make(*args: Any, **options: Any) -> Any:
        return _recast(method(*args, **options), gives)

    return _described(make, method, gives)


def enters(
    method: Callable[Concatenate[Any, P], AbstractAsyncContextManager[Any]], gives: Callable[..., T]
) -> Callable[Concatenate[Any, P], AbstractContextManager[T]]:
    """Like ``opens``, for a method."""
    return opens(method, gives)


def opens(
    function: Callable[P, AbstractAsyncContextManager[Any]],
    gives: Callable[..., T],
    after_fork: Mapping[str, object] | None = None,
) -> Callable[P, AbstractContextManager[T]]:
    """The form for ``with`` of a function that is for ``async with``.

    Args:
        after_fork: If given, a forked child enters the block again, with these arguments changed.
    """

    def make(*args: Any, **options: Any) -> Any:
        if isinstance(options.get("prefixes"), Iterator):  # They may be needed twice.
            options["prefixes"] = list(options["prefixes"])
        block: Any = function(*args, **options)

        def wrap(*given: object) -> object:
            if isinstance(handle := _recast(block.wrap(*given), gives), Handle):
                let_reopen(handle, reopener)
            return handle

        reopener = None
        if after_fork is not None:
            reopener = Reopener(partial(make, *args, **{**options, **after_fork}))
        made = BlockingBlock(block.portal, block.opening, wrap, block.timeout, root=block.root)
        made.reopener = reopener
        return made

    return _described(make, function, GenericAlias(AbstractContextManager, (gives,)))


def _recast(made: object, gives: Any) -> object:
    if isinstance(made, Handle):
        made.__class__ = get_origin(gives) or gives
    return made


def _described(
    function: Callable[..., Any], original: Callable[..., object], returns: object
) -> Callable[..., Any]:
    # functools.wraps would lead documentation tools to the original, and they would call it async.
    function.__name__, function.__qualname__ = original.__name__, original.__qualname__
    function.__module__, function.__doc__ = "trio_longpoll.blocking", original.__doc__
    vars(function)["__signature__"] = inspect.signature(original).replace(return_annotation=returns)
    function.__annotations__ = original.__annotations__ | {"return": returns}
    return function
