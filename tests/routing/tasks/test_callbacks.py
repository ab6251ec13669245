import threading
from collections import Counter
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio

from tests.routing.fleet import is_idle, open_fleet
from trio_longpoll import CallCancelledError, Reply, open_host, open_router


async def asynchronous(_):
    pass


async def test_callbacks_run_in_order_on_the_owner_and_never_inline(autojump_clock):
    ran = []

    def note(name, call):
        ran.append((name, call.result_nowait(), trio.lowlevel.current_task()))

    async with open_fleet("a") as (router, _):
        call = router.submit(None)
        with pytest.raises(trio.WouldBlock):
            call.result_nowait()
        call.add_done_callback(partial(note, 1))
        call.add_done_callback(partial(note, 2))
        await call.result()
        call.add_done_callback(partial(note, 3))
        assert len(ran) < 3
    assert ran == [(name, "a", router.owner) for name in (1, 2, 3)]


async def test_events_come_on_the_owner(autojump_clock):
    tasks = []
    on_event = lambda _: tasks.append(trio.lowlevel.current_task())  # noqa: E731
    async with open_fleet("ab", on_event=on_event) as (router, _):
        assert tasks == [router.owner] * 2


class Threaded:
    """A transport whose calls are finished by threads."""

    def __init__(self):
        self.threads = []

    @asynccontextmanager
    async def connect(self, replica):
        yield self

    async def call(self, request):
        done, token = trio.Event(), trio.lowlevel.current_trio_token()
        self.threads.append(threading.Thread(target=token.run_sync_soon, args=[done.set]))
        self.threads[-1].start()
        await done.wait()
        return Reply(request)

    async def probe(self):
        return None


async def test_callbacks_added_and_calls_finished_by_threads_run_once_on_the_owner():
    ran, transport = Counter(), Threaded()

    def note(thread, call):
        ran[thread, call, trio.lowlevel.current_task()] += 1

    def meddle(thread, calls):
        for call in calls:
            call.add_done_callback(partial(note, thread))
        calls[-1 - thread].cancel()

    async with open_host() as host, open_router(host, "s", transport) as router:
        host.notify_changed({"replicas/s/a": {"address": "a", "max_ongoing_requests": 8}})
        calls = [router.submit(number) for number in range(200)]
        async with trio.open_nursery() as nursery:
            for thread in range(4):
                nursery.start_soon(trio.to_thread.run_sync, meddle, thread, calls)
        assert [await call.result() for call in calls[:-4]] == list(range(196))
    for thread in transport.threads:
        thread.join()
    assert ran == {(thread, call, router.owner): 1 for thread in range(4) for call in calls}


async def test_a_callback_that_races_with_closing_runs_once_or_is_refused():
    ran, accepted, under_way = [], [], threading.Event()

    def add_until_refused(call):
        with suppress(trio.ClosedResourceError):
            for number in range(20_000):
                call.add_done_callback(lambda _, number=number: ran.append(number))
                accepted.append(number)
                under_way.set()

    async with trio.open_nursery() as nursery, open_fleet("a") as (router, _):
        nursery.start_soon(trio.to_thread.run_sync, add_until_refused, router.submit(trio.Event()))
        await trio.to_thread.run_sync(under_way.wait)
    assert ran == accepted


async def test_a_thread_may_cancel_a_call_and_read_statistics_but_not_call():
    async with open_fleet("a") as (router, _):
        call = router.submit(trio.Event())
        assert (await trio.to_thread.run_sync(router.statistics)).in_flight == 1
        for forbidden in partial(router.submit, None), call.result_nowait:
            with pytest.raises(RuntimeError, match=r"trio\.from_thread"):
                await trio.to_thread.run_sync(forbidden)
        await trio.to_thread.run_sync(call.cancel)
        with pytest.raises(CallCancelledError):
            await call.result()
        assert is_idle(router)
    await trio.to_thread.run_sync(call.cancel)


@pytest.mark.parametrize("by_cancellation", [False, True])
async def test_closing_cancels_pending_calls_and_runs_their_callbacks(
    autojump_clock, by_cancellation
):
    ran = []
    with trio.CancelScope() as scope:
        async with open_fleet("a", capacity=1) as (router, fleet):
            calls = [router.submit(trio.Event()) for _ in range(3)]
            await trio.sleep(1)
            calls.append(router.submit(None))
            for call in calls:
                call.add_done_callback(lambda call: call.add_done_callback(ran.append))
            if by_cancellation:
                scope.cancel()
    assert Counter(ran) == Counter(calls)
    assert (fleet["a"].cancelled, fleet["a"].connections) == (1, 0)
    for call in calls:
        with pytest.raises(CallCancelledError, match="router closed"):
            await call.result()
    with pytest.raises(trio.ClosedResourceError):
        calls[0].add_done_callback(print)


async def test_a_deadline_ends_a_call_in_flight_or_waiting(autojump_clock):
    async with open_fleet("a", capacity=1) as (router, _):
        for call in [router.submit(trio.Event(), deadline=deadline) for deadline in (2, 1)]:
            with pytest.raises(trio.TooSlowError):
                await call.result()
        assert trio.current_time() == 2
        assert is_idle(router)


async def test_cancelling_the_wait_or_an_ended_call_loses_no_result(autojump_clock):
    async with open_fleet("a") as (router, fleet):
        fleet["a"].seconds = 2
        call = router.submit(None)
        with trio.move_on_after(1):
            await call.result()
        assert await call.result() == "a"
        call.cancel()
        assert await call.result() == "a"


async def test_a_callback_that_raises_fails_the_block_and_the_rest_still_run(
    autojump_clock, caplog
):
    ran = []
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        async with open_fleet("a") as (router, _):
            call = router.submit(None)
            for callback in lambda _: 1 / 0, lambda _: [][0], ran.append:
                call.add_done_callback(callback)
            await trio.sleep_forever()
    assert ran == [call]
    assert "IndexError" in caplog.text


async def test_the_bodys_exception_wins_over_a_callbacks(autojump_clock, caplog):
    with pytest.raises(KeyError):  # noqa: PT012
        async with open_fleet("a") as (router, _):
            router.submit(trio.Event()).add_done_callback(lambda _: 1 / 0)
            raise KeyError
    assert "ZeroDivisionError" in caplog.text


async def test_an_async_callback_is_refused_even_in_disguise(autojump_clock):
    async with open_fleet("a") as (router, _):
        with pytest.raises(TypeError, match="must be synchronous"):
            router.submit(None).add_done_callback(partial(asynchronous))
    with pytest.raises(TypeError, match="must be synchronous"):
        async with open_fleet("a", on_event=lambda event: asynchronous(event)):
            await trio.sleep_forever()


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
async def test_an_interrupt_in_a_callback_ends_the_block_and_the_others_still_run(error):
    def interrupt(_):
        raise error

    async def main():
        async with open_fleet("a") as (router, _):
            router.submit(trio.Event()).add_done_callback(ran.append)
            router.submit(None).add_done_callback(interrupt)
            await trio.sleep_forever()

    ran = []
    with pytest.raises(error):
        await main()
    assert len(ran) == 1


@pytest.mark.parametrize("submit", [True, False], ids=["submit", "broadcast"])
async def test_ctrl_c_in_a_call_on_another_task_comes_out_as_itself(submit):
    async def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        async with open_fleet("a") as (router, _):
            await (router.submit(interrupt).result() if submit else router.broadcast(interrupt))
