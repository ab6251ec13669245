import codecs
import json
import os

import pytest
import trio

from tests.cli.running import finish, open_command, state_of
from tests.support.serving import Restartable
from tests.support.threads import run_threads_inline
from trio_longpoll import Access, Limits, SourceUnavailableError
from trio_longpoll._cli.program import run
from trio_longpoll._core.source import backend_of

STATE = {"name": "Zoë 世界", "routes/a": {"text": "one\ntwo\n", "ports": [1, 2]}}
TEXTS = {
    "state.json": json.dumps(STATE, indent=2, ensure_ascii=False),
    "STATE.TOML": 'name = "Zoë 世界"\n["routes/a"]\ntext = """\none\ntwo\n"""\nports = [1, 2]\n',
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
async def test_a_file_loads_in_one_publish_however_it_was_saved(
    cli, host, tmp_path, name, newline, encoding
):
    (tmp_path / name).write_text(TEXTS[name], encoding, newline=newline)
    assert (await cli("load", tmp_path / name))[0] == 0
    assert (await state_of(host), host.statistics().publishes) == (STATE, 1)


async def test_toml_dates_become_iso_text(cli, host, tmp_path):
    (tmp_path / "dates").write_text("a = [2030-01-02, 03:04:05, {b = 2030-01-02 03:04:05Z}]")
    await cli("load", tmp_path / "dates", "--format", "toml")
    dates = ["2030-01-02", "03:04:05", {"b": "2030-01-02T03:04:05+00:00"}]
    assert await state_of(host) == {"a": dates}


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.json", b'{"a": 1,\n "b": }', "line 2, column 7"),
        ("a.json", b'{"a": 1,\n "b": "\xe9"}', "line 2 is not valid UTF-8"),
        ("a.json", codecs.BOM_UTF16_LE + "{\n\n".encode("utf-16-le") + b"}", "line 3 is not valid"),
        ("a.json", b'{"a": 1, "a": 2}', "'a' is given more than once"),
        ("a.json", b'{"a": 1, "b": 1e999}', "value of 'b'"),
        ("a.json", b'{"a": 1, "": 1}', "must not be empty"),
        ("a.json", b'{"a": 1,\n}', "trailing comma"),
        ("a.json", b"{\n// note\n}", "comments are not allowed; TOML has them (at line 2"),
        ("a.json", '{"a":\xa01}'.encode(), "found '\\xa0'"),
        ("a.json", b'{"a": "b', "Unterminated string (at line 1"),
        ("a.json", b"[1]", "top level"),
        ("a.toml", b"a = 1\nb = yes", "line 2"),
        ("a.toml", b"a = 1\nb = nan", "value of 'b'"),
        ("a.toml", b"\n", "empty"),
        ("a.toml", b'["replicas/s/a"]\naddress = "a"\nversion = 1.10', "quote it"),
    ],
)
async def test_a_broken_file_gets_its_cause_and_publishes_nothing(
    cli, host, tmp_path, name, data, cause
):
    (tmp_path / name).write_bytes(data)
    code, _, err = await cli("load", tmp_path / name)
    assert (code, err.count("\n")) == (2, 1)
    assert name in err and cause in err
    assert await state_of(host) == {}


async def test_only_prune_removes_other_keys(cli, host, tmp_path):
    host.notify_changed({"app/old": 1, "other": 2})
    (path := tmp_path / "a.json").write_text('{"app/new": 3}')
    await cli("load", path)
    assert await state_of(host) == {"app/old": 1, "other": 2, "app/new": 3}
    assert (await cli("load", path, "--prune", "app/"))[1].startswith("set 1 key, removed 1 key at")
    assert await state_of(host) == {"other": 2, "app/new": 3}


async def test_a_file_with_only_a_comment_prunes_nothing(host, server, tmp_path):
    host.notify_changed({"a": 1})
    (path := tmp_path / "a.toml").write_text("# To do.")
    async with open_command("load", path, "--prune", "", "--url", server.url) as child:
        code, err = await finish(child)
    assert code == 2 and "--force" in err and await state_of(host) == {"a": 1}


