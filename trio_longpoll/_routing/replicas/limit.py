"""How many calls a replica can really work on, whatever its record says.

Most servers take any number of requests, and queue them inside. Under overload that queue grows
until every request waits longer than its caller does: the server is fully busy, and no one gets an
answer. The cure is to keep the queue in the router, which can choose whom to serve.

So there is no limit until calls are seen to suffer, and then one that keeps the replica's reply
time near a *target*. After each *round* of answers, the limit is cut if they took longer than the
target, and else it grows. It is gone again at the record's capacity, or once no call has gone
without a slot for a while.

Callers also leave for reasons of their own, as when a user presses Stop, and a busy engine is
slower than an idle one without queueing anything. So neither sign counts alone. The limit begins
when the share of the callers who leave, times how much slower the replica has become than when it
was *calm*, is large; or when it answers no one at all. A caller who has waited longer than any
answer took counts for more, since that is how a queue shows. Callers who leave together count as
one, since that is how the end of a client's process shows.

Once one replica has been seen to queue, the others in its pool are held to what they have, and so
is any that joins them. Those that keep up get more with each round.

Times are to the first byte, and a cut spares the streams that are flowing, so those count neither
way however long they last.
"""

from bisect import insort
from math import exp, inf, log, sqrt
from statistics import fmean

import attrs

from .speed import DECAY, ENOUGH, JITTER, NOTICEABLE, REPLIES

#: The target is this share of the time that callers were seen to wait.
SHARE_OF_PATIENCE = 1 / 3


@attrs.define(eq=False)
class Times:
    """Some reply times, as logarithms: those of late, and those with no queue."""

    count: int = 0
    recent: float = 0.0
    #: The answers that had the fewest calls ahead of them, the newest first among equals.
    calmest: list[tuple[int, int, float]] = attrs.Factory(list)

    def add(self, seconds: float, ahead: int, memory: int = REPLIES) -> float:
        time = log(seconds + JITTER)
        self.count += 1
        self.recent += (time - self.recent) / min(self.count, memory)
        if self.count <= ENOUGH or ahead <= self.calmest[-1][0]:
            insort(self.calmest, (ahead, -self.count, time))
            del self.calmest[ENOUGH:]
        return time

    def shows_a_queue(self, ahead: int, taken: int) -> bool:
        """Whether a call that is sent now will take several times as long, for those ahead of it.

        An answer tells of the queue that its call found, which may have grown since.
        """
        most, slowdown = 2 * NOTICEABLE, exp(self.recent - self.calm())
        has_filled = taken >= most * (self.calmest[0][0] + 1)
        return has_filled and slowdown > NOTICEABLE and slowdown * taken > most * (ahead + 1)

    def calm(self) -> float:
        """The reply time with no queue. If replies vary, this errs on the high side."""
        if not (times := [time for _, _, time in self.calmest]):
            return log(JITTER)
        mean = fmean(times)
        return mean + sqrt(fmean([(time - mean) ** 2 for time in times]) / len(times))


