"""A key's history and a service's recent changes, and the contrast of all that the page shows."""

import pytest
from playwright.sync_api import expect

from .servers import PHONE, served
from .test_page import MARKUP
from .test_services import records, report

#: The texts in sight whose contrast with all that is behind them is under WCAG's 4.5 to 1.
FAINT_TEXTS = """() => {
    const paint = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminance = (colours) => {
        for (const colour of colours) {
            paint.fillStyle = colour;
            paint.fillRect(0, 0, 1, 1);
        }
        const [red, green, blue] = [...paint.getImageData(0, 0, 1, 1).data].map((each) =>
            each <= 10 ? each / 255 / 12.92 : ((each / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    };
    return [...document.querySelectorAll("body *")].flatMap((element) => {
        const hasText = [...element.childNodes].some((node) => node.data?.trim());
        const text = element.placeholder ?? (hasText && element.textContent);
        if (!text || !element.checkVisibility({ visibilityProperty: true })) return [];
        const styles = [];
        for (let each = element; each; each = each.parentElement) {
            styles.unshift(getComputedStyle(each));
        }
        const behind = styles.map((style) => style.backgroundColor);
        const { color } = getComputedStyle(element, element.placeholder && "::placeholder");
        const ratio = luminance(behind) / luminance([...behind, color]);
        const isFaded = styles.some((style) => style.opacity < 1);
        return isFaded || Math.max(ratio, 1 / ratio) < 4.5 ? [text] : [];
    });
}"""


def test_a_keys_history_is_shown_as_differences_by_keyboard(page):
    value = {"closed": False, "id": 2**63 + 1, "list": list(range(9)), "note": "old"}
    page.set_viewport_size(PHONE)
    with served({"flags": 0}, history=True) as (url, publish):
        for number in range(1, 10):
            publish({"flags": number})
        publish({"flags": value})
        page.goto(url)
        expect(page.locator(".key")).to_have_text(["flags"])
        for key in ("Tab", "Tab", "Enter", "Tab", "Enter"):
            page.keyboard.press(key)
        entries = page.locator("#detail .entry")
        expect(entries).to_have_count(10)

        id = publish({"flags": value | {"closed": True, "note": MARKUP}}, message=MARKUP)
        expect(entries.first.locator(".message")).to_have_text(MARKUP)
        assert entries.first.locator(".lines > *").all_text_contents() == [
            "  {",
            '-   "closed": false,',
            '+   "closed": true,',
            f'    "id": {2**63 + 1},',
            '    "list": [',
            "  …",
            "      8",
            "    ],",
            '-   "note": "old"',
            '+   "note": "{}"'.format(MARKUP.replace('"', '\\"')),
            "  }",
        ]
        expect(page.locator(".undo:visible")).to_have_text(f"trio-longpoll rollback {id}")
        page.get_by_role("button", name="Show older").press("Enter")
        expect(entries).to_have_count(12)
        expect(entries.last.locator(".lines")).to_have_text("+ 0")
        expect(page.locator("#detail .history")).to_be_focused()


def test_a_server_that_keeps_no_history_says_so(page):
    with served({"a": 1}) as (url, _):
        page.goto(f"{url}#keys?key=a")
        page.get_by_role("button", name="History").click()
        expect(page.locator(".ending")).to_contain_text("keeps no history")


def test_a_services_changes_stand_beside_its_health_with_what_undoes_them(page):
    methods = set()
    page.on("request", lambda request: methods.add(request.method))
    with served(records("llm", "ab") | records("llm2", "c"), history=True) as (url, publish):
        publish({"_services/llm": {"attempt_timeout": 2}}, message="too slow")
        page.goto(url)
        changes = page.locator("details").first.get_by_role("region", name="Recent changes")
        expect(changes).to_contain_text("too slow")
        id = publish({"_services/llm": {"attempt_timeout": 2, "drained": ["a"]}})
        publish({"_services/llm2": {"drained": ["c"]}})
        expect(changes.locator(".summary")).to_contain_text(
            ["drain llm a", "configure llm attempt_timeout=2", "set replicas/llm/a"]
        )
        expect(changes.locator(".undo:visible")).to_have_text(
            [f"trio-longpoll rollback {id}", "trio-longpoll configure llm --clear=attempt_timeout"]
        )
    assert methods == {"GET"}


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(page, scheme):
    views = report(a={"recent": 9, "failed": 9}, b={"state": "connecting"}, c={})
    state = records("s", "abc") | records("unreported", "a") | {"a": [1, 2]}
    state["_routers/s/r"] = views | {"shed": 1, "models": {"": {"recent": 9, "shed": 5}}}
    page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
    page.set_viewport_size({"width": 1280, "height": 1200})
    with served(state, history=True) as (url, publish):
        publish({"a": [1, 3], "_services/s": {"split": {"v1": 1}}}, message="why")
        page.goto(url)
        expect(page.get_by_text("why")).to_be_visible()
        assert page.evaluate(FAINT_TEXTS) == []
        page.goto(f"{url}#keys?key=a")
        page.get_by_role("button", name="History").click()
        expect(page.locator("#detail .entry")).to_have_count(2)
        assert page.evaluate(FAINT_TEXTS) == []
    expect(page.locator("#notice")).to_be_visible()
    assert page.evaluate(FAINT_TEXTS) == []
