"""The error of stored sources."""

from .._core.errors import LongPollError, public


@public
class StoreError(LongPollError):
    """A SQLite file or an etcd namespace cannot be used, and trying again will not help.

    It is in use, belongs to something else, is damaged, or has a newer format. The message says
    which. What is stored has been left as it was.
    """


def newer_format(what: str, found: int, known: int) -> StoreError:
    return StoreError(
        f"{what} has format version {found}, newer than the {known} that this release of "
        "trio-longpoll reads; upgrade trio-longpoll"
    )
