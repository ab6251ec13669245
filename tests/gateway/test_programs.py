"""The command as a real process, between real clients and real servers."""

import json
import os
import re
import resource
import signal
import ssl
import subprocess
import sys
import tomllib
import zlib
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import pytest
import trio
import trustme
import websockets.exceptions
import websockets.sync.client

from tests.cli.running import finish, open_command
from tests.routing.discovery.test_discover import Resolver, open_listing
from tests.support.programs import ROOT, free_port, require, wait_for_port
from trio_longpoll import open_gateway
from trio_longpoll._cli.program import run

from .app import MEGABYTE

COMMAND = (sys.executable, "-W", "error", "-m", "trio_longpoll")

NGINX = """
daemon off; master_process off; pid {0}/pid; events {{}}
http {{
  access_log off; root {0}/www;
  client_body_temp_path {0}; proxy_temp_path {0}; fastcgi_temp_path {0};
  uwsgi_temp_path {0}; scgi_temp_path {0};
  server {{
    listen 127.0.0.1:{1}; listen 127.0.0.1:{2} ssl;
    ssl_certificate {0}/replica.pem; ssl_certificate_key {0}/replica.pem;
    location = /name {{ return 200 "$ssl_server_name $host"; }}
  }}
}}
"""


@pytest.fixture(autouse=True, scope="module")
def plain_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith("TRIO_LONGPOLL_API"):
                patch.delenv(name)
        yield


@contextmanager
def running(*command):
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(*arguments):
    """Give the URL that one of our commands prints, and its process."""
    with running(*COMMAND, *arguments, "--port=0") as process:
        yield process.stdout.readline().decode().strip(), process


@pytest.fixture(scope="module")
def uvicorn():
    port = free_port()
    flags = ("--host=127.0.0.1", f"--port={port}", "--log-level=warning")
    with running(sys.executable, "-m", "uvicorn", "tests.gateway.app:app", *flags):
        trio.run(wait_for_port, port)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def gateway(uvicorn):
    """A gateway that learns of uvicorn from a state server."""
    with serving("serve") as (state, _):
        record = {"replicas/llm/a": {"address": uvicorn, "models": ["org/shout"]}}
        httpx.post(f"{state}/v1/publish", json={"set": record}).raise_for_status()
        with serving("gateway", "llm", "--openai", f"--url={state}") as (url, _):
            httpx.get(f"{url}/inspect").raise_for_status()
            yield url


@pytest.fixture(scope="module")
def nginx(tmp_path_factory):
    """Give its two ports, and its directory."""
    root, ports = tmp_path_factory.mktemp("nginx"), (free_port(), free_port())
    (root / "www" / "public").mkdir(parents=True)
    (root / "www" / "public" / "file").write_bytes(MEGABYTE)
    (root / "www" / "secret").write_text("secret")
    (authority := trustme.CA()).cert_pem.write_to_path(root / "ca.pem")
    for name, host in {"replica": "web.test", "gateway": "127.0.0.1"}.items():
        authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(
            root / f"{name}.pem"
        )
    (root / "conf").write_text(NGINX.format(root, *ports))
    with running(require("nginx"), "-e", "stderr", "-c", root / "conf"):
        trio.run(wait_for_port, ports[1])
        yield *ports, root


def curl(*arguments, input=None):
    command = [require("curl"), "-qsS", *map(str, arguments)]
    return subprocess.run(command, input=input, capture_output=True, check=True).stdout


@pytest.mark.parametrize("how", [["--data-binary", "@-"], ["-T", "-"], ["--http2", "-T", "-"]])
def test_curl_uploads_to_uvicorn(gateway, how):
    body = MEGABYTE * 3
    # If the gateway withheld "100 Continue", curl would wait past its own limit.
    patience = ("--expect100-timeout", 100, "--max-time", 60)
    seen = json.loads(curl(*how, *patience, f"{gateway}/inspect", input=body))
    assert (seen["size"], seen["crc"]) == (len(body), zlib.crc32(body))
    assert seen["headers"]["x-forwarded-for"] == "127.0.0.1"


def test_an_applications_redirect_leads_back_to_the_gateway(gateway):
    assert httpx.get(f"{gateway}/inspect/").headers["location"] == f"{gateway}/inspect"


