"""Requests, and the conversion of their messages to and from bytes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, final

import attrs

from .._protocol import TOKEN

Metadata: TypeAlias = tuple[tuple[str, str | bytes], ...]

PROBE_METHOD = "/trio_longpoll.Replica/Probe"

#: The largest message that either end takes by default. gRPC's own default is 4 MiB.
MAX_MESSAGE_BYTES = 64 * 2**20

_is_method = re.compile(r"/[!-.0-~]+/[!-.0-~]+").fullmatch
_is_key = re.compile(r"[0-9a-z_.\-]+").fullmatch
_is_text = re.compile(r"[ -~]*").fullmatch


def _as_metadata(given: Mapping[str, str | bytes] | Iterable[tuple[str, str | bytes]]) -> Metadata:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(f"metadata must be a mapping or pairs, not {type(given).__name__}")
    metadata = []
    for name, value in given.items() if isinstance(given, Mapping) else given:
        if not isinstance(name, str) or not _is_key(key := name.lower()):
            raise ValueError(f"metadata key {name!r} must be of letters, digits, '-', '_' and '.'")
        # The value stays out of the messages: it may be a secret.
        if key.endswith("-bin"):
            if not isinstance(value, bytes):
                raise TypeError(f"metadata {key!r} must be bytes, since its key ends in '-bin'")
        elif not isinstance(value, str) or not _is_text(value):
            raise ValueError(
                f"metadata {key!r} must be a string of printable ASCII; "
                "for anything else, use bytes under a key that ends in '-bin'"
            )
        if key != TOKEN:
            metadata.append((key, value))
    return tuple(metadata)


@final
@attrs.frozen
class Request:
    """A gRPC call with one request message. It may be sent any number of times.

    Attributes:
        method: The full name, such as ``"/search.Search/Find"``.
        message: Bytes, or a protobuf message.
        metadata: Given as a mapping or as pairs.
        reply_type: A protobuf message class, or ``bytes``. By default, bytes are answered with
            bytes, and a protobuf message with the class that its ``.proto`` file declares for the
            method.

    Raises:
        TypeError, ValueError: gRPC cannot carry the request, or the reply's type is not known.
    """

    method: str
    message: Any
    metadata: Metadata = attrs.field(default=(), kw_only=True, converter=_as_metadata, repr=False)
    reply_type: Any = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.method, str) or not _is_method(self.method):
            raise ValueError(
                f"a method must be named in full, as in '/package.Service/Method': {self.method!r}"
            )
        raw = isinstance(self.message, bytes)
        if not raw and not hasattr(self.message, "SerializeToString"):
            raise TypeError(
                f"a message must be bytes or a protobuf message, not {type(self.message).__name__}"
            )
        if self.reply_type is None:
            found = bytes if raw else _declared_reply_type(self.method, self.message)
            object.__setattr__(self, "reply_type", found)
        elif self.reply_type is not bytes and not hasattr(self.reply_type, "FromString"):
            raise TypeError(
                f"reply_type must be a protobuf message class or bytes, not {self.reply_type!r}"
            )


def decode(request: Request, reply: bytes) -> Any:
    return reply if request.reply_type is bytes else request.reply_type.FromString(reply)


def is_declared_streaming(request: Request) -> bool:
    """Whether an imported ``.proto`` file says that the request's method streams its replies."""
    declared = _find_declaration(request.method, request.message)
    return bool(getattr(declared, "server_streaming", False))


def _find_declaration(method: str, message: Any) -> Any:
    _, service, name = method.split("/")
    try:
        return message.DESCRIPTOR.file.pool.FindServiceByName(service).methods_by_name[name]
    except (KeyError, AttributeError):  # Bytes, for one, have no descriptor.
        return None


def _declared_reply_type(method: str, message: Any) -> type:
    # Only those who pass protobuf messages need to have protobuf.
    from google.protobuf.message_factory import GetMessageClass

    if (declared := _find_declaration(method, message)) is None:
        raise ValueError(
            f"no imported .proto file declares {method!r}, so its reply cannot be read; import "
            "the service's _pb2 module, or pass reply_type= (a message class, or bytes)"
        )
    return GetMessageClass(declared.output_type)
