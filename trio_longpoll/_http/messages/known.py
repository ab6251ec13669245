"""Knowing a head again, so that it is neither parsed nor judged a second time.

A client sends the same head with each request but for the body's length, and a server likewise
answers with the same head until its Date changes. So a proxy keeps what it has made of each head,
under that head's bytes less the length. That saves a third of what a small request costs.

Only a message that has come whole, alone and in one read can be known. The first of its kind goes
through the parser like any other, and is kept only if the parser has found just that message.
"""

from typing import Generic, TypeVar

HeadT = TypeVar("HeadT")

#: These bound the memory at a few megabytes.
KEPT, LONGEST = 256, 4096


class KnownHeads(Generic[HeadT]):
    """What was made of the heads that have come lately."""

    __slots__ = ("_heads",)

    def __init__(self) -> None:
        self._heads: dict[tuple[bytes, bytes], HeadT] = {}

    def find(self, data: bytes) -> tuple[HeadT | None, tuple[bytes, bytes] | None, bytes]:
        """If this is a whole message: its head if known, the key to keep it under, and its body."""
        if (end := data.find(b"\r\n\r\n", 0, LONGEST) + 4) < 4:
            return None, None, b""
        # The name's start stays in the key, since it is spelt in several ways.
        before, found, after = data[:end].partition(b"ength: %d\r\n" % (len(data) - end))
        if not found and end < len(data):
            return None, None, b""
        return self._heads.get(key := (before, after)), key, data[end:]

    def keep(self, key: tuple[bytes, bytes], head: HeadT) -> None:
        """Keep a head, once the parser has found it with the same body as ``find``, and no more."""
        before, after = key
        if not after or before[-11:].lower() == b"\r\ncontent-l":
            if len(self._heads) >= KEPT:
                self._heads.clear()
            self._heads[key] = head
