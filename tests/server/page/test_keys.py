"""The list of keys and the pane with a value, as a reader uses them."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.texts import DECEIVING, ORDINARY

from .servers import PHONE, served

MANY = {f"key/{number:03}": number for number in range(300)}
LONG_LIST = list(range(1000))

#: Whether all of an element's text is within its parent, and within the width of the screen.
IS_READABLE = """element => {
    const range = new Range();
    range.selectNodeContents(element);
    const text = range.getBoundingClientRect(), room = element.parentNode.getBoundingClientRect();
    return text.right <= Math.min(room.right, innerWidth) && text.bottom <= room.bottom + 1;
}"""


def row(page, key):
    return page.get_by_role("option").filter(has=page.get_by_text(key, exact=True))


@pytest.mark.parametrize(
    ("width", "height", "pane"), [(390, 844, 600), (915, 412, 240), (1366, 650, 480)]
)
def test_everything_can_be_told_apart_and_read_on_any_screen(page, width, height, pane):
    keys = [f"config/production/eu-west-1/checkout/feature-flags/{name}" for name in "ab"]
    ids = ["search-7d9f8b6c5-x2k4p", "search-7d9f8b6c5-x2k4q"]
    address = "http://search.production.svc.cluster.local:8080"
    state = {f"replicas/search/{id}": {"address": address} for id in ids}
    page.set_viewport_size({"width": width, "height": height})
    with served(state | dict.fromkeys(keys, LONG_LIST)) as (url, _):
        page.goto(url)
        expect(page.locator(".id")).to_have_text(ids)
        expect(page.locator(".address")).to_have_text([address] * 2)
        assert all(each.evaluate(IS_READABLE) for each in page.locator(".id, .address").all())

        page.locator("#keys-tab").click()
        expect(page.locator(".key")).to_have_text([*keys, *state])
        assert all(each.evaluate(IS_READABLE) for each in page.locator(".key").all())
        row(page, keys[1]).click()
        expect(page.locator("#detail-value")).to_be_in_viewport(ratio=1)
        assert page.locator("#detail-value").bounding_box()["height"] >= pane
        page.get_by_role("button", name="Close").click()
        expect(row(page, keys[1])).to_be_visible()


def test_keys_too_long_for_their_rows_show_where_they_differ(page):
    with served({f"{'x' * 300}/{name}/{'y' * 300}": 1 for name in ("one", "two")}) as (url, _):
        page.goto(url)
        expect(page.locator(".key")).to_contain_text(["x/one/y", "x/two/y"])
        assert all(each.evaluate(IS_READABLE) for each in page.locator(".key").all())


def test_the_list_is_one_tab_stop_with_arrows_inside_it(page):
    with served(MANY) as (url, _):
        page.goto(url)
        keys, value = page.get_by_role("listbox"), page.locator("#detail-value")
        cursor = page.locator(".cursor .key")
        expect(page.locator("#key-count")).to_have_text("300")
        page.get_by_label("Filter keys").fill("key/1")
        for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
            page.keyboard.press(key)
        expect(value).to_have_text("101")
        expect(value).to_be_focused()

        page.keyboard.press("Shift+Tab")
        for _ in range(3):
            page.keyboard.press("PageDown")
        expect(keys).to_be_focused()
        expect(cursor).to_be_in_viewport()
        assert int(value.inner_text()) > 130
        page.keyboard.press("End")
        expect(cursor).to_have_text("key/199")
        expect(page.locator(f"#{keys.get_attribute('aria-activedescendant')}")).to_be_in_viewport()
        page.keyboard.press("Tab")
        expect(value).to_be_focused()
        expect(value).to_have_text("199")

        page.keyboard.press("Escape")
        expect(value).to_be_hidden()
        expect(keys).to_be_focused()


def test_keys_that_come_and_go_above_those_in_view_move_nothing(page):
    with served(MANY) as (url, publish):
        page.goto(url)
        expect(page.locator("#key-count")).to_have_text("300")
        page.locator("#keys").evaluate("list => { list.scrollTop = 4510 }")
        place = row(page, "key/155").bounding_box()
        publish({f"above/{number}": 0 for number in range(70)}, remove=["key/000"])
        expect(page.locator("#key-count")).to_have_text("369")
        assert row(page, "key/155").bounding_box() == place


def test_a_value_keeps_its_place_as_it_changes_and_another_opens_at_its_start(page):
    with served({"a": ["chosen", *LONG_LIST], "b": LONG_LIST}) as (url, publish):
        page.goto(url)
        value = page.locator("#detail-value")
        row(page, "a").click()
        value.evaluate("""pane => {
            const text = pane.firstChild.firstChild;
            getSelection().setBaseAndExtent(text, 5, text, 11);
            pane.scrollTop = 900;
        }""")
        publish({"a": ["chosen", *LONG_LIST, "more"]})
        expect(value).to_contain_text("more")
        assert value.evaluate("pane => [pane.scrollTop, `${getSelection()}`]") == [900, "chosen"]
        row(page, "b").click()
        expect(value).not_to_contain_text("more")
        assert value.evaluate("pane => pane.scrollTop") == 0


def test_a_value_that_is_cut_says_so_and_can_be_shown_whole(page):
    with served({"long": [*range(25_000), "the end"]}) as (url, _):
        page.goto(url)
        row(page, "long").click()
        expect(page.get_by_text("This value has 139 kB, and only its start")).to_be_visible()
        assert "the end" not in page.locator("#detail-value").text_content()
        page.get_by_role("button", name="Show all of it").click()
        expect(page.locator("#cut")).to_be_hidden()
        assert page.locator("#detail-value").text_content().endswith('"the end"\n]')


def test_a_filter_ignores_spaces_around_it_and_how_accents_are_typed(page):
    keys = ["cafe\u0301/1", "caf\xe9/2"]
    with served(dict.fromkeys([*keys, "other"], 1)) as (url, _):
        page.goto(url)
        for typed in (" caf\xe9 ", "CAFE\u0301"):
            page.get_by_label("Filter keys").fill("other")
            expect(page.locator(".key")).to_have_count(1)
            page.get_by_label("Filter keys").fill(typed)
            expect(page.locator(".key")).to_have_text(keys)


def test_values_are_shown_as_get_prints_them(page):
    value = {"443": 1.0, "80": [{}, [], -0.0, 2**64 - 1, None], 'a":{,': 'é\\"}]', "z": {"1": []}}
    with served({'k":{': value, "unseen": "a\u202eb"}) as (url, _):
        page.goto(url)
        expect(page.locator(".value")).to_have_text(
            [json.dumps(value, ensure_ascii=False, separators=",:"), r'"a\u202eb"']
        )
        row(page, 'k":{').click()
        shown = page.locator("#detail-value").text_content()
        assert shown == json.dumps(value, ensure_ascii=False, indent=2)


#: The top and the left of the first place where an element has some text.
WHERE = """(element, wanted) => {
    const nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    while (!nodes.nextNode().data.includes(wanted));
    const [range, at] = [new Range(), nodes.currentNode.data.indexOf(wanted)];
    range.setStart(nodes.currentNode, at);
    range.setEnd(nodes.currentNode, at + wanted.length);
    const { top, left } = range.getBoundingClientRect();
    return { top, left };
}"""


def test_ordinary_text_reads_as_text_in_its_order_and_what_can_deceive_is_escaped(page):
    persian, hebrew = ORDINARY[2], "\u05e9\u05dc\u05d5\u05dd"
    state = {"a": ORDINARY, "b": DECEIVING, "c\xa0d": {persian: hebrew, "n": 1}}
    with served(state) as (url, _):
        page.goto(url)
        expect(page.locator(".key")).to_have_text(["a", "b", r"c\u00a0d"])
        assert page.locator(".value").all_text_contents()[:2] == [
            json.dumps(ORDINARY, ensure_ascii=False, separators=",:"),
            json.dumps(DECEIVING, separators=",:"),
        ]
        page.locator(".row").last.click()
        for shown in (page.locator(".value").last, page.locator("#detail-value")):
            assert shown.evaluate(WHERE, persian)["left"] < shown.evaluate(WHERE, hebrew)["left"]


@pytest.mark.parametrize("letter", ["x", "\u4e16"], ids=["narrow", "wide"])
def test_long_keys_are_told_apart_on_a_phone_wherever_they_differ(page, letter):
    keys = [f"{letter * 90}/{zone}/{letter * 90}/{end}" for zone in "ab" for end in "123"]
    page.set_viewport_size(PHONE)
    with served(dict.fromkeys(keys, 1)) as (url, _):
        page.goto(url)
        expect(page.locator(".key")).to_contain_text(["…"] * 6)
        assert len(set(page.locator(".key").all_text_contents())) == 6
        assert all(each.evaluate(IS_READABLE) for each in page.locator(".key").all())


def test_what_is_being_read_of_a_value_stays_put_when_lines_come_above_and_below(page):
    with served({"a": LONG_LIST}) as (url, publish):
        page.goto(f"{url}#keys?key=a")
        value = page.locator("#detail-value")
        expect(value).to_contain_text("999")
        value.evaluate("pane => { pane.scrollTop = 9000 }")
        place = value.evaluate(WHERE, "510")
        publish({"a": [*["above " * 40] * 7, *LONG_LIST, "below"]})
        expect(value).to_contain_text("below")
        assert value.evaluate(WHERE, "510") == place


def test_a_reload_keeps_the_filter_and_the_place_and_back_closes_a_value(page):
    page.set_viewport_size(PHONE)
    with served(MANY) as (url, _):
        page.goto(url)
        page.get_by_label("Filter keys").fill("key/1")
        expect(page.locator("#matches")).to_have_text("100 of 300")
        page.locator("#keys").evaluate("list => { list.scrollTop = 2400 }")
        place = row(page, "key/155").bounding_box()
        row(page, "key/155").click()
        page.reload()
        expect(page.locator("#detail-value")).to_have_text("155")
        page.go_back()
        expect(page.locator("#detail")).to_be_hidden()
        expect(page.get_by_role("listbox")).to_be_focused()
        expect(page.get_by_label("Filter keys")).to_have_value("key/1")
        assert row(page, "key/155").bounding_box() == place
