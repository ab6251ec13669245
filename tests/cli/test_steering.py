import json

import pytest
import trio

from tests.cli.running import finish, open_command, state_of
from trio_longpoll import Access, SourceUnavailableError, open_client, open_server
from trio_longpoll._cli.program import parse_arguments
from trio_longpoll._cli.steering import edit_settings

KEY = "_services/llm"
STEERED = {"split": {"v2": 1}, "drained": ["1"]}


OPTIONS = parse_arguments(["configure", "llm"])


@pytest.fixture
async def cli(cli, host):
    host.notify_changed({f"replicas/llm/{id}": {"address": id, "version": f"v{id}"} for id in "12"})
    return cli


async def settings_in(source):
    return (await state_of(source)).get(KEY)


async def test_split_and_drain_change_their_own_field_and_no_other(cli, host):
    host.notify_changed({KEY: {"hedge": None, "from_a_later_release": 1}})
    code, out, err = await cli("split", "llm", "v1=87.5%", "v2=12.5")
    assert (code, err) == (0, "") and out.startswith("llm: split v1 88%, v2 12% at ")
    code, out, err = await cli("drain", "llm", "1", "1", "--json")
    assert (code, err) == (0, "")
    assert json.loads(out)["settings"] == await settings_in(host)
    assert await settings_in(host) == {
        "hedge": None,
        "from_a_later_release": 1,
        "split": {"v1": 87.5, "v2": 12.5},
        "drained": ["1"],
    }


async def test_undoing_everything_leaves_no_key(cli, host):
    await cli("split", "llm", "v1=1")
    await cli("drain", "llm", "1")
    assert (await cli("split", "llm", "--clear"))[1].startswith("llm: no split at ")
    assert await settings_in(host) == {"drained": ["1"]}
    assert (await cli("drain", "llm", "1", "--undo"))[1].startswith("llm: nothing drained at ")
    assert KEY not in await state_of(host)


async def test_edits_made_at_once_are_all_kept(network, host):
    async def drain(id):
        def change(settings):
            return {"drained": [*settings.get("drained", []), id]}

        async with open_client(server.url) as client:
            await edit_settings(client, OPTIONS, change)

    ids = list("abcdefghijkl")
    async with open_server(host) as server, trio.open_nursery() as nursery:
        for id in ids:
            nursery.start_soon(drain, id)
    assert sorted((await settings_in(host))["drained"]) == ids


async def test_an_edit_that_never_wins_the_race_gives_up(autojump_clock, host):
    def change(_):
        host.notify_changed({KEY: {"slow_start": trio.current_time()}})
        return {"drained": ["1"]}

    with pytest.raises(SourceUnavailableError, match="nothing was changed"):
        await edit_settings(host, OPTIONS, change)
    assert "drained" not in await settings_in(host)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("split llm", "or --clear"),
        ("split llm v1=1 --clear", "or --clear"),
        ("split llm v1", "as in v1=90"),
        ("split llm =1", "as in v1=90"),
        ("split llm v1=-1", "as in v1=90"),
        ("split llm v1=nan", "as in v1=90"),
        ("split llm v1=1e99", "the share of 'v1'"),
        ("split llm v1=0 v2=0", "above 0"),
        ("split llm v1=1 v1=2", "more than once"),
        ("split llm V1=100", "give one to 'v1' or 'v2', or pass --force"),
        ("split llm v1=0 v3=100", "no listed version"),
        ("split lml v1=100", "no listed version of 'lml'"),
        ('put _services/llm {"split":{"V1":100}}', "no listed version"),
        ("configure llm", "or --clear"),
        ("configure llm attempt_timeout", "as in attempt_timeout=30"),
        ("configure llm attempt_timeout=2s", "in seconds"),
        ("configure llm attempt_timeout=1e308", "attempt_timeout"),
        ("configure llm attempt_timeout=NaN", "attempt_timeout"),
        ("configure llm timeout=2", "no field 'timeout'"),
        ("configure llm --clear timeout", "no field 'timeout'"),
        ("configure llm hedge={} hedge=null", "more than once"),
        ("configure llm hedge={} --clear hedge", "both"),
        ("configure llm --clear drained", "split and drain"),
        ("drain llm", "REPLICA"),
        ("drain l/m 1", "slash"),
    ],
)
async def test_bad_arguments_write_nothing(cli, host, words, cause):
    code, out, err = await cli(*words.split())
    assert (code, out) == (2, "") and cause in err
    assert await settings_in(host) is None


