"""Following keys without a receive loop: values, views and callbacks."""

import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from types import MappingProxyType
from typing import Any, NoReturn, TypeVar, overload

import msgspec
import trio

from ._core.arguments import check_mapping, check_prefixes
from ._core.errors import SourceUnavailableError
from ._core.listening.last_good import LastGood
from ._core.listening.listener import Listener
from ._core.source import Source, backend_of
from ._core.state.batch import Batch
from ._core.tasks.guard import refuse_asyncio
from ._core.tasks.nursery import open_hidden_nursery
from ._core.value import Cell, Value, cell_of

logger = logging.getLogger("trio_longpoll.value")

T = TypeVar("T")


@overload
def open_value(
    source: Source,
    key: str,
    *,
    type: type[T],
    default: None,
    wait: bool = ...,
    keep_on_reset: bool = ...,
    require_valid: bool = ...,
) -> AbstractAsyncContextManager[Value[T | None]]: ...
@overload
def open_value(
    source: Source,
    key: str,
    *,
    type: type[T],
    default: T = ...,
    wait: bool = ...,
    keep_on_reset: bool = ...,
    require_valid: bool = ...,
) -> AbstractAsyncContextManager[Value[T]]: ...
@overload
def open_value(
    source: Source,
    key: str,
    *,
    type: Any = ...,
    default: Any = ...,
    wait: bool = ...,
    keep_on_reset: bool = ...,
    require_valid: bool = ...,
) -> AbstractAsyncContextManager[Value[Any]]: ...
@asynccontextmanager
async def open_value(
    source: Source,
    key: str,
    *,
    type: Any = Any,
    default: Any = ...,
    wait: bool = True,
    keep_on_reset: bool = False,
    require_valid: bool = True,
) -> AsyncIterator[Value[Any]]:
    """Follow one key as a :class:`Value`, for the length of an ``async with`` block.

    Args:
        type: What to convert each value to: an attrs class, a dataclass, or anything else that
            ``msgspec.convert`` takes. A value that does not fit is logged and counted, and the
            last good one is kept, as :attr:`Value.stale` shows. A client's ``cache`` keeps that
            one across restarts.
        default: The value while the key is absent. Without one, entering the block waits until
            the key has a value, and a removal keeps the last.
        wait: If false, start on the cache's value or the default rather than wait for the source.
        keep_on_reset: Ignore a removal that comes from a ``reset``, so that a host that restarts
            empty reverts nothing.
        require_valid: If false, and the value does not fit and there is no last good one, start on
            the default, or wait for a good value, rather than raise.

    Raises:
        ValueError: On entering: the key's value does not fit ``type``, and no earlier one is known.
    """
    refuse_asyncio()
    if default is ... and not wait:
        raise ValueError(f"wait=False needs a default for {key!r} to start on")
    msgspec.inspect.type_info(type)  # An unusable type fails here, not as every value being bad.
    hub = backend_of(source).hub
    last_good = hub.last_good or LastGood()
    # Whether the source has said anything, whether the value reflects what it last said, and
    # whether the value is one that was published.
    heard = current = has_good = False

    def convert(raw: Any) -> Any:
        try:
            return raw if type is Any else msgspec.convert(raw, type, str_keys=True)
        except (msgspec.ValidationError, TypeError, ValueError) as error:
            raise ValueError(f"the value of {key!r} does not fit {type!r}: {error}") from None

    def recall() -> Any:
        """The last good value of an earlier run, or else the default."""
        nonlocal has_good
        for raw in last_good.recall(key):
            with suppress(ValueError):
                found, has_good = convert(raw), True
                return found
        has_good = False
        return default

    value: Value[Any] = Value(recall())
    cell = cell_of(value)

    def take(batch: Batch) -> None:
        nonlocal heard, current, has_good
        if has_good and not heard:
            cell.set(recall())  # The key may have been removed on purpose since we began.
        if (update := batch.changed.get(key)) is not None:
            try:
                cell.set(convert(update.value))
                last_good.remember(key, repr(type), update.value)
                current = has_good = True
            except ValueError as error:
                current = False
                hub.bad_values += 1
                logger.error("ignoring a value of %r: %s", key, error.__context__)
        elif not heard:
            # An absent key that has a last good value was taken by a reset.
            if has_good and not keep_on_reset:
                cell.set(default)
                has_good = False
            current = default is not ... and not has_good
        elif key in batch.removed:
            current = default is not ... and not (keep_on_reset and batch.reset)
            if current:
                cell.set(default)
        heard = True

    async def is_ready(batch: Batch) -> bool:
        if current or has_good or not require_valid:
            return value.value is not ...
        if key in batch.changed:
            # The bad value may come from a client's cache, and have been mended since. Ask the
            # server before raising, or the program could never start again.
            with suppress(SourceUnavailableError):
                batch = await source.get(key)
            try:
                if key in batch.changed:
                    convert(batch.changed[key].value)
            except ValueError as error:
                raise ValueError(
                    f"{error}; publish one that fits, or remove the key. "
                    "To start without it, pass require_valid=False"
                ) from None
        return False

    cell.is_stale = lambda: not current or _is_cut_off(source)
    async with _following(source.listen(key), take, cell, wait, is_ready):
        yield value


