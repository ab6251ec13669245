"""What the gateway knows of OpenAI's API: where a body names its model and has its prompt."""

import random
from collections.abc import Collection, Iterable
from typing import Any
from urllib.parse import unquote

import msgspec

from .._http.machines.server import Head
from .._http.messages.heads import Headers
from .._routing.replicas.pool import UNLISTED
from .errors import GatewayError

JSON: Headers = ((b"content-type", b"application/json"),)

#: The largest body that is read for its model. Images make them large.
MAX_BODY_BYTES = 32 * 2**20

#: How many messages, parts of a message, and token numbers count towards the prefix.
MAX_ITEMS = 256
MAX_TOKENS = 8192

#: The prefix is a second copy of the prompt, which the router hashes in one step. This bounds both.
MAX_PREFIX_CHARACTERS = 2**18


class PromptFields(msgspec.Struct):
    """The fields that matter, of any endpoint. Judging them is left to the replica."""

    model: Any = None
    instructions: Any = None
    messages: Any = None
    prompt: Any = None
    input: Any = None


_decode = msgspec.json.Decoder(PromptFields).decode


def is_api_path(path: bytes) -> bool:
    return b"/v1/" in path


def may_name_a_model(head: Head) -> bool:
    """Whether the body may be JSON. ``curl -d`` labels it as a form, and servers accept that."""
    kind = (head.named.get(b"content-type") or b"json").lower()
    return head.method == "POST" and (b"json" in kind or b"urlencoded" in kind)


def read_body(body: bytes) -> tuple[str | None, str | None]:
    """The model, and the text that an engine's prefix cache would see. Either may be missing."""
    try:
        fields = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None, None
    texts: list[str] = []
    for each in (fields.instructions, fields.messages, fields.prompt, fields.input):
        _collect_text(each, texts, depth=2)
    model = fields.model if isinstance(fields.model, str) and fields.model else None
    return model, "\n".join(texts)[:MAX_PREFIX_CHARACTERS] or None


def _collect_text(value: object, texts: list[str], depth: int) -> None:
    """A prompt is a string, or a list of strings, of token numbers, of messages or of parts."""
    if isinstance(value, str):
        texts.append(value)
    elif isinstance(value, dict):
        for field in ("role", "content", "text"):
            if isinstance(inner := value.get(field), str | list):
                _collect_text(inner, texts, depth)
    elif isinstance(value, list) and value and depth:
        if isinstance(value[0], int):
            texts.append(" ".join([str(each) for each in value[:MAX_TOKENS] if type(each) is int]))
            return
        for item in value[:MAX_ITEMS]:
            _collect_text(item, texts, depth - 1)


def check_model(model: str, listed: Collection[str]) -> None:
    """Raise GatewayError if there are replicas, and none can serve a model.

    With none at all the service is down, which is the router's to say.
    """
    if listed and model not in listed and UNLISTED not in listed:
        raise _unknown(model)


def describe_models(path: bytes, listed: Iterable[str], service: str) -> bytes | None:
    """The answer to a GET of ``/v1/models`` or of one model, if the records have it."""
    _, found, rest = path.partition(b"/v1/models")
    if not found or rest[:1] not in (b"", b"/"):
        return None
    models = {
        name: {"id": name, "object": "model", "created": 0, "owned_by": service}
        for name in sorted(filter(None, listed))
    }
    if not models:
        return None
    if not (wanted := unquote(rest[1:].decode("latin-1"))):
        return msgspec.json.encode({"object": "list", "data": list(models.values())})
    if wanted not in models:
        raise _unknown(wanted)
    return msgspec.json.encode(models[wanted])


def encode_error(error: GatewayError) -> tuple[Headers, bytes]:
    """The headers and the body, as OpenAI's clients read them."""
    fields = {
        "message": str(error),
        "type": "server_error" if error.status >= 500 else "invalid_request_error",
        "param": "model" if error.code == "model_not_found" else None,
        "code": error.code,
    }
    headers = [*JSON, *error.headers]
    if error.status == 503:
        # They wait exactly as long as they are told, so those that were refused together would
        # return together. They prefer this header to Retry-After, which has only whole seconds.
        headers.append((b"retry-after-ms", b"%d" % random.randint(1000, 1500)))
    return headers, msgspec.json.encode({"error": fields})


def _unknown(model: str) -> GatewayError:
    detail = f"no replica serves the model {model[:200]!r}; /v1/models lists those that exist"
    return GatewayError(404, "model_not_found", detail)
