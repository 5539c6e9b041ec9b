"""What the page shows."""

import json
import random
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import trainkit
from tests.browser import BROWSER, cut_off, until
from tests.helpers import announced, wait_for
from trainkit.runs.locate import list_runs

TRACES = "metric => document.querySelector(`[data-metric='${metric}'] .chart`)?.lines"


def last_step(page):
    return until(page, TRACES, "loss")[0]["x"][-1]


@pytest.mark.lengthy
def test_it_watches_a_real_trainer_pauses_it_and_says_when_the_server_is_gone(tiny, spawn, visit):
    root = Path("it's my runs").absolute()
    server = spawn("serve", "--port", 0, "--no-browser", "--runs", root)
    page = visit(announced(server))
    expect(page.get_by_text("No runs yet")).to_be_visible()
    offered = page.locator("#nothing code").text_content()
    options = shlex.split(offered.removeprefix("trainkit init && trainkit run configs/char_lm.yaml"))
    trainer = spawn("run", tiny, "train.steps=1e6", "train.eval_every=100", "train.save_every=100", *options)
    wait_for(lambda: trainer.poll() is not None or any(run.store.current() for run in list_runs(root)))
    first = last_step(page)
    until(page, f"step => ({TRACES})('loss')[0].x.at(-1) > step", first)
    expect(page.locator("#heading")).to_contain_text("time left")

    page.get_by_role("button", name="Pause").click()
    assert trainer.wait(60) == 0
    [run] = list_runs(root)
    expect(page.locator("#heading code")).to_have_text(shlex.join(["trainkit", "resume", f"{root.name}/{run.id}"]))
    until(page, f"step => ({TRACES})('loss')[0].x.at(-1) === step", run.store.current().step)
    expect(page.locator("#heading dt")).to_have_text(["step", "val_loss", "elapsed", "parameters"])
    last = [row for row in run.metrics() if "loss" in row][-1]
    expect(page.locator("[data-metric=loss] h2 .muted")).to_have_text(f"{last['loss']:#.4g} at step {last['step']:,}")
    page.get_by_role("tab", name="Details").click()
    expect(page.locator("#details")).to_contain_text(run.store.current().name)
    page.set_viewport_size({"width": 390, "height": 800})
    assert until(page, "document.querySelector('#details td')?.offsetHeight") < 40  # a checkpoint keeps to one line
    page.get_by_role("tab", name="Machine").click()
    expect(page.locator("#machine .line").first).to_be_attached()

    server.kill()
    expect(page.get_by_role("alert")).to_contain_text("The connection was lost")


