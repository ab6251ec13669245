"""Checks of what callers pass in. They run before anything changes."""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

#: The most characters in the message of a publish.
LONGEST_MESSAGE = 1000
#: Sums and ratios of numbers up to this stay finite.
LARGEST = 1e15


def check_key(key: object) -> str:
    if not (checked := check_string(key, "a key")):
        raise ValueError("a key must not be empty")
    return checked


def check_keys(keys: Iterable[str], argument: str = "keys") -> list[str]:
    checked = list(_check_collection(keys, argument))
    # The usual keys are checked without a step of Python for each, which matters if there are many.
    if not (set(map(type, checked)) <= {str} and all(checked) and all(map(str.isascii, checked))):
        for key in checked:
            check_key(key)
    return checked


def check_prefixes(prefixes: Iterable[str]) -> list[str]:
    return [check_string(each, "a prefix") for each in _check_collection(prefixes, "prefixes")]


def check_snapshot_ids(ids: Mapping[str, str | None], argument: str) -> dict[str, str | None]:
    for key, snapshot_id in check_mapping(ids, argument).items():
        if type(key) is not str or not key or not key.isascii():
            check_key(key)
        if snapshot_id is not None and not isinstance(snapshot_id, str):
            raise TypeError(
                f"{argument}[{key!r}] must be a snapshot id (a string) or None, not {snapshot_id!r}"
            )
    return dict(ids)


def check_changes(updates: Mapping[str, Any], remove: Iterable[str]) -> list[str]:
    """Check the two halves of a publish, and return the keys to remove, each once."""
    if type(updates) is not dict:  # Saves an ABC check on every publish.
        check_mapping(updates, "updates")
    for key in updates:
        if type(key) is not str or not key or not key.isascii():
            check_key(key)
    if remove == ():
        return []
    removed = list(dict.fromkeys(check_keys(remove, "remove")))
    for key in removed:
        if key in updates:
            raise ValueError(f"key {key!r} is both set and removed; a publish may do only one")
    return removed


def check_mapping(mapping: object, argument: str) -> Mapping[Any, Any]:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{argument} must be a mapping by key, not {type(mapping).__name__}")
    return mapping


def check_text(text: object, argument: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{argument} must be a string, not {text!r}")
    if not text:
        raise ValueError(f"{argument} must not be empty")
    return text


def check_number(number: object, argument: str, least: float, most: float = math.inf) -> float:
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{argument} must be a number, not {number!r}")
    if not least <= number <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least:g} to {most:g}"
        raise ValueError(f"{argument} must be {bounds}, not {number}")
    return number


def check_count(count: object, argument: str, least: int, most: int = sys.maxsize) -> int:
    """Check a whole number. Without some bound, it could be too large to divide by."""
    if isinstance(count, bool) or not isinstance(count, int):
        raise TypeError(f"{argument} must be a whole number, not {count!r}")
    check_number(count, argument, least, math.inf if count <= most else most)
    return count


def check_seconds(seconds: object, argument: str) -> float:
    """Check a duration that must be positive and finite."""
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{argument} must be a number of seconds, not {seconds!r}")
    if not 0 < seconds <= sys.float_info.max:  # An int can be finite and still too large.
        raise ValueError(f"{argument} must be a positive, finite number of seconds, not {seconds}")
    return seconds


def check_time_limit(seconds: object, argument: str) -> float:
    """Check a positive duration, which must stay finite when it is doubled or added to a clock."""
    return check_number(check_seconds(seconds, argument), argument, 0, LARGEST)


def check_wait(seconds: object, argument: str) -> float:
    """Check a duration that may also be zero, or ``math.inf`` for no limit."""
    return math.inf if seconds == math.inf else check_number(seconds, argument, 0, LARGEST)


def check_message(message: object) -> str:
    checked = check_string(message, "message")
    if len(checked) > LONGEST_MESSAGE:
        raise ValueError(f"the message has {len(checked)} characters; keep to {LONGEST_MESSAGE}")
    return checked


def check_string(text: object, argument: str) -> str:
    """Check a string that will be stored or sent, and so must have a form in UTF-8."""
    if not isinstance(text, str):
        raise TypeError(f"{argument} must be a string, not {type(text).__name__}: {text!r}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{text!r} is not valid Unicode: it has a lone surrogate") from None
    return text


def _check_collection(items: Iterable[str], argument: str) -> Iterable[str]:
    if isinstance(items, str | bytes):
        raise TypeError(f"{argument} must be a list of strings, not one string: use [{items!r}]")
    if not isinstance(items, Iterable):
        raise TypeError(f"{argument} must be a list of strings, not {type(items).__name__}")
    return items
