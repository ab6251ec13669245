"""What a named token may read and write, and the checks of how that is written down. No I/O.

No error here shows a token. A slip of the pen can put one in any field, or in place of a field's
name, so errors quote only the names of tables and field names that are close to real ones.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from hashlib import sha256
from typing import Any, Self

import attrs

from ..._core.listening.topics import Name, names_of
from ..._http.messages.bearer import digest_of

#: Where servers note who holds each lease. ``callers.py`` says why.
HOLDERS = "_leases/"


@attrs.frozen
class Scope:
    """The keys that a list in a grant covers: whole keys and prefixes, none under another.

    Keys are paths, and an entry ends where a segment does: ``_services/llm`` covers that key and
    the keys under ``_services/llm/``, but not ``_services/llm-prod``. An entry that ends in ``/``
    or ``*`` is a plain prefix, and so is the empty one.
    """

    keys: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()

    @classmethod
    def parse(cls, entries: Iterable[str]) -> Self:
        keys, prefixes = set(), set()
        for entry in entries:
            if not entry or entry.endswith(("/", "*")):
                prefixes.add(entry.removesuffix("*"))
            else:
                keys.add(entry)
                prefixes.add(entry + "/")
        widest: list[str] = []
        for prefix in sorted(prefixes):
            if not widest or not prefix.startswith(widest[-1]):
                widest.append(prefix)
        covered = tuple(widest)
        return cls(tuple(key for key in sorted(keys) if not key.startswith(covered)), covered)

    @property
    def is_all(self) -> bool:
        return self.prefixes == ("",)

    def __bool__(self) -> bool:
        return bool(self.keys or self.prefixes)

    def names(self) -> list[Name]:
        return names_of(self.keys, self.prefixes)

    def entries(self) -> Iterator[str]:
        """How a grant would list it."""
        for prefix in self.prefixes:
            if prefix.removesuffix("/") in self.keys:
                yield prefix.removesuffix("/")
            else:
                yield prefix if not prefix or prefix.endswith("/") else prefix + "*"

    def has_key(self, key: str) -> bool:
        return key.startswith(self.prefixes) or key in self.keys

    def has_prefix(self, prefix: str) -> bool:
        """Whether it has every key that starts so."""
        return prefix.startswith(self.prefixes)

    def includes(self, other: "Scope") -> bool:
        return all(map(self.has_key, other.keys)) and all(map(self.has_prefix, other.prefixes))

    def under(self, prefixes: tuple[str, ...]) -> "Scope":
        """The part of it that is under some prefixes, none of which covers another."""
        inside = (each for each in self.prefixes if each.startswith(prefixes))
        return Scope(
            tuple(key for key in self.keys if key.startswith(prefixes)),
            tuple(sorted({*inside, *filter(self.has_prefix, prefixes)})),
        )


ALL = Scope(prefixes=("",))
NOTHING = Scope()


@attrs.frozen
class Grant:
    """The keys that one token may read and write."""

    #: None if the server asks for no token.
    name: str | None
    read: Scope = NOTHING
    write: Scope = NOTHING


#: Grants by the SHA-256 digest of their tokens, which are themselves never kept.
Grants = Mapping[bytes, Grant]


def narrowed(before: Grants, after: Grants) -> set[bytes]:
    """The digests of the tokens that are gone, or that can no longer read all that they could."""
    return {
        digest
        for digest, grant in before.items()
        if digest not in after or not after[digest].read.includes(grant.read)
    }


def read_secrets(
    tables: object, word: str, known: Sequence[str]
) -> Iterator[tuple[str, bytes, Mapping[str, Any]]]:
    """Check a table of named secrets, and give each one's name, digest and fields.

    Args:
        word: The field that has the secret, such as "token".
        known: The other fields that an entry may have.
    """
    if not isinstance(tables, Mapping):
        raise TypeError(f"the {word}s must be a mapping by name, not {type(tables).__name__}")
    names: dict[bytes, str] = {}
    listed = (each.get(word) for each in tables.values() if isinstance(each, Mapping))
    secrets = {secret for secret in listed if isinstance(secret, str)}
    for number, (name, fields) in enumerate(tables.items(), 1):
        if not isinstance(fields, Mapping):
            raise TypeError(
                f"entry {number} is not a table; give each {word} a [name], and under that "
                f"its {word}, {', '.join(known[:-1])} and {known[-1]}"
            )
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ValueError(f"the name of entry {number} must be printable text, and not empty")
        if name in secrets:
            raise ValueError(f"the name of entry {number} is a {word}; names are logged")
        _check_field_names(name, fields, [word, f"{word}_sha256", *known])
        digest = _read_digest(name, fields, word)
        if names.setdefault(digest, name) != name:
            raise ValueError(
                f"{names[digest]!r} and {name!r} have the same {word}; give each its own"
            )
        yield name, digest, fields


def read_grants(tokens: object) -> Grants:
    """Check a table of named tokens. Raises TypeError or ValueError."""
    grants: dict[bytes, Grant] = {}
    for name, digest, fields in read_secrets(tokens, "token", ["read", "write"]):
        read, write = _read_scope(name, fields, "read"), _read_scope(name, fields, "write")
        if not write.is_all and write.under((HOLDERS,)):
            raise ValueError(
                f"write of {name!r} reaches {HOLDERS!r}, where servers note who holds each lease; "
                'list narrower prefixes, or "" for every key'
            )
        grants[digest] = Grant(name, read, write)
    return grants


def _check_field_names(name: str, fields: Mapping[object, object], known: list[str]) -> None:
    for field, value in fields.items():
        if field in known:
            continue
        if field == "lease_secret":
            raise ValueError(
                f"delete the lease_secret of {name!r}: leases are protected without one"
            )
        if isinstance(value, Mapping):
            raise ValueError(f'{name!r} has a table inside it; quote a name with a dot: ["a.b"]')
        close = get_close_matches(str(field).lower(), known, n=1)
        hint = f" that looks like {close[0]!r}" if close else ""
        raise ValueError(f"{name!r} has an unknown field{hint}; the fields are {', '.join(known)}")


def _read_digest(name: str, fields: Mapping[str, object], word: str) -> bytes:
    secret, hashed = fields.get(word), fields.get(f"{word}_sha256")
    if (secret is None) == (hashed is None):
        raise ValueError(f"{name!r} needs either {word} or {word}_sha256, and not both")
    if secret is not None:
        return digest_of(secret, f"the {word} of {name!r}")
    if not isinstance(hashed, str) or not re.fullmatch("[0-9a-fA-F]{64}", hashed):
        raise ValueError(
            f"the {word}_sha256 of {name!r} must be 64 hex digits, "
            f'as `printf %s "${word.upper()}" | sha256sum` prints them'
        )
    if bytes.fromhex(hashed) == sha256(b"").digest():
        raise ValueError(
            f"the {word}_sha256 of {name!r} is that of an empty {word}; hash a real one"
        )
    return bytes.fromhex(hashed)


def _read_scope(name: str, fields: Mapping[str, object], field: str) -> Scope:
    listed = fields.get(field, ())
    if not isinstance(listed, list | tuple | set | frozenset) or not all(
        isinstance(each, str) for each in listed
    ):
        raise TypeError(f'{field} of {name!r} must be a list of prefixes, such as ["flags/"]')
    if any("*" in entry[:-1] for entry in listed):
        raise ValueError(
            f"{field} of {name!r} has a '*' that is not at the end, but takes prefixes and not "
            'patterns; write "flags/" for all that is under that, or "" for every key'
        )
    return Scope.parse(listed)
