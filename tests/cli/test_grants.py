from trio_longpoll import Access, open_server

OPERATOR = {
    "token": "t",
    "read": ["replicas/llm/", "_services/llm", "_routers/llm/"],
    "write": ["_services/llm"],
}


async def test_the_manuals_grant_for_an_operator_steers_that_service_alone(cli, host):
    for service in ("llm", "llm-prod"):
        host.notify_changed({f"replicas/{service}/a": {"address": "http://127.0.0.1:1"}})
    async with open_server(host, port=0, access=Access({"operator": OPERATOR})) as server:
        flags = "--url", server.url, "--token", "t"
        assert (await cli("drain", "llm", "a", *flags))[0] == 0
        code, out, _ = await cli("status", "llm", *flags)
        assert code == 0 and "drained" in out
        assert (await cli("drain", "llm-prod", "a", *flags))[0] == 5
