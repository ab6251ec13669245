"""Both modes through a real nginx, with nothing set but where to pass requests."""

import logging
from contextlib import asynccontextmanager

import pytest

from tests.support.batches import until, values
from tests.support.programs import free_port, open_child, require, wait_for_port
from trio_longpoll import LimitError, open_client, open_server

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
error_log error.log;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location /state/ {{ proxy_pass {upstream}/; {extra} }}
    }}
}}
"""


@asynccontextmanager
async def open_nginx(host, folder, extra=""):
    nginx, port = require("nginx"), free_port()
    async with open_server(host, port=0) as server:
        text = CONFIGURATION.format(port=port, upstream=server.url, extra=extra)
        (folder / "nginx.conf").write_text(text)
        async with open_child(nginx, "-p", folder, "-c", "nginx.conf", "-e", "error.log"):
            await wait_for_port(port)
            yield f"http://127.0.0.1:{port}/state"


async def use(client):
    listener = client.listen("a")
    await listener.receive()
    for count in range(3):
        await client.publish({"a": count, "p/x": "x" * 100_000})
        assert values(await listener.receive()) == {"a": count}
    listener.add(prefixes=["p/"])
    assert list((await listener.receive()).changed) == ["p/x"]
    async with client.lease(60) as lease:
        await client.publish({"a": "leased"}, lease=lease)
        await listener.receive()
    assert (await listener.receive()).removed == {"a"}
    assert client.statistics().reconnects == 0


async def test_the_client_works_through_default_settings(host, tmp_path, mode):
    async with open_nginx(host, tmp_path) as url:
        async with open_client(url, mode=mode, timeout=30) as client:
            await use(client)
            with pytest.raises(LimitError, match="proxy"):
                await client.publish({"a": "x" * 2_000_000})
        await until(lambda: host.statistics().listeners == 0)


async def test_auto_falls_back_to_polls_when_nginx_buffers(host, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    async with (
        open_nginx(host, tmp_path, "proxy_ignore_headers X-Accel-Buffering;") as url,
        open_client(url, timeout=30) as client,
    ):
        await use(client)
    assert "long polls take over" in caplog.text
