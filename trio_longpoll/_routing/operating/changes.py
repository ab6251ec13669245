"""Entries of the history in an operator's words: what each one did, and how to undo it.

A change of a service's settings is told as the commands that would make it, however it was made.
The same change the other way round then gives the commands that undo it.
"""

import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from ..._core.history import Entry
from ..._core.rollback import is_as_left
from ..._core.state.batch import Update
from .service_settings import read_settings
from .status import SETTINGS, parse_key

PROGRAM = "trio-longpoll"
#: A summary names this many keys, and has at most this many characters.
NAMED_KEYS = 3
LONGEST_SUMMARY = 300


def summary_of(entry: Entry) -> str:
    """One line, such as ``drain llm gpu-1`` or ``set flags/shop; removed flags/old``."""
    keys, parts = entry.keys, []
    for key in keys[:NAMED_KEYS]:
        verb = "changed" if key in entry.erased else "set" if key in entry.new else "removed"
        parts += _commands(key, entry.old, entry.new) or [f"{verb} {shlex.quote(key)}"]
    if len(keys) > NAMED_KEYS:
        parts.append(f"and {len(keys) - NAMED_KEYS} more")
    line = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", "; ".join(parts))
    return line if len(line) <= LONGEST_SUMMARY else line[: LONGEST_SUMMARY - 1] + "…"


def undo_of(entry: Entry, state: Mapping[str, Update]) -> str | None:
    """The shell command that would undo an entry now, and nothing later, if there is one."""
    keys = entry.keys
    if entry.erased:
        return None
    if not entry.partial and all(is_as_left(entry, key, state.get(key)) for key in keys):
        return f"{PROGRAM} rollback {shlex.quote(entry.id)}"
    # A rollback would be refused, or would undo more than is shown. But a service's settings are
    # one key with many uses, and it may be only other fields that have changed since.
    if len(keys) > 1 or not (commands := _commands(keys[0], entry.new, entry.old)):
        return None
    [key] = keys
    old, new = entry.old.get(key, {}), entry.new.get(key, {})
    now = state[key].value if key in state else {}
    fields = set(_differing(old, new)) - {"drained"}
    if not isinstance(now, dict) or not fields.isdisjoint(_differing(new, now)):
        return None
    was, became, are = (read_settings(each).drained for each in (old, new, now))
    if (was ^ became) & (became ^ are):
        return None
    return " && ".join(f"{PROGRAM} {command}" for command in commands)


def _commands(key: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The commands that make a change of a key. There are none unless it holds good settings."""
    kind, service, _ = parse_key(key) or ("", "", "")
    if kind != SETTINGS:
        return []
    old, new = before.get(key, {}), after.get(key, {})
    was, now = read_settings(old), read_settings(new)
    if was.problems or now.problems or was.unknown or now.unknown:
        return []
    shares = [f"{version}={share}" for version, share in (new.get("split") or {}).items()]
    drained, undrained = sorted(now.drained - was.drained), sorted(was.drained - now.drained)
    if any(
        word.startswith("-") or not word.isprintable()
        for word in (service, *shares, *drained, *undrained)
    ):
        return []  # Pasted into a shell, such a name would be a flag, or could hide a command.
    tuned = [field for field in _differing(old, new) if field not in ("split", "drained")]
    fields = [
        f"{each}={json.dumps(new[each], separators=(',', ':'))}" for each in tuned if each in new
    ]
    fields += [f"--clear={each}" for each in tuned if each not in new]
    arguments = [
        ("split", (shares or ["--clear"]) if was.split != now.split else []),
        ("drain", drained),
        ("drain", undrained and [*undrained, "--undo"]),
        ("configure", fields),
    ]
    return [shlex.join([command, service, *words]) for command, words in arguments if words]


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [field for field in {**old, **new} if old.get(field, ...) != new.get(field, ...)]
