"""The named tokens of one or more servers, which can be replaced while they run."""

from collections.abc import Mapping
from typing import Any, Protocol, final

from .grants import Grants, read_grants


class GrantObserver(Protocol):
    """A server that goes by a table of tokens."""

    def check_grants(self, grants: Grants) -> None:
        """Raise if it cannot take these."""

    def change_grants(self, before: Grants, after: Grants) -> None: ...


class TokenTable:
    """The current grants, and the servers to tell when they change."""

    def __init__(self, grants: Grants) -> None:
        self.grants = grants
        self.observers: list[GrantObserver] = []

    def replace(self, grants: Grants) -> None:
        """Give every server the new grants or, if one refuses them, none."""
        for observer in self.observers:
            observer.check_grants(grants)
        before, self.grants = self.grants, grants
        for observer in self.observers:
            observer.change_grants(before, grants)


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
        self._table.replace(read_grants(tokens))


def table_of(access: Access) -> TokenTable:
    """Unwrap the tokens, for a server."""
    return access._table  # noqa: SLF001
