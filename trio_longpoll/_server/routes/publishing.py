"""The routes that change state, and those that read it without waiting."""

import re
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import chain

import trio
from msgspec import Raw

from ..._core.arguments import LONGEST_MESSAGE, check_message
from ..._core.errors import ConflictError
from ..._core.listening.topics import Name, names_of
from ..._core.publish import Publish
from ..._core.state.batch import Update
from ..._core.state.changes import growth_of
from ..._core.tasks.slices import in_slices
from ..._http.messages.refusal import Refusal
from ..._wire.limits import past_limit
from ..._wire.messages import JSON, Names, Published, PublishRequest
from ..._wire.values import json_of, receive_values
from ..call import RouteCall, showing_progress
from ..feeds.frames import make_frame
from ..feeds.response import PROGRESS_INTERVAL, STALE_HEADERS

_find_tags = re.compile(r'(W/)?"([^"]*)"|([^\s,"]+)').findall


class Publishing:
    """Checks each write against the limits, and applies it in its caller's name."""

    def __init__(self) -> None:
        #: The bytes that the publishes under way will add to the state.
        self._growing = 0

    async def publish(self, call: RouteCall) -> None:
        publish = await _read_publish(call)
        await call.reply(Published(await self.publish_for(call, publish)))

    async def publish_for(self, call: RouteCall, publish: Publish) -> str:
        """Apply a publish in the caller's name, if it is allowed and there is room."""
        caller, backend = call.caller, call.backend
        publish.author = author_of(call)
        await caller.check_publish(backend, publish)
        backend.hub.guard.check()
        growth = self._check_growth(call, publish)
        self._growing += growth
        try:
            snapshot_id = await backend.publish(publish)
        except BaseException as error:
            # A write that a relay has passed on can take effect although no answer came.
            if isinstance(error, trio.Cancelled) or getattr(error, "maybe_applied", False):
                caller.log_publish("may have %s; the outcome is unknown", publish)
            raise
        finally:
            self._growing -= growth
        caller.log_publish("%s, at %s", publish, snapshot_id)
        return snapshot_id

    async def put_key(self, call: RouteCall) -> None:
        lease = call.parameter("lease") or None
        await call.check_keys([call.tail])
        values = await receive_values({call.tail: await call.read_bytes()}, call.limits)
        snapshot_id = await self._apply_if(call, Publish.of_json(values, (), lease, {}))
        await call.reply(Published(snapshot_id))  # No ETag: it was re-encoded (RFC 9110 §9.3.4).

    async def delete_key(self, call: RouteCall) -> None:
        await call.check_keys([call.tail])
        snapshot_id = await self._apply_if(call, Publish.of_json({}, [call.tail], None, {}))
        await call.reply(Published(snapshot_id))

    async def _apply_if(self, call: RouteCall, publish: Publish) -> str:
        """Apply a change of one key under the call's preconditions (RFC 9110 §13.1)."""
        key = call.tail
        publish.message = checked_message(call.parameter("message"))
        if_match, if_none_match = call.header(b"if-match"), call.header(b"if-none-match")
        if if_match is None and if_none_match is None:
            return await self.publish_for(call, publish)
        tags = _find_tags(if_match or "")
        if if_none_match is None and len(tags) == 1 and tags[0][1] and not tags[0][0]:
            publish.expect = {key: tags[0][1]}  # The source decides, not a relay's copy of it.
        else:
            update = await _current(call)
            if if_match is not None and not _matches(if_match, update, weak=False):
                raise _precondition_failed(key)
            if _matches(if_none_match or "", update, weak=True):
                raise _precondition_failed(key)
            publish.expect = {key: None if update is None else update.snapshot_id}
        try:
            return await self.publish_for(call, publish)
        except ConflictError:
            raise _precondition_failed(key) from None

    def _check_growth(self, call: RouteCall, publish: Publish) -> int:
        """Return how many bytes a publish adds, as far as they count against a limit."""
        changes, most = call.backend.hub.changes, call.limits.max_state_bytes
        if most is None:
            return 0
        assert publish.encoded is not None
        # A publish that adds nothing always passes, so a full state can be changed and shrunk.
        growth = max(0, growth_of(publish.encoded, publish.remove, changes.updates))
        if growth and (size := changes.size + self._growing + growth) > most:
            what = f"nothing was published: the state would have {size} bytes"
            raise past_limit(what, "max_state_bytes", call.limits)
        return growth


