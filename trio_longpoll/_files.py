"""Reading the JSON and TOML files that people write, and following one as it changes.

A followed file is read whole at each look. Unlike times of modification or the kernel's
notifications, that works on every file system, and notices a swapped symbolic link, as in a
Kubernetes volume.

A writer may be caught half-way, and the first half of a TOML file is often valid. To take it would
remove all that the second half holds. So a version counts once two looks in a row agree, and one
that lacks something of the last version only once the file has been still for some seconds.
"""

import json
import math
import os
import re
import tomllib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import trio

LOOK_SECONDS = 0.25
#: For how long the file must stay the same before a version that lacks something counts.
STILL_SECONDS = 5.0
#: A file that a program rewrites every few seconds is never still, and must not be held up forever.
LONGEST_WAIT_SECONDS = 30.0

T = TypeVar("T")
Document = dict[str, Any]


def parse(content: bytes | str, format: str, *, secret: bool = False) -> Any:
    """Read "json" or "toml". Raises ValueError with the cause and its line.

    Args:
        secret: The TOML holds tokens, so an error gives its place and quotes none of it.
    """
    # The error is raised outside the handlers, so that it keeps no hold of the file's content.
    try:
        if isinstance(content, bytes):
            content = content.decode(json.detect_encoding(content))
        # An editor or a shell empties a file before it writes it, and TOML takes that as valid.
        if not content.strip():
            problem = "it is empty"
        elif format == "toml":
            return tomllib.loads(content)
        else:
            return json.loads(content, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        problem = f"line {line} is not valid {error.encoding.upper()}; save the file as UTF-8"
    except json.JSONDecodeError as error:
        where = f"at line {error.lineno}, column {error.colno}"
        problem = f"not valid JSON: {_json_cause(error)} ({where})"
    except tomllib.TOMLDecodeError as error:
        problem = f"not valid TOML: {_toml_cause(str(content), str(error), secret)}"
    except RecursionError:
        problem = "it nests too deep"
    raise ValueError(problem)


def _json_cause(error: json.JSONDecodeError) -> str:
    """Name the usual slips, for which json says only what it had expected."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.msg.startswith(("Expecting", "Extra")):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    if rest.startswith(("//", "/*", "#")):
        return "comments are not allowed; TOML has them"
    if before.endswith(",") and rest.startswith(("}", "]")):
        return f"Illegal trailing comma before {rest[0]!r}"
    return f"{error.msg}, found {repr(rest[0]) if rest else 'the end'}"


def _toml_cause(text: str, message: str, secret: bool) -> str:
    """Also name a character, such as a no-break space, that a reader would not see there."""
    cause, _, place = message.rpartition(" (at ")
    if secret:
        cause = 'check that text is in "straight quotes", and that no name or field is there twice'
    invisible = ""
    if numbers := re.fullmatch(r"line (\d+), column (\d+)\)", place):
        line, column = map(int, numbers.groups())
        found = text.replace("\r\n", "\n").split("\n")[line - 1][column - 1 : column]
        if not found.isprintable():
            invisible = f", which has the invisible character {found!r}"
    return f"{cause} (at {place}{invisible}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> Document:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key!r} is given more than once in one object; keep one")
    return found


class FollowedFile:
    """A file that is read once, and then again whenever it changes.

    Args:
        read: Turns the file's bytes into a document, or raises ValueError. It runs on a thread.
    """

    def __init__(self, path: str | os.PathLike[str], read: Callable[[bytes], Document]) -> None:
        self._path = Path(path).absolute()
        self._read = read
        # The application's threads, which fill trio's default limiter, must not delay a change.
        self._limiter = trio.CapacityLimiter(1)
        #: What the last look found: the bytes, or why there are none.
        self._content: bytes | str = b""
        self._taken: Document = {}
        #: When the file will have been still for long enough. Never, while it is broken.
        self.still_at = math.inf

    async def start(self) -> Document:
        """Return the first version. Raises OSError or ValueError."""
        self._content = await self._on_thread(self._path.read_bytes)
        self.still_at = trio.current_time() + STILL_SECONDS
        self._taken = await self._on_thread(self._read, self._content)
        return self._taken

    async def follow(
        self, take: Callable[[Document], None], complain: Callable[[str], None]
    ) -> NoReturn:
        """Pass each later version to ``take``, which may refuse it with a ValueError.

        ``complain`` is told, once, why a version is broken or was refused.
        """
        handled, waiting, wait_ends = self._content, None, math.inf
        while True:
            await trio.sleep(LOOK_SECONDS)
            if not await self._is_unchanged():
                continue
            try:
                if self._content != handled:
                    handled = self._content
                    if isinstance(handled, str):
                        raise ValueError(handled)
                    waiting = await self._on_thread(self._read, handled)
                    wait_ends = min(wait_ends, trio.current_time() + LONGEST_WAIT_SECONDS)
                if waiting is None:
                    continue
                is_due = trio.current_time() >= min(self.still_at, wait_ends)
                if not is_due and _lacks_part(waiting, self._taken):
                    continue
                take(waiting)
                self._taken = waiting
            except ValueError as error:
                self.still_at = math.inf
                complain(str(error))
            waiting, wait_ends = None, math.inf

    async def _is_unchanged(self) -> bool:
        """Look at the file, and say whether it is as it was at the last look."""
        before = self._content
        try:
            self._content = await self._on_thread(self._path.read_bytes)
        except OSError as error:
            self._content = f"it cannot be read: {error.strerror}"
        if self._content != before:
            self.still_at = trio.current_time() + STILL_SECONDS
        return self._content == before

    async def _on_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await trio.to_thread.run_sync(
            function, *arguments, abandon_on_cancel=True, limiter=self._limiter
        )


def _lacks_part(new: object, old: object) -> bool:
    """Whether a key, a field or an item of a list has gone, at any depth."""
    if isinstance(new, dict) and isinstance(old, dict):
        return any(key not in new or _lacks_part(new[key], old[key]) for key in old)
    if isinstance(new, list) and isinstance(old, list):
        return len(new) < len(old) or any(map(_lacks_part, new, old))
    return False
