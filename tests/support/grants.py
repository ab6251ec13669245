"""The manual's rule for grants, written apart from the server's."""

import re


def covers(entries, key):
    """Whether a grant's list has a key. For all keys under a prefix, ask about ``prefix + "…"``."""
    return any(
        re.match(
            re.escape(entry.removesuffix("*")) + ("" if entry[-1:] in "/*" else r"(/|\Z)"), key
        )
        for entry in entries
    )
