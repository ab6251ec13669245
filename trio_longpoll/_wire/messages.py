"""The bodies of requests and responses.

Requests refuse unknown fields, since a misspelt one would otherwise be ignored. Responses
allow them, so that later servers can add some.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any, Self

from msgspec import Meta, Raw, Struct

from .._core.listening.topics import Name

JSON = b"application/json"
EVENT_STREAM = b"text/event-stream"
HEARTBEAT_HEADER = b"longpoll-heartbeat"

#: On a response: the server is cut off from its source. On a poll: what the caller believes of
#: that, so that the server can answer at once if it is otherwise.
STALE_HEADER = b"longpoll-stale"

#: In a request's ``Connection`` header, it asks for a ``102 Processing`` now and then while a
#: large publish waits or is worked on. Proxies drop it, which is as well: many mishandle 1xx.
PROGRESS_OPTION = b"longpoll-progress"

#: Sent by the built-in server, which takes blank lines on a stream's connection as signs of life.
#: Proxies drop this header, and they would not pass the blank lines on.
PING_OFFER = (b"keep-alive", b"ping")

#: The code of a refusal of some keys or prefixes, as opposed to one of the token itself.
FORBIDDEN = "forbidden"

#: Either end gives the other up after this many heartbeats' time of silence.
SILENT_HEARTBEATS = 3


class Cursors(Struct, forbid_unknown_fields=True, omit_defaults=True):
    keys: dict[str, str | None] = {}
    prefixes: dict[str, str | None] = {}

    @classmethod
    def of(cls, cursors: Mapping[Name, str | None], **fields: Any) -> Self:
        keys = {name.text: cursor for name, cursor in cursors.items() if not name.is_prefix}
        prefixes = {name.text: cursor for name, cursor in cursors.items() if name.is_prefix}
        return cls(keys, prefixes, **fields)


class Names(Struct, forbid_unknown_fields=True, omit_defaults=True):
    keys: list[str] = []
    prefixes: list[str] = []

    @classmethod
    def of(cls, names: Iterable[Name]) -> Self:
        split = cls()
        for name in names:
            (split.prefixes if name.is_prefix else split.keys).append(name.text)
        return split


class ListenRequest(Cursors):
    wait: Annotated[float, Meta(ge=0)] = 30.0
    after: str | None = None
    feed: Annotated[str, Meta(pattern=r"\A[\w-]{16,64}\Z")] | None = None
    history: bool = False


class FeedChange(Struct, forbid_unknown_fields=True, omit_defaults=True):
    round: Annotated[int, Meta(ge=1, lt=2**53)]
    add: Cursors | None = None
    discard: Names | None = None
    after: str | None = None


class PublishRequest(Struct, forbid_unknown_fields=True, omit_defaults=True):
    set: dict[str, Raw] | None = None
    remove: list[str] | None = None
    lease: str | None = None
    expect: dict[str, str | None] | None = None
    message: str | None = None


class RollbackRequest(Struct, forbid_unknown_fields=True):
    id: str
    message: str = ""


class EntryMessage(Struct):
    id: str
    time: datetime
    author: str | None
    message: str
    summary: str
    undo: str | None
    old: dict[str, Raw]
    new: dict[str, Raw]
    erased: dict[str, str]
    partial: bool


class HistoryMessage(Struct):
    entries: list[EntryMessage]
    more: bool
    cut: str | None


class Published(Struct):
    snapshot_id: str


class LeaseRequest(Struct, forbid_unknown_fields=True):
    ttl: float


class Granted(Struct):
    id: str
    ttl: Annotated[float, Meta(gt=0)]


class Problem(Struct):
    detail: str = ""
    code: str = ""
    keys: list[str] = []
    prefixes: list[str] = []
    maybe_applied: bool = False
