"""The promises of a source, through ``trio_longpoll.aio`` and ``trio_longpoll.blocking``."""

from functools import partial

import pytest
import trio

from tests.bridge.faces import open_face
from tests.conformance.suite import JSONConformance, Quota, started
from tests.support.batches import values
from trio_longpoll import open_host, open_server
from trio_longpoll._bridge.handles import unwrap
from trio_longpoll._bridge.portal import Job
from trio_longpoll._core.source import backend_of


class Backend:
    """The suite's way behind a source's back, carried over to the client's thread."""

    def __init__(self, client):
        self._portal, inner = unwrap(client.real)
        self._backend = backend_of(inner)

    def __getattr__(self, name):
        async def call(*arguments):
            job = Job(self._portal, partial(getattr(self._backend, name), *arguments))
            return await trio.to_thread.run_sync(job.wait)

        return call


class TestFaces(JSONConformance):
    @pytest.fixture(params=["aio", "blocking"])
    async def face(self, request):
        async with open_face(request.param) as face:
            yield face

    @pytest.fixture
    async def source(self, face):
        async with (
            open_host(history=True) as host,
            open_server(host, port=0) as server,
            face.open_client(server.url) as client,
        ):
            client._backend = Backend(client)
            yield client

    # These are about trio's own cancellation and threads. tests/bridge has the faces' versions.
    test_a_cancelled_receive_loses_nothing = None
    test_a_publish_cancelled_before_it_starts_applies_nothing = None
    test_every_call_is_a_checkpoint = None
    test_another_thread_is_told_of_from_thread = None

    # The faces have no run_callbacks.
    test_values_views_and_callbacks_follow = None

    async def test_values_and_views_follow(self, face, source):
        await source.publish({"quota": Quota(1), "p/a": 1})
        async with (
            face.open_value(source, "quota", type=Quota) as quota,
            face.open_view(source, prefixes=["p/"]) as view,
        ):
            assert (quota.value, view.value, quota.stale) == (Quota(1), {"p/a": 1}, False)
            await source.publish({"quota": {"rps": 2}, "p/a": 2, "p/b": 2})
            await quota.wait_value(Quota(2))
            await view.wait_value({"p/a": 2, "p/b": 2})
        assert (quota.value, quota.stale) == (Quota(2), True)

    async def test_a_receive_that_times_out_loses_nothing(self, source):
        async with await started(source.listen("a")) as listener:
            with pytest.raises(TimeoutError):
                await listener.receive(timeout=0.001)
            await source.publish({"a": 1})
            await source.get("a")
            assert values(await listener.receive(timeout=0)) == {"a": 1}

    async def test_a_publish_with_no_time_left_applies_nothing(self, source):
        await source.publish({"warm": 1})
        with pytest.raises(TimeoutError):
            await source.publish({"a": 1}, timeout=0)
        await source.publish({"warm": 2})
        assert not (await source.get("a")).changed
