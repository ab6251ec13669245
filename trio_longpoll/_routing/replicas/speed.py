"""How long one replica takes to answer, beside the others that do the same work.

This is the one place that judges a replica slow. Policies and reports both read it here.

One costly request must not make a replica look slow, and a router may have seen only a few of its
replies. So *slowness* is worked out on logarithms, where an outlier weighs little, and only the
part of it that the pool's usual scatter cannot explain is believed. It fades with time, since a
replica that is avoided has no other way to show that it has recovered.

An attempt that has no answer yet, or was given up, shows that the replica takes at least that
long. That *floor* under its reply time holds until its next answer. It lapses while the replica is
idle, so that one call at a time finds out whether it hangs.
"""

from math import exp, inf, log, sqrt

import attrs

#: Seconds in which a peak of latency, or the logarithm of a slowness, decays to 1/e.
DECAY = 10.0
#: Added to every time before it is compared, since differences below it are noise.
JITTER = 0.001
#: Times that differ by less than this factor count as equal.
NOTICEABLE = 1.5
#: About how many recent replies of one replica count, and how many are enough to go by.
REPLIES = 16
ENOUGH = REPLIES // 2
#: After this many tries have gone unanswered, the pause before the next begins to double.
PROMPT_TRIES = 4
LONGEST_PAUSE = 60.0


@attrs.define(eq=False)
class Baseline:
    """A pool's usual reply time, as a mean and a variance of logarithms."""

    mean: float = log(JITTER)
    variance: float = 0.0
    seconds: float = JITTER
    #: A wait for an answer is *long* from this many seconds on. None is, before the first answer.
    long: float = inf
    answered_at: float = -inf
    #: Whether a long wait has passed in which no replica answered, and when an answer last ended
    #: such a hang. An attempt from before then is no evidence against its own replica.
    hangs: bool = False
    hang_ended_at: float = -inf
    _samples: int = 0

    def add(self, seconds: float, expected: float, now: float) -> float:
        """Take in a reply time, and return by how much its logarithm is above the usual.

        ``expected`` is the excess that its replica had so far. That is a difference between
        replicas, and no part of the scatter.
        """
        self._samples = min(self._samples + 1, 8 * REPLIES)
        excess = log(seconds + JITTER) - self.mean
        self.mean += excess / self._samples
        self.seconds, self.answered_at = exp(self.mean), now
        if self.hangs:
            self.hangs, self.hang_ended_at = False, now
        self.long = 3 * self.seconds + 0.02
        if self._samples == 1:
            return 0.0
        self.variance += ((excess - expected) ** 2 - self.variance) / self._samples
        return excess


@attrs.define(eq=False)
class Speed:
    """What is known of one replica's reply times."""

    #: When it last took in a reply, and the moving average of their times.
    learnt_at: float = -inf
    mean: float = 0.0
    highest: float = 0.0
    #: Whether ``slowness`` can be other than 1, which spares most choices a look at the clock.
    seems_slow: bool = False
    #: The mean excess over the baseline, and the number of recent replies that it rests on.
    _excess: float = 0.0
    _replies: float = 0.0
    _believed: float = 0.0
    #: The floor, in seconds and as a multiple of the usual time.
    _floor: float = 0.0
    _floor_slowness: float = 1.0
    _floor_lapses_at: float = -inf
    #: Tries in a row that went unanswered, and when the last of them was given up.
    _unanswered: int = 0
    _tried_at: float = -inf

    def answered(self, baseline: Baseline, seconds: float, now: float) -> None:
        """Take in a good reply."""
        # Earlier replies fade only until this call began. Else one long call would outweigh them
        # all, although it may be long only because this process was paused.
        kept = exp(min(0, self.learnt_at - (now - seconds)) / DECAY)
        self.highest = max(seconds, self.highest * exp((self.learnt_at - now) / DECAY))
        self.learnt_at = now
        self.mean = self.mean + (seconds - self.mean) / 4 if self.mean else seconds
        if now - seconds < baseline.hang_ended_at:  # A hang of the pool makes no one replica slow.
            baseline.add(seconds, 0, now)
        else:
            replies = self._replies = (1 - 1 / REPLIES) * kept * self._replies + 1
            self._excess += (baseline.add(seconds, self._excess, now) - self._excess) / replies
            proved = self._excess - sqrt(baseline.variance / replies)
            self._believed = proved if exp(proved) > NOTICEABLE else 0.0
        self.clear_floor()

    def clear_floor(self) -> None:
        self._floor, self._floor_slowness, self._unanswered = 0.0, 1.0, 0
        self.seems_slow = self._believed > 0

    def takes_at_least(self, baseline: Baseline, seconds: float) -> bool:
        """Take in a wait that has had no answer, and return whether that is news."""
        if is_news := seconds > max(self.mean, baseline.seconds):
            self.seems_slow, self._floor = True, max(self._floor, seconds)
            self._floor_slowness = self._floor / baseline.seconds
        return is_news

    def gave_up(self, baseline: Baseline, seconds: float, now: float) -> None:
        """Take in an attempt that ended unanswered, and put off the next try."""
        if self.takes_at_least(baseline, seconds):
            # Attempts that were in flight together are one try, and a try tells against this
            # replica only if the pool has answered something since the last.
            if self._tried_at <= min(now - seconds, baseline.answered_at):
                self._unanswered += 1
                self._tried_at = now
            doublings = min(max(0, self._unanswered - PROMPT_TRIES), REPLIES)
            self._floor_lapses_at = now + min(seconds * 2**doublings, LONGEST_PAUSE)

    def try_again(self) -> None:
        """Let the floor lapse now."""
        self._floor_lapses_at = -inf

    def recent_mean(self, now: float, busy: bool) -> float | None:
        if self._has_floor(now, busy):
            return self._floor
        # Forgetting in proportion lets a replica that was slow once have another try soon.
        return self.mean if now - self.learnt_at <= 10 * (self.mean + JITTER) else None

    def peak(self, now: float, busy: bool) -> float | None:
        floor = self._floor if self._has_floor(now, busy) else None
        if self.learnt_at == -inf:
            return floor
        return max(floor or 0, self.highest * exp((self.learnt_at - now) / DECAY))

    def slowness(self, now: float, busy: bool) -> float:
        """How many times as long as usual the replica can be trusted to take; at least 1."""
        believed = exp(self._believed * exp((self.learnt_at - now) / DECAY))
        floor = self._floor_slowness if self._has_floor(now, busy) else 1.0
        return max(believed if believed > NOTICEABLE else 1.0, floor)

    def last_slowness(self) -> float:
        """What it last showed, if that was enough to be avoided. This does not fade."""
        floor = 1.0 if self._unanswered == 1 else self._floor_slowness  # It may be a user's Stop.
        return max(exp(self._excess) if self._believed else 1.0, floor)

    def _has_floor(self, now: float, busy: bool) -> bool:
        return self._floor > 0 and (busy or now < self._floor_lapses_at)
