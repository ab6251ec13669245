"""The paths of the APIs of OpenAI, Anthropic, vLLM and llama.cpp, and the forms of their errors."""

import random
import re
from typing import Literal, NamedTuple

import msgspec

from ..._http.machines.server import Head
from ..._http.messages.heads import Headers
from ..errors import GatewayError

JSON: Headers = ((b"content-type", b"application/json"),)

#: The POSTs that run a model, and those that only prepare or measure its input. None of them
#: changes anything in the engine.
_RUNNING = """
    chat/completions chat/completions/batch completions completion infill responses
    responses/compact messages cohere/v2/chat inference/v1/generate invocations
    embeddings embedding embed pooling classify score generative_scoring rerank reranking
    moderations audio/speech audio/transcriptions audio/translations tts
    images/edits images/generations images/variations
"""
_PREPARING = """
    tokenize detokenize apply-template messages/count_tokens messages/render
    chat/completions/input_tokens chat/completions/render chat/completions/derender
    completions/render completions/derender responses/input_tokens responses/render
"""
_RUNS_MODEL = {
    name: names is _RUNNING for names in (_RUNNING, _PREPARING) for name in names.encode().split()
}

_match_version = re.compile(rb"(?:.*?/v[12])?/(.*)/", re.DOTALL).fullmatch
_match_stored = re.compile(
    rb"(responses|conversations|files|batches|messages/batches)(?:/([^/]+)(/.*)?)?", re.DOTALL
).fullmatch

_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Route(NamedTuple):
    """What a method and a path ask for. Every key may call any kind but "other"."""

    kind: Literal["inference", "models", "stored", "list", "open", "other"]
    #: For a stored thing: its collection, such as "files", and its id unless it is being made.
    collection: str = ""
    id: str = ""
    #: Whether the response describes the thing itself, and not its content or its items.
    is_the_thing: bool = False
    #: Whether the tokens that its response counts were used by it.
    runs_model: bool = False
    is_anthropics: bool = False


def find_route(method: str, path: bytes) -> Route:
    """Judge a path that has been read loosely, and has a slash at each end."""
    name = b"" if (match := _match_version(path)) is None else match[1]
    name = path.strip(b"/") if path.strip(b"/") in _RUNS_MODEL else name
    reads = method in ("GET", "HEAD")
    if method == "POST" and name in _RUNS_MODEL:
        makes = name == b"responses"
        collection, is_anthropics = "responses" if makes else "", name.startswith(b"messages")
        return Route("inference", collection, "", makes, _RUNS_MODEL[name], is_anthropics)
    if method == "GET" and name == b"realtime":
        return Route("inference")
    if reads and name == b"health":
        return Route("open")
    if reads and (name == b"models" or b"/v1/models/" in path):
        return Route("models")
    if stored := _match_stored(name):
        collection, id = stored[1].decode(), (stored[2] or b"").decode("latin-1")
        if id or method == "POST":
            return Route("stored", collection, id, stored[3] in (None, b"/cancel"))
        if method == "GET":
            return Route("list", collection)
    return Route("other")


def is_anthropics(head: Head) -> bool:
    return b"anthropic-version" in head.named or b"/v1/messages" in head.path


def encode_error(
    error: GatewayError, head: Head, request_id: bytes, is_idempotent: bool
) -> tuple[Headers, bytes]:
    """The headers and the body, as the client that has called reads them."""
    headers = [*JSON, *error.headers, (b"x-request-id", request_id)]
    if error.retry_after:
        # They wait exactly as long as they are told, so those that were refused together would
        # return together. They prefer this header to Retry-After, which has only whole seconds.
        wait = error.retry_after * 1000 + random.randint(0, 500)
        headers.append((b"retry-after-ms", b"%d" % wait))
    elif error.status in (502, 504) and not is_idempotent:
        headers.append((b"x-should-retry", b"false"))  # It may have run, and they would repeat it.
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if is_anthropics(head):
        kind = _ANTHROPIC_ERRORS.get(error.status, "api_error" if error.status >= 500 else kind)
        inner = {"type": kind, "message": str(error)}
        fields = {"type": "error", "error": inner, "request_id": request_id.decode()}
        return [*headers, (b"request-id", request_id)], msgspec.json.encode(fields)
    param = "model" if error.code.startswith("model_") else None
    own = {"message": str(error), "type": kind, "param": param, "code": error.code}
    return headers, msgspec.json.encode({"error": own})
