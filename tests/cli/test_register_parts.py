"""The timing of ``register``, on the virtual clock, and its checks over TLS."""

import ssl
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest
import trio
import trustme
from grpc_health.v1 import health, health_pb2_grpc
from trio.testing import wait_all_tasks_blocked

from tests.support.serving import open_hypercorn
from tests.transports.grpc.servers import run_server
from trio_longpoll import Replica, SourceUnavailableError, open_host, open_server, register
from trio_longpoll._cli.sidecar.checks import Checker, parse_check
from trio_longpoll._cli.sidecar.listing import ServerListing
from trio_longpoll._core.source import backend_of

KEY = "replicas/s/a"


async def test_only_failures_in_a_row_make_it_unhealthy_and_silence_is_one(autojump_clock):
    script, states = iter("xx.xx.x?xx.."), []

    async def check():
        await wait_all_tasks_blocked()
        record = (await host.get(KEY)).changed.get(KEY)
        states.append(record and ("sick" if "unhealthy" in record.value else "well"))
        if (outcome := next(script, "end")) == "end":
            done.set()
        if outcome in ("?", "end"):
            await trio.sleep_forever()
        return None if outcome == "." else "sick"

    done = trio.Event()
    async with open_host() as host, trio.open_nursery() as nursery:
        nursery.start_soon(
            ServerListing(host, "s", Replica("a", "x"), 10).follow, Checker(check, 1, 5, 3)
        )
        await done.wait()
        nursery.cancel_scope.cancel()
    assert states == [None] * 3 + ["well"] * 6 + ["sick"] * 2 + ["well"] * 2


@pytest.fixture
def identity(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return authority.issue_cert("127.0.0.1"), str(tmp_path / "ca.pem")


async def test_an_https_check_trusts_only_the_given_authority(host, identity):
    certificate, authority = identity
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(context)
    async with open_server(host, port=0, ssl_context=context) as server:
        assert await parse_check("/healthz", server.url, authority)() is None
        assert "answered with 404" in await parse_check("/none", server.url, authority)()
        assert "certificate" in await parse_check("/healthz", server.url, None)()


async def test_a_grpc_check_works_over_tls_and_for_a_long_name(identity):
    certificate, authority = identity
    pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
    server, servicer = grpc.server(ThreadPoolExecutor(1)), health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    servicer.set("é" * 100, "SERVING")
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    server.start()
    try:
        for check in ["grpc", "grpcs:" + "é" * 100]:
            assert await parse_check(check, f"127.0.0.1:{port}", authority)() is None
        assert "NOT_FOUND" in await parse_check("grpc:other", f"127.0.0.1:{port}", authority)()
        assert "UNAVAILABLE" in await parse_check("grpcs", f"127.0.0.1:{port}", None)()
    finally:
        server.stop(0).wait()


@pytest.mark.parametrize(
    ("failing", "stays", "said"),
    [
        ([], False, "unlisted 'a'"),
        (["revoke"], False, "unlisted 'a'"),
        (["revoke", "get"], True, "could not unlist 'a', so it may stay listed for 60 s"),
    ],
)
async def test_the_log_says_whether_a_stopped_server_was_really_unlisted(
    autojump_clock, caplog, monkeypatch, failing, stays, said
):
    async def unanswered(*arguments):
        raise SourceUnavailableError("too slow")

    async def check():
        return None

    def last_word():
        return [each.message for each in caplog.records if "listed" in each.message][-1]

    caplog.set_level("INFO")
    async with open_host() as host:
        listing = ServerListing(host, "s", Replica("a", "x"), 60)
        with monkeypatch.context() as patch:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(listing.follow, Checker(check, 1, 5, 1))
                await trio.sleep(5)
                for name in failing:
                    patch.setattr(backend_of(host), name, unanswered)
                nursery.cancel_scope.cancel()
            await listing.confirm_removal()
        assert bool((await host.get(KEY)).changed) == stays
        assert last_word().startswith(said)


async def test_a_grpc_check_tells_the_server_its_deadline():
    class Servicer(health.HealthServicer):
        def Check(self, request, context):
            seen.append(context.time_remaining())
            return super().Check(request, context)

    seen = []
    with run_server(add=partial(health_pb2_grpc.add_HealthServicer_to_server, Servicer())) as at:
        with trio.fail_after(1000):
            assert await parse_check("grpc", at, None)() is None
    assert 900 < seen[0] < 1100


async def test_the_log_says_when_a_lost_record_is_put_back(autojump_clock, caplog):
    async def check():
        return None

    caplog.set_level("INFO")
    async with open_host() as host, trio.open_nursery() as nursery:
        listing = ServerListing(host, "s", Replica("a", "x"), 10)
        nursery.start_soon(listing.follow, Checker(check, 1, 5, 1))
        await trio.sleep(30)
        assert "again" not in caplog.text
        await host.publish(remove=[KEY])
        await trio.sleep(30)
        assert (await host.get(KEY)).changed
        assert caplog.text.count(f"{KEY!r} is listed again") == 1
        nursery.cancel_scope.cancel()


async def test_a_server_that_recovers_leaves_its_id_to_a_successor(autojump_clock):
    async def check():
        return trouble

    trouble = None
    async with open_host() as host, trio.open_nursery() as nursery:
        listing = ServerListing(host, "s", Replica("a", "old"), 10)
        nursery.start_soon(listing.follow, Checker(check, 1, 5, 1))
        await trio.sleep(5)
        trouble = "sick"
        await trio.sleep(5)
        async with register(host, "s", Replica("a", "new")):
            trouble = None
            await trio.sleep(5)
            assert (await host.get(KEY)).changed[KEY].value["address"] == "new"
        nursery.cancel_scope.cancel()


async def test_the_default_check_does_not_wait_for_the_end_of_a_stream():
    async def app(scope, receive, send):
        assert scope["type"] == "http"
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"a", "more_body": True})
        while (await receive())["type"] != "http.disconnect":
            pass

    async with open_hypercorn(app) as address:
        assert await parse_check(None, address, None)() is None


async def test_a_failed_check_shows_no_key(server):
    trouble = await parse_check("/none?api_key=hunter2", server.url, None)()
    assert "answered with 404" in trouble and "hunter2" not in trouble
