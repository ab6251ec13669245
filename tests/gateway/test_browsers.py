"""A page on another origin, calling a gateway."""

import pytest

from .rig import echo, open_rig

pytestmark = pytest.mark.usefixtures("network")

ORIGIN = "Origin: https://shop.test"
KEY = "Authorization: Bearer k"
PREFLIGHT = [
    ORIGIN,
    "Access-Control-Request-Method: PUT",
    "Access-Control-Request-Headers: authorization,content-type",
]


async def test_a_preflight_needs_no_key_and_reaches_no_replica():
    async with open_rig(echo, api_keys=["k"]) as rig:
        response = await rig.call("OPTIONS", "/x", PREFLIGHT)
    assert response.status == 204 and not rig.seen
    assert response.all("access-control-allow-origin") == ["*"]
    assert response.all("access-control-allow-methods") == ["PUT"]
    assert response.all("access-control-allow-headers") == ["authorization,content-type"]
    assert not response.all("access-control-allow-credentials")


async def test_whatever_else_has_no_key_is_still_refused():
    async with open_rig(echo, api_keys=["k"]) as rig:
        for method, headers in [
            ("GET", PREFLIGHT),
            ("OPTIONS", PREFLIGHT[:1]),
            ("OPTIONS", PREFLIGHT[1:]),
        ]:
            assert (await rig.call(method, "/x", headers)).error == (401, "invalid_api_key")
    assert not rig.seen


async def test_a_page_can_read_the_gateways_own_answers_and_a_replica_decides_for_its_own():
    async with open_rig(echo, api_keys=["k"], openai=True, fields={"models": ["m"]}) as rig:
        refusal = await rig.call("GET", "/v1/models", [ORIGIN])
        models = await rig.call("GET", "/v1/models", [ORIGIN, KEY])
        passed = await rig.call("GET", "/health", [ORIGIN, KEY])
    assert (refusal.status, models.status, passed.status) == (401, 200, 200)
    for own in (refusal, models):
        assert own.all("access-control-allow-origin") == ["*"]
    assert not passed.all("access-control-allow-origin")


@pytest.mark.parametrize("options", [{}, {"allow_anonymous": True, "replica_api_key": "secret"}])
async def test_with_no_key_a_foreign_page_reaches_no_replica(options):
    websocket = [ORIGIN, "Connection: upgrade", "Upgrade: websocket"]
    async with open_rig(echo, **options) as rig:
        for method, headers, body in [
            ("POST", [ORIGIN], b"x"),
            ("POST", ["Origin: null"], b"x"),
            ("POST", [ORIGIN, "X-Forwarded-Host: shop.test"], b"x"),
            ("GET", websocket, None),
            ("OPTIONS", PREFLIGHT, None),
        ]:
            response = await rig.call(method, "/x", headers, body)
            assert response.error == (403, "bad_origin") and b"--allow-origin" in response.body
            assert not response.all("access-control-allow-origin")
    assert not rig.seen


@pytest.mark.parametrize(
    ("options", "headers"),
    [
        ({}, ["Origin: http://front.localhost"]),
        ({"allow_origins": ["https://Shop.test/"]}, [ORIGIN]),
        ({"allow_origins": ["*"]}, [ORIGIN]),
        ({"trust_forwarded": True}, [ORIGIN, "X-Forwarded-Host: shop.test"]),
    ],
)
async def test_with_no_key_its_own_pages_and_allowed_origins_may_call(options, headers):
    async with open_rig(echo, **options) as rig:
        assert (await rig.call("POST", "/x", headers, b"x")).body == b"x"
