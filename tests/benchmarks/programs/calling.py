"""Callers of replicas: through a router, or straight to a replica or a proxy."""

import random
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import trio
import trio.testing

from trio_longpoll import LongPollError, Replica, Reply, open_host, open_router
from trio_longpoll.transports.http import HTTPTransport, Request

from ..timing import ClosedLoop, percentile, value_of

REQUEST = Request("POST", "/", body=value_of(0).encode())


class RefusedError(Exception):
    """A replica or a proxy answered with an error."""


def check(response):
    if response.status != 200:
        raise RefusedError(f"{response.status} {response.body[:200]!r}")
    if response.body != REQUEST.body:
        raise RuntimeError(f"the echo is wrong: {response.body[:200]!r}")


@asynccontextmanager
async def routed(records, idempotent=False, **settings):
    """Yield a list of one function, which makes a call through a router."""

    async def echo():
        check(await router.call(REQUEST, idempotent=idempotent))

    async with open_host() as host:
        host.notify_changed({f"replicas/echo/{n}": record for n, record in enumerate(records)})
        async with open_router(host, "echo", HTTPTransport(), **settings) as router:
            yield [echo]


@asynccontextmanager
async def direct(addresses):
    """Yield a function for each address, which makes a call on the router's transport alone."""

    async def echo(connection):
        check((await connection.call(REQUEST)).value)

    async with AsyncExitStack() as stack:
        openings = [HTTPTransport().connect(Replica("echo", address)) for address in addresses]
        yield [partial(echo, await stack.enter_async_context(each)) for each in openings]


def reach(addresses=None, **arguments):
    """The way that a job's ``route`` names: the arguments of ``direct``, or of ``routed``."""
    return direct(addresses) if addresses else routed(**arguments)


async def closed_loops(route, concurrencies, seconds):
    summaries = []
    async with reach(**route) as echoes:

        async def counted(echo):
            nonlocal made
            await echo()
            made += 1

        for callers in concurrencies:
            loop, made, cpu = ClosedLoop(seconds), 0, time.process_time()
            async with trio.open_nursery() as nursery:
                for caller in range(callers):
                    nursery.start_soon(loop.caller, partial(counted, echoes[caller % len(echoes)]))
            summaries.append({**loop.summary(), "cpu": (time.process_time() - cpu) / made})
    return summaries


class NoTransport:
    """A transport, and its connection, that does only what the protocol demands."""

    @asynccontextmanager
    async def connect(self, replica):
        yield self

    async def call(self, request):
        await trio.lowlevel.checkpoint()
        return Reply(request, 0)

    async def probe(self):
        return 0


async def time_hinted_call(hint, replicas, calls):
    """The seconds that a call takes with a key, a model or a prefix, once each has been seen."""
    values = {
        "key": [f"user {n}" for n in range(calls)],
        "model": [f"model {n % 5}" for n in range(calls)],
        "prefix": [f"{n} is the subject. " * 50 for n in range(calls // 5)] * 5,
    }[hint]
    async with open_host() as host:
        for n in range(replicas):
            record = {"address": "nowhere", "models": [f"model {n % 5}"]}
            host.notify_changed({f"replicas/echo/{n}": record})
        async with open_router(host, "echo", NoTransport()) as router:
            await trio.testing.wait_all_tasks_blocked()
            for _ in "warming up", "timed":
                start = time.perf_counter()
                for value in values:
                    await router.call(None, **{hint: value})
            return (time.perf_counter() - start) / len(values)


async def open_loop(opening, rate, seconds, seed):
    """The latency of each call of a Poisson load, from when it was due and after a warm-up."""
    latencies, arrivals = [], random.Random(seed)

    async def call(due):
        await echo()
        if due > warm:
            latencies.append(trio.current_time() - due)

    async with opening as [echo], trio.open_nursery() as nursery:
        due = trio.current_time()
        warm = due + seconds / 5
        while due < warm + seconds:
            due += arrivals.expovariate(rate)
            await trio.sleep_until(due)
            nursery.start_soon(call, due)
    return latencies


async def answered_by(deadline, echo):
    """Make a call, and return whether it was answered before its caller gave up."""
    with trio.move_on_at(deadline), suppress(LongPollError, RefusedError, trio.TooSlowError):
        await echo()
        return trio.current_time() <= deadline
    return False


async def offer_load(route, rate, patience, seed, calls=0, window=(0, 0)):
    """Make calls at random times, each of which gives up ``patience`` after it was due.

    Returns how many were lost, how many were answered within the window (in seconds from the
    start), and the 99th percentile of how late they were started.
    """
    arrivals, answers, lags = random.Random(seed), [], []

    async def call(due):
        lags.append(trio.current_time() - due)
        if await answered_by(due + patience, echo):
            answers.append(trio.current_time() - start)

    async with reach(**route) as [echo], trio.open_nursery() as nursery:
        due = start = trio.current_time()
        while calls > 0 or due < start + window[1]:
            calls -= 1
            due += arrivals.expovariate(rate)
            if due > trio.current_time():  # One turn of the loop for each call could not keep up.
                await trio.sleep_until(due)
            nursery.start_soon(call, due)
    return {
        "made": len(lags),
        "lost": len(lags) - len(answers),
        "in window": sum(window[0] <= at < window[1] for at in answers),
        "lag": percentile(lags, 99),
    }


async def call_in_turn(route, patience, calls, seconds):
    """Make one call after another, and stop early if they take more than ``seconds`` in all."""
    made = lost = 0
    async with reach(**route) as [echo]:
        end = trio.current_time() + seconds
        while made < calls and trio.current_time() < end:
            made += 1
            lost += not await answered_by(trio.current_time() + patience, echo)
    return {"made": made, "lost": lost}
