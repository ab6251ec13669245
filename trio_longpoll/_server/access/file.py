"""Named tokens from a TOML file, which is read again when it changes."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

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

    def take(tokens: Document) -> None:
        access.replace(tokens)
        logger.info("read the access file %s again", path)

    def complain(problem: str) -> None:
        logger.error("the last good tokens stay; access file %s: %s", path, problem)

    file = FollowedFile(path, read_tokens)
    try:
        access = Access(await file.start())
    except ValueError as error:
        raise ValueError(f"access file {path}: {error}") from None
    async with open_hidden_nursery() as nursery:
        nursery.start_soon(file.follow, take, complain, name="follow the access file")
        yield access


def read_tokens(content: bytes) -> Document:
    """The checked entries of an access file. Raises ValueError, which never shows a token."""
    tokens: Document = parse(content, "toml", secret=True)
    try:
        read_grants(tokens)
    except TypeError as error:
        problem = str(error)
    else:
        return tokens
    raise ValueError(problem)
