"""A server asks other machines for tokens only over TLS, unless plain text is allowed by name."""

import ssl

import pytest

from tests.support.batches import until
from tests.support.serving import ask
from trio_longpoll import Access, open_server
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


async def test_serve_takes_tokens_in_plain_text_only_when_told_to(network, nursery, capfd):
    serve = ["serve", "--bind=0.0.0.0", "--token=t"]
    assert await run(serve) == 2
    assert "--allow-plaintext" in capfd.readouterr().err

    nursery.start_soon(run, [*serve, "--memory", "--allow-plaintext"])
    await until(lambda: network.acceptors)
    assert (await ask("http://127.0.0.1:7411", "GET", "/v1/keys/a")).status == 401
