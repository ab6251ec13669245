import socket

import pytest

from trio_longpoll._routing.discovery.naming import default_id


@pytest.fixture
def id_on(monkeypatch):
    def id_on(machine, address):
        monkeypatch.setattr(socket, "gethostname", lambda: machine)
        return default_id(address)

    return id_on


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("http://10.0.0.5:8001", "10.0.0.5:8001"),
        ("https://LLM.example/", "llm.example"),
        ("[2001:db8::1]:50051", "[2001:db8::1]:50051"),
        ("http://me:hunter2@10.0.0.5:8001", "10.0.0.5:8001"),
    ],
)
def test_an_address_has_one_id_on_every_machine(id_on, address, expected):
    assert id_on("a", address) == id_on("b", address) == expected


@pytest.mark.parametrize(
    "address",
    [
        *("http://127.0.0.1:80", "127.8.0.1:80", "localhost:80", "http://llm.localhost"),
        *("[::1]:80", "0.0.0.0:80", "http://[::]:80", "unix:/run/llm.sock", "unix:///run/llm"),
    ],
)
def test_two_machines_with_one_local_address_have_different_ids(id_on, address):
    assert id_on("a", address) == id_on("a", address) != id_on("b", address)


def test_different_servers_have_different_ids():
    addresses = ["h:1", "h:2", "g:1", "http://h:1/a", "http://h:1/b", "unix:/a", "unix:/b"]
    addresses += ["http://h/a@b", "http://g/a@b", "h:{port}", "h:{port}"]
    assert len({*map(default_id, addresses)}) == len(addresses)


@pytest.mark.parametrize(
    "address",
    [
        *("me:hunter2@h:1", "http://hunter2@h", "http://me:hunter2/x@h", "http://hunter2:1/x@h"),
        *("http://me:x@hunter2@h", "http://h/hunter2", "http://h?key=hunter2", "me:hunter2"),
    ],
)
def test_an_id_shows_no_password(address):
    assert "hunter2" not in default_id(address)
