"""What the live page listens to: every key that its token may read, but for routers' reports.

A large fleet writes a megabyte of reports a second, which the page needs only as summed up in the
status. A listener cannot leave a prefix out, so the page is given the prefixes around that one:
``a``, ``b``, ``_s`` and so on, as far as keys start so. It gets the list anew with each status.
"""

import sys
from collections.abc import Iterator
from itertools import islice

from ..._core.listening.topics import Name
from ..._core.state.changes import ChangeSet
from ..._routing.operating.status import REPORTS
from ..._wire.messages import Names
from ..access.grants import Scope

#: More names than this might not fit in a URL. The page then gets the reports too, and drops them.
MOST_NAMES = 150


def names_to_watch(readable: Scope, changes: ChangeSet) -> Names:
    has_reports = (changes.first_from(REPORTS) or "").startswith(REPORTS)
    names = [Name(key, False) for key in readable.keys if not key.startswith(REPORTS)]
    for prefix in readable.prefixes:
        if prefix.startswith(REPORTS):
            continue
        if has_reports and REPORTS.startswith(prefix):
            around = list(islice(_around_reports(prefix, changes), MOST_NAMES + 1))
            names += around if len(around) <= MOST_NAMES else [Name(prefix, True)]
        else:
            names.append(Name(prefix, True))
    return Names.of(names)


def _around_reports(prefix: str, changes: ChangeSet) -> Iterator[Name]:
    """Names for the keys under a prefix that are no reports. It looks at one key for each name."""
    key = changes.first_from(prefix)
    while key is not None and key.startswith(prefix):
        # The shortest start of the key that no report has.
        starts = (key[:length] for length in range(1, len(REPORTS) + 1))
        if start := next((each for each in starts if not REPORTS.startswith(each)), None):
            yield Name(start, True)
            bound = _after_all_under(start)
        elif key.startswith(REPORTS):
            bound = _after_all_under(REPORTS)
        else:  # A key such as "_r", which as a prefix would cover the reports.
            yield Name(key, False)
            bound = key + "\0"
        key = changes.first_from(bound) if bound else None


def _after_all_under(prefix: str) -> str:
    """The least text that sorts after every key under a prefix, or "" if there is none."""
    stem = prefix.rstrip(chr(sys.maxunicode))
    return stem and stem[:-1] + chr(ord(stem[-1]) + 1)
