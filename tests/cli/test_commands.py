import io
import json
import socket

import pytest
import trio

from tests.cli.running import state_of
from tests.support.texts import DECEIVING, ORDINARY
from trio_longpoll import Limits, open_server

HOSTILE = "\x1b]0;title\x07\x9b31m\x7f\r\n\u202e\U000e0001é世"


async def test_get_prints_one_value_bare_and_several_by_name(cli, host):
    host.notify_changed({"a": {"rps": 10}, "r/2": None, "r/1 x": "é"})
    assert await cli("get", "a") == (0, '{\n  "rps": 10\n}\n', "")
    listed = 'a = {"rps": 10}\n"r/1 x" = "é"\nr/2 = null\n'
    assert await cli("get", "a", "--prefix", "r/") == (0, listed, "")
    assert await cli("get", "--prefix", "none/") == (0, "", "")


async def test_a_missing_key_is_exit_3_after_the_others_are_printed(cli, host):
    snapshot_id = host.notify_changed({"a": 1})
    code, out, err = await cli("--json", "get", "a", "b")
    assert json.loads(out) == {"key": "a", "value": 1, "snapshot_id": snapshot_id}
    assert (code, err) == (3, "trio-longpoll: there is no key 'b'\n")


@pytest.mark.parametrize("text", ["-1", "null", '"é"', '{"a": [1.5, true]}', str(2**80)])
async def test_put_sets_any_json(cli, host, text):
    code, out, _ = await cli("put", "k", text)
    update = (await host.get("k")).changed["k"]
    assert (code, out, update.value) == (
        0,
        f"set 1 key at {update.snapshot_id}\n",
        json.loads(text),
    )


async def test_put_reads_standard_input(cli, host, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO('["é"]\r\n'.encode("utf-16"))))
    assert (await cli("put", "k", "-"))[0] == 0
    assert await state_of(host) == {"k": ["é"]}


async def test_a_write_that_expects_another_state_is_exit_4(cli, host):
    first = json.loads((await cli("put", "k", "1", "--expect-absent", "--json"))[1])["snapshot_id"]
    assert (await cli("put", "k", "2", "--expect-absent"))[0] == 4
    assert (await cli("put", "k", "3", "--expect", first))[0] == 0
    assert (await cli("put", "k", "4", "--expect", first))[0] == 4
    assert (await cli("put", "k", "5", "--expect", ""))[0] == 4
    assert (await cli("delete", "k", "--expect", first))[0] == 4
    assert await state_of(host) == {"k": 3}


async def test_delete_removes_keys_and_prefixes_in_one_publish(cli, host):
    host.notify_changed({"a": 1, "b": 2, "r/1": 3, "r/2": 4})
    code, out, _ = await cli("delete", "a", "r/1", "absent", "--prefix", "r/", "--json")
    assert (code, json.loads(out)["removed"]) == (0, ["a", "r/1", "r/2"])
    assert (await cli("delete", "a"))[1].startswith("changed nothing at ")
    assert (await state_of(host), host.statistics().publishes) == ({"b": 2}, 2)


async def test_replicas_are_a_table_that_shows_malformed_records(cli, host):
    host.notify_changed({"replicas/s/a": {"address": "http://a", "zone": "eu"}, "replicas/s/b": {}})
    assert (await cli("replicas", "s"))[1].splitlines() == [
        "ID  ADDRESS   CAPACITY  WEIGHT  ZONE  PROBLEM",
        "a   http://a  100       1       eu",
        'b                                     it has no "address"',
    ]
    a, b = map(json.loads, (await cli("replicas", "s", "--json"))[1].splitlines())
    assert (a["id"], a["address"], a["max_ongoing_requests"]) == ("a", "http://a", 100)
    assert b == {"id": "b", "problem": 'it has no "address"'}
    assert (await cli("replicas", "other"))[0] == 3


@pytest.mark.parametrize("flags", [[], ["--json"]])
async def test_an_export_loads_back(cli, host, tmp_path, flags):
    state = {HOSTILE: {HOSTILE: [HOSTILE]}, "n": [2**70, -0.0, 1e-320, 1.0, None], "e": {}}
    host.notify_changed(state)
    (tmp_path / "backup").write_text((await cli("export", *flags))[1], "utf-8")
    host.notify_changed({"extra": 1}, remove=state)
    assert (await cli("load", tmp_path / "backup", "--prune", ""))[0] == 0
    assert repr(sorted((await state_of(host)).items())) == repr(sorted(state.items()))
    assert (await cli("export", "--prefix", "e", "--json"))[1] == '{"e": {}}\n'


