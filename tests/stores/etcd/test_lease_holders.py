from tests.support.serving import ask
from trio_longpoll import Access, open_server

ACCESS = Access(
    {name.title(): {"token": name, "write": ["replicas/"]} for name in ("shop", "bank")}
)


async def test_a_lease_is_its_tokens_alone_on_every_server_of_one_etcd(etcd, open_source):
    async def call(server, token, method, target, body=b""):
        return await ask(server.url, method, target, body, authorization=f"Bearer {token}")

    async with open_source() as source, open_server(source, port=0, access=ACCESS) as first:
        lease = (await call(first, "shop", "POST", "/v1/leases", {"ttl": 600})).json["id"]
    assert lease in etcd.ctl("lease", "list").decode()  # Knowing etcd's own id is of no use.
    async with open_source() as source, open_server(source, port=0, access=ACCESS) as second:
        for method in ("PUT", "DELETE"):
            assert (await call(second, "bank", method, f"/v1/leases/{lease}")).status == 404
            assert (await call(second, "shop", method, f"/v1/leases/{lease}")).status == 200
        assert not (await source.get(prefixes=[""])).changed
