import json
import subprocess

import pytest
import trio

from tests.support.batches import values
from tests.support.programs import open_child, require


def curl_command(*arguments):
    return [require("curl"), "-q", "-sS", "--noproxy", "*", "--globoff", *arguments]


async def curl(*arguments, stdin=b""):
    return await trio.run_process(
        curl_command(*arguments), stdin=stdin, capture_stdout=True, capture_stderr=True
    )


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--http1.0"],
        ["--http2"],
        ["-H", "Transfer-Encoding: chunked"],
        ["-H", "CONTENT-TYPE: Application/JSON; charset=utf-8"],
    ],
    ids=" ".join,
)
async def test_curl_publishes(host, url, options):
    done = await curl(*options, "-d", '{"set": {"a b": "c&d=é"}}', f"{url}/v1/publish")
    state = await host.get("a b")
    assert values(state) == {"a b": "c&d=é"}
    assert json.loads(done.stdout) == {"snapshot_id": state.snapshot_id}


async def test_expect_100_continue_is_answered(host, url):
    body = json.dumps("x" * 2_000_000).encode()
    done = await curl("-v", "--expect100-timeout", "60", "-T", "-", f"{url}/v1/keys/a", stdin=body)
    assert b"< HTTP/1.1 100" in done.stderr
    assert len(values(await host.get("a"))["a"]) == 2_000_000


async def test_curl_reads_keys_as_typed(host, url):
    host.notify_changed({"ключ/é": 1})
    assert (await curl(f"{url}/v1/keys/ключ/é")).stdout == b"1\n"
    assert b"etag: " in (await curl("--head", f"{url}/v1/keys/ключ/é")).stdout
    done = await curl("-G", "--data-urlencode", "key=ключ/é", f"{url}/v1/listen")
    assert list(json.loads(done.stdout)["changed"]) == ["ключ/é"]


async def test_curl_follows_a_stream(host, url):
    command = curl_command("-N", "-H", "Accept: text/event-stream", f"{url}/v1/listen?key=a")
    async with open_child(*command, stderr=subprocess.DEVNULL) as child:

        async def next_batch():
            while not (line := await child.read_line()).startswith("data: "):
                pass
            return json.loads(line.removeprefix("data: "))

        assert (await next_batch())["changed"] == {}
        host.notify_changed({"a": "two\nlines"})
        assert (await next_batch())["changed"]["a"]["value"] == "two\nlines"
