"""The routes that read the history, undo a publish, and erase a key's old values."""

from msgspec import Raw

from ..._core.backend import Backend
from ..._core.history import Entry, History, Query
from ..._core.rollback import plan_rollback
from ..._http.messages.refusal import Refusal
from ..._routing.operating.changes import summary_of, undo_of
from ..._wire.messages import EntryMessage, HistoryMessage, Published, RollbackRequest
from ..access.callers import Forbidden
from ..call import RouteCall
from .publishing import Publishing, author_of, checked_message


async def read(call: RouteCall) -> None:
    fields = dict(call.query())
    keys, prefixes = fields.pop("key", []), fields.pop("prefix", [])
    before, id = (fields.pop(name)[-1] if name in fields else None for name in ("before", "id"))
    limit = fields.pop("limit", ["100"])[-1]
    for name in fields:
        raise Refusal(400, f"unknown parameter {name!r}; use key, prefix, limit, before or id")
    if not (limit.isascii() and limit.isdigit() and len(limit) < 20 and int(limit)):
        raise Refusal(400, f"limit must be a whole number above 0, not {limit!r}")
    await call.check_keys(keys, prefixes)
    history = await _read(call, Query(keys, prefixes, int(limit), before, id))
    entries = [_message_of(entry, call.backend) for entry in history.entries]
    await call.reply(HistoryMessage(entries, history.more, history.cut))


async def rollback(publishing: Publishing, call: RouteCall) -> None:
    request = await call.read(RollbackRequest)
    message = checked_message(request.message)
    [entry] = (await _read(call, Query(id=request.id))).entries
    if entry.partial:
        raise Forbidden(f"{entry.id} also changed keys that this token may not read", [], [""])
    publish = await plan_rollback(call.backend, entry, message)
    await call.reply(Published(await publishing.publish_for(call, publish)))


async def forget(call: RouteCall) -> None:
    fields = call.query()
    if len(keys := fields.get("key", [])) != 1 or fields.keys() - {"key", "message", "author"}:
        raise Refusal(400, "name one key, as in ?key=flags/shop, and at most a message")
    await call.check_keys(keys)
    message = checked_message(call.parameter("message"))
    if not (grant := call.caller.grant).write.has_key(keys[0]):
        raise Forbidden(f"token {grant.name!r} may not write the key {keys[0]!r}", keys, [])
    call.backend.hub.guard.check()
    await call.backend.forget(keys[0], author_of(call), message)
    call.caller.log("erased the history of %r", keys[0])
    await call.reply({})


async def _read(call: RouteCall, query: Query) -> History:
    """The entries, with only those of their keys that the caller may read."""
    keys, prefixes = query.keys, query.prefixes
    if not keys and not prefixes:
        readable = call.caller.grant.read
        keys, prefixes = (readable.keys, readable.prefixes) if readable else ((), [""])
    await call.caller.check_read(keys, prefixes)
    call.backend.hub.guard.check()
    history = await call.backend.history(Query(keys, prefixes, query.limit, query.before, query.id))
    await call.caller.check_read(keys, prefixes)  # The grant may have changed meanwhile.
    return history


def _message_of(entry: Entry, backend: Backend) -> EntryMessage:
    return EntryMessage(
        id=entry.id,
        time=entry.time,
        author=entry.author,
        message=entry.message,
        summary=summary_of(entry),
        undo=undo_of(entry, backend.hub.changes.updates),
        old={key: Raw(json) for key, json in entry.old.encoded.items()},
        new={key: Raw(json) for key, json in entry.new.encoded.items()},
        erased=dict(entry.erased),
        partial=entry.partial,
    )