@asynccontextmanager
async def open_view(
    source: Source,
    *keys: str,
    prefixes: Iterable[str] = (),
    wait: bool = True,
    keep_on_reset: bool = False,
) -> AsyncIterator[Value[Mapping[str, Any]]]:
    """Follow keys and prefixes as a :class:`Value` that holds an immutable mapping of them.

    The mapping is replaced once a batch, so keys read from one ``view.value`` are consistent.
    Each replacement copies it: to follow a very large, busy state, use :meth:`Source.listen`.

    Args:
        wait: If false, start empty rather than wait for the source.
        keep_on_reset: Ignore removals that come from a ``reset``. A client's ``cache`` keeps those
            keys across restarts.
    """
    refuse_asyncio()
    prefixes = tuple(check_prefixes(prefixes))
    last_good = backend_of(source).hub.last_good or LastGood()
    state: dict[str, Any] = {}
    view: Value[Mapping[str, Any]] = Value(MappingProxyType({}))

    cell = cell_of(view)
    heard = False
    # Keys that a reset removed, and that the view still has.
    kept: set[str] = set()

    def take(batch: Batch) -> None:
        nonlocal heard
        if keep_on_reset and not heard:
            state.update(
                (key, value)
                for key, _, value in last_good
                if key in keys or key.startswith(prefixes)
            )
            kept.update(state)
        heard = True
        if keep_on_reset and batch.reset:
            for key in state.keys() & batch.removed:
                kept.add(key)
                last_good.remember(key, "view", state[key])
        else:
            for key in batch.removed:
                state.pop(key, None)
                kept.discard(key)
        for key in kept.intersection(batch.changed):
            kept.remove(key)
            last_good.discard(key, "view")
        state.update((key, update.value) for key, update in batch.changed.items())
        cell.set(MappingProxyType(state.copy()))

    cell.is_stale = lambda: not heard or bool(kept) or _is_cut_off(source)
    async with _following(source.listen(*keys, prefixes=prefixes), take, cell, wait):
        yield view


def _is_cut_off(source: Source) -> bool:
    return backend_of(source).hub.freshness.reason is not None


@asynccontextmanager
async def _following(
    listener: Listener,
    take: Callable[[Batch], None],
    cell: Cell[Any],
    wait: bool,
    is_ready: Callable[[Batch], Awaitable[bool]] | None = None,
) -> AsyncIterator[None]:
    """Pass each batch to ``take``. Entering waits for the first, and then until ``is_ready``."""

    async def follow() -> None:
        async for batch in listener:
            take(batch)

    try:
        with listener:
            if not wait:
                await trio.lowlevel.checkpoint()
            with suppress(trio.WouldBlock):
                take(batch := await listener.receive() if wait else listener.receive_nowait())
                while is_ready is not None and not await is_ready(batch):
                    take(batch := await listener.receive())
            async with open_hidden_nursery() as nursery:
                nursery.start_soon(follow)
                yield
    finally:
        cell.end(lambda: trio.ClosedResourceError("the block that fed this value has ended"))


async def run_callbacks(
    source: Source,
    callbacks: Mapping[str, Callable[[Any], object]],
    *,
    on_removed: Callable[[str], object] | None = None,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> NoReturn:
    """Call each key's callback with its current value and every later one, until cancelled.

    Callbacks run one at a time on the calling task, and may be async. An error from one comes out
    of this call. Under ``nursery.start``, it has started once the current values are delivered.

    Args:
        on_removed: Called with each of the keys that is removed.
    """
    callbacks = dict(check_mapping(callbacks, "callbacks"))
    for key, callback in callbacks.items():
        if not callable(callback):
            raise TypeError(f"the callback for {key!r} is not callable: {callback!r}")

    async def call(callback: Callable[[Any], object], argument: object) -> None:
        if inspect.iscoroutine(result := callback(argument)):
            await result

    async def deliver(batch: Batch) -> None:
        for key, update in batch.changed.items():
            await call(callbacks[key], update.value)
        if on_removed is not None:
            for key in sorted(batch.removed):
                await call(on_removed, key)

    with source.listen(*callbacks) as listener:
        await deliver(await listener.receive())
        task_status.started()
        while True:
            await deliver(await listener.receive())
