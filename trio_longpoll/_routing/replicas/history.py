"""The last few hundred attempts in a pool, and the questions that they answer.

A replica is judged only beside others that do the same work, so each pool has a history of its
own. Adding an attempt is cheap. The work is done when a question is asked.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Container, Sequence
from math import inf
from operator import attrgetter
from statistics import fmean, median_low
from typing import Any, Literal, Protocol, TypeAlias

from .speed import ENOUGH, Baseline

KEPT = 256
#: If the longest attempt was cut short, it is taken to have needed this many times as long. A call
#: that was cut short close to its deadline then counts as too slow for that deadline.
BEYOND = 1.15

#: What an attempt says of its replica. ``evidence.py`` has the rules.
Verdict: TypeAlias = Literal["good", "full", "error", "fault"]
#: How many calls an attempt found on its replica, and whose it was.
Arrival: TypeAlias = tuple[int, str | None]


class Entry(Protocol):
    """What a history reads of an attempt."""

    tenant: str | None
    number: int
    judged: int
    verdict: Verdict | None

    @property
    def member(self) -> object: ...


class History:
    """The entries, oldest first, and what is worked out from them."""

    __slots__ = ("added", "baseline", "durations", "entries", "reply_times")

    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=KEPT)
        self.added = 0
        self.baseline = Baseline()
        self.durations = Distribution(self, attrgetter("needed_seconds"))
        self.reply_times = Distribution(self, attrgetter("reply_seconds"))

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.added += 1

    def of_peers(
        self,
        last: Entry,
        tenants: Container[str | None],
        since: int,
        silent: bool,
        is_suspect: Callable[[Any], bool],
    ) -> tuple[int, float]:
        """How the other replicas have done with these tenants' calls, while one's went badly.

        Returns how many have gone well since that attempt, and the share that go badly.
        """
        peers = [
            each
            for each in self.entries
            if each.member is not last.member and each.tenant in tenants and each.verdict
        ]
        # Two sick replicas would each excuse the other, so a minority that fails too is left out.
        members = {each.member for each in peers}
        if 2 * len(suspects := set(filter(is_suspect, members))) < len(members):
            peers = [each for each in peers if each.member not in suspects]
        # When a whole service hangs, calls from just before still end well. They show nothing.
        meanwhile = [each for each in peers if (each.number if silent else each.judged) >= since]
        groups = [peers, meanwhile]
        if silent and self.entries[0].number <= since:
            # Of later calls, those that will go badly may not have ended yet.
            groups.append([each for each in meanwhile if each.number <= last.number])
        rates = [fmean([each.verdict != "good" for each in group]) for group in groups if group]
        return sum(each.verdict == "good" for each in meanwhile), max(rates, default=1)


def sheds_by_load(taken: Sequence[Arrival], shed: Sequence[Arrival], is_held_back: bool) -> bool:
    """Whether a replica answers "too many requests" because it is full.

    It may instead be enforcing one user's own limit. A full replica turns away the calls that
    find it busier than those that it takes, whoever makes them. That holds only roughly while
    calls race each other to it, and closely once they are held back.
    """
    if len(taken) < ENOUGH or len(shed) < (1 if is_held_back else ENOUGH):
        return False
    if is_held_back:
        level, tenant = shed[-1]
        busier = [whose for ahead, whose in list(taken)[-ENOUGH:] if ahead >= level]
        # A tenant's own successes do not show that the limit is that tenant's.
        return len(busier) <= 1 or (tenant is not None and set(busier) == {tenant})
    level, tenants = median_low(ahead for ahead, _ in shed), {tenant for _, tenant in shed}
    busier = [tenant for ahead, tenant in taken if ahead >= level]
    return 4 * len(busier) < len(taken) and tenants.issuperset(busier)


class Distribution:
    """One kind of time in a history.

    Under overload many attempts are given up, and leaving those out would make calls look quicker
    than they are. So each counts as lasting at least as long as it did, by the Kaplan-Meier method:
    its share of the distribution passes to the attempts that lasted longer.
    """

    def __init__(self, history: History, read: Callable[[Entry], float | None]) -> None:
        self._history = history
        self._read = read
        self._due = 1
        self.samples = 0
        #: Times in rising order, and the share of the calls that end within each.
        self._seconds: list[float] = []
        self._shares: list[float] = []
        self._longest_cut_short = 0.0
        self._forget_longest_at = 0

    def quantile(self, share: float, within: float = inf) -> float:
        """The time in which that share ends, of the calls that take no longer than ``within``.

        If all take longer, it is the time of the quickest. With no samples it is zero.
        """
        if self._history.added >= self._due:
            self._estimate()
        if not (count := bisect_right(self._seconds, within)):
            return self._seconds[0] if self._seconds else 0.0
        return self._seconds[bisect_left(self._shares, share * self._shares[count - 1])]

    def _estimate(self) -> None:
        history = self._history
        ordered = sorted((s for s in map(self._read, history.entries) if s is not None), key=abs)
        self.samples, self._due = len(ordered), history.added + 1 + len(history.entries) // 16
        self._seconds, self._shares = [], []
        running = 1.0
        for place, seconds in enumerate(ordered):
            left = len(ordered) - place
            if seconds >= 0 or left == 1:
                running *= 1 - 1 / left
                self._seconds.append(seconds if seconds >= 0 else self._beyond(-seconds))
                self._shares.append(1 - running)

    def _beyond(self, cut_short_at: float) -> float:
        # It is remembered well after it has left the history. To learn it again, the router would
        # have to start more calls that miss their deadlines.
        added = self._history.added
        if cut_short_at > self._longest_cut_short or added > self._forget_longest_at:
            self._longest_cut_short, self._forget_longest_at = cut_short_at, added + 8 * KEPT
        return BEYOND * self._longest_cut_short
