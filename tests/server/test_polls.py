"""The built-in server's long polls, which one task answers."""

from contextlib import AsyncExitStack

import msgspec
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.support.memory import living_tasks
from tests.support.serving import open_raw, read_until
from trio_longpoll import open_server
from trio_longpoll._http.sockets import reactor
from trio_longpoll._server.feeds.frames import Frame


def poll_request(since):
    return f"GET /v1/listen?key=a&since={since} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


async def read_value(link):
    body = (await read_until(link, b"}\n")).partition(b"\r\n\r\n")[2]
    return msgspec.json.decode(body)["changed"]["a"]["value"]


@pytest.fixture
async def open_polls(network, host):
    async with open_server(host) as server, AsyncExitStack() as stack:

        async def open_polls(count):
            request = poll_request(host.notify_changed({"a": 0}))
            opening = [open_raw(server.url, request) for _ in range(count)]
            links = [await stack.enter_async_context(each) for each in opening]
            await wait_all_tasks_blocked()
            return links

        yield open_polls


class Answered(trio.abc.Instrument):
    """Notes how many of some links have an answer, after each step that changes that."""

    def __init__(self, links):
        self.counts = []
        self._links = links
        trio.lowlevel.add_instrument(self)

    def after_task_step(self, task):
        count = sum(not link.is_quiet() for link in self._links)
        if count and count not in self.counts:
            self.counts.append(count)


async def test_a_waiting_poll_has_one_task(open_polls):
    await open_polls(1)
    before = living_tasks()
    await open_polls(20)  # This answers the first.
    assert living_tasks() == before + 19


async def test_polls_are_answered_a_slice_at_a_time(host, open_polls, monkeypatch):
    monkeypatch.setattr(reactor, "BURST", 8)
    links = await open_polls(20)
    answered = Answered(links)
    host.notify_changed({"a": 1})
    await wait_all_tasks_blocked()
    assert answered.counts == [8, 16, 20]
    assert [await read_value(link) for link in links] == [1] * 20
    assert host.statistics().listeners == 0


@pytest.mark.parametrize("size", [1, 60_000, 1_000_000])
async def test_an_answer_of_any_size_arrives_whole_and_the_connection_goes_on(
    host, open_polls, size
):
    (link,) = await open_polls(1)
    for letter in "xy":
        since = host.notify_changed({"a": letter * size})
        assert await read_value(link) == letter * size
        await link.send_all(poll_request(since))
        await wait_all_tasks_blocked()


async def test_a_caller_that_resets_as_its_answer_is_due_harms_no_other(host, open_polls):
    links = await open_polls(3)
    host.notify_changed({"a": 1})
    links.pop(1).reset()
    assert [await read_value(link) for link in links] == [1, 1]
    await wait_all_tasks_blocked()
    assert host.statistics().listeners == 0


async def test_a_failure_to_answer_one_poll_is_that_polls_alone(
    host, open_polls, monkeypatch, caplog
):
    def fail_once(*_):
        monkeypatch.undo()
        raise MemoryError

    first, second = await open_polls(2)
    monkeypatch.setattr(Frame, "as_json", fail_once)
    host.notify_changed({"a": 1})
    statuses = [(await read_until(link, b"\r\n")).split()[1] for link in (first, second)]
    assert sorted(statuses) == [b"200", b"500"]
    assert "failed to answer GET" in caplog.text
    caplog.clear()
