"""A real browser for the tests of the pages, and a person who uses it by keyboard or by touch."""

import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PROGRAMS = {
    "chromium": [os.environ.get("TRAINKIT_CHROMIUM", "chromium"), "chromium-browser", "google-chrome"],
    "firefox": ["firefox-esr", "firefox"],
}
BROWSER = os.environ.get("TRAINKIT_BROWSER", "chromium")
PHONE = {"width": 390, "height": 800}
DOUBLE_CLICK = 400  # milliseconds, within which the pages take a second click as part of the first


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "visit" in getattr(item, "fixturenames", ()):
            item.add_marker("page")


@pytest.fixture(scope="session")
def browser():
    if not (path := next(filter(None, map(shutil.which, PROGRAMS[BROWSER])), None)):
        reason = f"there is no {BROWSER} on the PATH to test the pages in"
        (pytest.fail if os.environ.get("TRAINKIT_REQUIRE_BROWSER") else pytest.skip)(reason)
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        if BROWSER == "firefox":  # an ordinary build, over WebDriver BiDi
            yield playwright.firefox.launch(executable_path=path, channel="moz-firefox")
        else:
            yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens an address in a tab. The test fails if a script throws, or anything is asked of another origin."""
    contexts, faults = [], []

    def open_tab(url, width=1280, height=900, touch=False):
        if touch and BROWSER == "firefox":
            pytest.skip("Playwright cannot tap in an ordinary build of Firefox")
        url, screen = str(url), {"has_touch": True, "is_mobile": True} if touch else {}
        contexts.append(browser.new_context(viewport={"width": width, "height": height}, **screen))
        origin, page = urlsplit(url)[:2], contexts[-1].new_page()

        def check(request):
            if urlsplit(request.url)[:2] != origin and not request.url.startswith(("data:", "blob:")):
                faults.append(f"a request left for {request.url}")

        def logged(message):  # what the page's policy stopped from leaving shows only here
            if message.type == "error" and "Failed to load resource" not in message.text:
                faults.append(message.text)

        contexts[-1].on("request", check)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", logged)
        page.goto(url)
        return page

    yield open_tab
    for context in contexts:
        context.close()
    assert faults == []


class Person:
    """Has only a keyboard and a wide screen, or only a phone."""

    def __init__(self, visit, has_phone):
        self._visit, self.has_phone = visit, has_phone
        self.pause = DOUBLE_CLICK + 20  # milliseconds between two presses

    def open(self, url):
        return self._visit(url, **PHONE, touch=True) if self.has_phone else self._visit(url)

    def reach(self, control):
        """Press Tab until the control has the focus; on a phone, scroll to it."""
        expect(control).to_be_visible()
        if self.has_phone:
            return control.scroll_into_view_if_needed()
        comes_earlier = (
            "node => node.compareDocumentPosition(document.activeElement) & Node.DOCUMENT_POSITION_FOLLOWING"
        )
        for _ in range(300):
            if control.evaluate("node => node === document.activeElement"):
                return None
            control.page.keyboard.press("Shift+Tab" if control.evaluate(comes_earlier) else "Tab")
        raise AssertionError(f"Tab never reaches {control}")

    def press(self, control):
        """Once, and long enough after the last press to be no double click."""
        page = control.page
        self.reach(control)
        expect(control).to_be_enabled()
        page.wait_for_timeout(page.evaluate(f"Math.max(0, (window.pressedAt ?? 0) + {self.pause} - Date.now())"))
        if self.has_phone:
            control.tap()
        else:
            page.keyboard.press("Space" if control.get_attribute("type") in ("checkbox", "radio") else "Enter")
        page.evaluate("window.pressedAt = Date.now()")

    def press_twice(self, control):
        """A double tap, or Enter twice. The second lands on whatever is there by then."""
        page = control.page
        self.reach(control)
        page.wait_for_timeout(DOUBLE_CLICK)
        box = control.bounding_box()
        x, y, start = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, page.evaluate("Date.now() / 1000")
        devtools = page.context.new_cdp_session(page) if BROWSER == "chromium" else None
        for delay in (0, 0.15):
            page.wait_for_timeout(1000 * delay)
            # The events carry their own times, so that a busy machine does not turn them into two gestures.
            if self.has_phone:
                for kind, points in [("touchStart", [{"x": x, "y": y}]), ("touchEnd", [])]:
                    event = {"type": kind, "touchPoints": points, "timestamp": start + delay}
                    devtools.send("Input.dispatchTouchEvent", event)
            elif devtools:
                enter = {"key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 13, "timestamp": start + delay}
                devtools.send("Input.dispatchKeyEvent", enter | {"type": "keyDown", "text": "\r"})
                devtools.send("Input.dispatchKeyEvent", enter | {"type": "keyUp"})
            else:
                page.keyboard.press("Enter")
        page.evaluate("window.pressedAt = Date.now()")

    def type(self, field, text):
        """Key by key, in place of what the field holds."""
        self.press(field) if self.has_phone else self.reach(field)
        field.page.keyboard.press("ControlOrMeta+a")
        field.page.keyboard.press("Delete")
        field.page.keyboard.type(text)


@pytest.fixture(params=["keyboard", "touch"])
def person(request, visit):
    """A test that takes this runs twice: by keyboard at 1280 px, and by touch at 390 px."""
    return Person(visit, has_phone=request.param == "touch")


def until(page, script, argument=None):
    """What a script gives, once that is truthy. Playwright's own wait needs `eval`, which the pages forbid."""
    for _ in range(1200):
        if value := page.evaluate(script, argument):
            return value
        page.wait_for_timeout(25)
    raise AssertionError(f"never came true: {script}")


def cut_off(locator):
    """The texts under a locator that are clipped by a box around them, or lie beyond the side of the screen."""
    return locator.evaluate_all("""roots => roots.flatMap((root) => {
        const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), range = new Range(), found = [];
        for (let text; (text = walker.nextNode()); ) {
            const boxes = [];
            for (let box = text.parentElement; box; box = box.parentElement) {
                if (box === document.documentElement || getComputedStyle(box).overflowX !== "visible") boxes.push(box);
            }
            const edges = boxes.map((box) => box.getBoundingClientRect());
            const isCut = (word) => {  // word by word, since spaces at the end of a wrapped line may hang outside
                range.setStart(text, word.index);
                range.setEnd(text, word.index + word[0].length);
                const { left, right, width } = range.getBoundingClientRect();
                return width && edges.some((edge) => left < edge.left - 1 || right > edge.right + 1);
            };
            if ([...text.data.matchAll(/\\S+/g)].some(isCut)) found.push(text.data);
        }
        return found;
    })""")
