"""Metrics of sources and routers, for prometheus-client. It needs the extra ``prometheus``."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, final, get_args

try:
    from prometheus_client import registry
    from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
except ModuleNotFoundError as error:
    error.add_note("install it with: pip install 'trio-longpoll[prometheus]'")
    raise

from ._core.arguments import check_text
from ._core.source import Source
from ._routing.router import Router
from ._routing.statistics import Histogram, RouterStatistics, State
from ._server.metrics import field_families, source_families

__all__ = ["Collector"]

_PREFIX = "trio_longpoll_router_"
_GAUGES = {
    "queued": "Calls that wait for a slot.",
    "in_flight": "Slots held.",
}
_COUNTERS = {
    "calls": "Calls, streams and reservations begun.",
    "failures": "Calls that ended in an error or a failed reply.",
    "rejections": "Calls that failed because the queue had no room or time for them.",
    "refusals": "Attempts that a busy or draining replica refused.",
    "retries": "Attempts repeated because a replica was lost or timed out.",
    "hedges": "Second attempts made because the first was slow.",
    "probes": "Probes sent.",
    "ejections": "Times that a replica was ejected.",
}
_HISTOGRAMS = {
    "queue_wait": "How long each attempt waited for its slot.",
    "latency": "How long each reply took once its call had a slot.",
}


@final
class Collector(registry.Collector):
    """Reports the ``statistics()`` of sources and routers at each scrape, on any thread.

    Register one with prometheus-client's registry, and :meth:`track` each source and router. No
    label holds a key or a replica's id, so the number of series depends only on what is tracked.
    """

    def __init__(self) -> None:
        self._tracked: dict[str, dict[str, Any]] = {"source": {}, "router": {}}

    @contextmanager
    def track(
        self, subject: Source | Router[Any, Any], *, name: str | None = None
    ) -> Iterator[None]:
        """Report a source or a router for the length of a ``with`` block.

        Args:
            name: The value of the label ``source`` or ``router``. The default is ``"default"`` for
                a source, and the service's name for a router.

        Raises:
            ValueError: Another of its kind is being tracked under that name.
        """
        if isinstance(subject, Source):
            kind, default = "source", "default"
        elif isinstance(subject, Router):
            kind, default = "router", subject.service
        else:
            raise TypeError(f"only a source or a router can be tracked, not {subject!r}")
        name = default if name is None else check_text(name, "name")
        tracked = self._tracked[kind]
        if name in tracked:
            raise ValueError(f"a {kind} is already tracked as {name!r}; pass another name")
        tracked[name] = subject
        try:
            yield
        finally:
            del tracked[name]

    def collect(self) -> Iterator[Metric]:
        """Yield the metric families. The registry calls this."""
        # Copies, since the trio thread may enter or leave a block meanwhile.
        sources, routers = self._tracked["source"].copy(), self._tracked["router"].copy()
        yield from source_families({name: each.statistics() for name, each in sources.items()})
        yield from _router_families({name: each.statistics() for name, each in routers.items()})


def _router_families(statistics: Mapping[str, RouterStatistics]) -> Iterator[Metric]:
    yield from field_families(_PREFIX, "router", statistics, _GAUGES, _COUNTERS)

    replicas = GaugeMetricFamily(
        f"{_PREFIX}replicas", "Listed replicas, by state.", labels=["router", "state"]
    )
    for name, each in statistics.items():
        counts = Counter(replica.state for replica in each.replicas.values())
        for state in get_args(State):
            replicas.add_metric([name, state], counts[state])
    yield replicas

    for field, help in _HISTOGRAMS.items():
        family = HistogramMetricFamily(f"{_PREFIX}{field}_seconds", help, labels=["router"])
        for name, each in statistics.items():
            add_histogram(family, [name], getattr(each, field))
        yield family


def add_histogram(family: HistogramMetricFamily, labels: list[str], histogram: Histogram) -> None:
    buckets = [(str(le).replace("inf", "+Inf"), count) for le, count in histogram.buckets]
    family.add_metric(labels, buckets, histogram.sum)