def test_the_openai_client_lists_models_chats_and_understands_errors(gateway):
    hello = [{"role": "user", "content": "hello"}]
    with openai.OpenAI(base_url=f"{gateway}/v1", api_key="none", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["org/shout"]
        assert client.models.retrieve("org/shout").owned_by == "llm"
        reply = client.chat.completions.create(model="org/shout", messages=hello)
        assert reply.choices[0].message.content == "HELLO"
        with pytest.raises(openai.NotFoundError) as caught:
            client.chat.completions.create(model="other", messages=hello)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_the_openai_client_gets_each_token_as_it_is_made_and_cancels_by_leaving(gateway):
    words = [{"role": "user", "content": "one two three"}]
    with openai.OpenAI(base_url=f"{gateway}/v1", api_key="none", max_retries=0) as client:
        for wanted in (["ONE", "TWO", "THREE"], ["ONE"]):
            create = client.chat.completions.create
            with create(model="org/shout", messages=words, stream=True) as stream:
                for word in wanted:
                    httpx.get(f"{gateway}/permit")
                    assert next(stream).choices[0].delta.content == word
                if len(wanted) == 3:
                    assert list(stream) == []
    assert httpx.get(f"{gateway}/cancelled", timeout=60).status_code == 200


def test_a_websocket_client_talks_to_uvicorn(gateway):
    url = gateway.replace("http", "ws")
    with websockets.sync.client.connect(f"{url}/socket", subprotocols=["chat"]) as socket:
        assert socket.subprotocol == "chat" and socket.ping().wait(60)
        for text in ("hello", os.urandom(250_000).hex()):
            socket.send(text)
            assert socket.recv() == text.upper()
        socket.send("bye")
        with pytest.raises(websockets.exceptions.ConnectionClosed, match=r"4000.*as you wish"):
            socket.recv()
    with (
        pytest.raises(websockets.exceptions.InvalidStatus, match="403"),
        websockets.sync.client.connect(f"{url}/nowhere"),
    ):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="it limits and measures memory in Linux's way")
def test_a_gigabyte_passes_each_way_under_a_small_memory_cap(uvicorn):
    def kilobytes(field):
        return int(
            re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
        )

    expected = 0
    for _ in range(1024):
        expected = zlib.crc32(MEGABYTE, expected)
    with (
        serving("gateway", "--replica", uvicorn) as (url, process),
        httpx.Client(timeout=60) as http,
    ):
        http.get(f"{url}/inspect")
        before, cap = kilobytes("VmHWM"), kilobytes("VmData") * 1024 + 32 * 2**20
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))

        seen = http.put(f"{url}/inspect", content=(MEGABYTE for _ in range(1024))).json()
        assert (seen["size"], seen["crc"]) == (2**30, expected)
        checksum = 0
        with http.stream("GET", f"{url}/download?megabytes=1024") as response:
            for part in response.iter_raw():
                checksum = zlib.crc32(part, checksum)
        assert checksum == expected and kilobytes("VmHWM") - before < 16 * 1024


def test_nginx_serves_its_files_over_tls_with_a_key_and_none_outside_its_path(nginx):
    port, _, root = nginx
    flags = ("--api-key=k", f"--tls-cert={root}/gateway.pem")
    with serving("gateway", f"--replica=http://127.0.0.1:{port}/public", *flags) as (url, _):
        trust = ssl.create_default_context(cafile=root / "ca.pem")
        with httpx.Client(base_url=url, verify=trust) as http:
            assert http.get("/file").status_code == 401
            http.headers["authorization"] = "Bearer k"
            head = http.head("/file")
            assert head.headers["content-length"] == str(len(MEGABYTE))
            unchanged = http.get("/file", headers={"if-none-match": head.headers["etag"]})
            assert unchanged.status_code == 304
            assert http.get("/file", headers={"range": "bytes=1-2"}).content == b"\1\2"
            assert http.get("/file").content == MEGABYTE
            assert http.put("/file", content=MEGABYTE * 3).status_code == 413  # nginx's own limit.
        ours = ("--path-as-is", "--cacert", root / "ca.pem", "-H", "Authorization: Bearer k")
        for path in ("/../secret", "/%2e%2e/secret", "/x/..%2f..%2fsecret"):
            assert curl("--path-as-is", f"http://127.0.0.1:{port}/public{path}") == b"secret"
            assert json.loads(curl(*ours, url + path))["code"] == "bad_path"


async def test_a_replica_found_by_dns_is_checked_against_its_name(nginx):
    _, port, root = nginx
    trio.socket.set_custom_hostname_resolver(Resolver(web=["127.0.0.1"]))
    trust = ssl.create_default_context(cafile=root / "ca.pem")
    async with open_listing(f"dns+https://web.test:{port}") as source:
        trio.socket.set_custom_hostname_resolver(None)
        options = {"replica_ssl_context": trust, "rewrite_host": True}
        async with (
            open_gateway(source, {"/": "s"}, port=0, **options) as gateway,
            httpx.AsyncClient() as http,
        ):
            assert (await http.get(f"{gateway.url}/name")).text == "web.test web.test"


