"""What a type checker sees of ``blocking``, which is derived. mypy checks this; it is never run."""

from collections.abc import Mapping
from typing import Any, assert_type

from trio_longpoll import Batch, Replica, StreamingTransport, blocking


def use(transport: StreamingTransport[str, int, bytes], replica: Replica) -> None:
    with blocking.open_client("http://127.0.0.1:7411", token="t") as client:
        assert_type(client, blocking.Client)
        assert_type(client.get("a", prefixes=["b/"], timeout=1), Batch)
        client.get(1)  # type: ignore[arg-type]
        with client.lease(10) as lease, client.listen("a") as listener:
            assert_type(lease, blocking.Lease)
            assert_type(listener, blocking.Listener)
            assert_type(client.publish({"a": 1}, lease=lease, message="why"), str)
            client.publish(mesage="why")  # type: ignore[call-arg]
            for batch in listener:
                assert_type(batch, Batch)
        with blocking.open_value(client, "a", type=int, default=None) as value:
            assert_type(value.wait_value(1, timeout=1), int | None)
            value.wait_value("1")  # type: ignore[arg-type]
        with blocking.open_view(source=client, prefixes=["b/"]) as view:
            assert_type(view, blocking.Value[Mapping[str, Any]])
        with blocking.register(client, "s", replica, ttl=5) as registration:
            assert_type(registration, blocking.Registration)
        with blocking.open_router(client, "s", transport, fail_fast=True) as router:
            assert_type(router.call("x", key="k"), int)
            router.call(1)  # type: ignore[arg-type]
            assert_type(router.submit("x").result(timeout=1), int)
            assert_type(router.broadcast("x"), dict[str, int | Exception])
            with router.stream("x") as chunks, router.reserve(model="m") as chosen:
                assert_type(chunks.receive(), bytes)
                assert_type(chosen, Replica)
