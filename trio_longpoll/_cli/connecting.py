"""From flags and variables to a client, and to TLS contexts."""

import os
import ssl
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import NoReturn

from .._client.client import Client, open_client

DEFAULT_URL = "http://127.0.0.1:7411"


def variable(name: str) -> str | None:
    return os.environ.get(f"TRIO_LONGPOLL_{name}")


def split_urls(given: list[str]) -> list[str]:
    return [url.strip() for each in given for url in each.split(",")]


def connect(options: Namespace) -> AbstractAsyncContextManager[Client]:
    return open_client(
        *split_urls(options.url or [variable("URL") or DEFAULT_URL]),
        token=options.token or variable("TOKEN") or variable("READ_TOKEN") or None,
        ssl_context=client_context(options.tls_ca, options.tls_cert, options.tls_key, "--tls"),
        allow_plaintext=options.allow_plaintext,
        timeout=5.0 if options.timeout is None else options.timeout,
    )


def client_context(
    authority: str | None, certificate: str | None, key: str | None, flags: str
) -> ssl.SSLContext | None:
    """The context that three flags ask for, or None. ``flags`` starts their names, for errors."""
    if authority is None and certificate is None and key is None:
        return None
    with _loading(f"{flags}-ca {authority}"):
        context = ssl.create_default_context(cafile=authority)
    if certificate is not None or key is not None:
        _load_identity(context, certificate, key, flags)
    return context


def server_context(
    certificate: str | None, key: str | None, client_authority: str | None
) -> ssl.SSLContext | None:
    if certificate is None and key is None and client_authority is None:
        return None
    # Not create_default_context, which may trust the system's authorities for clients as well.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_identity(context, certificate, key, "--tls")
    if client_authority is not None:
        with _loading(f"--tls-client-ca {client_authority}"):
            context.load_verify_locations(client_authority)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _load_identity(
    context: ssl.SSLContext, certificate: str | None, key: str | None, flags: str
) -> None:
    def refuse_to_prompt() -> NoReturn:
        raise ValueError(f"the key in {key or certificate} has a passphrase; give one without")

    if certificate is None:
        raise ValueError(f"{flags}-cert is needed as well")
    with _loading(f"{flags}-cert {certificate} with the key in {key or certificate}"):
        context.load_cert_chain(certificate, key, refuse_to_prompt)


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        cause = error.reason.lower().replace("_", " ") if error.reason else "not in PEM form"
        raise ValueError(f"cannot use {what}: {cause}") from None
    except OSError as error:
        raise ValueError(f"cannot use {what}: {error.strerror}") from None
