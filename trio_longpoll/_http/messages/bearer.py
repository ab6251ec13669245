"""Bearer tokens (RFC 6750): the state server's tokens, and the gateway's API keys.

A server keeps and looks up only their digests, so the time that it takes tells nothing of a token.
"""

from hashlib import sha256

from .heads import Headers

#: Goes with every 401.
CHALLENGE: Headers = ((b"www-authenticate", b"Bearer"),)


def encode_token(token: object, argument: str) -> bytes:
    """Check a token that a program has passed. No error shows it."""
    if not isinstance(token, str):
        raise TypeError(f"{argument} must be a string, not {type(token).__name__}")
    if not token or not token.isascii() or not token.isprintable() or " " in token:
        raise ValueError(f"{argument} must be printable ASCII with no spaces, and not empty")
    return token.encode()


def digest_of(token: object, argument: str) -> bytes:
    return sha256(encode_token(token, argument)).digest()


def offered_digest(authorization: bytes) -> bytes | None:
    """The digest of the token in an Authorization header, or None if it has another scheme."""
    scheme, _, token = authorization.partition(b" ")
    return sha256(token.strip()).digest() if scheme.lower() == b"bearer" else None
