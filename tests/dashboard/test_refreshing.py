"""The page goes on updating, and leaves alone what a person is doing."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

import trainkit
from tests.browser import BROWSER, until


def advance(page, run, step):
    """Log a step, and wait until the page has it."""
    run.log(step=step, loss=1 / step)
    run.write_status()
    expect(page.locator(".run", has_text=run.run_id)).to_contain_text(f"best loss {1 / step:#.4g}")


def test_a_double_press_on_pause_pauses_and_the_button_keeps_the_focus(server, person):
    with trainkit.Run("mine", {}) as run:
        page = person.open(server.url)
        button = page.locator("#heading button").first
        expect(button).to_have_text("Pause")
        requests = []
        page.on("request", lambda request: request.method == "POST" and requests.append(request.url.split("/")[-1]))
        person.press_twice(button)
        expect(button).to_have_text("Cancel pause")
        assert (run.dir / "stop").exists()
        for label in ("Pause", "Cancel pause"):
            expect(button).to_be_focused()
            person.press(button)
            expect(button).to_have_text(label)
        assert run.stop_requested
        expect(button).to_have_text("Saving…")
        expect(button).to_be_focused()
        assert requests == ["pause", "pause?cancel=1", "pause"]


def test_scrolled_tables_open_details_a_selection_and_an_open_menu_outlast_updates(server, visit):
    def config(value):
        return {f"a_key_with_a_long_name_{number}": value for number in range(12)} | {"long": ["x" * 300]}

    with trainkit.Run("a", config(1)) as run, trainkit.Run("b", config(2)) as other:
        page = visit(f"{server.url}/?run={run.run_id}&run={other.run_id}&tab=details")
        page.locator("summary").first.click()
        page.locator("#heading .scroll").hover()
        page.mouse.wheel(80, 0)
        until(page, "document.querySelector('#heading .scroll').scrollLeft === 80")
        kind = page.locator("#details dd", has_text="script").first
        kind.hover(position={"x": 1, "y": 10})
        page.mouse.down()
        kind.hover(position={"x": 100, "y": 10})
        page.mouse.up()
        run.write_manifest(added="later")
        advance(page, run, 2)
        expect(page.locator("#details")).to_contain_text("later")
        assert page.evaluate("document.querySelector('#heading .scroll').scrollLeft") == 80
        assert page.evaluate("getSelection().toString().trim()") == "script"
        expect(page.locator("#details pre").first).to_be_visible()

        if BROWSER == "chromium":  # Playwright's keys do not reach an open menu in Firefox
            page.get_by_role("tab", name="Predictions").click()
            menu = page.get_by_label("Run", exact=True)
            menu.press("Space")
            page.keyboard.press("ArrowDown")
            option = menu.locator("option").last.element_handle()
            advance(page, run, 4)
            assert option.evaluate("node => node.isConnected")  # some browsers close a menu whose options are replaced
            expect(menu).to_have_value(run.run_id)  # nothing is chosen yet
            page.keyboard.press("Enter")
            expect(menu).to_have_value(other.run_id)


@pytest.mark.lengthy
def test_audio_plays_on_through_the_next_evaluation(server, person):
    def evaluate(step):
        run.log_predictions(items, [f"text {step}", {"audio": (np.zeros(200_000 + step), 3000)}], step=step)
        expect(page.locator("#step-name")).to_have_text(f"step {step}")

    def toggle(audio):
        person.reach(audio)
        audio.tap(position={"x": 22, "y": 18}) if person.has_phone else page.keyboard.press("Space")

    items = [{"audio": (np.zeros(500_000), 8000), "reference": "text"}, "speak"]
    with trainkit.Run("speech", {}) as run:
        page = person.open(f"{server.url}/?tab=predictions")
        evaluate(1)
        players = page.locator("audio")
        until(page, "[...document.querySelectorAll('audio')].every((audio) => audio.duration)")
        players.evaluate_all("all => all.forEach((audio) => (audio.muted = true))")  # so that it needs no speakers
        for audio in players.all():
            toggle(audio)
        until(page, "[...document.querySelectorAll('audio')].every((audio) => audio.currentTime > 0)")
        source = players.last.get_attribute("src")
        evaluate(2)
        assert players.evaluate_all("all => all.map((audio) => audio.paused)") == [False, False]
        expect(page.locator(".output h3")).to_have_text(["Model", "Model, still at step 1"])
        expect(page.locator(".output p")).to_have_text("text 2")
        assert players.last.get_attribute("src") == source

        toggle(players.last)
        person.press(page.get_by_role("tab", name="Predictions"))
        expect(page.locator(".output h3")).to_have_text(["Model", "Model"])
        assert players.last.get_attribute("src") != source


@pytest.mark.lengthy
def test_the_list_keeps_the_focus_as_rows_move_and_holds_still_under_the_pointer(server, foreign, visit):
    def set_phase(name, phase):
        foreign(name, **{"status.json": json.dumps({"phase": phase})})
        expect(page.locator(".run", has_text=name).locator(".state")).to_have_text(phase)

    for number in range(201):
        foreign(f"old{number}", **{"status.json": '{"phase": "completed"}'})
    page = visit(f"{server.url}/?run=gone")
    set_phase("one", "running")
    page.get_by_label("Overlay one").press("Space")
    set_phase("next", "running")
    expect(page.locator(".run .name").first).to_have_text("next")
    expect(page.get_by_label("Overlay one")).to_be_focused()

    page.evaluate("const now = performance.now(); performance.now = () => now")  # the pointer has always just moved
    page.locator(".run").first.hover()
    set_phase("next", "paused")
    expect(page.locator(".run .name").first).to_have_text("next")
    page.evaluate("delete performance.now")
    expect(page.locator(".run .name").first).to_have_text("one")

    page.get_by_role("button", name="Show more").press("Enter")
    expect(page.locator(".run")).to_have_count(200)
    expect(page.get_by_role("button", name="Show more")).to_be_focused()
    page.get_by_role("button", name="Dismiss").press("Enter")
    expect(page.get_by_role("button", name="Dismiss")).to_have_count(0)
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Pause")).to_be_focused()