@pytest.mark.parametrize("value", [[], {"drained": "2"}])
async def test_a_drain_writes_over_a_malformed_value_only_by_force(cli, host, value):
    host.notify_changed({KEY: value})
    code, _, err = await cli("drain", "llm", "1")
    assert code == 2 and "--force" in err
    assert await settings_in(host) == value
    assert (await cli("drain", "llm", "1", "--force"))[0] == 0
    assert await settings_in(host) == {"drained": ["1"]}


async def test_a_bad_field_holds_up_no_edit_of_another(cli, host):
    host.notify_changed({KEY: {"slow_start": "soon"}})
    for words in ["drain llm 1", "split llm v2=1", "configure llm hedge=null"]:
        assert (await cli(*words.split()))[0] == 0
    assert await settings_in(host) == STEERED | {"slow_start": "soon", "hedge": None}


async def test_a_split_for_versions_to_come_is_written_by_force(cli, host):
    assert (await cli("split", "llm", "v3=1", "--force"))[::2] == (0, "")
    assert (await cli("put", KEY, '{"split": {"v3": 1}, "hedge": {}}'))[::2] == (0, "")
    assert await settings_in(host) == {"split": {"v3": 1}, "hedge": {}}


async def test_a_split_is_checked_against_the_records_of_the_same_file(cli, host, tmp_path):
    state = {KEY: {"split": {"v3": 1}}, "replicas/llm/3": {"address": "3", "version": "v3"}}
    (path := tmp_path / "a.json").write_text(json.dumps(state))
    assert (await cli("load", path))[0] == 0
    path.write_text(json.dumps(state | {KEY: {"split": {"v1": 1}}}))
    assert (await cli("load", path, "--prune", "replicas/"))[0] == 2
    assert await settings_in(host) == {"split": {"v3": 1}}


async def test_configure_changes_the_fields_that_it_names_and_no_other(cli, host):
    host.notify_changed({KEY: STEERED | {"slow_start": 1, "old": 1, "fail_fast": True}})
    words = "configure llm attempt_timeout=30 hedge={} --clear slow_start --clear old"
    code, out, err = await cli(*words.split())
    assert (code, err) == (0, "")
    assert out.startswith("llm: attempt_timeout = 30, hedge = {}, slow_start cleared, old cleared")
    tuned = {"attempt_timeout": 30, "hedge": {}, "fail_fast": True}
    assert await settings_in(host) == STEERED | tuned


async def test_put_keeps_the_split_and_the_drains(host, server):
    host.notify_changed({KEY: STEERED | {"slow_start": 1}})
    async with open_command("put", KEY, '{"attempt_timeout": 30}', "--url", server.url) as child:
        assert await finish(child) == (0, "")
    assert await settings_in(host) == STEERED | {"attempt_timeout": 30}


@pytest.mark.parametrize(
    ("state", "left"),
    [
        ({KEY: {"hedge": {}}}, STEERED | {"hedge": {}}),
        ({KEY: {"drained": []}}, STEERED | {"drained": []}),
        ({"_services/web": {}}, STEERED),
    ],
)
async def test_load_keeps_the_split_and_the_drains_that_it_does_not_name(
    cli, host, tmp_path, state, left
):
    host.notify_changed({KEY: STEERED | {"slow_start": 1}})
    (tmp_path / "a.json").write_text(json.dumps(state))
    for _ in range(2):
        assert (await cli("load", tmp_path / "a.json", "--prune", "_services/"))[::2] == (0, "")
        assert await settings_in(host) == left