@pytest.mark.parametrize(("state", "prefix"), [({}, ""), ({"flag/a": 2}, "flags/")])
async def test_a_whole_prefix_is_pruned_only_by_force(cli, host, tmp_path, state, prefix):
    host.notify_changed({"flags/a": 1})
    (path := tmp_path / "a.json").write_text(json.dumps(state))
    assert (await cli("load", path, "--prune", prefix))[0] == 2
    assert await state_of(host) == {"flags/a": 1}
    assert (await cli("load", path, "--prune", prefix, "--force"))[0] == 0
    assert await state_of(host) == state


async def test_watch_publishes_edits_until_sigterm(host, server, tmp_path):
    (path := tmp_path / "a.toml").write_text("a = 1\nb = 2")
    async with open_command("load", path, "--watch", "--json", "--url", server.url) as child:
        assert json.loads(await child.read_line())["set"] == ["a", "b"]
        path.write_text("a = 1\nb = 2\nc = 3")
        done = json.loads(await child.read_line())
        assert (done["set"], done["removed"]) == (["c"], [])
        child.process.terminate()
        assert await finish(child) == (0, "")
    assert await state_of(host) == {"a": 1, "b": 2, "c": 3}


class Watching:
    """``load --watch`` of a file that starts as ``a = 1``, on the virtual clock."""

    def __init__(self, nursery, path, flags):
        self.path = path
        self.server = Restartable(nursery, limits=Limits(max_value_bytes=100))
        path.write_text("a = 1")
        nursery.start_soon(run, ["load", str(path), "--watch", "--url", self.server.url, *flags])

    async def settle(self):
        await trio.sleep(20)
        return await state_of(self.server.host)


@pytest.fixture
def flags():
    return []


@pytest.fixture
async def watching(network, nursery, tmp_path, monkeypatch, flags):
    run_threads_inline(monkeypatch)
    return Watching(nursery, tmp_path / "a.toml", flags)


@pytest.mark.parametrize(
    "broken",
    [
        "a = 2\nb = ",
        "",
        None,
        "# no keys",
        f"a = 2\nb = '{'past the limit' * 9}'",
        "a = 2\n'_services/llm' = {attempt_timeout = '2s'}",
        "a = 2\n'replicas/llm/a' = {address = 'a', version = 1.10}",
        "a = 2\n'replicas/llm/a' = {address = 'a'}\n'_services/llm' = {split = {v1 = 1}}",
    ],
)
async def test_watch_keeps_the_last_good_state(watching, autojump_clock, caplog, broken):
    await watching.server.start()
    assert await watching.settle() == {"a": 1}
    watching.path.unlink() if broken is None else watching.path.write_text(broken)
    assert await watching.settle() == {"a": 1}
    assert caplog.text.count("keeping the last good state") == 1

    await watching.server.stop()
    await watching.server.start()
    assert await watching.settle() == {"a": 1}
    watching.path.write_text("b = 100")
    assert await watching.settle() == {"b": 100}


async def test_watch_waits_for_a_server_and_leaves_other_keys_alone(watching, autojump_clock):
    await trio.sleep(60)
    await watching.server.start(state={"other": 0})
    assert await watching.settle() == {"a": 1, "other": 0}
    watching.path.write_text("a = true")
    assert (await watching.settle())["a"] is True
    watching.path.write_text("b = 1")
    assert await watching.settle() == {"b": 1, "other": 0}


WHOLE = "a = 1\n[shop]\npercent = 5\nclosed = true\n[[hosts]]\nid = 1\n[[hosts]]\nid = 2\n"


@pytest.mark.parametrize("lines", range(1, 8))
async def test_watch_takes_nothing_away_while_a_writer_pauses(watching, autojump_clock, lines):
    await watching.server.start()
    watching.path.write_text(WHOLE)
    state = await watching.settle()
    publishes = watching.server.host.statistics().publishes
    watching.path.write_text("\n".join(WHOLE.splitlines()[:lines]))
    await trio.sleep(4)
    watching.path.write_text(WHOLE.replace("a = 1", "a = 2"))
    await trio.sleep(1)
    assert await state_of(watching.server.host) == state | {"a": 2}
    assert watching.server.host.statistics().publishes == publishes + 1


