import pytest

from tests.support.etcd import run_etcd
from trio_longpoll import asgi_app, open_etcd, open_server


async def test_a_source_with_a_password_is_not_served_to_anyone(tmp_path):
    with run_etcd(tmp_path) as etcd:
        etcd.call("auth/user/add", name="root", password="secret")
        etcd.call("auth/user/grant", user="root", role="root")
        etcd.call("auth/enable")
        async with open_etcd(etcd.url, username="root", password="secret") as source:
            with pytest.raises(ValueError, match="allow_anonymous=True"):
                asgi_app(source)
            with pytest.raises(ValueError, match="allow_anonymous=True"):
                async with open_server(source, port=0):
                    pass
