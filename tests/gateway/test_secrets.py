"""With nothing set, a gateway lends no key, sends none in clear, and names no replica."""

import pytest
import trio

from trio_longpoll import Access, AuthError, open_client, open_gateway, open_host, open_server
from trio_longpoll._cli.program import run as run_command

from .rig import die, echo, hang, open_rig

pytestmark = pytest.mark.usefixtures("network")


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"replica_api_key": "secret"}, "--allow-anonymous"),
        ({"api_keys": ["k"], "bind": "0.0.0.0"}, "--allow-plaintext"),
    ],
)
async def test_a_gateway_that_would_give_a_key_away_does_not_start(options, step):
    with pytest.raises(ValueError, match=step):
        async with open_rig(**options):
            pass


async def test_the_replicas_key_goes_to_no_other_machine_in_clear(caplog):
    async with open_rig(api_keys=["k"], replica_api_key="secret") as rig:
        await rig.list("far", "http://far.test:8000")
        response = await rig.call(headers=["Authorization: Bearer k"])
    assert response.error == (503, "no_replica") and "--allow-plaintext" in caplog.text


@pytest.mark.parametrize(
    ("handler", "options", "code"),
    [
        (die, {}, "replica_lost"),
        (hang, {}, "reply_timeout"),
        (hang, {"attempt_timeout": 1}, "attempt_timeout"),
        (None, {}, "no_replica"),
    ],
)
async def test_a_caller_gets_the_cause_and_an_id_and_the_log_has_the_replica(
    caplog, handler, options, code
):
    async with open_rig(**options) as rig:
        await (rig.add("r-77", handler) if handler else rig.list("r-77", "http://127.0.0.1:77"))
        response = await rig.call("POST", body=b"x")
    assert response.json["code"] == code
    assert b"r-77" not in response.body and b"127.0.0.1" not in response.body
    [id] = response.all("x-request-id")
    [line] = [each for each in caplog.messages if id in each]
    assert id == response.json["request_id"] and "r-77" in line


async def test_no_output_shows_the_password_in_an_address(caplog, capfd):
    async with open_rig(echo) as rig, open_server(rig.host, port=0) as server:
        await rig.list("b", "http://me:hunter2@127.0.0.1:77")
        await trio.sleep(3)
        statistics = repr(rig.statistics)
        await run_command(["status", "--url", server.url])
        await run_command(["status", "--json", "--url", server.url])
    shown = capfd.readouterr().out
    assert "***@127.0.0.1:77" in shown and "***@127.0.0.1:77" in caplog.text
    assert "hunter2" not in shown + caplog.text + statistics


async def test_a_gateway_that_may_not_read_the_drains_does_not_start():
    access = Access({"narrow": {"token": "t", "read": ["replicas/s/"]}})
    async with open_host() as host, open_server(host, port=0, access=access) as server:
        started = []
        with pytest.raises(AuthError, match="'_services/s'"):
            async with (
                open_client(server.url, token="t") as client,
                open_gateway(client, {"/": "s"}, port=0) as gateway,
            ):
                started.append(gateway)
    assert not started
