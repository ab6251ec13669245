"""Checks of the keys and prefixes that a request names."""

from collections.abc import Collection, Iterable
from itertools import chain

from ..._core.tasks.slices import SLICE, in_slices
from ..._http.messages.refusal import Refusal
from ..._wire.limits import Limits, past_limit


async def check_keys(keys: Collection[str], limits: Limits, prefixes: Collection[str] = ()) -> None:
    """Check their number and their lengths. No checkpoint unless there are many."""
    count = len(keys) + len(prefixes)
    if count > limits.max_keys:
        raise past_limit(f"the request names {count} keys", "max_keys", limits)
    if "" in keys:
        raise Refusal(400, "a key must not be empty")
    if count <= SLICE:
        _check_lengths(chain(keys, prefixes) if prefixes else keys, limits)
        return
    async for part in in_slices(chain(keys, prefixes)):
        _check_lengths(part, limits)


def _check_lengths(keys: Iterable[str], limits: Limits) -> None:
    surely_short = limits.max_key_bytes // 4  # No character takes more than four bytes.
    for key in keys:
        if len(key) > surely_short and (size := len(key.encode())) > limits.max_key_bytes:
            raise past_limit(f"key {key[:60]!r}... has {size} bytes", "max_key_bytes", limits)