@pytest.mark.parametrize("flags", [[], ["--json"], ["--log-level", "debug"]])
async def test_no_key_or_value_sends_control_characters(cli, host, flags):
    record = {"address": HOSTILE, "zone": HOSTILE, "models": [HOSTILE]}
    host.notify_changed({HOSTILE: HOSTILE, f"replicas/s/{HOSTILE}": record})
    for command in [
        ["get", HOSTILE],
        ["get", "--prefix", ""],
        ["get", HOSTILE * 2],
        ["replicas", "s"],
        ["export"],
        ["put", HOSTILE, "1", "--expect-absent"],
        ["export", HOSTILE],
    ]:
        _, out, err = await cli(*command, *flags)
        assert "é世" in out + err
        assert (out + err).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["put", "k", "hello"], "a string needs quotes"),
        (["put", "k", "NaN"], "it holds nan"),
        (["put", "k", '"\\ud800"'], "value of 'k'"),
        (["put", "k", "[" * 500_000], "nests too deep"),
        (["put", "", "1"], "must not be empty"),
        (["put", "\udcff", "1"], "not valid Unicode"),
        (["put", "k"], "required: JSON"),
        (["get"], "name a key"),
        (["get", "k", "--url", "/"], "needs the scheme"),
        (["get", "k", "--timeout", "0"], "timeout must be"),
        (["get", "k", "--tls-ca", "absent.pem"], "--tls-ca absent.pem: No such file"),
        (["get", "k", "--pre", "a"], "unrecognized"),
        (["delete"], "name a key"),
        (["delete", "--prefix", ""], "every key"),
        (["delete", "a", "b", "--expect", "x"], "one key"),
        (["replicas", "a/b"], "slash"),
        (["load", "-", "--watch"], "regular file"),
        (["load", "absent.json"], "absent.json: No such file"),
        (["frobnicate"], "invalid choice"),
        (["--json"], "name a command"),
    ],
)
async def test_bad_input_is_one_line_and_exit_2_and_changes_nothing(cli, host, command, cause):
    host.notify_changed({"a": 1})
    code, out, err = await cli(*command)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert await state_of(host) == {"a": 1}


async def test_tokens_come_from_flags_and_then_variables(cli, host, monkeypatch):
    async with open_server(host, port=0, token="writes", read_token="reads") as server:
        monkeypatch.setenv("TRIO_LONGPOLL_URL", server.url)
        code, _, err = await cli("export")
        assert (code, err.count("\n")) == (5, 1) and "TRIO_LONGPOLL_TOKEN" in err
        assert (await cli("watch"))[0] == 5
        monkeypatch.setenv("TRIO_LONGPOLL_READ_TOKEN", "reads")
        assert [(await cli("export"))[0], (await cli("put", "k", "1"))[0]] == [0, 5]
        monkeypatch.setenv("TRIO_LONGPOLL_TOKEN", "writes")
        assert (await cli("put", "k", "1"))[0] == 0
        assert (await cli("--token", "reads", "put", "k", "1"))[0] == 5


async def test_a_value_past_a_limit_names_it(cli, host):
    async with open_server(host, port=0, limits=Limits(max_value_bytes=2)) as server:
        code, _, err = await cli("put", "k", "1000", "--url", server.url)
    assert code == 2 and "max_value_bytes" in err


async def test_an_absent_server_is_exit_6_unless_another_answers(cli, server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for command in [["get", "k"], ["put", "k", "1"]]:
            code, _, err = await cli(*command, "--url", url, "--timeout", "0.3")
            assert (code, err.count("\n")) == (6, 1) and url in err
        assert (await cli("put", "k", "1", "--url", f"{url}, {server.url}"))[0] == 0


async def test_a_write_whose_reply_is_lost_is_exit_7(cli, nursery):
    async def hang_up(stream):
        await stream.receive_some()

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, hang_up, [listener])
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
    code, _, err = await cli("put", "k", "1", "--url", url)
    assert code == 7 and "outcome is unknown" in err


async def test_a_closed_standard_input_is_one_line_and_exit_2(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    assert await cli("load", "-") == (2, "", "trio-longpoll: standard input: it is closed\n")


async def test_replicas_shows_no_password(cli, host):
    host.notify_changed({"replicas/s/a": {"address": "http://me:hunter2@a"}})
    for flags in ([], ["--json"]):
        assert "http://***@a" in (await cli("replicas", "s", *flags))[1]


async def test_ordinary_text_reads_as_text_and_what_can_deceive_is_escaped(cli, host):
    host.notify_changed({"a": ORDINARY, "b": DECEIVING, "c\xa0d": 1, ORDINARY[2]: 2})
    assert (await cli("get", "--prefix", ""))[1].splitlines() == [
        f"a = {json.dumps(ORDINARY, ensure_ascii=False)}",
        f"b = {json.dumps(DECEIVING)}",
        r'"c\u00a0d" = 1',
        f"{ORDINARY[2]} = 2",
    ]