async def get_key(call: RouteCall) -> None:
    update = await _current(call)
    if call.backend.hub.freshness.reason is not None:
        call.response_headers = (*call.response_headers, *STALE_HEADERS)
    if update is None:
        raise Refusal(404, f"there is no key {call.tail!r}")
    if not _matches(call.header(b"if-match") or "*", update, weak=False):
        raise _precondition_failed(call.tail)
    etag = [(b"etag", b'"%b"' % update.snapshot_id.encode())]
    if _matches(call.header(b"if-none-match") or "", update, weak=True):
        await call.exchange.respond(304, [*call.response_headers, *etag])
    else:
        await call.respond(200, JSON, json_of(call.tail, update), b"\n", headers=etag)


async def get_unleased(call: RouteCall) -> None:
    """The state without its leased keys, as a backup wants it."""
    names, backend = await call.read(Names), call.backend
    await call.check_keys(names.keys, names.prefixes)
    await call.caller.check_read(names.keys, names.prefixes)
    backend.hub.guard.check()
    signs = showing_progress(partial(call.exchange.inform, 102), PROGRESS_INTERVAL)
    async with signs if call.wants_progress() else nullcontext():
        batch = await backend.get_unleased(names_of(names.keys, names.prefixes))
        frame = await make_frame(batch)
    # A relay has asked its source, which can take long, so the grant may have changed.
    await call.caller.check_read(names.keys, names.prefixes)
    stale = () if backend.hub.freshness.reason is None else STALE_HEADERS
    await call.respond(200, JSON, *frame.as_json({}), b"\n", headers=stale)


async def _read_publish(call: RouteCall) -> Publish:
    request = await call.read(PublishRequest)
    values: Mapping[str, Raw] = request.set or {}
    expect = request.expect or {}
    if not request.remove and not expect:
        await call.check_keys(values)
        removed = []
    else:
        distinct = await _without_repeats(request.remove or ())
        removed = list(distinct)
        await call.check_keys(await _without_repeats(chain(values, removed, expect)))
        if both := values.keys() & distinct.keys():
            raise Refusal(
                400, f"key {min(both)!r} is both set and removed; a publish may do only one"
            )
    encoded = await receive_values(values, call.limits)
    return Publish.of_json(
        encoded, removed, request.lease, expect, checked_message(request.message)
    )


async def _current(call: RouteCall) -> Update | None:
    key = call.tail
    await call.check_keys([key])
    await call.caller.check_read([key])
    call.backend.hub.guard.check()
    return (await call.backend.get([Name(key, False)])).changed.get(key)


def author_of(call: RouteCall) -> str | None:
    """The name of the caller's token. A relay adds whom it writes for, which is not checked."""
    name = call.caller.name
    if claimed := call.parameter("author")[:LONGEST_MESSAGE]:
        return f"{claimed} via {name or 'anonymous'}"
    return name


def checked_message(message: str | None) -> str:
    try:
        return check_message(message or "")
    except ValueError as error:
        raise Refusal(400, str(error)) from None


async def _without_repeats(keys: Iterable[str]) -> dict[str, None]:
    distinct: dict[str, None] = {}
    async for part in in_slices(keys):
        distinct |= dict.fromkeys(part)
    return distinct


def _matches(header: str, update: Update | None, *, weak: bool) -> bool:
    """Whether a list of entity tags names a key's current one. Quotes are optional."""
    return update is not None and any(
        bare == "*" or ((weak or not is_weak) and (quoted or bare) == update.snapshot_id)
        for is_weak, quoted, bare in _find_tags(header)
    )


def _precondition_failed(key: str) -> Refusal:
    detail = f"key {key!r} does not meet If-Match or If-None-Match; get it again for its ETag"
    return Refusal(412, detail, code="conflict", keys=[key])