@pytest.mark.parametrize("flags", [["--prune", ""]])
@pytest.mark.parametrize(("rest", "state"), [("\nb = 2", {"a": 1, "b": 2}), ("", {"a": 1})])
async def test_watch_prunes_at_its_start_only_once_the_file_is_still(
    watching, autojump_clock, rest, state
):
    await watching.server.start(state={"b": 2})
    await trio.sleep(4)
    assert await state_of(watching.server.host) == {"b": 2}
    watching.path.write_text(f"a = 1{rest}")
    assert await watching.settle() == state


async def test_watch_is_not_held_up_for_good_by_a_file_that_is_never_still(
    watching, autojump_clock
):
    await watching.server.start()
    await watching.settle()
    for number in range(20):
        watching.path.write_text(f"b = {number}")
        await trio.sleep(2)
    assert await state_of(watching.server.host) == {"b": 19}


@pytest.mark.parametrize("flags", [[], ["--prune", ""]])
async def test_watch_changes_a_split_or_a_drain_only_when_the_file_does(watching, autojump_clock):
    async def after(fields):
        watching.path.write_text("a = 1" + (f"\n'_services/llm' = {{{fields}}}" if fields else ""))
        return (await watching.settle())["_services/llm"]

    await watching.server.start()
    await after("slow_start = 1, drained = [], split = {v1 = 1}")
    watching.server.host.notify_changed({"_services/llm": {"drained": ["a"]}})
    tuned = await after("slow_start = 2, drained = [], split = {v1 = 1}")
    assert tuned == {"slow_start": 2, "drained": ["a"]}
    steered = {"drained": ["a"], "split": {"v2": 1}}
    assert await after("drained = [], split = {v2 = 1}") == steered

    await watching.server.stop()
    await watching.server.start(state={"_services/llm": {"drained": ["a"]}})
    assert (await watching.settle())["_services/llm"] == steered
    assert await after("slow_start = 3") == steered | {"slow_start": 3}
    assert await after(None) == steered


@pytest.mark.parametrize("flags", [["--token", "t"]])
async def test_watch_goes_on_when_its_token_comes_back(watching, autojump_clock):
    tokens = {"deploy": {"token": "t", "read": [""], "write": [""]}}
    await watching.server.start(access=(access := Access(tokens)))
    await watching.settle()
    access.replace({})
    watching.path.write_text("a = 2")
    assert await watching.settle() == {"a": 1}
    access.replace(tokens)
    await watching.settle()
    assert await watching.settle() == {"a": 2}


async def test_watch_follows_a_link_that_is_replaced(watching, autojump_clock, tmp_path):
    await watching.server.start()
    await watching.settle()
    for number in (2, 3):
        (target := tmp_path / str(number)).write_text(f"a = {number}")
        (tmp_path / "link").symlink_to(target)
        os.replace(tmp_path / "link", watching.path)
        assert await watching.settle() == {"a": number}
    assert watching.server.host.statistics().publishes == 3


async def test_watch_publishes_an_edit_made_while_the_server_was_away(watching, autojump_clock):
    await watching.server.start()
    await watching.settle()
    await watching.server.stop()
    watching.path.write_text("b = 2")
    await trio.sleep(60)
    await watching.server.start()
    assert await watching.settle() == {"b": 2}


async def test_watch_undoes_an_edit_whose_reply_was_lost(watching, autojump_clock, monkeypatch):
    await watching.server.start()
    await watching.settle()
    host = watching.server.host
    publish = backend_of(host).publish

    async def applied_but_failed(request):
        await publish(request)
        raise SourceUnavailableError("the reply is lost", maybe_applied=True)

    with monkeypatch.context() as patch:
        patch.setattr(backend_of(host), "publish", applied_but_failed)
        watching.path.write_text("a = 2\nb = 2")
        assert await watching.settle() == {"a": 2, "b": 2}
        watching.path.write_text("a = 1")
    assert await watching.settle() == {"a": 1}


@pytest.mark.parametrize(
    ("text", "found"), [("a = 1\nb =\u00a01\n", "'\\xa0'"), ("a = 1\rb = 2\r", "'\\r'")]
)
async def test_an_invisible_character_that_breaks_toml_is_named(cli, tmp_path, text, found):
    (file := tmp_path / "state.toml").write_bytes(text.encode())
    code, _, errors = await cli("load", file)
    assert code == 2 and f"which has the invisible character {found}" in errors
