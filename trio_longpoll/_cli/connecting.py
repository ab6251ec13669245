"""From flags and variables to a client, and to TLS contexts."""

import logging
import os
import ssl
import stat
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, NoReturn, Self

from .._client.client import Client, open_client

logger = logging.getLogger("trio_longpoll.cli")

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

    def load() -> ssl.SSLContext:
        with _loading(f"{flags}-ca {authority}"):
            context = ssl.create_default_context(cafile=authority)
        if certificate is not None or key is not None:
            _load_identity(context, certificate, key, flags)
        return context

    return _FollowedContext.of(load, authority, certificate, key)


def server_context(
    certificate: str | None, key: str | None, client_authority: str | None
) -> ssl.SSLContext | None:
    def load() -> ssl.SSLContext:
        # Not create_default_context, which may trust the system's authorities for clients as well.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        _load_identity(context, certificate, key, "--tls")
        if client_authority is not None:
            with _loading(f"--tls-client-ca {client_authority}"):
                context.load_verify_locations(client_authority)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    return _FollowedContext.of(load, certificate, key, client_authority)


class _FollowedContext(ssl.SSLContext):
    """Gives each new connection the certificates that are in some files at that time.

    Kubernetes sends no signal when it renews a mounted Secret, so the files are looked at before
    each handshake. That costs far less than the handshake itself.
    """

    _load: Callable[[], ssl.SSLContext]
    _files: list[str]
    _versions: list[object]
    _current: ssl.SSLContext

    @classmethod
    def of(cls, load: Callable[[], ssl.SSLContext], *given: str | None) -> Self | None:
        if not (files := [each for each in given if each is not None]):
            return None
        versions, first = list(map(_version_of, files)), load()
        self = cls(first.protocol)
        self.verify_mode = first.verify_mode
        self._load, self._files, self._versions, self._current = load, files, versions, first
        return self

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        if (versions := list(map(_version_of, self._files))) != self._versions:
            self._versions = versions
            try:
                self._current = self._load()
                logger.info("read %s again", ", ".join(self._files))
            except ValueError as error:
                logger.error("the last good certificates stay: %s", error)
        return self._current.wrap_bio(*arguments, **options)


def _version_of(file: str) -> object:
    try:
        found = os.stat(file)
    except OSError:
        return None
    # A pipe, such as the shell's <(...), can be read only once.
    return stat.S_ISREG(found.st_mode) and (found.st_ino, found.st_size, found.st_ctime_ns)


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