async def test_sigterm_lets_a_stream_finish_and_the_log_names_its_replica(uvicorn):
    body = {"model": "m", "stream": True, "messages": [{"content": "one two"}]}
    flags = ("--replica", uvicorn, "--port=0", "--access-log", "--json", "--policy=round-robin")
    flags += ("--drain-delay=0",)
    async with open_command("gateway", *flags) as child, httpx.AsyncClient(timeout=60) as http:
        url = json.loads(await child.read_line())["url"]
        async with http.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
            child.process.terminate()
            log = b""
            while b"finishing" not in log:
                log += await child.process.stderr.receive_some()
            for _ in range(2):
                await http.get(f"{uvicorn}/permit")
            assert (await response.aread()).endswith(b"[DONE]\n\n")
        code, rest = await finish(child)
    assert code == 0 and rest.endswith("stopped\n")
    assert re.search(rf'completions" 200 .* replica={uvicorn.removeprefix("http://")}\n', rest)


def test_opentelemetrys_launcher_traces_the_command(uvicorn, tmp_path, monkeypatch):
    # An editable installation keeps the entry points that it was made with, so give today's.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    points, extras = project["entry-points"], project["optional-dependencies"]
    (info := tmp_path / "launched-0.dist-info").mkdir()
    (info / "METADATA").write_text(
        "Name: launched\nVersion: 0\n" + "".join(f"Provides-Extra: {each}\n" for each in extras)
    )
    target = points["opentelemetry_instrumentor"]["trio_longpoll"]
    (info / "entry_points.txt").write_text(f"[opentelemetry_instrumentor]\nours = {target}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    for kind, exporter in {"TRACES": "console", "METRICS": "none", "LOGS": "none"}.items():
        monkeypatch.setenv(f"OTEL_{kind}_EXPORTER", exporter)

    launcher = Path(sys.executable).with_name("opentelemetry-instrument")
    command = (sys.executable, "-m", "trio_longpoll", "gateway", "--replica", uvicorn, "--port=0")
    with running(launcher, *command, "--drain-delay=0") as process:
        url = process.stdout.readline().decode().strip()
        sent = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
        seen = httpx.get(f"{url}/inspect", headers=sent, timeout=60).json()["headers"]
        process.terminate()
        printed = process.stdout.read().decode()
    spans = {each["name"]: each for each in json.loads(f"[{printed}]".replace("}\n{", "},{"))}
    assert spans["GET"]["parent_id"] == f"0x{'cd' * 8}"
    attempt = spans["attempt default"]["context"]["span_id"].removeprefix("0x")
    assert seen["traceparent"] == f"00-{'ab' * 16}-{attempt}-01"


async def test_a_second_ctrl_c_cuts_the_requests_that_the_first_was_waiting_for(uvicorn):
    body = {"model": "m", "stream": True, "messages": [{"content": "never"}]}
    flags = ("--replica", uvicorn, "--port=0", "--drain-timeout=1000")
    async with open_command("gateway", *flags) as child, httpx.AsyncClient(timeout=20) as http:
        url = await child.read_line()
        async with http.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
            child.process.send_signal(signal.SIGINT)
            log = b""
            while b"finishing" not in log:
                log += await child.process.stderr.receive_some()
            child.process.send_signal(signal.SIGINT)
            with pytest.raises(httpx.RemoteProtocolError):
                await response.aread()
        code, rest = await finish(child)
        await http.get(f"{uvicorn}/cancelled")
    assert code == 130 and "Traceback" not in rest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a service"),
        ("--route llm", "PREFIX=SERVICE"),
        ("llm --route /=web", "given twice"),
        ("llm --bind 0.0.0.0", "--allow-anonymous"),
        ("llm --dns-interval 1", "needs --replica"),
        ("llm --url http://127.0.0.1:1 --state-tls-ca absent", "--state-tls-ca absent"),
        ("llm --url http://127.0.0.1:1 --state-tls-key absent", "--state-tls-cert is needed"),
        ("--replica 127.0.0.1:1", "needs the scheme"),
        ("--replica http://127.0.0.1:1 --api-key=", "not empty"),
        ("--replica http://127.0.0.1:1 --url http://127.0.0.1:2", "takes the place"),
        ("--replica http://127.0.0.1:1 --route /a=a --route /b=b", "one service"),
        ("--replica http://127.0.0.1:1 --hedge-quantile 95", "quantile"),
        ("--replica http://127.0.0.1:1 --attempt-timeout -1", "attempt_timeout"),
    ],
)
async def test_bad_flags_end_the_command_with_one_line(network, capsys, arguments, message):
    with trio.fail_after(10):
        assert await run(["gateway", "--log-level=error", *arguments.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
