import contextvars
import gc
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import trio

from tests.support.batches import values
from tests.support.programs import free_port, open_child
from trio_longpoll import blocking, open_host, open_server


def run(url, program):
    """Run a program in which ``url`` is set, and return the lines that it prints."""
    head = "import os, signal, sys, trio\nfrom trio_longpoll import blocking\nurl = sys.argv[1]\n"
    command = [sys.executable, "-W", "ignore", "-c", head + textwrap.dedent(program), url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_many_threads_share_a_router_and_each_gets_its_own_reply(url, work):
    def call(number):
        return router.call(number), router.last_replica().id

    with (
        blocking.open_client(url) as client,
        blocking.open_router(client, "work", work.transport) as router,
        ThreadPoolExecutor(20) as pool,
    ):
        assert list(pool.map(call, range(500))) == [(n, "a") for n in range(500)]
        assert router.last_replica() is None


def test_each_call_sees_its_own_context_and_leaves_nothing_behind(url, work):
    async def read():
        return variable.get()

    def call():
        variable.set(mine := threading.Event())
        assert router.call(read) is mine
        return weakref.ref(mine)

    variable = contextvars.ContextVar("variable")
    with (
        blocking.open_client(url) as client,
        blocking.open_router(client, "work", work.transport) as router,
    ):
        replies = [contextvars.Context().run(call) for _ in range(3)]
        client.listen().close()  # The trio thread has now finished with the last call.
        gc.collect()
        assert [reply() for reply in replies] == [None] * 3


def test_listeners_values_and_chunks_can_be_iterated_over(url, work):
    with blocking.open_client(url) as client, blocking.open_value(client, "n", default=0) as number:
        for each in number.eventual_values():
            if each == 3:
                break
            client.publish({"n": each + 1})
        with client.listen("n") as listener:
            assert values(next(iter(listener))) == {"n": 3}
        with blocking.open_router(client, "work", work.transport) as router:
            with pytest.raises(StopIteration), router.stream([1, 2]) as chunks:  # noqa: PT012
                assert list(chunks) == [1, 2]
                next(chunks)
            assert router.statistics().in_flight == 0


def test_a_value_is_read_while_the_trio_thread_is_held_up(url, work):
    held, released, answers = threading.Event(), threading.Event(), []
    with (
        blocking.open_client(url) as client,
        blocking.open_value(client, "rps", default=1) as rps,
        blocking.open_router(client, "work", work.transport) as router,
    ):
        router.submit(1).add_done_callback(
            lambda _: (held.set(), answers.append(released.wait(20)))
        )
        held.wait(60)
        assert (rps.value, rps.stale, router.statistics().calls) == (1, False, 1)
        released.set()
    assert answers == [True]


def test_a_callback_may_submit_but_is_told_not_to_block(url, work):
    def on_done(_):
        try:
            router.call("blocking")
        except RuntimeError as error:
            outcome.set_result((str(error), router.submit("submitted")))

    outcome = Future()
    with (
        blocking.open_client(url) as client,
        blocking.open_router(client, "work", work.transport) as router,
    ):
        router.submit(1).add_done_callback(on_done)
        message, submitted = outcome.result(20)
        assert "would block a trio thread" in message
        assert submitted.result() == "submitted"


async def test_a_trio_program_is_told_not_to_block(url):
    with pytest.raises(RuntimeError, match="use trio_longpoll itself"):
        blocking.open_client(url).__enter__()


def test_a_block_that_fails_is_logged_and_raises_when_it_is_left(url, work, caplog):
    with blocking.open_client(url) as client:
        with (  # noqa: PT012
            pytest.raises(ZeroDivisionError),
            blocking.open_router(client, "work", work.transport) as router,
        ):
            router.submit(1).add_done_callback(lambda _: 1 / 0)
            while True:
                try:
                    router.call(2)
                except trio.ClosedResourceError:
                    break
            client.publish({"still": "open"})
            while not caplog.records:  # The router refuses calls before it has finished closing.
                client.get("still")
        assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


def test_ctrl_c_cancels_the_call_frees_its_slot_and_leaves_the_client_usable(url):
    program = """
        import threading
        from trio_longpoll.transports.local import LocalTransport

        async def hold(request):
            try:
                while request == "hold":
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                    await trio.sleep(5)
                return request
            except trio.Cancelled:
                print("cancelled")
                raise

        with blocking.open_client(url) as client:
            with blocking.open_router(client, "work", LocalTransport({"here": hold})) as router:
                try:
                    router.call("hold")
                except KeyboardInterrupt:
                    print(router.statistics().in_flight, router.call("next"))
            try:
                with client.lease(600) as lease:
                    client.publish({"leased": 1}, lease=lease)
                    raise KeyboardInterrupt
            except KeyboardInterrupt:
                print(list(client.get("leased").changed))
    """
    assert run(url, program) == ["cancelled", "0 next", "[]"]


def test_a_client_that_is_never_closed_lets_the_interpreter_exit(url):
    program = """
        def batches():  # The interpreter closes this as it exits, when threads have stopped.
            with blocking.open_client(url) as client, client.listen("a") as listener:
                yield from listener

        suspended = batches()
        next(suspended)
        client = blocking.open_client(url).__enter__()
        client.publish({"a": 1})
        print(blocking.open_value(client, "a").__enter__().value)
    """
    assert run(url, program) == ["1"]


def test_after_a_fork_clients_values_and_routers_work_and_the_rest_is_the_parents(url):
    program = """
        from trio_longpoll.transports.local import LocalTransport

        async def pid(request):
            return os.getpid()

        with (
            blocking.open_client(url) as client,
            blocking.open_value(client, "a", default=0, wait=False) as a,
            blocking.open_view(client, prefixes=iter(["a"])) as view,
            blocking.open_router(client, "work", LocalTransport({"here": pid})) as router,
            client.lease(60) as lease,
            client.listen("a") as listener,
        ):
            client.publish({"a": 1}, lease=lease)
            connected = client.connected
            for generation in (2, 3):
                if child := os.fork():
                    os.waitpid(child, 0)
                    print(a.wait_value(3), lease.lost if generation == 2 else "", flush=True)
                    break
                for use in (lambda: lease.lost, listener.receive):
                    try:
                        use()
                    except RuntimeError as error:
                        assert "before the process forked" in str(error)
                    else:
                        raise AssertionError
                a.wait_value(generation - 1)
                client.publish({"a": generation})
                view.wait_value({"a": generation})
                print(router.call(None) == os.getpid(), connected.wait_value(True), flush=True)
    """
    assert run(url, program) == ["True True", "True True", "3 ", "3 False"]


async def test_a_child_that_cannot_reach_the_server_reads_its_parents_value_until_it_can():
    program = """if True:
        import os, sys
        from trio_longpoll import blocking

        with (
            blocking.open_client(sys.argv[1]) as client,
            blocking.open_value(client, "closed", default=False) as closed,
        ):
            print(flush=True)
            input()
            if child := os.fork():
                os.waitpid(child, 0)
            else:
                print(closed.value, closed.stale, flush=True)
                print(closed.wait_value("new"), closed.value, flush=True)
    """
    port = free_port()
    command = (sys.executable, "-c", program, f"http://127.0.0.1:{port}")
    async with open_host() as host, open_child(*command, stdin=subprocess.PIPE) as child:
        await host.publish({"closed": True})
        async with open_server(host, port=port):
            await child.read_line()
        await child.process.stdin.send_all(b"\n")
        assert await child.read_line() == "True True"
        await host.publish({"closed": "new"})
        async with open_server(host, port=port):
            assert await child.read_line() == "new new"
            assert await child.process.wait() == 0


def test_the_faces_can_be_imported_where_there_is_no_fork():
    program = "import os, trio, asyncio, concurrent.futures; del os.register_at_fork, os.fork; "
    subprocess.run([sys.executable, "-c", f"{program}import trio_longpoll.blocking"], check=True)
