"""A token that was good and is refused later, as while an access file is half written."""

import pytest
import trio

from tests.cli.running import finish, open_command
from tests.support.batches import values
from tests.support.serving import open_served
from trio_longpoll import (
    Access,
    AuthError,
    Replica,
    lead,
    open_client,
    open_server,
    open_value,
    register,
)

GOOD = {"shop": {"token": "t", "read": [""], "write": [""]}}
WITHDRAWN = {}
NO_RIGHTS = {"shop": {"token": "t", "read": ["other/"]}}
READ_ONLY = {"shop": {"token": "t", "read": [""]}}


@pytest.mark.parametrize(("cut", "cause"), [(WITHDRAWN, "401"), (NO_RIGHTS, "may not read")])
async def test_a_value_goes_stale_with_the_cause_and_then_catches_up(
    network, host, mode, caplog, cut, cause
):
    access = Access(GOOD)
    host.notify_changed({"a": 1})
    async with (
        open_served(host, {"access": access}, token="t", mode=mode) as client,
        open_value(client, "a") as value,
    ):
        for before in (1, 2):
            caplog.clear()
            access.replace(cut)
            host.notify_changed({"a": before + 1})
            await trio.sleep(600)
            assert (value.value, value.stale) == (before, True)
            assert cause in client.statistics().stale_reason
            assert caplog.text.count(cause) == 1
            access.replace(GOOD)
            await value.wait_value(before + 1)
            assert not value.stale


@pytest.mark.parametrize("cut", [WITHDRAWN, NO_RIGHTS, READ_ONLY])
@pytest.mark.parametrize("relayed", [False, True])
async def test_a_replica_is_listed_again(network, host, cut, relayed):
    access = Access(GOOD)
    async with (
        open_served(host, {"access": access}, token="t") as upstream,
        open_server(upstream if relayed else host, port=0, token="r") as relay,
        open_client(relay.url, token="r") as downstream,
        register(downstream if relayed else upstream, "s", Replica("a", "here")),
    ):
        access.replace(cut)
        await trio.sleep(60)
        assert host.statistics().keys == 0
        access.replace(GOOD)
        await trio.sleep(60)
        assert list(values(await host.get(prefixes=[""]))) == ["replicas/s/a"]


async def test_a_leader_outlasts_a_short_refusal_while_its_writes_are_refused(network, host):
    access = Access(GOOD)
    async with (
        open_served(host, {"access": access}, token="t") as client,
        lead(client, "leader") as leadership,
    ):
        access.replace(WITHDRAWN)
        with pytest.raises(AuthError, match="401"):
            await leadership.publish({"a": 1})
        await trio.sleep(4)
        access.replace(GOOD)
        await trio.sleep(60)
        await leadership.publish({"a": 1})


async def test_a_command_outlasts_the_refusal_of_its_token_and_logs_the_cause(host):
    access = Access(GOOD)
    host.notify_changed({"a": "before"})
    async with (
        open_server(host, port=0, access=access) as server,
        open_command("watch", "a", "--json", "--url", server.url, "--token", "t") as watch,
    ):
        assert "before" in await watch.read_line()
        access.replace(WITHDRAWN)
        log = b""
        with trio.fail_after(60):
            async for data in watch.process.stderr:
                if b"401" in (log := log + data):
                    break
        host.notify_changed({"a": "after"})
        access.replace(GOOD)
        assert "after" in await watch.read_line()
        watch.process.terminate()
        await finish(watch)
    assert b"401" in log and b"shutting down" not in log
