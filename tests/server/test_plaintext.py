"""A server asks other machines for tokens only over TLS, unless plain text is allowed by name."""

import ssl

import httpx
import pytest

from tests.support.batches import until
from tests.support.serving import ask
from trio_longpoll import Access, asgi_app, open_server
from trio_longpoll._cli.program import run

pytestmark = pytest.mark.usefixtures("network")


@pytest.mark.parametrize("tokens", [{"token": "t"}, {"read_token": "t"}, {"access": Access({})}])
@pytest.mark.parametrize("bind", ["0.0.0.0", "::"])
async def test_tokens_without_tls_are_refused_before_the_port_opens(network, host, bind, tokens):
    with pytest.raises(ValueError, match=r"unencrypted.*TLS.*allow_plaintext=True"):
        await open_server(host, bind=bind, allow_anonymous=True, **tokens).__aenter__()
    assert not network.acceptors


async def test_tls_is_enough(network, host):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    async with open_server(host, bind="0.0.0.0", token="t", ssl_context=context) as server:
        assert server.url == "https://127.0.0.1:7411"


@pytest.mark.parametrize(
    ("peer", "scheme", "options", "status"),
    [
        ("192.0.2.1", "http", {}, 403),
        ("192.0.2.1", "http", {"allow_plaintext": True}, 200),
        ("192.0.2.1", "https", {}, 200),
        ("127.0.0.1", "http", {}, 200),
    ],
)
async def test_an_asgi_app_judges_each_token_by_how_it_came(host, peer, scheme, options, status):
    # The transport calls the app in this process; the address is only a label in its scope.
    transport = httpx.ASGITransport(asgi_app(host, token="t", **options), client=(peer, 1))
    async with httpx.AsyncClient(transport=transport, base_url=f"{scheme}://localhost") as http:
        answer = await http.put("/v1/keys/a", json=1, headers={"authorization": "Bearer t"})
        assert (answer.status_code, "allow_plaintext" in answer.text) == (status, status == 403)
        assert (await http.get("/healthz")).status_code == 200


async def test_serve_takes_tokens_in_plain_text_only_when_told_to(network, nursery, capfd):
    serve = ["serve", "--bind=0.0.0.0", "--token=t"]
    assert await run(serve) == 2
    assert "--allow-plaintext" in capfd.readouterr().err

    nursery.start_soon(run, [*serve, "--memory", "--allow-plaintext"])
    await until(lambda: network.acceptors)
    assert (await ask("http://127.0.0.1:7411", "GET", "/v1/keys/a")).status == 401
