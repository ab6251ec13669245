"""The live page in a real browser: its connection, its tokens, and its handling of others' text."""

import re
from contextlib import ExitStack
from functools import partial

import trio
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support.serving import ask, open_hypercorn
from trio_longpoll import asgi_app

from .servers import port_of, relay_of, served

MARKUP = "<img src=x onerror=\"document.title='run'\"></script><b>bold"


def test_keys_come_change_and_go(page):
    with served({}) as (url, publish):
        page.goto(url)
        expect(page.get_by_text("Nothing has been published yet.")).to_be_visible()
        expect(page.locator("code:visible")).to_have_text(
            f"trio-longpoll put greeting '\"hello\"' --url {url}"
        )
        publish({"b": {"rps": 10}, "a": "x", "__proto__": 2**63 + 1})
        expect(page.locator(".key")).to_have_text(["__proto__", "a", "b"])
        expect(page.locator(".value")).to_have_text([str(2**63 + 1), '"x"', '{"rps":10}'])
        page.get_by_role("option", name="rps").click()

        publish({"b": {"rps": 20}}, remove=["a", "__proto__"])
        expect(page.locator(".value")).to_have_text(['{"rps":20}'])
        expect(page.locator("#detail-value")).to_have_text('{ "rps": 20 }')
        expect(page.locator("#listener-count")).to_have_text("1")
        expect(page.locator("#peak")).to_have_text(re.compile("peak [1-9]"))
        publish({}, remove=["b"])
        expect(page.get_by_text("This key has been removed")).to_be_visible()


def test_markup_in_keys_and_values_stays_text(page):
    service = MARKUP.replace("/", "")
    record = {"address": MARKUP, "zone": MARKUP, "version": MARKUP}
    state = {MARKUP: [MARKUP], f"replicas/{service}/{MARKUP}": record}
    with served(state) as (url, _):
        page.goto(f"{url}#keys")
        page.locator(".row").first.click()
        expect(page.locator("#detail-key")).to_have_text(MARKUP)
        expect(page.locator("#detail-value")).to_contain_text("</script><b>bold")
        for field in ("id", "address", "place", "version"):
            expect(page.locator(f".replica .{field}")).to_have_text(MARKUP)
        expect(page.locator("summary h2")).to_have_text(service)
        assert page.locator("img").count() == 0
        assert page.title() == "trio-longpoll"


def test_a_token_is_asked_for_kept_for_the_tab_and_never_in_a_url(page):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    with served({"a": 1}, token="writes", read_token="s3cret") as (url, _):
        page.goto(url)
        field = page.get_by_label("This server needs a token")
        field.fill("wrong")
        field.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not one of this server's")
        field.fill(" s3cret ")
        field.press("Enter")
        expect(page.locator(".key")).to_have_text(["a"])
        page.reload()
        expect(page.locator(".key")).to_have_text(["a"])
        page.get_by_role("button", name="Sign out").click()
        expect(field).to_be_focused()
        expect(page.locator(".key")).to_have_count(0)
        field.fill("s3cret")
        field.press("Enter")
        expect(page.locator(".key")).to_have_text(["a"])
    assert all(each.startswith(url) and "s3cret" not in each for each in urls)

    with served({"a": 1}, port=port_of(url), token="another"):
        expect(field).to_be_visible()
        expect(page.locator(".key")).to_have_count(0)


def test_ten_thousand_keys_can_be_scrolled_and_filtered_with_few_rows(page):
    with served({f"key/{number:05}": number for number in range(10_000)}) as (url, publish):
        page.goto(url)
        expect(page.locator("#key-count")).to_have_text("10,000")
        assert page.locator(".row").count() < 100
        page.locator("#keys").evaluate("list => { list.scrollTop = list.scrollHeight }")
        expect(page.get_by_text("key/09999")).to_be_in_viewport()
        publish({f"key/{number:05}": -number for number in range(10_000)})
        expect(page.get_by_text("-9999")).to_be_in_viewport()
        page.get_by_label("Filter keys").fill("KEY/0500")
        expect(page.locator("#matches")).to_have_text("10 of 10,000")
        expect(page.locator(".key")).to_have_text([f"key/0500{digit}" for digit in range(10)])


