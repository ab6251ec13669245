import json

import pytest

from tests.cli.running import open_serve, state_of
from tests.support.texts import ORDINARY
from trio_longpoll import open_client, open_host

REPLICAS = {f"replicas/llm/{id}": {"address": id, "version": f"v{id}"} for id in "12"}
WRITES = [
    ["put", "a", "2"],
    ["delete", "a"],
    ["load", "FILE"],
    ["split", "llm", "v1=1"],
    ["drain", "llm", "1"],
    ["configure", "llm", "attempt_timeout=3"],
    ["rollback", "ID"],
    ["history", "--forget", "a"],
]


@pytest.fixture
async def host():
    async with open_host(history=True) as host:
        yield host


@pytest.mark.parametrize("words", WRITES, ids=lambda words: words[0])
async def test_every_writing_command_takes_a_message_and_a_dry_run(cli, host, tmp_path, words):
    await host.publish(REPLICAS)
    (file := tmp_path / "state.json").write_text('{"a": 2}')
    filled = {"FILE": file, "ID": await host.publish({"a": 1})}
    words = [*(filled.get(word, word) for word in words), "--message", "the reason"]
    before = await host.history()
    code, out, _ = await cli(*words, "--dry-run")
    assert (code, "dry run" in out.splitlines()[-1]) == (0, True)
    assert json.loads((await cli(*words, "--dry-run", "--json"))[1])["dry_run"]
    assert await host.history() == before
    assert (await cli(*words))[0] == 0
    assert "the reason" in (await cli("history", "--limit", "1"))[1]


async def test_a_dry_run_shows_the_difference_and_makes_the_checks(cli, host):
    await host.publish({"flags": {"closed": False, "percent": 5}})
    _, out, _ = await cli("put", "flags", '{"closed": true, "percent": 5}', "--dry-run")
    assert out.splitlines() == [
        "flags",
        "  {",
        '-   "closed": false,',
        '+   "closed": true,',
        '    "percent": 5',
        "  }",
        "dry run: nothing was changed",
    ]
    assert (await cli("put", "flags", "1", "--expect-absent", "--dry-run"))[0] == 4
    assert (await cli("put", "_services/llm", '{"split": 1}', "--dry-run"))[0] == 2


async def test_history_shows_changes_as_text_that_cannot_steer_a_terminal(cli, host):
    assert (await cli("history"))[1] == "(no entries)\n"
    first = await host.publish({"a\x1b": 1})
    second = await host.publish({"a\x1b": 2}, message="why\x1b[2J")
    head, *rest = (await cli("history", "--prefix", "a", "--limit", "1"))[1].splitlines()
    assert head.startswith(second) and head.endswith("anonymous  set 'a '")
    assert rest == [
        r'    "why\u001b[2J"',
        r'    "a\u001b"',
        "    - 1",
        "    + 2",
        "",
        f"(for older entries, add --before {second})",
    ]
    entry = json.loads((await cli("history", "--json", "--before", second))[1])
    assert (entry["id"], entry["old"], entry["new"]) == (first, {}, {"a\x1b": 1})


async def test_history_says_where_it_was_cut(cli, host):
    ids = [host.notify_changed({"a": number}) for number in range(1001)]
    assert f"before {ids[1]} have been dropped" in (await cli("history", "other"))[1]
    code, _, error = await cli("rollback", ids[0])
    assert (code, f"older than {ids[1]}" in error) == (3, True)


async def test_a_rollback_never_undoes_a_later_drain(cli, host):
    tuned = json.loads((await cli("configure", "llm", "attempt_timeout=3", "--json"))[1])
    await cli("drain", "llm", "1")
    assert (await cli("rollback", tuned["snapshot_id"]))[0] == 4
    assert (await state_of(host))["_services/llm"]["drained"] == ["1"]


async def test_a_rollback_to_a_split_whose_versions_have_gone_needs_force(cli, host):
    await host.publish({**REPLICAS, "_services/llm": {"split": {"v1": 1}}})
    id = await host.publish({"_services/llm": {"split": {"v2": 1}}})
    await host.publish(remove=["replicas/llm/1"])
    code, _, error = await cli("rollback", id)
    assert (code, "--force" in error) == (2, True)
    assert (await cli("rollback", id, "--force"))[0] == 0


async def test_forgetting_warns_while_the_key_still_has_its_value(cli, host):
    await host.publish({"secret": "hunter2"})
    assert "keeps its present value" in (await cli("history", "--forget", "secret"))[2]
    await host.publish(remove=["secret"])
    assert (await cli("history", "--forget", "secret"))[2] == ""
    assert "hunter2" not in (await cli("history"))[1]


@pytest.mark.parametrize(("flags", "kept"), [((), 2), (("--history", 1), 1)])
async def test_serve_keeps_a_history_even_in_memory(flags, kept):
    async with open_serve(*flags) as url, open_client(url) as client:
        await client.rollback(await client.publish({"a": 1}))
        assert len((await client.history()).entries) == kept


async def test_a_summary_keeps_ordinary_text_and_escapes_what_can_deceive(cli, host):
    await host.publish({ORDINARY[2]: 1, "a\u202eb": 1})
    first = (await cli("history"))[1].splitlines()[0]
    assert ORDINARY[2] in first and r"a\u202eb" in first
