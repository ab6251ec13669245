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
find_counts = re.compile(
    rb'"((?:prompt|completion|input|output|cache_(?:read|creation)_input)_tokens'
    rb'|(?:prompt|cache|predicted)_n)": ?(\d{1,12})\D'
).findall
may_have_counts = re.compile(rb'_(?:tokens|n)":').search
_USAGE = b"input_tokens cache_read_input_tokens cache_creation_input_tokens output_tokens".split()
_TIMINGS = b"prompt_n cache_n predicted_n".split()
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


def tokens_of(counts: dict[bytes, bytes], is_anthropics: bool) -> tuple[int, int]:
    """The tokens in and out, by whichever API the counts are of.

    Anthropic's API, and the timings of llama.cpp, count what was cached apart from the rest.
    """
    # Anthropic's API has no such count, so there the name can only be an argument of a tool.
    if b"prompt_tokens" in counts and not is_anthropics:
        return int(counts[b"prompt_tokens"]), int(counts.get(b"completion_tokens", 0))
    *taken, given = _USAGE if b"output_tokens" in counts or b"input_tokens" in counts else _TIMINGS
    return sum(int(counts.get(each, 0)) for each in taken), int(counts.get(given, 0))
