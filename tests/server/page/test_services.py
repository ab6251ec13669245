"""The view of the services, and what a token with few rights sees."""

from contextlib import asynccontextmanager

import trio
from playwright.sync_api import expect

from trio_longpoll import Reply, open_router
from trio_longpoll._core.tasks.nursery import open_hidden_nursery
from trio_longpoll._routing.operating.status import read_record
from trio_longpoll._server.access.tokens import Access
from trio_longpoll.transports.local import LocalTransport

from .servers import PHONE, built_in, served


def records(service, ids):
    return {f"replicas/{service}/{id}": {"address": f"http://{id}"} for id in ids}


def report(**replicas):
    return {"format": 1, "replicas": replicas}


def test_services_list_their_replicas(page):
    state = {
        "replicas/search/a": {"address": "http://a", "zone": "eu", "max_ongoing_requests": 8},
        "replicas/mail/c": {"address": "c:50051"},
    }
    with served(state) as (url, publish):
        page.goto(url)
        expect(page.locator("summary")).to_have_text(["mail 1 replica", "search 1 replica"])
        search = page.locator("details", has_text="search")
        expect(search.locator(".id, .address, .place, .capacity")).to_have_text(
            ["a", "http://a", "eu", "of 8"]
        )
        expect(search).to_contain_text("no router reports")
        publish({}, remove=list(state))
        expect(page.locator("code:visible")).to_contain_text("trio-longpoll register")


def test_a_malformed_record_is_marked_with_the_reason_that_routers_have(page):
    faults = [
        {"max_ongoing_requests": "8"},
        {"max_ongoing_requests": 0},
        {"models": "m1"},
        {"zone": 1},
    ]
    bad = {f"x{n}": {"address": "http://a", **each} for n, each in enumerate(faults)} | {"y": None}
    state = records("s", "a") | {f"replicas/s/{id}": record for id, record in bad.items()}
    with served(state) as (url, _):
        page.goto(url)
        expect(page.locator(".replica .state")).to_have_text(["malformed"] * 5 + ["listed"])
        reasons = [read_record(*each) for each in bad.items()]
        expect(page.locator(".replica .reason")).to_have_text([*reasons, ""])
        expect(page.locator("#verdict")).to_have_text("5 problems")


@asynccontextmanager
async def with_a_busy_router(host):
    async def well(_):
        await trio.sleep(0.02)

    async def slow(_):
        await trio.sleep(0.6)

    async def failing(_):
        await trio.sleep(0.02)
        return Reply(None, failed=True)

    async def keep_calling():
        while True:
            await router.call(None)

    handlers = {f"http://{id}": well for id in "abcd"} | {"http://y": slow, "http://z": failing}
    async with (
        built_in(host) as url,
        open_router(host, "search", LocalTransport(handlers), report=True) as router,
        open_hidden_nursery() as nursery,
    ):
        for _ in range(12):
            nursery.start_soon(keep_calling)
        yield url


def test_a_slow_and_a_failing_replica_are_named_first_with_the_reason(page):
    with served(records("search", "abcdyz") | records("mail", "m"), with_a_busy_router) as (url, _):
        page.goto(url)
        expect(page.locator("#alerts .name")).to_have_text(["search / z", "search / y"])
        expect(page.locator("#alerts .reason")).to_contain_text(["fail", "times as long"])
        expect(page.locator("#alerts")).to_be_in_viewport(ratio=1)
        expect(page.locator("details", has_text="search").locator(".replica .id")).to_have_text(
            list("zyabcd")
        )
        expect(page).to_have_title("(2) trio-longpoll")


def test_a_services_figures_and_split_are_shown_and_plotted(page):
    state = {
        "replicas/s/a": {"address": "a", "version": "v1"},
        "replicas/s/b": {"address": "b", "version": "v2"},
        "_services/s": {"split": {"v1": 90, "v2": 10}},
        "_routers/s/r": report(
            a={"calls": 80, "recent": 80, "failed": 2, "latency": 0.012, "in_flight": 3}
        )
        | {"queued": 7, "calls": 1234.5, "shed": 2.5, "versions": {"v1": 80, "v2": 20}},
    }
    with served(state) as (url, publish):
        page.goto(url)
        expect(page.locator(".figures b")).to_have_text(["1,235", "0", "2.5", "7", "0"])
        expect(page.locator(".versions li")).to_have_text(
            ["v1 80% set to 90%, 1 replica", "v2 20% set to 10%, 1 replica"]
        )
        expect(page.locator(".replica", has_text="v1").locator("b")).to_have_text(
            ["3", "80", "2.5%", "12 ms"]
        )
        publish({"_routers/s/r": report()})
        expect(page.locator(".queued b")).to_have_text("0")
        points = page.locator(".queued .line").get_attribute("d").removesuffix("h0").split()
        assert [points[0].split(",")[1], points[-1].split(",")[1]] == ["0.0", "100.0"]


