"""What a request's body says that routing needs, and how an alias is replaced in it."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode

import msgspec
from msgspec import Raw, Struct
from python_multipart.multipart import MultipartParser, parse_options_header

from ..errors import GatewayError

T = TypeVar("T")

#: How many messages, parts of a message, and token numbers count towards the prefix.
MAX_ITEMS = 256
MAX_TOKENS = 8192
#: The prefix is a second copy of the prompt, which the router hashes in one step. This bounds both.
MAX_PREFIX_CHARACTERS = 2**18
#: A conversation that is shorter than this is placed by its opening alone. Following what it
#: shares with others would cost more than any cache could save.
SHORT = 512


class Fields(Struct):
    """The fields that matter, of any endpoint. Judging them is left to the replica."""

    model: Any = None
    #: What comes before the first message, in the order in which engines read it.
    tools: Raw = Raw(b"")
    system: Any = None
    instructions: Any = None
    messages: Any = None
    prompt: Any = None
    input: Any = None
    items: Any = None
    images: Any = None
    mask: Any = None
    #: Stored things. In vLLM, ``request_id`` chooses the id of a response.
    previous_response_id: Any = None
    conversation: Any = None
    input_file_id: Any = None
    request_id: Any = None
    store: Any = None
    #: The requests of one of Anthropic's batches.
    requests: Any = None


class Thing(Struct):
    """A stored thing as a response describes it, or as the first event of a stream holds it."""

    id: Any = None
    output_file_id: Any = None
    error_file_id: Any = None
    response: "Thing | None" = None


_UNREADABLE = ValueError, msgspec.DecodeError, RecursionError
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_thing = msgspec.json.Decoder(Thing).decode
_BACKSLASH = ord("\\")
_escapes_a_letter = re.compile(rb"\\u00[5-7]").search
_decode = msgspec.json.Decoder(Fields).decode


def read_json(body: bytes) -> Fields | None:
    """None if it is no JSON object."""
    return _read(_decode, body)


def read_thing(body: bytes | bytearray) -> Thing | None:
    return _read(_decode_thing, body)


def _read(decode: Callable[[Any], T], body: bytes | bytearray) -> T | None:
    try:
        return decode(body)
    except _UNREADABLE:
        pass
    # Engines take what Python's own reader takes: half an emoji, NaN, a byte order mark, UTF-16.
    # Of numbers, only tokens matter here. The others are replaced by ones that msgspec can read.
    try:
        loose = json.loads(body, parse_constant=len, parse_float=len, parse_int=_few_digits)
        return decode(json.dumps(loose, ensure_ascii=False).encode(errors="replace"))
    except _UNREADABLE:
        return None


def _few_digits(number: str) -> int:
    return int(number[:18])


def read_conversation(fields: Fields, messages: Any) -> tuple[str | None, str | None]:
    """A conversation's key, which is its opening, and the text that an engine's cache would see."""
    texts = [bytes(fields.tools).decode(errors="replace")] if fields.tools else []
    if start := fields.system or fields.instructions:
        texts.append(_text_of(start))
    key = None
    for message in messages[:MAX_ITEMS] if type(messages) is list else [{"content": messages}]:
        if type(message) is dict:
            text = message.get("content")
            texts.append(text := text if type(text) is str else _text_of(text))
            if key is None and message.get("role", "user") == "user":
                key = "\n".join(texts)
                # Hashing all of a long one is costly, and two nearly always differ at an end.
                if len(key) > 4 * SHORT:
                    key = f"{len(key)}{key[:SHORT]}{text[:SHORT]}{text[-2 * SHORT :]}"
    whole = "\n".join(texts)
    if key and len(whole) < SHORT:
        return key, None
    return key or None, whole[:MAX_PREFIX_CHARACTERS] or None


def read_prompt(fields: Fields) -> str | None:
    """The text of a request that is no conversation."""
    return _text_of(fields.prompt or fields.input)[:MAX_PREFIX_CHARACTERS] or None


def _text_of(value: object) -> str:
    """A text is a string, or a list of strings, of token numbers or of parts."""
    if not isinstance(value, list):
        return value if isinstance(value, str) else ""
    if value and isinstance(value[0], int):
        return " ".join([str(each) for each in value[:MAX_TOKENS] if type(each) is int])
    return "\n".join(map(_text_of_part, value[:MAX_ITEMS]))


def _text_of_part(part: object) -> str:
    """An image or a file stands for itself by the end of its address or its data."""
    if not isinstance(part, dict):
        return part if isinstance(part, str) else ""
    if isinstance(text := part.get("text"), str):
        return text
    values = [value for name, value in part.items() if name != "cache_control"]
    values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
    return " ".join([each[-SHORT:] for each in values if isinstance(each, str)])


def find_references(fields: Fields, body: bytes) -> list[tuple[str, str]]:
    """The collection and the id of each stored thing that a request refers to."""
    found: list[tuple[str, Any]] = []
    if fields.previous_response_id or fields.conversation or fields.input_file_id:
        talk = fields.conversation
        found.append(("responses", fields.previous_response_id))
        found.append(("conversations", talk.get("id") if isinstance(talk, dict) else talk))
        found.append(("files", fields.input_file_id))
    if len(body) > 8 * SHORT or _may_name_a_file(body):  # Walking a long text beats searching it.
        places = [fields.messages, fields.input, fields.items, fields.prompt, fields.requests]
        places += fields.images, fields.mask
        if _may_name_a_file(tools := bytes(fields.tools)):
            places.append(_read(msgspec.json.decode, tools))
        found += [("files", id) for id in _file_ids(places) if id]
    return found and [*dict.fromkeys(each for each in found if isinstance(each[1], str))]


def _may_name_a_file(text: bytes) -> bool:
    """An escape can spell any name, and so can UTF-16."""
    has_escapes = _BACKSLASH in text and _escapes_a_letter(text) is not None
    return has_escapes or 0 in text or text.find(b"file_id") >= 0


def _file_ids(left: list[object]) -> Iterator[object]:
    """At any depth, but for the arguments of the caller's own tools."""
    while left:
        if isinstance(value := left.pop(), list):
            left += [each for each in value if type(each) is not int]
        elif isinstance(value, dict):
            yield value.get("file_id")
            yield from ids if isinstance(ids := value.get("file_ids"), list) else ()
            own = "input" if value.get("type") == "tool_use" else "metadata"
            left += [inner for name, inner in value.items() if name != own]