@attrs.define(eq=False)
class Limit:
    """The learned limit of one replica. Mean times are geometric."""

    calls: float = inf
    #: The calls that were given up since its last answer. It may still be working on them.
    abandoned: int = 0
    #: The moving average of the share of its calls that are given up.
    lost_share: float = 0.0
    #: When the limit ends, and whether a timer is set for that.
    lapses_at: float = inf
    is_timed: bool = False
    patience: float = 0.0
    #: It is zero while one tenant floods the replica: then there is to be no queue in it at all.
    target: float = inf
    _times: Times = attrs.Factory(Times)
    _answered_at: float = -inf
    _lost_at: float = -inf
    _round: list[float] = attrs.Factory(list)
    _round_began_at: float = -inf

    def room(self, streams: int) -> float:
        """The limit, less the calls that were given up, which may still be in its own queue."""
        return max(self.calls - self.abandoned, min(self.calls, streams + 1))

    def answered(self, seconds: float, ahead: int, started_at: float, is_of_a_flood: bool) -> None:
        self.abandoned, self._answered_at = 0, started_at + seconds
        self.lost_share = self.lost_share * (1 - 1 / REPLIES) if self.lost_share > JITTER else 0.0
        if self.target or is_of_a_flood:
            time = self._times.add(seconds, ahead)
        # Other tenants' requests may cost far less, or more. A quick one shows that there is room.
        elif log(seconds + JITTER) > (time := self._times.calm()):
            return
        if self.calls < inf and started_at >= self._round_began_at:
            self._round.append(time)

    def adjust(self, taken: int, streams: int, capacity: int, now: float) -> None:
        """End the round if it is complete, with a cut or with growth."""
        if len(self._round) < max(ENOUGH / 2, self.calls - streams):
            return
        if self._is_too_slow(time := fmean(self._round)):
            self._cut(taken, streams, time, now)
            return
        keeps_up = exp(time - self._times.calm()) < sqrt(NOTICEABLE)
        self.calls += max(1, (self.calls - streams) / 4) if keeps_up else 1
        if self.calls >= capacity:
            self.lift()
        self._begin_round(now)

    def keep(self, needed_at: float) -> None:
        """Have the limit last for a while after a time at which it was needed."""
        if self.calls < inf:
            until = needed_at + DECAY + self.patience + exp(self._times.recent)
            self.lapses_at = until if self.lapses_at == inf else max(self.lapses_at, until)

    def lift(self) -> None:
        self.calls = self.target = self.lapses_at = inf

    def lost(
        self, seconds: float, patience: float, slowest: float, taken: int, streams: int, now: float
    ) -> bool:
        """Take in a call that it had for ``seconds``, and whose caller waited for ``patience``.

        Returns whether it has cut the limit because the replica has been seen to queue.
        """
        calm, recent, has_answered = self._times.calm(), self._times.recent, self._times.count > 0
        # A caller who leaves before a calm reply could have come shows nothing. That time gets a
        # margin, unless the replica has gone silent: it may include other routers' queue already.
        if seconds < (1 if now - self._answered_at > patience else NOTICEABLE) * exp(calm):
            return False
        outwaited = seconds >= slowest
        if self.abandoned and not outwaited and now - self._lost_at < seconds / REPLIES:
            return False
        self.abandoned += 1
        is_telling = outwaited and exp(recent) > SHARE_OF_PATIENCE * patience
        self.lost_share += (1 - self.lost_share) / (ENOUGH / 2 if is_telling else REPLIES)
        self.patience, self._lost_at = patience, now
        self.keep(now)
        # Before its first answers, the callers who leave early are all that there is to see.
        answers_no_one = self.abandoned >= (ENOUGH if has_answered else max(ENOUGH, taken))
        time = max(log(seconds), recent)
        slowdown = exp((time if is_telling else recent) - calm)
        is_queueing = has_answered and self.lost_share * slowdown > NOTICEABLE
        if now - seconds >= self._round_began_at and (answers_no_one or is_queueing):
            self.target = min(self.target, SHARE_OF_PATIENCE * patience)
            # Cut twice as deep as usual, since it may first have abandoned calls to get through.
            self._cut(taken, streams, time + log(2), now)
            return is_queueing
        return False

    def follow(self, peer: "Limit", taken: int, streams: int, now: float) -> None:
        """Begin because a peer has. The calls that the peer no longer takes would all come here."""
        if self.calls == inf and now < peer.lapses_at < inf:
            self.target, self.patience = peer.target, peer.patience
            self.calls = max(taken + 1, peer.calls)
            self.keep(now)
            self._begin_round(now)
            if taken > streams and self._is_too_slow(self._times.recent):
                self._cut(taken, streams, self._times.recent, now)

    def share(self, flood: Times, taken: int, streams: int, now: float) -> None:
        """Begin because one tenant, whose times these are, fills a queue that others need too."""
        if self.target:
            self.target, self._times = 0, attrs.evolve(flood, calmest=flood.calmest.copy())
            self._cut(taken, streams, flood.recent, now)

    def _is_too_slow(self, time: float) -> bool:
        """A replica that is as quick as ever has no queue to cut, whatever the target."""
        return exp(time) > max(self.target, NOTICEABLE * exp(self._times.calm()))

    def _cut(self, taken: int, streams: int, time: float, now: float) -> None:
        """Of the calls that wait for an answer, keep about those that it is working on."""
        working = min(exp(self._times.calm() - time), 1 / NOTICEABLE)
        self.calls = streams + max(1, (min(self.calls, taken) - streams) * working)
        self.keep(now)
        self._begin_round(now)

    def _begin_round(self, now: float) -> None:
        self._round.clear()
        self._round_began_at = now