def test_a_restarted_server_replaces_what_is_shown(page):
    with served({"old": 1, "both": 1}) as (url, _):
        page.goto(url)
        expect(page.get_by_role("status")).to_have_text("Live")
    expect(page.get_by_role("status")).to_have_text("Reconnecting")
    expect(page.locator(".key")).to_have_text(["both", "old"])
    with served({"new": 2, "both": 2}, port=port_of(url)):
        expect(page.locator(".row")).to_have_text(["both2", "new2"])
        expect(page.get_by_role("status")).to_have_text("Live")


def test_the_page_works_mounted_under_a_path(page):
    def mounted(host):
        return open_hypercorn(Starlette(routes=[Mount("/state", asgi_app(host))]))

    with served({"a": 1}, mounted) as (url, _):
        page.goto(f"{url}/state")
        expect(page.locator(".row")).to_have_text(["a1"])
        page.close()


def test_the_page_needs_no_token_holds_no_data_and_allows_no_other_script():
    with served({"private-key": 1}, token="s3cret") as (url, _):
        answer = trio.run(ask, url, "GET", "/")
    assert answer.status == 200
    assert b"private-key" not in answer.body and b"s3cret" not in answer.body
    policy = answer.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert "unsafe" not in policy


def test_a_relay_that_is_cut_off_is_not_called_live(page):
    with ExitStack() as origin:
        origin_url, _ = origin.enter_context(served({"a": 1}))
        with served({}, partial(relay_of, origin_url)) as (url, _):
            page.goto(url)
            expect(page.get_by_role("status")).to_have_text("Live")
            origin.close()
            expect(page.get_by_role("status")).to_have_text("Stale")
            expect(page.locator("#notice")).to_contain_text("cut off from its own source")
            expect(page.locator("#notice")).to_contain_text(origin_url)
            expect(page.locator(".row")).to_have_text(["a1"])
            with served({"a": 2}, port=port_of(origin_url)):
                expect(page.get_by_role("status")).to_have_text("Live")


def test_an_event_source_outlasts_a_relay_that_has_not_synced(page):
    with served({}) as (origin_url, _):
        pass
    with served({}, partial(relay_of, origin_url)) as (url, _):
        page.goto(f"{url}/v1/statistics")
        page.evaluate("""() => {
            const source = new EventSource("/v1/listen?key=a");
            source.onerror = () => { document.title = `state ${source.readyState}` };
            source.onmessage = ({ data }) => { document.title = JSON.parse(data).changed.a.value };
        }""")
        expect(page).to_have_title("state 0")  # Connecting. One that has given up is in state 2.
        with served({"a": "synced"}, port=port_of(origin_url)):
            expect(page).to_have_title("synced")


def test_an_outage_is_shown_with_its_reason_its_age_and_what_to_do(page):
    page.clock.install()
    with served({"a": 1}) as (url, _):
        page.goto(url)
        expect(page.get_by_role("status")).to_have_text("Live")
    notice = page.locator("#notice")
    expect(notice).to_be_visible()
    page.clock.fast_forward("10:00")
    expect(notice).to_contain_text("Not updated for 10 min: the server cannot be reached.")
    expect(notice).to_contain_text("check the server and its log")
    with served({"a": 1}, port=port_of(url)):
        page.clock.fast_forward("00:05")
        expect(notice).to_be_hidden()


def test_a_relay_that_has_never_synced_says_so(page):
    with served({}) as (origin_url, _):
        pass
    with served({}, partial(relay_of, origin_url)) as (url, _):
        page.goto(url)
        expect(page.locator("#notice")).to_contain_text("has not yet synced with its own source")
        expect(page.get_by_text("Nothing has been published yet.")).to_be_hidden()