def test_every_planted_spike_is_drawn_and_zooming_fetches_the_detail(client, foreign, visit):
    draws = random.Random(0)
    spikes, values = sorted(draws.sample(range(0, 100_000, 997), 10)), [2 + draws.random() for _ in range(100_000)]
    for step in spikes:
        values[step] = 9
    values[31_415] = "nan"
    foreign(**{"log.csv": "step,loss\n" + "".join(f"{step},{value}\n" for step, value in enumerate(values))})
    page = visit(client.base_url)
    raw = until(page, TRACES, "loss")[0]
    assert [x for x, y in zip(raw["x"], raw["y"], strict=True) if y == 9] == spikes
    assert len(raw["x"]) < 2000
    box = until(page, "document.querySelector('.chart .gap')?.getBoundingClientRect().toJSON()")
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 4)
    expect(page.locator(".tip")).to_contain_text(re.compile(r"step 31,\d{3}.*not finite"))
    path = page.locator(".chart .line").first.get_attribute("d")
    heights = [float(y) for y in re.findall(r",([\d.]+)", path)]
    assert heights.count(min(heights)) == 10  # on the screen too

    for _ in range(2):
        box, end = page.locator(".chart").bounding_box(), last_step(page) - 5
        page.mouse.move(box["x"] + 300, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(box["x"] + 360, box["y"] + 100, steps=4)
        page.mouse.up()
        until(page, "end => document.querySelector('.chart').options.xRange?.[1] < end", end - 1)
    page.reload()  # the address holds the view
    xs = until(page, TRACES, "loss")[0]["x"]
    assert xs == list(range(xs[0], xs[0] + len(xs))) and 100 < len(xs) < 1200
    page.get_by_role("button", name="Show all").click()
    until(page, f"() => ({TRACES})('loss')[0].x.at(-1) === 99999")


@pytest.mark.parametrize("width", [1280, 390])
def test_a_chart_stays_in_place_when_the_figures_of_a_long_log_come_after_it(
    client, foreign, visit, monkeypatch, width
):
    monkeypatch.setattr("trainkit.dashboard.watch.READ_BUDGET", 0)  # the list never gets to the end of the log
    foreign(**{"log.csv": "step,loss\n1,3\n2,2\n"})
    page, top = visit(client.base_url, width), "document.querySelector('.chart .line')?.getBoundingClientRect().top"
    first = until(page, top)
    expect(page.locator("#heading dt")).to_have_text(["step", "best loss"])
    assert page.evaluate(top) == first


def test_a_foreign_speech_run_shows_markup_as_text_and_survives_its_deletion(client, foreign, visit):
    markup = "<img src=x onerror=alert(1)><b>#%?"
    clips = [{"text": f"بسم الله {markup}", "reciter": markup, "riwaya": "hafs", "duration": 2.5}] * 20
    heard = {
        f"heard/step_{step}.json": json.dumps({"step": step, "hyps": [f"بسم {word} {markup}"] * 20})
        for step, word in [(5, "قلم"), (100, "الله")]
    }
    folder = foreign(
        markup, **heard, **{"heard/clips.json": json.dumps(clips), "log.csv": f"step,{markup}\n1,2\n2,1\n"}
    )
    page = visit(client.base_url)
    expect(page.locator("h1")).to_have_text(markup)
    expect(page.locator("#charts .metric")).to_have_text(markup)
    until(page, TRACES, markup)
    page.locator(".chart").hover()
    expect(page.locator(".tip")).to_contain_text(markup)

    page.get_by_role("tab", name="Predictions").click()
    expect(page.locator(".item")).to_have_count(12)
    expect(page.locator(".item .pair .text").first).to_have_text(f"بسم الله {markup}")
    assert page.locator(".item .pair .text").first.evaluate("node => getComputedStyle(node).direction") == "rtl"
    expect(page.locator(".item ins")).to_have_count(0)
    page.get_by_label("Evaluation").press("Home")
    expect(page.locator("#step-name")).to_have_text("step 5")
    assert [page.locator(f".item {tag}").first.text_content() for tag in ("del", "ins")] == ["الله", "قلم"]
    page.get_by_role("button", name="Shuffle").click()
    expect(page).to_have_url(re.compile("seed=1"))
    assert page.locator("main img, nav img, main b:not(#step-name, .reading b), nav b").count() == 0

    shutil.rmtree(folder)
    expect(page.locator("#heading")).to_contain_text("may have been deleted")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_each_loss_has_its_own_label_and_a_log_axis_says_what_it_leaves_out(server, foreign, visit):
    foreign("both", **{"log.csv": "step,loss,val_loss\n1,3,5\n2,2,4\n"})
    foreign("train", **{"log.csv": "step,loss\n1,1\n2,-1\n3,nan\n"})
    page = visit(f"{server.url}/?run=both&run=train")
    expect(page.locator("#heading th")).to_have_text(["run", "best val_loss", "best loss", "state", "step"])
    expect(page.locator("#heading td:is(:nth-child(2), :nth-child(3))")).to_have_text(["4", "2", "–", "-1"])
    expect(page.locator(".facts > :last-child")).to_have_text(["best val_loss 4", "best loss -1"])
    until(page, f"() => ({TRACES})('loss')?.length === 2")
    expect(page.locator("#charts .note")).to_have_count(0)
    page.get_by_label("Log axis").click()
    expect(page.locator("[data-metric=loss] .note")).to_contain_text("Values of 0 or less")
    expect(page.locator("#charts .note")).to_have_count(1)
    page.get_by_label("Overlay both").click()
    expect(page.locator("[data-metric=loss] h2 .muted")).to_have_text("not finite at step 3")


def test_nothing_of_the_last_run_stands_under_a_new_name_while_that_loads(server, visit):
    runs = {}
    for name, loss in [("first", 1), ("second", 2)]:
        with trainkit.Run(name, {"note": f"config of {name}"}) as runs[name]:
            runs[name].log(loss=loss)
            runs[name].log_predictions(["item"], [f"output of {name}"])
    page = visit(f"{server.url}/?run={runs['first'].run_id}")
    until(page, TRACES, "loss")
    page.get_by_role("tab", name="Predictions").click()
    expect(page.locator("#items")).to_contain_text("output of first")
    server.is_slow = True
    page.get_by_role("link", name="second").click()
    expect(page.locator("h1")).to_have_text(runs["second"].run_id)
    for tab, content in [("Predictions", "#items"), ("Details", "#details"), ("Curves", "#charts")]:
        page.get_by_role("tab", name=tab).click()
        expect(page.locator(content)).to_have_text("Loading…")
    server.is_slow = False
    assert until(page, TRACES, "loss")[0]["y"] == [2]


@pytest.mark.parametrize("width", [1280, 390])
def test_cards_show_every_column_and_field_and_whole_class_names(server, visit, width):
    breed, header = "german_shorthaired_pointer", "what_was_the_total_household_income_before_taxes_in_24"
    columns = [
        header,
        "group",
        "prompt",
        "image",
        "row",
        "reference",
        "audio",
        "text",
        "label",
        "duration",
        "constructor",
    ]
    row = {column: f"cell {number}" for number, column in enumerate(columns)}
    with trainkit.Run("table", {header: 1}) as table:
        items = [
            {"row": row, "reference": breed, "group": breed},
            {"reference": "a", "text": "b", "row": 7, "group": "c"},
        ]
        table.log_predictions(items, [{"label": breed, "confidence": 0.5}, {"text": "a", "wer": 0.25}])
    with trainkit.Run("dogs", {}) as dogs:
        dogs.log_predictions([{"image": np.eye(8), "reference": "pug"}] * 12, [{"label": breed}] * 12)
    page = visit(f"{server.url}/?run={table.run_id}&run={dogs.run_id}&tab=predictions", width=width)
    expect(page.locator(".item dt")).to_have_text(columns)
    expect(page.locator(".item dd")).to_have_text(list(row.values()))
    expect(page.locator(".item").last.locator("p.small")).to_have_text(["wer 0.25", "text b · row 7 · group c"])
    assert cut_off(page.locator("#heading, #items")) == []
    assert page.locator(".good bdi").evaluate("node => node.getClientRects().length") == 1  # on one line
    page.get_by_label("Run", exact=True).press("ArrowDown")
    expect(page.locator(".item img")).to_have_count(12)
    assert cut_off(page.locator("#items")) == []
    assert page.locator(".bad bdi").evaluate_all("all => all.map((one) => one.getClientRects().length)") == [1] * 12
    page.get_by_role("tab", name="Details").click()
    expect(page.locator("#details dt").first).to_have_text(header)
    assert cut_off(page.locator("#details")) == []


def test_after_an_outage_media_load_again_and_a_failed_download_keeps_the_page(server, person):
    with trainkit.Run("speech", {}) as run:
        for step in (1, 2):
            run.log(step=step, loss=step)
            output = {"audio": (np.zeros(4000 * step), 8000), "image": np.eye(step + 3)}
            run.log_predictions([{"path": "nowhere.wav"}], [output])
    page = person.open(f"{server.url}/?tab=predictions")
    loaded = "([seconds, width]) => { const $ = (s) => document.querySelector(s); "
    loaded += "return $('.output audio')?.duration === seconds && $('.output img')?.naturalWidth === width }"
    until(page, loaded, [1, 5])
    expect(page.locator(".item")).to_contain_text("nowhere.wav is not in the run's folder.")
    server.stop()
    slide_to_start(person, page.get_by_label("Evaluation"))
    expect(page.locator(".output").get_by_text("could not be loaded")).to_have_count(2)
    person.press(page.get_by_role("button", name="Download CSV"))
    expect(page.locator("#heading")).to_contain_text("The CSV was not downloaded. The server does not answer.")
    server.start()
    until(page, loaded, [0.5, 4])
    expect(page.locator(".item")).to_contain_text("nowhere.wav is not in the run's folder.")
    if BROWSER == "chromium":  # Playwright sees no downloads in an ordinary build of Firefox
        with page.expect_download() as download:
            person.press(page.get_by_role("button", name="Download CSV"))
        assert download.value.suggested_filename == f"{run.run_id}.csv"
        assert download.value.path().read_text().startswith("step,t,loss")
        expect(page.locator("#heading")).not_to_contain_text("not downloaded")


def test_the_address_holds_the_step_and_the_run_of_the_predictions(server, person):
    names = []
    for name in ("a", "b"):
        with trainkit.Run(name, {}) as run:
            names.append(run.run_id)
            for step in (10, 20):
                run.log_predictions(["item"], [f"{name} at {step}"], step=step)
    page = person.open(f"{server.url}/?run={names[0]}&run={names[1]}&tab=predictions")
    expect(page.locator(".output p")).to_have_text("a at 20")
    slide_to_start(person, page.get_by_label("Evaluation"))
    menu = page.get_by_label("Run", exact=True)
    person.reach(menu)
    menu.select_option(names[1]) if person.has_phone else page.keyboard.press("ArrowDown")  # a phone has its own picker
    expect(page.locator(".output p")).to_have_text("b at 10")
    page.reload()
    expect(page.locator(".output p")).to_have_text("b at 10")
    expect(menu).to_have_value(names[1])


def test_rollouts_are_shown_with_their_rewards_the_best_first(server, person):
    rollouts = [{"text": "<b>no</b>", "reward": 0.25}, {"text": "yes", "reward": 1}]
    with trainkit.Run("grpo", {}) as run:
        run.log_predictions([{"prompt": "Well?"}], [{"text": "yes", "reward": 1, "rollouts": rollouts}], step=1)
    page = person.open(f"{server.url}/?run={run.run_id}&tab=predictions")
    expect(page.locator(".rollouts .reward")).to_have_text(["1", "0.2500"])
    expect(page.locator(".rollouts .text")).to_have_text(["yes", "<b>no</b>"])
    expect(page.locator(".output")).not_to_contain_text("rollouts")


def slide_to_start(person, slider):
    person.reach(slider)
    slider.tap(position={"x": 4, "y": 8}) if person.has_phone else slider.page.keyboard.press("Home")
