import pytest
import trio

from trio_longpoll import Replica, ReplicaBusyError, ReplicaUnavailableError, Reply
from trio_longpoll.transports.local import LocalTransport

REPLICA = Replica("a", "here", max_ongoing_requests=1)


async def echo(request):
    return request


async def once(request):
    yield request


@pytest.mark.parametrize(
    ("response", "reply"),
    [
        ("plain", Reply("plain", 0)),
        (Reply("bad", failed=True), Reply("bad", 0, True)),
        (Reply("loaded", 7), Reply("loaded", 7)),
    ],
)
async def test_a_handler_returns_a_response_or_a_reply(response, reply):
    async with LocalTransport({"here": echo}).connect(REPLICA) as connection:
        with trio.testing.assert_checkpoints():
            assert await connection.call(response) == reply


async def test_capacity_holds_across_connections_and_follows_the_record():
    transport = LocalTransport({"here": once})
    async with transport.connect(REPLICA) as one, transport.connect(REPLICA) as other:
        async with one.stream(1):
            assert await other.probe() == 1
            with pytest.raises(ReplicaBusyError):
                await other.call(2)
            other.update_replica(Replica("a", "here", max_ongoing_requests=2))
            async with other.stream(2) as reply:
                assert reply.queue_length == 2
        assert await other.probe() == 0


async def test_an_address_is_unavailable_while_it_has_no_handler():
    handlers = {}
    async with LocalTransport(handlers).connect(REPLICA) as connection:
        for attempt in connection.probe, lambda: connection.call(1):
            with pytest.raises(ReplicaUnavailableError, match="'here'") as caught:
                await attempt()
            assert not caught.value.maybe_ran
        handlers["here"] = echo
        assert (await connection.call(1)).value == 1


async def test_a_generators_time_limit_does_not_reach_its_reader(autojump_clock):
    async def slow(request):
        yield 1
        with trio.move_on_after(1):
            await trio.sleep_forever()
        yield 2

    async with LocalTransport({"here": slow}).connect(REPLICA) as c, c.stream(None) as reply:
        assert [chunk async for chunk in reply.value] == [1, 2]


async def test_a_handler_of_the_wrong_kind_is_named():
    for handler in once, str:
        async with LocalTransport({"here": handler}).connect(REPLICA) as connection:
            with pytest.raises(TypeError, match="'here' must be an async function"):
                await connection.call(1)
    async with LocalTransport({"here": echo}).connect(REPLICA) as connection:
        with pytest.raises(TypeError, match="'here' must be an async generator"):
            async with connection.stream(1):
                pytest.fail("entered")


@pytest.mark.parametrize("handlers", [[echo], {"here": 1}])
def test_bad_handlers_are_refused(handlers):
    with pytest.raises(TypeError, match="handler"):
        LocalTransport(handlers)
