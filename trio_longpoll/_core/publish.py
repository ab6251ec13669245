"""A publish, on its way from a caller to the state."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import attrs

from .state.batch import encoded_update


@attrs.define(weakref_slot=False)
class Publish:
    """A publish whose arguments have been checked."""

    updates: Mapping[str, Any]
    remove: Sequence[str]
    lease_id: str | None
    expect: Mapping[str, str | None]
    #: The checked JSON of each value, if the values came as JSON. Use it in place of the values.
    encoded: Mapping[str, bytes] | None = None
    #: Why it is made, and the name of the token that makes it, for its entry in the history.
    message: str = ""
    author: str | None = None

    @classmethod
    def of_json(
        cls,
        encoded: Mapping[str, bytes],
        remove: Sequence[str],
        lease_id: str | None,
        expect: Mapping[str, str | None],
        message: str = "",
    ) -> Self:
        return cls(JSONValues(encoded), remove, lease_id, expect, encoded, message)


@attrs.define(eq=False, repr=False)
class JSONValues(Mapping[str, Any]):
    """Values that are held as JSON, each decoded only if someone asks for it."""

    encoded: Mapping[str, bytes]

    def __repr__(self) -> str:
        return repr(dict(self))

    def __len__(self) -> int:
        return len(self.encoded)

    def __iter__(self) -> Iterator[str]:
        return iter(self.encoded)

    def __contains__(self, key: object) -> bool:
        return key in self.encoded

    def __getitem__(self, key: str) -> Any:
        return encoded_update(self.encoded[key], "").value
