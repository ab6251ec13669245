"""Failover: asking one of several peers that can all give the same answer.

Calls go to one peer until it fails, and then to the next, so a healthy peer keeps its warm
connections and a dead one costs only the call that finds it dead. The rules:

- A peer that is silent gets only a share of the timeout, which leaves time to ask another.
- A call that may have been applied is made again only if that does no harm. Otherwise it waits
  out the whole timeout, since no other peer can be asked.
- The timeout measures silence. A peer that shows progress gets as long as it needs.
- After each round of the peers comes a random delay, no shorter than a busy peer has asked for.
"""

import math
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

import trio

from .._core.errors import AuthError, SourceUnavailableError
from .._core.tasks.backoff import Backoff

Peer = TypeVar("Peer")
T = TypeVar("T")

#: A peer that was silent for this long when its caller gave up is not asked first again.
SUSPECT_SECONDS = 0.5


class BusyError(SourceUnavailableError):
    """A peer has turned a call away for now, and has said when to come back."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after

    def delay(self) -> float:
        """How long to stay away. Callers that were refused together must not return together."""
        return self.retry_after * random.uniform(1, 1.5)


class AccessLostError(AuthError, SourceUnavailableError):
    """Credentials that were good are refused.

    That may pass, as when a server has read an access file that was half written. So it counts as
    an outage too, and whatever waits for an absent source, such as a lease's renewal, tries again.
    """


class Turn:
    """One peer's turn at a call. It owns the time at which that peer is given up."""

    def __init__(self, deadline: float, patience: float, timeout: float, repeatable: bool) -> None:
        #: When the whole call is given up.
        self.deadline = deadline
        self.heard_at = trio.current_time()
        self.scope = trio.CancelScope()
        self._patience = patience
        self._timeout = timeout
        self._repeatable = repeatable
        self.sent = False

    @property
    def sent(self) -> bool:
        """Whether the peer may have the request. Set it just before sending."""
        return self._sent

    @sent.setter
    def sent(self, sent: bool) -> None:
        self._sent = sent
        committed = sent and not self._repeatable
        patience = math.inf if committed else self._patience
        self.scope.deadline = min(self.deadline, self.heard_at + patience)

    def note_progress(self) -> None:
        """The peer has taken or sent some bytes, so the timeout starts anew."""
        self.heard_at = trio.current_time()
        self.deadline = self.heard_at + self._timeout
        self.sent = self._sent


class Failover(Generic[Peer]):
    """Chooses the peer that is asked first.

    Args:
        peers: In order of preference. Errors name them by ``str``.
        name: What errors call all of them together, such as ``"etcd"``.
        first: The index of the peer to begin with.
        final: Errors that every peer would repeat, although they are SourceUnavailableErrors.
        persistent: Whether to keep asking until the timeout, whatever the peers answer. If false,
            a call that every peer has failed is tried again only if one is busy, or if none can be
            reached, as during a restart. It then stops at half of the timeout, so that a relay can
            report the failure before its own caller times out.
        on_failure: Called with each peer that is passed over.
    """

    def __init__(
        self,
        peers: Sequence[Peer],
        timeout: float,
        *,
        name: str,
        first: int = 0,
        final: tuple[type[Exception], ...] = (),
        persistent: bool = True,
        on_failure: Callable[[Peer], None] = lambda _: None,
    ) -> None:
        self.peers = peers
        self.timeout = timeout
        #: How long one peer may be silent, where another could be asked instead.
        self.patience = timeout / min(len(peers), 3)
        self.current = peers[first]
        self._name = name
        self._final = final
        self._persistent = persistent
        self._on_failure = on_failure

    def pass_over(self, peer: Peer) -> None:
        """Ask the next peer first from now on, unless another call has moved on already."""
        self._on_failure(peer)
        if peer is self.current:
            self.current = self.peers[(self.peers.index(peer) + 1) % len(self.peers)]

    async def ask(
        self,
        attempt: Callable[[Peer, Turn], Awaitable[T]],
        *,
        repeatable: bool = True,
        deadline: float | None = None,
        only: Peer | None = None,
    ) -> T:
        """Run ``attempt`` on one peer after another, until one answers.

        An attempt raises SourceUnavailableError to have its peer passed over. Any other error
        comes out of this call at once.

        Args:
            repeatable: Whether the call does no harm if it is applied twice.
            deadline: When to give up, if the caller has already used some of the timeout.
            only: The one peer to ask, once.

        Raises:
            SourceUnavailableError: It gives each peer's reason, and has the last as its cause.
        """
        started = trio.current_time()
        deadline = started + self.timeout if deadline is None else deadline
        backoff = Backoff(0.05, 0.5)
        failures: dict[Peer, SourceUnavailableError] = {}
        while trio.current_time() < deadline:
            reached, busy_for = False, []
            for _ in self.peers:
                peer = self.current if only is None else only
                turn = Turn(deadline, self.patience, self.timeout, repeatable)
                try:
                    return await self._take_turn(attempt, peer, turn)
                except self._final:
                    raise
                except SourceUnavailableError as error:
                    self.pass_over(peer)
                    if only is not None or (error.maybe_applied and not repeatable):
                        raise
                    if isinstance(error, BusyError):
                        busy_for.append(error.delay())
                    # Keep a peer's earlier error, which explains more than a timeout does.
                    if peer not in failures or not turn.scope.cancelled_caught:
                        failures[peer] = error
                    reached |= turn.sent
                    if turn.scope.cancelled_caught:
                        # Any bytes that moved before the silence have extended the deadline.
                        deadline = turn.deadline
                if trio.current_time() >= deadline:
                    break
            retry_at = trio.current_time() + max(backoff.next_delay(), min(busy_for, default=0))
            may_clear = (busy_for or not reached) and retry_at <= started + self.timeout / 2
            if not (self._persistent or may_clear):
                break
            await trio.sleep_until(min(retry_at, deadline))

        errors = list(failures.values())
        why = "; ".join(map(str, errors)) or "earlier calls took all of that time"
        waited = round(trio.current_time() - started, 1)
        message = f"{self._name} is unavailable after {waited:g} s: {why}"
        raise SourceUnavailableError(message) from (errors[-1] if errors else None)

    async def _take_turn(
        self, attempt: Callable[[Peer, Turn], Awaitable[T]], peer: Peer, turn: Turn
    ) -> T:
        try:
            with turn.scope:
                return await attempt(peer, turn)
        except trio.Cancelled:
            # A caller whose own timeout is shorter would else ask one silent peer every time.
            if trio.current_time() - turn.heard_at > min(SUSPECT_SECONDS, self.timeout / 10):
                self.pass_over(peer)
            raise
        outcome = "; the outcome is unknown" if turn.sent else ""
        raise SourceUnavailableError(f"{peer} did not answer in time{outcome}", turn.sent)
