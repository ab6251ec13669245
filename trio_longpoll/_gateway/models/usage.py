"""What each tenant has used of each model."""

import re
from collections import Counter

import attrs

from ..._routing.statistics import Buckets

#: The label for a model that no replica lists, and for whatever is past the bound on labels.
OTHER = "_OTHER"
MOST_SERIES = 1000

#: A count must be followed by something, or its last digits may be yet to come. In a string, where
#: a model's own text is, the quote after a name is escaped and so does not match.
_find_counts = re.compile(
    rb'"(?:(prompt|input|cache_read_input|cache_creation_input|completion|output)_tokens'
    rb'|(prompt|cache|predicted)_n)": ?(\d{1,12})\D'
).findall
#: Enough of one part to complete a count that goes on in the next.
OVERLAP = 48


@attrs.define(eq=False)
class Series:
    """The requests of one tenant for one model."""

    #: By the status or the gateway's own code of their error, which is "" if they had none.
    requests: Counter[str] = attrs.Factory(Counter)
    queue_time: Buckets = attrs.Factory(Buckets)
    time_to_first_token: Buckets = attrs.Factory(Buckets)
    duration: Buckets = attrs.Factory(Buckets)
    input_tokens: int = 0
    output_tokens: int = 0


class Usage(dict[tuple[str, str], Series]):
    """The series by model and tenant, of which there are only so many."""

    def __missing__(self, labels: tuple[str, str]) -> Series:
        if len(self) >= MOST_SERIES:  # Only ``--tenant-header`` or a large fleet gets here.
            labels = (labels[0] if len(self) < 2 * MOST_SERIES else OTHER), OTHER
        return self.setdefault(labels, Series())


def find_counts(text: bytes) -> dict[bytes, int]:
    """The counts of tokens in a part of a response. Of each kind, the last is the true one."""
    return {name or b"%b_n" % timing: int(count) for name, timing, count in _find_counts(text)}


def tokens_of(counts: dict[bytes, int]) -> tuple[int | None, int | None]:
    """The tokens in and out, by whichever API the counts are of.

    Anthropic's API, and the timings of llama.cpp, count what was cached apart from the rest.
    """
    taken = counts.get(b"prompt")
    if taken is None and b"input" in counts:
        cached = counts.get(b"cache_read_input", 0) + counts.get(b"cache_creation_input", 0)
        taken = counts[b"input"] + cached
    elif taken is None and b"prompt_n" in counts:
        taken = counts[b"prompt_n"] + counts.get(b"cache_n", 0)
    return taken, counts.get(b"completion", counts.get(b"output", counts.get(b"predicted_n")))
