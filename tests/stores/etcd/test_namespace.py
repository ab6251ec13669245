import json
import ssl
from pathlib import Path

import pytest

from tests.stores.states import state_of, wait_for_state
from tests.support.batches import until, values
from trio_longpoll import LeaseLostError, StoreError, open_etcd, open_value
from trio_longpoll._core.source import backend_of

SAMPLE = json.loads(Path(__file__).with_name("format-1.json").read_bytes())

UNREADABLE = {
    "text": b"hello",
    "empty": b"",
    "latin-1": b'"\xe9"',
    "utf-16": "1".encode("utf-16"),
    "surrogate": rb'"\ud800"',
    "nan": b"NaN",
    "infinite": b"1e999",
    "huge number": b"1" * 5000,
    "deep": b"[" * 401 + b"]" * 401,
    "very deep": b"[" * 100_000 + b"]" * 100_000,
}


async def test_the_sample_of_format_1_opens(etcd):
    revisions = {key: etcd.put(key, value) for key, value in SAMPLE.items()}
    cluster_id = int(etcd.call("maintenance/status")["header"]["cluster_id"])
    async with open_etcd(etcd.url, namespace="sample/") as source, source.lease(60) as lease:
        batch = await source.get(prefixes=[""])
    assert values(batch) == {
        "clé": [None, 1.5],
        "limits": {"rps": 10},
        "replicas/search/a": {"address": "http://127.0.0.1:8001"},
    }
    # Clients' cursors and caches hold these ids, and stored leases have this tag.
    life = f"5f0c9a1be274{cluster_id % 2**32:08x}"
    assert batch.changed["limits"].snapshot_id == f"{life}-{revisions['sample/limits']}"
    assert lease.id.startswith("4aa8")


async def test_etcdctl_reads_and_writes_plain_json(etcd, namespace, open_source):
    async with open_source() as source:
        await source.publish({"a": {"x": (1, 2)}})
        assert etcd.ctl("get", f"{namespace}a", "--print-value-only") == b'{"x":[1,2]}\n'
        etcd.ctl("put", f"{namespace}b", '\ufeff{\n  "y": true\n}\n')
        await wait_for_state(source, {"a": {"x": [1, 2]}, "b": {"y": True}})
        etcd.ctl("del", f"{namespace}a")
        await wait_for_state(source, {"b": {"y": True}})
    assert json.loads(etcd.read(namespace)[namespace]).keys() == {"format", "life", "spare"}


async def test_what_is_not_json_is_logged_and_is_a_string_on_every_source(
    etcd, namespace, open_source, caplog
):
    async with open_source() as early:
        await early.publish({"text": "was good"})
        for key, value in UNREADABLE.items():
            etcd.put(namespace + key, value)
        etcd.put(namespace.encode() + b"\xff", "1")
        etcd.put(namespace + "wide", json.dumps([[]] * 1000))
        texts = {key: value.decode(errors="replace") for key, value in UNREADABLE.items()}
        await wait_for_state(early, {**texts, "wide": [[]] * 1000})
        for key in UNREADABLE:
            assert caplog.text.count(f"'{namespace}{key}'") == 1
        async with open_source() as late:
            assert await state_of(late) == await state_of(early)


async def test_a_slip_with_etcdctl_does_not_turn_a_switch_off(etcd, namespace, open_source):
    etcd.put(f"{namespace}closed", "true")
    async with (
        open_source() as source,
        open_value(source, "closed", type=bool, default=False) as closed,
    ):
        etcd.put(f"{namespace}closed", "True")
        await until(lambda: closed.stale or not closed.value)
        assert closed.value is True


async def test_namespaces_share_neither_keys_nor_leases(etcd):
    async with (
        open_etcd(etcd.url, namespace="é/") as one,
        open_etcd(etcd.url, namespace="é0") as other,
        one.lease(60) as lease,
    ):
        await one.publish({"a": 1, "\U0010ffff": 1}, lease=lease)
        await other.publish({"a": 2})
        foreign = f"{int(etcd.call('lease/grant', TTL=60, ID=5)['ID']):016x}"
        for lease_id in (lease.id, foreign, "0", "nonsense"):
            with pytest.raises(LeaseLostError):
                await backend_of(other).revoke(lease_id)
        assert await state_of(one) == {"a": 1, "\U0010ffff": 1}
        assert await state_of(other) == {"a": 2}


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ('{"format": 3, "life": {}}', "format version 3.*upgrade"),
        ('{"format": 1, "life": "a-b"}', "other than a trio-longpoll marker"),
        ("someone else's", "other than a trio-longpoll marker"),
    ],
)
async def test_a_newer_or_foreign_marker_is_refused_unharmed(
    etcd, namespace, open_source, marker, message
):
    async with open_source() as running, running.listen("a") as listener:
        await listener.receive()
        etcd.put(namespace, marker)
        with pytest.raises(StoreError, match=message):
            await running.publish({"a": 1})
        with pytest.raises(StoreError, match=message):
            await listener.receive()
    with pytest.raises(StoreError, match=message):
        async with open_source():
            pass
    assert etcd.read(namespace) == {namespace: marker}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"urls": []}, TypeError, "needs the URL"),
        ({"urls": ["127.0.0.1:1"]}, ValueError, "scheme"),
        ({"namespace": ""}, ValueError, "must not be empty"),
        ({"namespace": b"a"}, TypeError, "must be a string"),
        ({"username": "a"}, TypeError, "go together"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"ssl_context": True}, TypeError, "SSLContext"),
        ({"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, ValueError, "https"),
    ],
)
async def test_a_bad_argument_is_named(etcd, options, error, message):
    options = {"urls": etcd.urls} | options
    with pytest.raises(error, match=message):
        async with open_etcd(*options.pop("urls"), **options):
            pass
