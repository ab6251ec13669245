import pytest

from trio_longpoll.transports.http import Headers, Request, Response


def test_header_names_are_not_case_sensitive_and_repeats_are_kept():
    headers = Headers([("Set-Cookie", "a=1"), (b"set-cookie", b"b=2"), ("X-Name", "café")])
    assert headers["SET-COOKIE"] == "a=1, b=2"
    assert headers.get_all("Set-Cookie") == ["a=1", "b=2"]
    assert dict(headers) == {"set-cookie": "a=1, b=2", "x-name": "café"}
    assert len(headers) == 2
    assert "absent" not in headers
    assert 3 not in headers
    assert Headers(headers).raw == headers.raw


def test_messages_are_values():
    assert Response(200, {"A": "b"}, b"c") == Response(200, [("a", "b")], b"c")
    assert len({Request("GET", "/", {"A": "b"}), Request("GET", "/", {"a": "b"})}) == 1


def test_a_repr_shows_no_credentials():
    shown = repr(Request("GET", "/", {"Authorization": "Bearer secret", "Accept": "text/plain"}))
    assert "secret" not in shown
    assert "text/plain" in shown


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (("GET", "search"), ValueError, "start with a slash"),
        (("GET", "/a b"), ValueError, "without spaces"),
        (("GET", "/é"), ValueError, "ASCII"),
        (("G ET", "/"), ValueError, "one word"),
        ((b"GET", "/"), TypeError, "must be strings"),
        (("GET", "/", {"a": "b\r\nc: d"}), ValueError, "line break"),
        (("GET", "/", {"a": 1}), TypeError, "header 'a'"),
        (("GET", "/", {"a": "€"}), ValueError, "Latin-1"),
        (("POST", "/", b"body"), TypeError, "mapping or pairs"),
        (("POST", "/", {}, "text"), TypeError, "encode it"),
    ],
)
def test_a_request_that_http_cannot_carry_is_refused_when_it_is_made(arguments, error, cause):
    with pytest.raises(error, match=cause):
        Request(*arguments)
