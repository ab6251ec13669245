"""Reads that never pass old values off as the current state.

A relay that is cut off from its source goes on answering from its last copy. That suits a program
that must keep running, but a command's output or decision would be wrong without a sign of it.
"""

from collections.abc import Mapping, Sequence

from .._core.errors import SourceUnavailableError
from .._core.listening.topics import names_of
from .._core.source import Source, backend_of
from .._core.state.batch import Update
from .output import warn


class StaleError(SourceUnavailableError):
    """The server answered, but is cut off from its source."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}, so its state may be out of date; try again, or another --url")


async def read(
    source: Source, *keys: str, prefixes: Sequence[str] = (), allow_stale: bool = False
) -> Mapping[str, Update]:
    if not keys and not prefixes:
        return {}
    found = (await source.get(*keys, prefixes=prefixes)).changed
    if (reason := source.statistics().stale_reason) is not None:
        if not allow_stale:
            raise StaleError(reason)
        warn(f"this may be out of date: {reason}")
    return found


async def read_unleased(
    source: Source, *keys: str, prefixes: Sequence[str] = (), allow_stale: bool = False
) -> Mapping[str, Update]:
    """Like ``read``, without the keys that are under a lease."""
    if not keys and not prefixes:
        return {}
    # Only the client's feed tells of staleness, so first read any one key of these through it.
    await read(source, keys[0] if keys else f"{prefixes[0]}-", allow_stale=allow_stale)
    return (await backend_of(source).get_unleased(names_of(keys, prefixes))).changed


def values_of(found: Mapping[str, Update]) -> dict[str, object]:
    return {key: update.value for key, update in found.items()}
