"""The timed loops. Ray's interpreter runs the same ones, so they need only the standard library."""

import math
from time import perf_counter

VALUE_BYTES = 200


def value_of(number):
    """The value of a numbered change."""
    return f"change-{number}-".ljust(VALUE_BYTES, "x")


def percentile(samples, percent):
    """By nearest rank: with under 100 samples, the 99th is the largest."""
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]


class Tally:
    """Counts the listeners that have the current change, and checks that it is what they got."""

    def __init__(self, listeners, event_class):
        self._listeners = listeners
        self._event_class = event_class

    def expect(self, value):
        """Return an event that is set at the last receipt."""
        self._value, self._missing, self._event = value, self._listeners, self._event_class()
        return self._event

    def receive(self, value):
        if value != self._value or not self._missing:
            raise RuntimeError(f"a listener got {value!r}, which is old or has come twice")
        self._missing -= 1
        if not self._missing:
            self.last_receipt = perf_counter()
            self._event.set()


async def mean_seconds(step, seconds):
    """The mean time of ``await step(number)``, over ``seconds`` and after a fifth of that."""
    number = 0
    for span in (seconds / 5, seconds):
        first, start, elapsed = number, perf_counter(), 0
        while elapsed < span:
            number += 1
            await step(number)
            elapsed = perf_counter() - start
    return elapsed / (number - first)


class ClosedLoop:
    """Callers that each make their next call when their last returns, after a warm-up."""

    def __init__(self, seconds):
        self.latencies = []
        self._seconds = seconds
        self._start = perf_counter() + seconds / 3

    async def caller(self, call):
        before = perf_counter()
        while before < self._start + self._seconds or not self.latencies:
            await call()
            after = perf_counter()
            if after > self._start:
                self.latencies.append(after - before)
                self._end = after
            before = after

    def summary(self):
        rate = len(self.latencies) / (self._end - self._start)
        return {"rate": rate, "p50": percentile(self.latencies, 50)}
