import json
import ssl
import stat

import pytest
import trio
import trustme

from tests.cli.running import finish, open_command, open_serve, state_of
from tests.support.etcd import run_etcd
from tests.support.programs import free_port
from tests.support.serving import ask
from trio_longpoll import AuthError, LimitError, open_client, open_server
from trio_longpoll._cli.program import run


async def test_serve_applies_its_tokens_origins_and_limits(monkeypatch):
    monkeypatch.setenv("TRIO_LONGPOLL_TOKEN", "writes")
    flags = ["--read-token", "reads", "--max-value-bytes", 3, "--allow-origin", "https://app.test"]
    async with open_serve(*flags, "--json") as line:
        url = json.loads(line)["url"]
        async with open_client(url, token="writes") as client:
            await client.publish({"a": 1})
            with pytest.raises(LimitError, match="max_value_bytes"):
                await client.publish({"a": 1000})
        async with open_client(url, token="reads") as client:
            assert await state_of(client) == {"a": 1}
            with pytest.raises(AuthError):
                await client.publish({"a": 2})
        answer = await ask(url, "GET", "/healthz", origin="https://app.test")
        assert answer.headers["access-control-allow-origin"] == "https://app.test"


async def test_serve_applies_its_budgets():
    flags = ["--max-state-bytes", 5, "--max-buffered-bytes", 1000, "--max-queued-requests", 0]
    async with open_serve(*flags) as url, open_client(url) as client:
        await client.publish({"a": 1})
        with pytest.raises(LimitError, match=r"limit of 5 \(max_state_bytes"):
            await client.publish({"b": 1000})


async def test_with_no_flags_the_state_outlives_a_killed_server_in_private_files(cli, state_home):
    port, folder = free_port(), state_home / "trio-longpoll"
    async with open_command("serve", "--port", port, umask=0) as child:
        assert (await cli("put", "closed", "true", "--url", await child.read_line()))[0] == 0
        child.process.kill()
        assert f"{folder}/{port}.sqlite" in (await finish(child))[1]
    for path in (folder, folder / f"{port}.sqlite", folder / f"{port}.sqlite-wal"):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)

    async with open_serve("--port", port, "--bind", "localhost") as url:
        assert await cli("get", "closed", "--url", url) == (0, "true\n", "")
        code, _, err = await cli("serve", "--port", str(port), "--bind", "127.0.0.2")
    assert (code, err.count("\n")) == (1, 1) and "is in use" in err and "--data" in err


@pytest.mark.parametrize("memory", [True, False], ids=["--memory", "--port 0"])
async def test_a_state_in_memory_leaves_no_file(state_home, memory):
    async with open_serve(*(["--memory", "--port", free_port()] if memory else [])) as url:
        assert (await ask(url, "PUT", "/v1/keys/a", 1)).status == 200
    assert not state_home.exists()


@pytest.mark.parametrize("obstacle", ["trio-longpoll", "trio-longpoll/{port}.sqlite"])
async def test_a_state_file_that_cannot_be_used_is_left_and_the_error_names_the_ways_out(
    cli, state_home, obstacle
):
    port = free_port()
    path = state_home / obstacle.format(port=port)
    path.parent.mkdir(parents=True)
    path.write_text("someone else's")
    code, out, err = await cli("serve", "--port", str(port))
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert str(path) in err and "--data" in err and "--memory" in err
    assert path.read_text() == "someone else's"


async def test_a_data_file_outlives_the_server_and_serves_one_at_a_time(cli, tmp_path):
    async with open_serve("--data", tmp_path / "state.db") as url:
        assert (await cli("put", "a", "1", "--url", url))[0] == 0
        code, _, err = await cli("serve", "--port", "0", "--data", tmp_path / "state.db")
        assert (code, err.count("\n")) == (1, 1) and "state.db" in err
    async with open_serve("--data", tmp_path / "state.db") as url:
        assert await cli("get", "a", "--url", url) == (0, "1\n", "")


async def test_serve_keeps_the_state_in_a_namespace_of_etcd(cli, tmp_path):
    with run_etcd(tmp_path) as etcd:
        async with open_serve("--etcd", etcd.urls[0], "--etcd-namespace", "team/") as url:
            assert (await cli("put", "a", "1", "--url", url))[0] == 0
        assert "team/a" in etcd.read("team/")


