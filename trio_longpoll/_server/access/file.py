"""Named tokens from a TOML file, which is read again when it changes."""

import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Protocol

from ..._core.tasks.nursery import open_hidden_nursery
from ..._files import Document, FollowedFile, parse
from .grants import read_grants
from .tokens import Access

logger = logging.getLogger("trio_longpoll.server")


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
