"""No server lends its source's credentials to callers who show none, unless that is asked for."""

import ssl

import pytest

from tests.support.serving import ask
from trio_longpoll import asgi_app, open_client, open_server


@pytest.mark.parametrize("credential", ["token", "ssl_context"])
async def test_a_client_with_credentials_is_not_served_to_anyone(network, credential):
    given = {"token": "secret", "ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
    async with open_client("https://127.0.0.1:1", **{credential: given[credential]}) as client:
        with pytest.raises(ValueError, match="allow_anonymous=True"):
            asgi_app(client)
        with pytest.raises(ValueError, match="allow_anonymous=True"):
            async with open_server(client):
                pass


@pytest.mark.parametrize(
    ("options", "status"), [({"read_token": "own"}, 401), ({"allow_anonymous": True}, 200)]
)
async def test_it_is_served_with_a_token_or_when_that_is_asked_for(host, serve, options, status):
    async with (
        open_server(host, port=0, token="secret") as upstream,
        open_client(upstream.url, token="secret") as client,
        serve(client, **options) as url,
    ):
        assert (await ask(url, "PUT", "/v1/keys/a", 1)).status == status
