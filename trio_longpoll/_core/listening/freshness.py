"""Whether a source's copy of the state is current."""

from collections.abc import Callable


class Freshness:
    """Whether a source is cut off from its upstream, why, and since when.

    A client or an etcd source goes on serving what it last saw while it is cut off. Its feed says
    so here, and servers, statistics and followed values pass that on.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        #: None while the source is current.
        self.reason: str | None = None
        #: Called, with no arguments, whenever ``reason`` has changed. They must not raise.
        self.observers: list[Callable[[], object]] = []
        self._now = now
        self._since: float | None = None

    def seconds(self) -> float:
        """For how long the source has been stale, or zero. This works from any thread."""
        since = self._since
        return 0.0 if since is None else self._now() - since

    def mark_stale(self, reason: str, age: float = 0.0) -> None:
        """``age`` is for how long it has been so already. The earliest start is kept."""
        since = self._now() - age
        self._since = since if self._since is None else min(self._since, since)
        self._set(reason)

    def mark_current(self) -> None:
        self._since = None
        self._set(None)

    def _set(self, reason: str | None) -> None:
        if reason != self.reason:
            self.reason = reason
            for observer in list(self.observers):
                observer()
