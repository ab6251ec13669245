import json
import logging
from hashlib import sha256

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from tests.support.grants import covers
from tests.support.serving import ask
from tests.support.threads import run_threads_inline
from trio_longpoll import Access, open_access, open_server
from trio_longpoll._server.access.grants import Grant, Scope, read_grants
from trio_longpoll._server.access.tokens import read_checked

SECRET = "s3cr3t-Zq81"
DIGEST = sha256(SECRET.encode()).digest()
SHOP = f'[shop]\ntoken = "{SECRET}"\nread = ["flags/", "shop/"]\nwrite = ["shop/"]\n'
BANK = '[bank]\ntoken = "bank-token"\nread = [""]\n'


def read(content):
    return read_grants(
        read_checked(read_grants, content if isinstance(content, bytes) else content.encode())
    )


@pytest.mark.parametrize(
    "content",
    [
        SHOP,
        SHOP.encode("utf-16"),
        SHOP.encode("utf-16-be"),
        "\ufeff" + SHOP.replace("\n", "\r\n"),
        SHOP.replace(f'token = "{SECRET}"', f'token_sha256 = "{DIGEST.hex().upper()}"'),
        SHOP.replace('["flags/", "shop/"]', '["shop/", "flags/a", "flags/", "shop/",]'),
    ],
)
def test_the_ways_to_write_one_grant_give_the_same(content):
    assert read(content) == {
        DIGEST: Grant("shop", Scope((), ("flags/", "shop/")), Scope((), ("shop/",)))
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "it is empty"),
        (SHOP.encode() + b"# \xe9", "line 5 is not valid UTF-8"),
        (f"[shop]\ntoken = {SECRET}", r"not valid TOML: .* \(at line 2, column 9\)"),
        (f"[{SECRET}]\n[{SECRET}]", "not valid TOML"),
        ("a = " + "[" * 5000, "nests too deep"),
        ("a = " + "1" * 5000, "5000 digits"),
        (f'{SECRET} = "shop"', "entry 1 is not a table"),
        (f'[[shop]]\ntoken = "{SECRET}"', "entry 1 is not a table"),
        (f'[{SECRET}]\ntoken = "{SECRET}"', "name of entry 1 is a token"),
        (f'["a\\n"]\ntoken = "{SECRET}"', "must be printable"),
        (f'[shop.eu]\ntoken = "{SECRET}"', "quote a name with a dot"),
        (f"[shop]\n{SECRET} = true", "'shop' has an unknown field;"),
        (SHOP.replace("write", "writes"), "looks like 'write'"),
        ("[shop]\nread = []", "either token or token_sha256"),
        (SHOP + f'token_sha256 = "{DIGEST.hex()}"', "not both"),
        (f'[shop]\ntoken_sha256 = "{SECRET}"', "64 hex digits"),
        (f'[shop]\ntoken_sha256 = "{sha256().hexdigest()}"', "an empty token"),
        (f'[shop]\ntoken = "{SECRET} "', "no spaces"),
        ('[shop]\ntoken = ""', "not empty"),
        ("[shop]\ntoken = 1234", "must be a string"),
        (SHOP + SHOP.replace("[shop]", "[bank]"), "'shop' and 'bank' have the same token"),
        (SHOP.replace('["shop/"]', '"shop/"'), "write of 'shop' must be a list"),
        (SHOP.replace('["shop/"]', '["shop/*/a"]'), "not patterns"),
        (SHOP.replace('["shop/"]', '["_*"]'), "reaches '_leases/'"),
        (SHOP.replace('["shop/"]', '["_leases/a/shop"]'), "reaches '_leases/'"),
        (SHOP + f'lease_secret = "{SECRET}"', "delete the lease_secret of 'shop'"),
    ],
    ids=lambda each: ascii(each)[:30],
)
def test_a_mistake_is_named_and_the_token_is_not(content, cause):
    with pytest.raises((TypeError, ValueError), match=cause) as caught:
        read(content)
    assert SECRET not in str(caught.value) and caught.value.__context__ is None