async def test_serve_signs_in_to_etcd_with_flags_or_variables(cli, tmp_path, monkeypatch):
    with run_etcd(tmp_path) as etcd:
        etcd.call("auth/user/add", name="root", password="right-secret")
        etcd.call("auth/user/grant", user="root", role="root")
        etcd.call("auth/enable")
        serve = ["serve", "--port", "0", "--allow-anonymous", "--etcd", etcd.url]
        code, _, err = await cli(*serve)
        assert (code, err.count("\n")) == (5, 1) and "a username and a password" in err

        monkeypatch.setenv("TRIO_LONGPOLL_ETCD_USERNAME", "root")
        monkeypatch.setenv("TRIO_LONGPOLL_ETCD_PASSWORD", "right-secret")
        for flag in ("--etcd-username", "--etcd-password"):
            code, _, err = await cli(*serve, flag, "wrong-secret")
            assert (code, err.count("\n")) == (5, 1) and "secret" not in err
        async with open_serve("--allow-anonymous", "--etcd", etcd.url) as url:
            assert (await cli("put", "a", "1", "--url", url))[0] == 0


async def test_a_data_file_that_is_lost_ends_the_server_with_one_line_and_exit_1(cli, tmp_path):
    flags = "--port", 0, "--log-level", "error", "--data", tmp_path / "state.db"
    async with open_command("serve", *flags) as child:
        url = await child.read_line()
        (tmp_path / "state.db").unlink()
        assert (await cli("put", "a", "1", "--url", url, "--timeout", "1"))[0] in (6, 7)
        code, err = await finish(child)
    assert (code, err.count("\n")) == (1, 1) and "state.db was deleted" in err


async def test_a_relay_passes_writes_on_with_tls_on_both_sides(cli, host, tmp_path, monkeypatch):
    authority = trustme.CA()
    identity = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    identity.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "identity.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    identity.configure_cert(context)
    monkeypatch.setenv("TRIO_LONGPOLL_RELAY_TOKEN", "upstream")

    async with (
        open_server(host, port=0, token="upstream", ssl_context=context) as upstream,
        open_serve(
            *("--relay", upstream.url, "--upstream-tls-ca", ca),
            *("--tls-cert", pem, "--tls-client-ca", ca),
        ) as url,
    ):
        put = ["put", "--url", url, "--tls-ca", ca]
        assert (await cli(*put, "a", "1", "--tls-cert", pem))[0] == 0
        assert (await cli(*put, "b", "1", "--timeout", "1"))[0] in (6, 7)
    assert await state_of(host) == {"a": 1}


async def test_a_relay_starts_from_its_cache_while_its_upstream_is_down(cli, host, tmp_path):
    host.notify_changed({"a": 1})
    async with open_server(host, port=0) as upstream:
        flags = ["--relay", upstream.url, "--relay-cache", tmp_path / "cache"]
        async with open_serve(*flags) as url:
            assert await cli("get", "--url", url, "a") == (0, "1\n", "")
    async with open_serve(*flags) as url:
        assert (await cli("get", "--url", url, "--allow-stale", "a"))[:2] == (0, "1\n")


async def test_a_relay_whose_token_is_refused_is_exit_5(host):
    async with (
        open_server(host, port=0, token="upstream") as upstream,
        open_command("serve", "--port", 0, "--relay", upstream.url) as child,
    ):
        code, err = await finish(child)
    assert code == 5 and "TRIO_LONGPOLL_RELAY_TOKEN" in err.splitlines()[-1]


@pytest.mark.parametrize(
    "credentials",
    [
        ["--relay", "--relay-token=secret"],
        ["--relay", "--upstream-tls-cert=identity.pem"],
        ["--etcd", "--etcd-username=root", "--etcd-password=secret"],
        ["--etcd", "--upstream-tls-cert=identity.pem"],
    ],
    ids=" ".join,
)
async def test_serve_does_not_lend_its_credentials_to_callers_with_none(cli, server, credentials):
    kind, *flags = credentials
    code, out, err = await cli("serve", "--port=0", kind, server.url, *flags)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert "TRIO_LONGPOLL_TOKEN" in err and "--allow-anonymous" in err and "secret" not in err