def test_a_reader_keeps_focus_selection_and_click_while_replicas_change(page):
    page.clock.install()
    with served(records("m", "abc") | records("s", "a")) as (url, publish):
        page.goto(url)
        first, second = (
            page.locator("details", has=page.get_by_role("heading", name=name)) for name in "ms"
        )
        second.locator("summary").focus()
        first.locator(".address").last.evaluate("text => getSelection().selectAllChildren(text)")
        publish({"_routers/m/r": report(c={"state": "ejected"})})
        expect(first.locator(".id")).to_have_text(list("cab"))
        assert page.evaluate("`${getSelection()}`") == "http://c"
        expect(second.locator("summary")).to_be_focused()

        second.locator("summary").hover()
        page.clock.pause_at(page.evaluate("Date.now() / 1000 + 1"))
        page.mouse.down()
        publish(records("m", "def"))
        # The page's clock stands still until the server has a status with the new replicas.
        while len(page.request.get(f"{url}/v1/status").json()["services"][0]["replicas"]) < 6:
            pass
        with page.expect_request("**/v1/statistics"):
            page.clock.run_for(1000)
        page.clock.run_for(500)
        page.mouse.up()
        page.clock.resume()
        expect(second).not_to_have_attribute("open", "")
        expect(first.locator(".id")).to_have_text(list("cabdef"))


def hide_the_notice(page):
    """On a busy machine, a notice of slow answers comes and goes, and moves all that is below."""
    hide = "document.getElementById('notice').style.display = 'none'"
    page.add_init_script(f"addEventListener('DOMContentLoaded', () => {hide})")


def test_replicas_that_come_above_those_in_view_move_nothing(page):
    hide_the_notice(page)
    state = {key: value for name in "abcdefgh" for key, value in records(name, "xyz").items()}
    with served(state) as (url, publish):
        page.goto(url)
        heading = page.get_by_role("heading", name="d", exact=True)
        heading.evaluate("heading => heading.scrollIntoView()")
        top = heading.bounding_box()["y"]
        publish(records("a", "pq") | {"replicas/b/malformed": None})
        expect(page.locator("#verdict")).to_have_text("1 problem")
        assert abs(heading.bounding_box()["y"] - top) < 1


def test_a_large_service_shows_its_sickest_replicas_and_the_rest_on_request(page):
    state = records("s", range(100)) | {"replicas/s/z": None}
    with served(state) as (url, _):
        page.goto(url)
        expect(page.locator(".id")).to_have_count(12)
        expect(page.locator(".id").first).to_have_text("z")
        page.get_by_role("button", name="Show all 101 replicas").click()
        expect(page.locator(".id")).to_have_count(101)


def test_reports_are_neither_listed_nor_downloaded(page):
    streams = []
    page.on("request", lambda each: "/v1/listen" in each.url and streams.append(each.url))
    with served({"_routers/s/r": report(), "_services/s": {}, "_r": 1, "a": 1}) as (url, publish):
        page.goto(f"{url}#keys")
        expect(page.locator(".key")).to_have_text(["_r", "_services/s", "a"])
        assert streams == [f"{url}/v1/listen?key=_r&prefix=_s&prefix=a&since="]
        publish({"é": 1}, remove=["_r"])
        expect(page.locator(".key")).to_have_text(["_services/s", "a", "é"])


def test_a_token_sees_what_it_may_read_and_the_page_follows_its_grant(page):
    def allowing(*read):
        return {"shop": {"token": "s3cret", "read": read}}

    @asynccontextmanager
    async def guarded(host):
        loops.append(trio.lowlevel.current_trio_token())
        async with built_in(host, access=access) as url:
            yield url

    def replace(tokens):
        trio.from_thread.run_sync(access.replace, tokens, trio_token=loops[0])

    access, loops = Access(allowing("flags/", "replicas/shop/")), []
    state = {"flags/a": 1, "secret": 2} | records("shop", "a") | records("secret", "b")
    with served(state, guarded) as (url, _):
        page.goto(url)
        page.get_by_label("This server needs a token").fill("s3cret")
        page.keyboard.press("Enter")
        expect(page.locator("summary h2")).to_have_text(["shop"])
        expect(page.locator(".notes")).to_contain_text(
            "may not read _services/shop, _routers/shop/"
        )
        expect(page.locator(".key")).to_have_text(["flags/a", "replicas/shop/a"])
        expect(page.locator("#scope")).to_contain_text("only under flags/, replicas/shop/")
        expect(page.get_by_role("status")).to_have_text("Live")
        assert "secret" not in page.locator("body").text_content()

        page.locator("#keys-tab").click()
        page.get_by_role("option", name="replicas/shop/a").click()
        replace(allowing("flags/"))
        expect(page.locator(".key")).to_have_text(["flags/a"])
        expect(page.locator("#detail-id")).to_have_text("This token may not read this key.")
        replace(allowing())
        expect(page.locator("#scope")).to_have_text("This token may read no keys.")
        expect(page.locator(".key, .replica")).to_have_count(0)
        expect(page.get_by_text("No replica is registered.")).to_be_hidden()
        expect(page.get_by_role("status")).to_have_text("Live")

        replace({"another": {"token": "else"}})
        expect(page.get_by_role("status")).to_have_text("No access")
        expect(page.get_by_label("This server needs a token")).to_be_focused()


