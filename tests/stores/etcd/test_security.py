import ssl
from functools import partial

import pytest
import trio
import trustme

from tests.stores.etcd.test_expiry import abandoned_lease, run_out, until_gone, watch_all
from tests.stores.states import state_of, wait_for_state
from tests.support.batches import until
from tests.support.etcd import encoded, run_etcd
from trio_longpoll import AuthError, SourceUnavailableError, open_etcd
from trio_longpoll._core.source import backend_of

AUTHORITY = trustme.CA()


def client_context(certificate=True, **names):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    AUTHORITY.configure_trust(context)
    if certificate:
        AUTHORITY.issue_cert("client.example", **names).configure_cert(context)
    return context


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """TLS, client certificates, and users."""
    directory = tmp_path_factory.mktemp("secure")
    AUTHORITY.cert_pem.write_to_path(directory / "authority.pem")
    certificate = AUTHORITY.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(directory / "certificate.pem")
    certificate.private_key_pem.write_to_path(directory / "key.pem")
    flags = [
        f"--cert-file={directory}/certificate.pem",
        f"--key-file={directory}/key.pem",
        f"--trusted-ca-file={directory}/authority.pem",
        "--client-cert-auth",
    ]
    with run_etcd(directory, flags=flags, ssl_context=client_context()) as etcd:
        add_user(etcd, "root", "", "READWRITE")
        etcd.call("auth/enable")
        etcd.user = {"name": "root", "password": "secret"}
        yield etcd


def add_user(etcd, name, namespace, permission):
    etcd.call("auth/user/add", name=name, password="secret")
    etcd.call("auth/role/add", name=name)
    etcd.call("auth/user/grant", user=name, role=name)
    if namespace:
        keys = {"key": encoded(namespace), "range_end": encoded(namespace[:-1] + "0")}
        etcd.call("auth/role/grant", name=name, perm={"permType": permission, **keys})


@pytest.fixture
def open_as(secure, namespace):
    """Opens the namespace as a user who has rights to nothing else."""

    def open_as(permission, **options):
        return opening(**{"username": namespace + permission, "password": "secret"} | options)

    opening = partial(open_etcd, secure.url, namespace=namespace, ssl_context=client_context())
    for permission in ("READ", "READWRITE"):
        add_user(secure, namespace + permission, namespace, permission)
    return open_as


async def test_a_user_who_may_only_read_tells_an_expiry_from_a_revoke(secure, open_as):
    async with open_as("READWRITE") as writer, open_as("READ") as reader:
        revoked, ran_out = [await abandoned_lease(writer, key) for key in "ab"]
        listener = await watch_all(reader, "a", "b")
        await backend_of(writer).revoke(revoked)
        run_out(secure, ran_out)
        assert await until_gone(listener, "a", "b") == {"b"}


async def test_a_token_that_etcd_has_forgotten_is_replaced(secure, namespace, open_as, rare_checks):
    async with open_as("READWRITE") as source, source.lease(60) as lease:
        await source.publish({"a": 1}, lease=lease)
        forgotten = backend_of(source)._cluster._token
        # etcd drops the user's tokens, just as it does those that expire.
        secure.call("auth/user/changepw", name=f"{namespace}READWRITE", password="secret")
        async with trio.open_nursery() as nursery:
            for key in "bcd":
                nursery.start_soon(source.publish, {key: 1})
        assert await state_of(source) == dict.fromkeys("abcd", 1)
        assert source.statistics().publishes == 4
        assert backend_of(source)._cluster._token != forgotten


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"password": "wrong-secret"}, "check the username and the password"),
        ({"username": None, "password": None}, "a user"),
        ({"namespace": "forbidden/"}, "role allows"),
        ({"ssl_context": client_context(common_name="root")}, "CommonName"),
    ],
)
async def test_wrong_credentials_are_an_auth_error(open_as, options, message):
    with pytest.raises(AuthError, match=message) as caught:
        async with open_as("READWRITE", **options):
            pass
    assert "secret" not in str(caught.value)


async def test_an_untrusted_certificate_is_named(open_as, mock_clock, one_round):
    one_round(mock_clock)
    with pytest.raises(SourceUnavailableError, match="certificate verify failed"):
        async with open_as("READ", ssl_context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)):
            pass


async def test_a_user_who_may_only_read_follows_but_cannot_publish(secure, namespace, open_as):
    with pytest.raises(AuthError, match="open it once as a user who can"):
        async with open_as("READ"):
            pass
    async with open_as("READWRITE") as writer, open_as("READ") as reader:
        with pytest.raises(AuthError):
            await reader.publish({"a": 1})
        secure.delete(namespace)
        await writer.publish({"b": 1})
        await wait_for_state(reader, {"b": 1})


async def test_a_source_whose_password_is_refused_later_goes_stale_and_recovers(
    secure, namespace, open_as, frequent_checks, caplog
):
    async with open_as("READWRITE") as source, source.listen("a") as listener:
        await listener.receive()
        secure.call("auth/user/changepw", name=f"{namespace}READWRITE", password="changed")
        await until(lambda: "authentication failed" in (source.statistics().stale_reason or ""))
        assert caplog.text.count("authentication failed") == 1
        with pytest.raises(AuthError) as caught:
            await source.publish({"a": 1})
        assert isinstance(caught.value, SourceUnavailableError)  # So that leases try again.
        _, password = backend_of(source)._cluster._credentials
        secure.call("auth/user/changepw", name=f"{namespace}READWRITE", password=password)
        secure.put(f"{namespace}a", "2")
        with trio.fail_after(30):
            assert (await listener.receive()).changed["a"].value == 2


async def test_credentials_do_no_harm_where_authentication_is_off(open_source):
    async with open_source(username="a", password="b") as source:
        backend_of(source)._cluster._token = "from-when-it-was-on.1"
        await source.publish({"a": 1})
        assert await state_of(source) == {"a": 1}