async def test_a_relay_of_a_protected_state_needs_a_token_or_to_be_opened_by_name(
    host, monkeypatch
):
    monkeypatch.setenv("TRIO_LONGPOLL_RELAY_TOKEN", "upstream")
    async with open_server(host, port=0, token="upstream") as upstream:
        async with open_command("serve", "--port=0", "--relay", upstream.url) as child:
            with trio.fail_after(60):
                assert (await finish(child))[0] == 2
        for flag, status in (("--token=own", 401), ("--allow-anonymous", 200)):
            async with open_serve("--relay", upstream.url, flag) as url:
                assert (await ask(url, "PUT", "/v1/keys/a", 1)).status == status


async def test_a_relay_that_only_trusts_an_authority_has_nothing_to_lend(host, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    async with (
        open_server(host, port=0, ssl_context=tls) as upstream,
        open_serve("--relay", upstream.url, "--upstream-tls-ca", ca) as url,
    ):
        assert (await ask(url, "PUT", "/v1/keys/a", 1)).status == 200


@pytest.mark.parametrize(
    "flags",
    [["--relay", "--relay-token=t"], ["--etcd", "--etcd-username=a", "--etcd-password=b"]],
    ids=["relay", "etcd"],
)
async def test_credentials_go_upstream_in_clear_only_if_that_is_allowed(network, capfd, flags):
    serve = ["serve", "--port=0", "--token=own", flags[0], "http://upstream.test:1", *flags[1:]]
    assert await run(serve) == 2 and "--allow-plaintext" in capfd.readouterr().err
    with trio.move_on_after(60):
        assert await run([*serve, "--allow-plaintext"]) == 6
    assert "--allow-plaintext" not in capfd.readouterr().err


async def test_a_port_in_use_is_one_line_and_exit_1(cli, server):
    code, out, err = await cli("serve", "--port", str(server.port))
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "the port is in use" in err and "Errno" not in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--bind", "0.0.0.0"], "--allow-anonymous"),
        (["--token", ""], "not empty"),
        (["--port", "70000"], "port"),
        (["--max-keys", "0"], "above zero"),
        (["--data", "a", "--relay", "/"], "not allowed with"),
        (["--data", "a", "--memory"], "not allowed with"),
        (["--data", ""], "--data"),
        (["--relay", ""], "needs the scheme"),
        (["--relay-token", "t"], "--relay-token needs --relay"),
        (["--etcd", "http://127.0.0.1:0", "--etcd-username", "a"], "--etcd-password"),
        (["--etcd", "http://127.0.0.1:0", "--etcd-password=a", "--token=t"], "--etcd-username"),
        (["--tls-key", "key.pem"], "--tls-cert is needed"),
        (["--tls-cert", __file__], "not in PEM form"),
    ],
)
async def test_bad_flags_are_one_line_and_exit_2(cli, flags, cause):
    code, out, err = await cli("serve", "--port", "0", *flags)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize("flag", ["--url", "--timeout", "--tls-ca"])
async def test_a_flag_of_the_other_commands_is_refused_before_serve_too(cli, flag):
    code, _, err = await cli(flag, "5", "serve", "--port", "0")
    assert (code, f"serve takes no {flag}" in err) == (2, True)


async def test_serve_follows_an_access_file_and_logs_writes_at_any_level(tmp_path):
    file = tmp_path / "access.toml"
    file.write_text('[shop]\ntoken = "secret"\nread = ["shop/"]\nwrite = ["shop/"]')
    flags = ["--port", 0, "--access", file, "--log-writes", "--log-level", "error"]
    async with open_command("serve", *flags) as child:
        async with open_client(await child.read_line(), token="secret") as client:
            await client.publish({"shop/a": "secret"})
            listener = client.listen("shop/a")
            await listener.receive()
            file.write_text("# No one.")
            with trio.fail_after(60):
                await client.connected.wait_value(False)
            with pytest.raises(AuthError, match="401"):
                await client.publish({"shop/a": "secret"})
        child.process.terminate()
        code, log = await finish(child)
    assert code == 0 and "shop set ['shop/a']" in log and "secret" not in log


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "access.toml"), ("[shop]\ntoken = secret", "line 2")]
)
async def test_serve_does_not_start_on_a_bad_access_file(cli, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "access.toml").write_text(content)
    code, out, err = await cli("serve", "--port", "0", "--access", tmp_path / "access.toml")
    assert code != 0 and (out, err.count("\n")) == ("", 1)
    assert cause in err and "secret" not in err
