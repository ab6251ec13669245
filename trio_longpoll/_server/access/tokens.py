"""The named tokens of one or more servers, given in Python or in a file. They can be replaced."""

import logging
import os
from collections.abc import AsyncIterator, Callable, Container, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Protocol, final

import attrs

from ..._core.tasks.nursery import open_hidden_nursery
from ..._files import Document, FollowedFile, parse
from .grants import Grants, narrowed, read_grants

logger = logging.getLogger("trio_longpoll.server")


class GrantObserver(Protocol):
    """A server that goes by a table of tokens."""

    def check_grants(self, grants: Grants) -> None: ...
    def end_feeds_of(self, token_digests: Container[bytes]) -> None: ...


@attrs.define(eq=False, repr=False)
class TokenTable:
    """The current grants, and the servers to tell when they change."""

    grants: Grants
    observers: list[GrantObserver] = attrs.Factory(list)


@final
class Access:
    """Named tokens, each with the prefixes that it may read and write.

    Pass it as the ``access`` of :func:`open_server` or :func:`asgi_app`. To keep the tokens in a
    file, use :func:`open_access`. Only their digests are held.

    Args:
        tokens: For each name, a mapping with ``token`` (or ``token_sha256``, in hex), and the lists
            of prefixes ``read`` and ``write``. A prefix ends at a whole segment of a key, unless
            it ends in ``*``. A list that is left out allows nothing, and the empty prefix is every
            key.

    Raises:
        TypeError, ValueError: An entry is wrong. The message never shows a token.
    """

    def __init__(self, tokens: Mapping[str, Mapping[str, Any]]) -> None:
        self._table = TokenTable(read_grants(tokens))

    def __repr__(self) -> str:
        return f"<trio_longpoll.Access for {[grant.name for grant in self._table.grants.values()]}>"

    def replace(self, tokens: Mapping[str, Mapping[str, Any]]) -> None:
        """Put other tokens in place of all the present ones. Call it on the servers' trio thread.

        It holds at once, also for requests that are still arriving. The streams and polls of a
        token end if it is withdrawn or may read less than before. If this raises, nothing changes.
        """
        table, grants = self._table, read_grants(tokens)
        for server in table.observers:
            server.check_grants(grants)
        changed, table.grants = narrowed(table.grants, grants), grants
        for server in table.observers:
            server.end_feeds_of(changed)


def table_of(access: Access) -> TokenTable:
    """Unwrap the tokens, for a server."""
    return access._table  # noqa: SLF001


@asynccontextmanager
async def open_access(path: str | os.PathLike[str]) -> AsyncIterator[Access]:
    """Give the :class:`Access` in a TOML file, and follow the file for an ``async with`` block.

    A change holds within a second. One that takes an entry, a field or a prefix out holds once the
    file has been still for five seconds, since a half-written file looks the same. If the file
    breaks or goes missing, that is logged and the last good tokens stay.

    Raises:
        OSError: The file cannot be read at the start.
        ValueError: It is not a good access file at the start.
    """
    file = SecretsFile(path, "access file", "tokens", read_grants)
    access = Access(await file.start())
    async with open_hidden_nursery() as nursery:
        nursery.start_soon(file.follow, access, logger, name="follow the access file")
        yield access


class Holder(Protocol):
    def replace(self, tables: Document, /) -> None: ...


class SecretsFile:
    """A followed TOML file of named secrets. No error shows a secret.

    Args:
        check: Raises TypeError or ValueError if the file's tables are not good.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        what: str,
        holds: str,
        check: Callable[[Document], object],
    ) -> None:
        self._name, self._holds = f"{what} {path}", holds
        self._file = FollowedFile(path, partial(read_checked, check))

    async def start(self) -> Document:
        try:
            return await self._file.start()
        except ValueError as error:
            raise ValueError(f"{self._name}: {error}") from None

    async def follow(self, holder: Holder, log: logging.Logger) -> None:
        def take(tables: Document) -> None:
            holder.replace(tables)
            log.info("read the %s again", self._name)

        def complain(problem: str) -> None:
            log.error("the last good %s stay; %s: %s", self._holds, self._name, problem)

        await self._file.follow(take, complain)


def read_checked(check: Callable[[Document], object], content: bytes) -> Document:
    tables: Document = parse(content, "toml", secret=True)
    try:
        check(tables)
    except TypeError as error:
        problem = str(error)
    else:
        return tables
    raise ValueError(problem)
