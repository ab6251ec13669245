import json
import subprocess

import pytest

from tests.cli.running import finish, open_command, state_of
from trio_longpoll import Access, Replica, lead, open_client, open_host, open_server, register

KEPT = {
    "flags/shop": {"closed": True},
    "replicas/llm/fixed": {"address": "http://127.0.0.1:1", "version": "v1"},
    "_services/llm": {"split": {"v1": 1}, "drained": ["a"], "attempt_timeout": 30},
    "_services/web": {"split": {"none listed yet": 1}},
}
LEASED = {"leader", "replicas/llm/a", "_routers/llm/r"}


@pytest.fixture
async def live(host):
    """A state with a leader, a registered replica and a router's report."""
    host.notify_changed(KEPT)
    async with (
        lead(host, "leader"),
        register(host, "llm", Replica("a", "http://127.0.0.1:2")),
        host.lease(600) as lease,
    ):
        await host.publish({"_routers/llm/r": {"format": 1}}, lease=lease)
        yield host


async def test_a_restored_backup_has_no_dead_replica_and_lets_a_leader_be_elected(live, server):
    async with open_command("export", "--url", server.url) as export:
        backup = b"".join([data async for data in export.process.stdout])
    async with open_host() as new, open_server(new, port=0) as other:
        async with open_command("load", "-", "--url", other.url, stdin=subprocess.PIPE) as load:
            await load.process.stdin.send_all(backup)
            await load.process.stdin.aclose()
            assert await finish(load) == (0, "")
        assert await state_of(new) == KEPT
        async with open_client(other.url) as client, lead(client, "leader"):
            assert "leader" in await state_of(new)


async def test_leased_keys_are_exported_only_if_asked_for(cli, live):
    assert json.loads((await cli("export", "--prefix=replicas/"))[1]).keys() <= KEPT.keys()
    assert json.loads((await cli("export", "--no-leased"))[1]) == KEPT
    assert json.loads((await cli("export", "--leased"))[1]).keys() == KEPT.keys() | LEASED


async def test_a_backup_that_holds_leased_keys_loads_only_as_it_is_told(cli, live, tmp_path):
    (backup := tmp_path / "backup.json").write_text((await cli("export", "--leased"))[1])
    async with open_host() as new, open_server(new, port=0) as server:
        code, _, err = await cli("load", backup, "--url", server.url)
        assert code == 2 and "--skip-leased" in err and all(key in err for key in LEASED)
        assert await state_of(new) == {}
        assert (await cli("load", backup, "--url", server.url, "--skip-leased"))[0] == 0
        assert await state_of(new) == KEPT
        assert (await cli("load", backup, "--url", server.url, "--force"))[0] == 0
        assert await state_of(new) == await state_of(live)


async def test_a_restore_brings_back_what_it_holds_and_prunes_no_leased_key(cli, live, tmp_path):
    before = await state_of(live)
    (backup := tmp_path / "backup.json").write_text((await cli("export"))[1])
    changed = {"split": {"v2": 1}, "drained": ["b"], "hedge": {}}
    live.notify_changed({"_services/llm": changed, "extra": 1}, remove=["flags/shop"])
    assert (await cli("load", backup, "--prune", ""))[::2] == (0, "")
    assert await state_of(live) == before


async def test_a_file_takes_no_key_out_of_its_lease(cli, host, tmp_path):
    (path := tmp_path / "a.json").write_text('{"online/ann": 2, "other": 2}')
    async with host.lease(600) as lease:
        await host.publish({"online/ann": 1}, lease=lease)
        code, _, err = await cli("load", path)
    assert code == 2 and "'online/ann'" in err and "'other'" not in err
    assert await state_of(host) == {}


async def test_a_token_that_may_only_write_can_load(cli, host, tmp_path):
    (path := tmp_path / "a.json").write_text('{"flags/a": 1}')
    access = Access({"deploy": {"token": "t", "write": ["flags/"]}})
    async with open_server(host, port=0, access=access) as server:
        assert (await cli("load", path, "--url", server.url, "--token", "t"))[::2] == (0, "")
    assert await state_of(host) == {"flags/a": 1}
