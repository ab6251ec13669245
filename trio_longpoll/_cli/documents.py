"""The keys and values in a file or on standard input."""

import datetime
import sys
from pathlib import Path
from typing import Any

from .._core.arguments import check_key
from .._core.errors import LimitError
from .._files import Document, parse
from .._wire.values import encode_value

STDIN = "-"


def read_bytes(path: str) -> bytes:
    if path == STDIN and sys.stdin is None:
        raise ValueError("it is closed")
    return sys.stdin.buffer.read() if path == STDIN else Path(path).read_bytes()


def parse_state(content: bytes, format: str) -> Document:
    """The top-level keys of a file. Raises ValueError."""
    state = parse(content, format)
    if not isinstance(state, dict):
        raise ValueError('the top level must be an object of keys, as in {"limit": 10}')
    try:
        if format == "toml":
            state = {key: _with_dates_as_text(value) for key, value in state.items()}
        for key, value in state.items():
            encode_value(check_key(key), value)
    except LimitError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("it nests too deep") from None
    return state


def _with_dates_as_text(value: Any) -> Any:
    match value:
        case dict():
            return {key: _with_dates_as_text(each) for key, each in value.items()}
        case list():
            return [_with_dates_as_text(each) for each in value]
        case datetime.date() | datetime.time():
            return value.isoformat()
        case _:
            return value
