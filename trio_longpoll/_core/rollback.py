"""Undoing a publish. It takes only reads and one ordinary publish, so it works on every source."""

from .arguments import LONGEST_MESSAGE
from .backend import Backend
from .errors import AuthError, ConflictError, HistoryError
from .history import Entry, Query
from .listening.topics import names_of
from .publish import Publish
from .state.batch import Update, kept_json


async def find_entry(backend: Backend, id: str) -> Entry:
    return (await backend.history(Query(id=id))).entries[0]


def is_as_left(entry: Entry, key: str, update: Update | None) -> bool:
    """Whether a key has the value that an entry gave it."""
    if update is None or key not in entry.new:
        return update is None and key not in entry.new
    return kept_json(update) == entry.new.encoded[key]


async def plan_rollback(backend: Backend, entry: Entry, message: str) -> Publish:
    """The publish that undoes an entry. It conflicts if a key changes before it is applied.

    Keys are compared by value and not by snapshot id. So once the later publishes of a key have
    been undone, the one before them can be.
    """
    refused = f"nothing was published: {entry.id} cannot be rolled back"
    if entry.partial:
        raise AuthError(f"{refused}, since it also changed keys that this token may not read")
    for key, reason in entry.erased.items():
        raise HistoryError(f"{refused}, since the values of {key!r} are gone ({reason})")
    keys = entry.keys
    # A key that is leased now is read as absent, and then fails the publish's `expect`.
    found = (await backend.get_unleased(names_of(keys, ()))).changed
    if changed := [key for key in keys if not is_as_left(entry, key, found.get(key))]:
        raise ConflictError(
            changed,
            f"changed after {entry.id}; roll back the later publishes first, "
            "or publish the value that you want",
        )
    return Publish.of_json(
        entry.old.encoded,
        [key for key in keys if key not in entry.old],
        None,
        {key: found[key].snapshot_id if key in found else None for key in keys},
        f"rollback of {entry.id}{message and ': '}{message}"[:LONGEST_MESSAGE],
    )
