"""What all pages share, tried on a page of its own."""

import re
import threading

import pytest
from playwright.sync_api import expect
from starlette.responses import HTMLResponse

from tests.browser import cut_off, until
from trainkit.web.app import new_app
from trainkit.web.guard import Rules

HTML = """<!doctype html><meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="static/icon.svg"><link rel="stylesheet" href="static/style.css">
<script type="module" src="static/own.js"></script><main id="main" class="column"></main>"""
IMPORTS = """import { $, el, render } from "./dom.js";
import { api, poll } from "./server.js";
import { command, fields, renderFollowing, state, table } from "./widgets.js";
"""


@pytest.fixture
def page_with(host, tmp_path):
    """Serves a page that runs a script, and returns its URL. `GET /slow` blocks the server while `gate` is clear."""

    def make(address):
        app = new_app("test", address, Rules(), tmp_path)
        app.get("/")(lambda: HTMLResponse(HTML))

        @app.get("/slow")
        async def slow():
            return start.gate.wait(60)

        return app

    def start(script):
        (tmp_path / "own.js").write_text(IMPORTS + script)
        return host(make).base_url

    start.gate = threading.Event()
    start.gate.set()
    yield start
    start.gate.set()


def test_rendering_keeps_typed_text_focus_and_scroll_while_rows_come_go_and_move(page_with, person):
    page = person.open(
        page_with("""
        window.draw = (names, note) => render($("main"), note && el("p.note", note), table(null,
            names.map((name) => [el("input", { "aria-label": name }), name.repeat(600)]), { keys: names }));
        draw(["a", "b", "c"]);
        """)
    )
    person.type(page.get_by_label("b"), "half")
    page.locator(".scroll").hover()
    page.mouse.wheel(40, 0)
    until(page, "document.querySelector('.scroll').scrollLeft === 40")
    for names in ("cba", "bdc", "dcab"):
        page.evaluate("names => draw([...names], names)", names)
        assert [field.get_attribute("aria-label") for field in page.locator("input").all()] == list(names)
        assert page.evaluate("document.querySelector('.scroll').scrollLeft") == 40
    page.keyboard.type(" done")
    expect(page.get_by_label("b")).to_have_value("half done")


def test_a_double_press_acts_once_and_copy_submits_no_form(page_with, person):
    page = person.open(
        page_with("""
        window.done = [];
        const act = (name) => (event) => (event.preventDefault(), done.push(name), draw());
        const draw = () => render($("main"), el("form", { onsubmit: act("submit") },
            el("button", { id: "toggle", onclick: act("toggle") }, done.length % 2 ? "Stop" : "Start"),
            el("button", { "aria-disabled": true, onclick: act("off") }, "Off"), command("ls")));
        draw();
        """)
    )
    person.press_twice(page.locator("#toggle"))
    person.press(page.get_by_role("button", name="Copy"))
    expect(page.locator(".command button")).to_have_attribute("data-done", re.compile("Copied|Selected"))
    page.get_by_role("button", name="Off").click(force=True)
    assert page.evaluate("done") == ["toggle"]
    person.press(page.locator("#toggle"))
    expect(page.locator("#toggle")).to_have_text("Start")


def test_a_box_follows_new_text_only_while_the_reader_is_at_its_end(page_with, visit):
    page = visit(
        page_with("""
        Object.assign($("main").style, { height: "200px", overflowY: "auto" });
        window.grow = (lines) => (renderFollowing($("main"), el("pre", "line\\n".repeat(lines))), $("main").scrollTop);
        """)
    )
    end = until(page, "window.grow?.(50)")
    page.locator("main").hover()
    page.mouse.wheel(0, -100)
    until(page, "end => Math.round(document.querySelector('main').scrollTop) === Math.round(end - 100)", end)
    assert page.evaluate("grow(90)") == pytest.approx(end - 100, abs=1)


def test_long_names_and_wide_tables_are_whole_on_a_phone(page_with, visit):
    page = visit(
        page_with("""
        const long = "what_was_the_total_household_income_before_taxes_in_24", row = [long, "1", long, "2", long];
        render($("main"), fields([[long, "5"], ["b", long]]), table(row, [row], { stacked: true }),
            el("div", { id: "plain" }, table(row, [row])));
        """),
        width=390,
    )
    expect(page.locator("#plain td")).to_have_count(5)
    assert cut_off(page.locator(".fields, .stacked")) == []
    assert cut_off(page.locator("#plain")) != []


@pytest.mark.lengthy
def test_a_frozen_server_is_reported_long_before_the_request_times_out(page_with, visit):
    page = visit(
        page_with("""poll(async () => (await api("slow"), render($("main"), state("ready"))), 50, "serve");""")
    )
    expect(page.locator(".state")).to_have_text("ready")
    page_with.gate.clear()
    expect(page.get_by_role("alert")).to_contain_text("The connection was lost")
    expect(page.locator(".state")).to_have_css("text-decoration-line", "line-through")
    page_with.gate.set()
    expect(page.get_by_role("alert")).to_be_hidden()
