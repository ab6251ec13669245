"""A gateway's counts as Prometheus metrics. Importing this needs the extra."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest, registry
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from .._routing.router import Router
from .._server.metrics import CONTENT_TYPE
from ..prometheus import Collector, add_histogram
from .models.usage import Usage
from .passage import Shared

__all__ = ["CONTENT_TYPE", "render"]


#: Named as OpenTelemetry's conventions for generative AI name them, where they have a name.
_HISTOGRAMS = {
    "duration": ("gen_ai_server_request_duration_seconds", "From a request's head to its end."),
    "time_to_first_token": (
        "gen_ai_server_time_to_first_token_seconds",
        "From a request's head to the first event of its stream.",
    ),
    "queue_time": ("trio_longpoll_gateway_queue_seconds", "How long a request waited for a slot."),
}
_LABELS = ["router", "gen_ai_request_model", "tenant"]


class _Families(registry.Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = list(families)

    def collect(self) -> Iterable[Metric]:
        return self._families


def _counts(name: str, help: str, label: str, counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(f"trio_longpoll_gateway_{name}", help, labels=[label])
    for value, count in sorted(counts.items()):
        family.add_metric([str(value)], count)
    return family


def _usage_families(usage: Mapping[str, Usage]) -> Iterator[Metric]:
    rows = [([name, *labels], each) for name in usage for labels, each in usage[name].items()]
    requests = CounterMetricFamily(
        "trio_longpoll_gateway_model_requests",
        "Requests for a model.",
        labels=[*_LABELS, "error_type"],
    )
    tokens = CounterMetricFamily(
        "trio_longpoll_gateway_tokens",
        "Tokens, as the engines report them.",
        labels=[*_LABELS, "gen_ai_token_type"],
    )
    for labels, series in rows:
        for error, count in series.requests.items():
            requests.add_metric([*labels, error], count)
        tokens.add_metric([*labels, "input"], series.input_tokens)
        tokens.add_metric([*labels, "output"], series.output_tokens)
    yield from (requests, tokens)
    for field, (name, help) in _HISTOGRAMS.items():
        family = HistogramMetricFamily(name, help, labels=_LABELS)
        for labels, series in rows:
            count = series.requests.total() if field == "queue_time" else 0
            add_histogram(family, labels, getattr(series, field).freeze(count))
        yield family


def render(
    routers: Iterable[Router[Any, Any, Any]], shared: Shared, usage: Mapping[str, Usage]
) -> bytes:
    """The body of ``/_gateway/metrics``."""
    everything = CollectorRegistry()
    responses = _counts("responses", "Requests that have ended.", "status", shared.statuses)
    errors = _counts("errors", "Errors of the gateway's own.", "code", shared.errors)
    everything.register(_Families([responses, errors, *(_usage_families(usage) if usage else ())]))
    everything.register(collector := Collector())
    ProcessCollector(registry=everything)
    with ExitStack() as tracking:
        for router in routers:
            tracking.enter_context(collector.track(router))
        return generate_latest(everything)
