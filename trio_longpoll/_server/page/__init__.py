"""The live page, put together as one document so that it works wherever it is mounted."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from ..._http.messages.heads import Headers

STYLES = ("style", "services", "keys", "history")
#: They become one script, in which each may use what those before it define.
SCRIPTS = (
    *("text", "json", "dom", "feed", "plot", "state", "place"),
    *("history", "value", "keys", "card", "services", "notice", "main"),
)


@cache
def build_page() -> tuple[bytes, Headers]:
    """The document, and the headers under which nothing but its own script and style can run."""
    style = b"".join(_read(f"{name}.css") for name in STYLES)
    script = b"".join(_read(f"{name}.js") for name in SCRIPTS)
    document = _read("index.html")
    document = document.replace(b"</style>", style + b"</style>")
    document = document.replace(b"</script>", script + b"</script>")
    policy = [
        b"default-src 'none'",
        b"script-src " + _hash_of(script),
        b"style-src " + _hash_of(style),
        b"connect-src 'self'",
        b"img-src data:",
        b"base-uri 'none'",
        b"form-action 'none'",
        b"frame-ancestors 'none'",
        b"require-trusted-types-for 'script'",
    ]
    return document, [(b"content-security-policy", b"; ".join(policy))]


def _read(name: str) -> bytes:
    # As text, since a browser hashes a script after turning CRLF into LF.
    return files(__name__).joinpath(name).read_text("utf-8").encode()


def _hash_of(source: bytes) -> bytes:
    return b"'sha256-%b'" % b64encode(sha256(source).digest())
