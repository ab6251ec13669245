"""Keeping tokens, passwords and API keys off unencrypted networks, and out of errors and logs."""

import re
import ssl

from .hosts import is_loopback

#: How the name of a header, a query parameter or gRPC metadata ends if its value is a credential.
#: "Token" alone is not enough, since a page token or a count of a model's tokens is no secret.
_SECRET_NAME = (
    r"(?:authorization|cookie|password|secret|api[-_]?key"
    r"|(?:\bx|access|api|auth|private|security|session)[-_]?token|(?<![\w-])token)(?:-bin)?"
)
_ends_like_secret = re.compile(rf"{_SECRET_NAME}\Z", re.IGNORECASE).search
_SECRET_PARAMETER = re.compile(rf"([?&]([\w-]*?{_SECRET_NAME})=)[^&\s'\"]*", re.IGNORECASE)


def refuse_plaintext(secret: str, host: str, *, tls: bool, allow_plaintext: bool) -> None:
    """Raise ValueError if a secret would leave this machine unencrypted, unless that is allowed.

    The host is judged as it is written, with no look-up.

    Args:
        secret: What the error calls it, such as ``"the token"``. Never its value.
        host: A name or an IP address, without a port or brackets.
    """
    if not (tls or allow_plaintext or is_loopback(host)):
        raise ValueError(
            f"{secret} would go to {host!r} unencrypted; use TLS (https://), or, on a network "
            "that you trust, pass allow_plaintext=True (--allow-plaintext on the command line)"
        )


def is_secret_name(name: str) -> bool:
    """Whether a header, or an item of gRPC metadata, by this name holds a credential."""
    return _ends_like_secret(name) is not None


def secret_parameter(target: str) -> str | None:
    """The name of a parameter in a request's query that holds a credential, if there is one."""
    found = _SECRET_PARAMETER.search(target)
    return found[2] if found else None


def hide_password(address: str) -> str:
    """An address that is fit to show: ``http://me:pw@host`` becomes ``http://***@host``.

    The address need not be well formed. A password may hold any character, and a token may stand
    in the user's place, so all between the scheme and the last ``@`` is hidden. So are the values
    of parameters such as ``?api_key=``.
    """
    address = _SECRET_PARAMETER.sub(r"\1***", address)
    before, at, host = address.rpartition("@")
    if not at:
        return address
    scheme, slashes, _ = before.partition("://")
    return f"{scheme}://***@{host}" if slashes and "@" not in scheme else f"***@{host}"


def asks_for_certificates(context: ssl.SSLContext | None) -> bool:
    return getattr(context, "verify_mode", None) == ssl.CERT_REQUIRED