texts = st.text('ab/é"\\\n', max_size=3)
prefixes = st.lists(texts | texts.map("{}*".format), max_size=4)


@given(prefixes, prefixes, st.text('ab/é"\\\n', max_size=4))
def test_a_file_allows_exactly_what_it_lists(reads, writes, key):
    text = f'[a]\ntoken = "{SECRET}"\nread = {json.dumps(reads)}\nwrite = {json.dumps(writes)}'
    grant = read(text)[DIGEST]
    assert grant.read.has_key(key) == covers(reads, key)
    assert grant.write.has_key(key) == covers(writes, key)
    assert Scope.parse(grant.read.entries()) == grant.read
    for under in ("", "a", "a/"):
        part = grant.read.under((under,))
        covering = part.keys.count(key) + sum(map(key.startswith, part.prefixes))
        assert covering == (covers(reads, key) and key.startswith(under))


slips = st.sampled_from([*"[]{}\"'=.,#\n\\ ", "token", "read", "1", '"""']) | st.text(max_size=2)


@given(st.lists(st.tuples(st.integers(0, 120), st.integers(0, 9), slips), max_size=4), st.binary())
def test_any_file_gives_grants_or_an_error_without_the_token(edits, noise):
    text = SHOP + BANK
    for at, length, slip in edits:
        text = text[:at] + slip + text[at + length :]
    for content in (text, noise):
        try:
            outcome = [grant.name for grant in read(content).values()]
        except (TypeError, ValueError) as error:
            outcome = error
        assert SECRET not in str(outcome)


def test_tokens_from_python_must_be_a_mapping():
    with pytest.raises(TypeError, match="mapping by name, not str"):
        Access(SECRET)


async def test_a_bad_file_is_an_error_at_the_start(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"access\.toml"):
        await open_access(tmp_path / "access.toml").__aenter__()
    (tmp_path / "access.toml").write_text("[shop]")
    with pytest.raises(ValueError, match=r"access\.toml: 'shop' needs"):
        await open_access(tmp_path / "access.toml").__aenter__()


@pytest.fixture
def file(tmp_path, monkeypatch, caplog, network):
    run_threads_inline(monkeypatch)
    caplog.set_level(logging.INFO, "trio_longpoll.server")
    (tmp_path / "access.toml").write_text(SHOP)
    return tmp_path / "access.toml"


async def test_a_changed_file_holds_and_a_broken_one_keeps_the_last_good(host, file, caplog):
    async def after(content, logged):
        caplog.clear()
        if content is None:
            file.unlink()
        else:
            file.with_name("next").write_text(content)
            file.with_name("next").replace(file)
        await trio.sleep(6)
        assert logged in caplog.text
        answers = [
            await ask(server.url, "GET", "/v1/keys/flags/a", authorization=f"Bearer {token}")
            for token in (SECRET, "bank-token")
        ]
        assert len(caplog.records) == 1 and SECRET not in caplog.text
        return [answer.status for answer in answers]

    host.notify_changed({"flags/a": 1})
    async with (
        open_access(file) as access,
        open_server(host, port=0, access=access, token="root") as server,
    ):
        assert await after(SHOP + BANK, "again") == [200, 200]
        assert await after(SHOP.replace('"', ""), "not valid TOML") == [200, 200]
        assert await after("", "it is empty") == [200, 200]
        assert await after(None, "cannot be read") == [200, 200]
        assert await after(BANK.replace("bank-token", "root"), "server's token") == [200, 200]
        assert await after(BANK, "again") == [401, 200]
        assert await after("# No one.", "again") == [401, 401]


@pytest.mark.parametrize("lines", range(1, 7))
async def test_a_writer_that_pauses_withdraws_nothing(file, lines):
    file.write_text(SHOP + BANK)
    async with open_access(file) as access:
        taken = []
        access.replace = taken.append
        file.write_text("\n".join((SHOP + BANK).splitlines()[:lines]))
        await trio.sleep(4)
        file.write_text(SHOP + BANK.replace("bank-token", "new"))
        await trio.sleep(1)
    assert [tokens["bank"] for tokens in taken] == [{"token": "new", "read": [""]}]
