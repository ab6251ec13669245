import importlib
import sys

import pytest
import trio
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import ROOT
from tests.support.serving import Restartable
from trio_longpoll import BackPressureError, open_client, open_host, open_router, open_value
from trio_longpoll.prometheus import Collector


@pytest.fixture
def collector():
    return Collector()


@pytest.fixture
def registry(collector):
    registry = CollectorRegistry()
    registry.register(collector)
    return registry


def samples(registry):
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return [sample for family in families for sample in family.samples]


async def test_each_source_is_reported_under_its_name(host, collector, registry):
    host.notify_changed({"a": 1, "b": 2})
    async with open_host() as other:
        with collector.track(host), collector.track(other, name='o"ther\n'):
            scraped = await trio.to_thread.run_sync(samples, registry)
    keys = {each.labels["source"]: each.value for each in scraped if each.name.endswith("_keys")}
    assert keys == {"default": 2, 'o"ther\n': 0}
    assert samples(registry) == []


async def test_a_router_reports_its_queue_and_its_times(
    autojump_clock, host, replicas, collector, registry
):
    def value(name, **labels):
        labels["router"] = "search"
        return registry.get_sample_value(f"trio_longpoll_router_{name}", labels)

    replicas.add("search", "a", delay=2, max_ongoing_requests=1)
    async with open_router(host, "search", replicas, max_queued_requests=1) as router:
        with collector.track(router):
            await trio.sleep(1)
            router.submit("first")
            second = router.submit("second")
            with pytest.raises(BackPressureError):
                router.submit("third")
            assert (value("queued"), value("in_flight")) == (1, 1)
            await second.result()

            assert (value("calls_total"), value("rejections_total")) == (3, 1)
            assert value("replicas", state="usable") == 1
            assert value("replicas", state="ejected") == 0
            assert (value("queue_wait_seconds_sum"), value("latency_seconds_sum")) == (2, 4)
            buckets = [value("latency_seconds_bucket", le=le) for le in ("1.0", "2.5", "+Inf")]
            assert buckets == [0, 2, 2]


async def test_keys_and_replicas_add_no_series(autojump_clock, host, replicas, collector, registry):
    async with open_router(host, "search", replicas) as router:
        with collector.track(host), collector.track(router):
            before = len(samples(registry))
            for number in range(50):
                replicas.add("search", str(number))
                await router.call("x", key=str(number))
            assert len(samples(registry)) == before


async def test_a_name_in_use_is_refused_and_the_first_stays(host, collector, registry):
    with collector.track(host):
        with pytest.raises(ValueError, match="already tracked as 'default'"), collector.track(host):
            pass
        assert samples(registry)
    with pytest.raises(TypeError, match="a source or a router"), collector.track("search"):
        pass


def test_every_metric_is_documented(collector):
    page = (ROOT / "docs" / "monitoring.md").read_text()
    names = [each.name.removeprefix("trio_longpoll_") for each in collector.collect()]
    assert names
    assert [name for name in names if f"`{name.removeprefix('router_')}" not in page] == []


def test_without_the_extra_the_import_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, "trio_longpoll.prometheus")
    with pytest.raises(ModuleNotFoundError, match=r"trio-longpoll\[prometheus\]"):
        importlib.import_module("trio_longpoll.prometheus")


async def test_bad_values_and_staleness_are_reported(network, nursery, collector, registry):
    def value(name):
        return registry.get_sample_value(f"trio_longpoll_{name}", {"source": "default"})

    server = await Restartable(nursery).start(state={"kill": "true"})
    async with (
        open_client(server.url) as client,
        open_value(client, "kill", type=bool, default=0, require_valid=False),
    ):
        with collector.track(client):
            assert (value("bad_values_total"), value("stale_seconds")) == (1, 0)
            await server.stop()
            await trio.sleep(30)
            assert value("stale_seconds") == 30