def test_what_callers_get_is_in_the_headline_and_the_title(page):
    models = {
        "chat": {"calls": 100, "recent": 300, "shed": 270, "waiting": 7, "waited": 1},
        "embed": {"recent": 200, "failed": 1, "age": 12},
    }
    state = {"replicas/s/a": {"address": "a", "version": "v1"}}
    state["_services/s"] = {"split": {"v1": 99.5, "v2": 0.5}}
    with served(state | {"_routers/s/r": report(a={}) | {"models": models}}) as (url, _):
        page.goto(url)
        expect(page).to_have_title("(1) trio-longpoll")
        expect(page.locator("#alerts .reason")).to_have_text(
            "model chat: of the last 300 calls, 270 shed"
        )
        expect(page.locator(".model > *")).to_have_text(
            [
                *("chat of the last 300 calls", "100", "10%", "0%", "90%", "0%", "7 (1 s)"),
                "embed of the last 200 calls; last call 12 s ago",
                *("0", "99.5%", "0.5%", "0%", "0%", "0"),
            ]
        )
        expect(page.locator(".wanted")).to_contain_text(["set to 99.5%", "set to 0.5%"])


def test_a_server_that_stops_answering_is_not_live_after_two_polls(page):
    page.clock.install()
    with served(records("s", "a") | {"_routers/s/r": report(a={})}) as (url, _):
        page.goto(url)
        expect(page.locator("#verdict")).to_have_text("No problems")
        page.clock.pause_at(page.evaluate("Date.now() / 1000 + 0.5"))
        held = []
        page.route("**/v1/st*", lambda route: held.append(route))
        while not held:
            page.clock.run_for(100)
        page.clock.run_for(2200)
        expect(page.locator("#verdict")).to_have_text("Health unknown")
        expect(page).to_have_title("(Reconnecting) trio-longpoll")
        expect(page.locator("#notice")).to_contain_text("the server does not answer")
        page.unroute_all(behavior="ignoreErrors")


def test_any_of_sixty_services_is_found_and_a_card_that_is_being_read_stays_put(page):
    names = [f"service-{number:02}" for number in range(60)]
    hide_the_notice(page)
    page.set_viewport_size(PHONE)
    with served({f"replicas/{name}/a": {"address": "a"} for name in names}) as (url, publish):
        page.goto(url)
        expect(page.locator("summary h2")).to_have_text(names)
        page.keyboard.press("Tab")
        page.keyboard.type("E-5")
        expect(page.locator("summary h2")).to_have_text(names[50:])
        for _ in range(8):
            page.keyboard.press("Tab")
        summary = page.locator("summary", has_text="service-57")
        expect(summary).to_be_focused()
        top = summary.bounding_box()["y"]
        publish({f"replicas/{name}/bad": None for name in ("service-57", "service-50")})
        expect(summary).to_contain_text("1 sick")
        assert abs(summary.bounding_box()["y"] - top) < 1
        publish({}, remove=["replicas/service-57/a", "replicas/service-57/bad"])
        expect(summary).to_contain_text("0 replicas")
        expect(summary).to_be_focused()
        assert abs(summary.bounding_box()["y"] - top) < 1

        page.reload()
        expect(page.get_by_label("Filter services")).to_have_value("E-5")
        expect(page.locator("summary")).to_have_count(9)
        page.get_by_label("Filter services").fill("")
        heading = page.get_by_role("heading", name="service-30")
        heading.evaluate("heading => heading.scrollIntoView({ block: 'center' })")
        page.wait_for_url("**/#services")
        top = heading.bounding_box()["y"]
        page.reload()
        assert abs(heading.bounding_box()["y"] - top) < 1