async def test_a_put_of_settings_holds_to_what_it_expects(cli, host):
    snapshot_id = host.notify_changed({KEY: STEERED})
    assert (await cli("put", KEY, "{}", "--expect-absent"))[0] == 4
    assert (await cli("put", KEY, '{"slow_start": 1}', "--expect", snapshot_id))[0] == 0
    assert (await cli("put", KEY, '{"slow_start": 2}', "--expect", snapshot_id))[0] == 4
    assert await settings_in(host) == STEERED | {"slow_start": 1}


@pytest.mark.parametrize("names", [[KEY], ["--prefix", "_services/"]])
async def test_a_split_or_a_drain_is_deleted_only_by_force(cli, host, names):
    host.notify_changed({KEY: STEERED})
    code, _, err = await cli("delete", *names)
    assert code == 2 and "--force" in err and await settings_in(host) == STEERED
    assert (await cli("delete", *names, "--force"))[0] == 0
    assert await settings_in(host) is None


async def test_a_split_mends_a_bad_split(cli, host):
    host.notify_changed({KEY: {"split": "v1"}})
    assert (await cli("split", "llm", "v1=1"))[0] == 0
    assert await settings_in(host) == {"split": {"v1": 1}}


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ("split llm v1=9 v3=1 v4=0", "no replica of 'llm' has version 'v3'"),
        ("drain llm \x1b[31m", "'llm' lists no replica '\\x1b[31m'"),
        ("drain llm 1 2", "every replica of 'llm' is drained"),
        ("drain llm 1 --undo", "'1' of 'llm' was not drained"),
    ],
)
async def test_a_likely_slip_is_done_with_a_warning(cli, words, warning):
    code, out, err = await cli(*words.split())
    [line] = err.splitlines()
    assert code == 0 and warning in line and "\x1b" not in out + err


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("replicas/llm/3", {"adress": "x"}, 'it has no "address"'),
        ("replicas/llm/3", {"address": "x", "version": 1.10}, "version must be a string"),
        (KEY, {"attempt_timeout": "2s"}, "attempt_timeout"),
        (KEY, {"slow_start": 10**400}, "slow_start"),
        (KEY, {"drained": "1"}, "drained must be a list"),
        (KEY, {"drain": ["1"]}, "no field 'drain'"),
        (KEY, [], "must be an object"),
        ("replicas/llm/3", {"address": "x", "version": 2}, None),
        (KEY, {"drained": ["1"]}, None),
        ("replicas/readme", "text", None),
    ],
)
async def test_put_and_load_write_what_routers_cannot_use_only_by_force(
    cli, host, tmp_path, key, value, cause
):
    (tmp_path / "state.json").write_text(json.dumps({key: value}))
    for command in (("put", key, json.dumps(value)), ("load", tmp_path / "state.json")):
        host.notify_changed(remove=[key])
        if cause:
            code, _, err = await cli(*command)
            assert code == 2 and cause in err and "--force" in err
            assert key not in await state_of(host)
        assert (await cli(*command, *["--force"] * bool(cause)))[::2] == (0, "")
        assert (await state_of(host))[key] == value


async def test_a_token_for_the_settings_alone_may_edit_them_and_no_others(cli, host):
    access = Access({"deploy": {"token": "t", "read": [KEY], "write": [KEY]}})
    async with open_server(host, port=0, access=access) as server:
        connection = ("--url", server.url, "--token", "t")
        assert (await cli("drain", "llm", "9", *connection))[::2] == (0, "")
        assert (await cli("drain", "web", "9", *connection))[0] == 5
        code, _, err = await cli("split", "llm", "V1=1", *connection)
        assert code == 5 and "let the token read 'replicas/llm/', or pass --force" in err
    assert await settings_in(host) == {"drained": ["9"]}
    assert "_services/web" not in await state_of(host)