def model_of_batch(requests: object) -> object:
    """The model that all the requests of one of Anthropic's batches name."""
    listed = requests if isinstance(requests, list) else []
    parameters = [each.get("params") for each in listed if isinstance(each, dict)]
    models = [each.get("model") for each in parameters if isinstance(each, dict)]
    if any(each != models[0] for each in models):
        detail = "a batch runs on one replica, so all its requests must name the same model"
        raise GatewayError(400, "bad_request", detail)
    return models[0] if models else None


def with_model_in_json(body: bytes, model: str, is_batch: bool) -> bytes:
    """The same object with another model. The other values keep their bytes where they can."""
    if not is_batch:
        with suppress(*_UNREADABLE):
            return msgspec.json.encode(_decode_members(body) | {"model": model})
    fields = json.loads(body)
    for each in fields["requests"] if is_batch else [{"params": fields}]:
        if isinstance(each, dict) and isinstance(each.get("params"), dict):
            each["params"]["model"] = model
    return json.dumps(fields).encode()


def model_in_query(query: bytes) -> str | None:
    return dict(parse_qsl(query.decode("latin-1"))).get("model") if query else None


def with_model_in_query(path: bytes, query: bytes, model: str) -> bytes:
    others = [each for each in query.split(b"&") if model_in_query(each) is None]
    return path + b"?" + b"&".join([*others, urlencode({"model": model}).encode()])


def find_model_in_form(content_type: bytes, body: bytes) -> slice | None:
    """Where a multipart form has the value of its field "model"."""
    found: list[slice] = []
    headers, is_model = bytearray(), False

    def end_headers() -> None:
        nonlocal is_model
        lines = (line.partition(b":") for line in bytes(headers).split(b"\n"))
        given = {name.lower(): value for name, _, value in lines}.get(b"content-disposition")
        is_model = parse_options_header(given)[1].get(b"name") == b"model"
        headers.clear()

    def take_data(data: bytes, start: int, end: int) -> None:
        if is_model:
            found.append(slice(start, end) if data is body else slice(0, 0))

    boundary = parse_options_header(content_type)[1].get(b"boundary")
    try:
        if not boundary:
            raise ValueError("its Content-Type names no boundary")
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: headers.extend(data[start:end] + b":"),
                "on_header_value": lambda data, start, end: headers.extend(data[start:end]),
                "on_header_end": lambda: headers.extend(b"\n"),
                "on_headers_finished": end_headers,
                "on_part_data": take_data,
            },
        )
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise GatewayError(400, "bad_request", f"the form cannot be read: {error}") from None
    if len(found) > 1:
        raise GatewayError(400, "bad_request", "the form must have one model, on one line")
    return found[0] if found else None
