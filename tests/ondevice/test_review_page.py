"""The review page, by keyboard and by touch. What was saved is read from reviews.jsonl."""

import json
import math
import random
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import trainkit
from tests.browser import BROWSER, Person, cut_off, until
from tests.helpers import announced, table_text
from tests.ondevice.conftest import rotated, rows_inbox, write_samples
from trainkit.ondevice.app import review_app
from trainkit.ondevice.finetune import LearnOptions
from trainkit.ondevice.review import Review
from trainkit.runs.folder import RunFolder

LONG_HEADER = "what_was_the_total_household_income_before_taxes_in_24"
DISPLAYED_PIXELS = """() => {
    const image = document.querySelector("#subject img");
    if (document.querySelector("#confirm")?.ariaDisabled !== "false") return null;
    const pen = new OffscreenCanvas(28, 28).getContext("2d");
    pen.drawImage(image, 0, 0);
    return [...pen.getImageData(0, 0, 28, 28).data.filter((_, at) => at % 4 === 0)];
}"""


@pytest.fixture
def serve(host, monkeypatch):
    """Returns the `Review` of an inbox, and its page's address."""
    monkeypatch.setattr("trainkit.ondevice.review.SCAN_EVERY", 0)
    with ExitStack() as stack:

        def start(run, inbox):
            review = stack.enter_context(Review(RunFolder(run), Path(inbox).absolute(), LearnOptions(epochs=20)))
            return review, host(lambda address: review_app(review, address, None)).base_url

        yield start


@pytest.fixture
def person(person):
    person.pause = 620 if person.has_phone else person.pause  # the page's own limit for a double click is 600
    return person


def log_of(run_dir):
    path = run_dir / "reviews/reviews.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def saved(review):
    return [(line["name"], line["label"]) for line in log_of(review.run_dir)]


def count(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


def choice(page, label):
    return page.locator(f".choices button:has(.text:text-is('{label}'))")


def name_in_view(page):
    expect(page.locator("#confirm")).to_be_enabled()
    return page.locator("#name").text_content()


def press_key(page, *keys):
    """Once the item has been seen."""
    name_in_view(page)
    for key in keys:
        page.keyboard.press(key)


def past_reviews(person, page):
    person.press(page.get_by_role("tab", name="Past reviews"))


def table_model(labels, column="x", waiting=8):
    """A run with these labels, and an inbox of rows for it."""
    rows = [[f"{number}.5", labels[number % len(labels)]] for number in range(12 * len(labels))]
    Path("data.csv").write_text(table_text([[column, "kind"], *rows]))
    Path("inbox.csv").write_text(table_text([[column], *([f"{number}.25"] for number in range(waiting))]))
    data = {"kind": "table", "path": "data.csv", "label": "kind"}
    return trainkit.train({"data": data, "model": {"hidden": [4]}, "train": {"steps": 2}}).run_dir


@pytest.mark.lengthy
def test_fifty_reviews_through_a_learn_and_ten_undos_land_on_the_images_that_were_shown(deployed, serve, person):
    run, images, labels = deployed
    images = rotated(images[:70])
    write_samples("all", images, labels[:70])
    shutil.copytree("all", "inbox", ignore=lambda _, names: [name for name in names if int(name[:-4]) >= 55])
    review, url = serve(run, "inbox")
    page, meant, last_tap = person.open(url), [], [(0, 0)]

    def displayed():
        """Which image it is, told from its pixels alone."""
        pixels = np.reshape(until(page, DISPLAYED_PIXELS), (28, 28))
        return next(number for number, image in enumerate(images) if np.array_equal(image, pixels))

    def act(key, button):
        if not person.has_phone:
            return page.keyboard.press(key)
        box = button.bounding_box()
        last_tap.append((box["x"] + box["width"] / 2, box["y"] + box["height"] / 2))
        if math.dist(*last_tap[-2:]) < 45:  # so soon, it would be a double tap
            return person.press(button)
        button.tap()
        return page.evaluate("window.pressedAt = Date.now()")

    def give(number, label):
        act(str(label), choice(page, label))
        meant.append((number, str(label)))

    for done in range(50):
        number = displayed()
        if done == 20:
            person.press(page.locator("#learn"))  # reviewing continues while it learns
        if done == 25:
            expect(page.locator("#outcome")).to_contain_text(re.compile("Promoted|Not promoted"))
        if done == 30:
            shutil.copytree("all", "inbox", dirs_exist_ok=True)
            expect(count(page, "waiting")).to_have_text("40")
        if done % 5 == 2:
            give(number, (labels[number] + 1) % 10)
            assert displayed() != number
            act("Backspace", page.locator("#undo"))
            meant.append((number, None))
        assert displayed() == number
        give(number, labels[number])
    expect(count(page, "waiting")).to_have_text("20")
    log = log_of(review.run_dir)
    assert [line["label"] for line in log] == [label for _, label in meant]
    for line, (number, _) in zip(log, meant, strict=True):
        assert np.array_equal(Image.open(review.run_dir / "reviews" / line["input"]), images[number])
    assert cut_off(page.locator("main")) == []


@pytest.mark.lengthy
def test_reviews_outlive_a_kill_and_are_learnt_and_rolled_back(deployed, spawn, visit):
    run, images, labels = deployed
    write_samples("inbox", rotated(images[:60]), labels[:60])
    Path("inbox/<b>torn.png").write_bytes(b"\x89PNG")
    by_doubt = sorted(trainkit.load(run).predict("inbox/[0-9]*.png"), key=lambda one: one["confidence"])
    person = Person(visit, has_phone=False)

    def start():
        process = spawn("serve", "review", run, "--inbox", "inbox", "--port", 0, "--no-browser")
        return process, visit(announced(process))

    process, page = start()
    expect(page.locator("#problems")).to_contain_text("<b>torn.png cannot be read")
    for one in by_doubt[:20]:
        assert name_in_view(page) == Path(one["input"]).name
        expect(page.locator("#guess")).to_have_text(one["label"])
        page.keyboard.press(str(labels[int(Path(one["input"]).stem)]))
    expect(count(page, "reviewed")).to_have_text("20")
    process.kill()
    process.wait()

    _, page = start()
    expect(count(page, "not yet learnt")).to_have_text("20")
    assert name_in_view(page) == Path(by_doubt[20]["input"]).name
    guess = page.locator(".guess").text_content()
    person.press(page.locator("#learn"))
    expect(page.locator("#outcome")).to_contain_text("Promoted")
    expect(count(page, "not yet learnt")).to_have_text("0")
    expect(page.locator("#learn")).to_be_focused()
    assert (name_in_view(page), page.locator(".guess").text_content()) == (Path(by_doubt[20]["input"]).name, guess)
    deployed_hash = trainkit.load(run).info["weights_sha256"]
    assert trainkit.load("learner").info["weights_sha256"] != deployed_hash
    person.press(page.locator("#rollback"))
    expect(count(page, "not yet learnt")).to_have_text("20")
    assert trainkit.load("learner").info["weights_sha256"] == deployed_hash
    expect(page.locator("#outcome")).to_contain_text("Rolled back to checkpoint")
    page.wait_for_timeout(700)  # so that it is no double press
    page.keyboard.press("Enter")  # on Roll back, which is now disabled
    expect(count(page, "reviewed")).to_have_text("21")


@pytest.mark.lengthy
def test_an_image_takes_no_label_before_it_is_displayed_or_after_it_has_gone(deployed, serve, visit):
    run, images, labels = deployed
    write_samples("inbox", images[:3], labels[:3])
    review, url = serve(run, "inbox")
    first, second, third = review.state()["queue"]
    page, held = visit(url.join("/healthz")), []
    page.route(f"**/api/image/{second['key']}*", lambda route: held.append(route))
    page.goto(str(url))
    assert name_in_view(page) == first["name"]
    page.keyboard.type("12")
    page.keyboard.press("Enter")
    expect(page.locator("#name")).to_have_text(second["name"])
    assert page.locator("#subject img").evaluate("image => image.naturalWidth") == 0  # and not the first one's
    expect(count(page, "reviewed")).to_have_text("1")
    for route in held:
        route.continue_()
    page.unroute(f"**/api/image/{second['key']}*")
    assert name_in_view(page) == second["name"]

    Path("inbox", second["name"]).unlink()
    expect(page.locator("#item")).to_contain_text("has left the inbox")
    page.keyboard.press("3")
    expect(page.locator("#name")).to_have_text(second["name"])
    page.keyboard.press("ArrowRight")
    assert name_in_view(page) == third["name"]
    page.keyboard.press("4")
    expect(page.locator("#item")).to_contain_text("All reviewed")
    assert saved(review) == [(first["name"], "1"), (third["name"], "4")]


@pytest.mark.skipif(BROWSER == "firefox", reason="a test cannot give a key its time there, and 180 ms soon pass")
def test_a_double_press_saves_one_item_and_undo_takes_back_a_skip(plants, serve, person):
    review, url = serve(plants, rows_inbox())
    first, second, third = review.state()["queue"][:3]
    page = person.open(url)
    expect(page.locator("#undo")).to_be_disabled()
    name_in_view(page)
    person.press_twice(page.locator("#confirm"))
    expect(page.locator("#saved")).to_contain_text(f"Saved {first['probabilities'][0][0]} for {first['name']}")
    expect(page.locator("#refusal")).to_be_visible()
    person.press(page.locator("#skip"))
    assert name_in_view(page) == third["name"]
    person.press(page.locator("#undo"))
    assert name_in_view(page) == second["name"]
    until(page, "async key => (await (await fetch('api/state')).json()).queue[0].key === key", second["key"])
    assert saved(review) == [(first["name"], first["probabilities"][0][0])]


@pytest.mark.lengthy
def test_keys_that_outrun_the_server_land_on_the_item_in_view_and_a_failure_stays(plants, serve, visit):
    review, url = serve(plants, rows_inbox())
    page, held = visit(url), []
    first, second, third = (item["name"] for item in review.state()["queue"][:3])
    assert name_in_view(page) == first
    page.route("**/api/review", lambda route: route.continue_() if held else held.append(route))
    for key, in_view in [("1", second), ("1", third), ("Backspace", second), ("Backspace", first), ("3", second)]:
        page.keyboard.press(key)
        assert name_in_view(page) == in_view
    held[0].continue_()
    expect(page.locator("#saved")).to_contain_text(f"Saved oak for {first}")
    assert saved(review) == [(first, "fern"), (second, "fern"), (second, None), (first, None), (first, "oak")]
    assert name_in_view(page) == second

    page.route("**/api/review", lambda route: route.fulfill(status=507, json={"error": "Full."}), times=1)
    press_key(page, "1")
    press_key(page, "2")
    expect(count(page, "reviewed")).to_have_text("2")
    expect(page.locator("#saves")).to_contain_text(f"{second} was not saved. Full.")
    if name_in_view(page) != second:  # it comes back as the next
        page.keyboard.press("ArrowRight")
    assert name_in_view(page) == second
    page.keyboard.press("1")
    expect(page.locator("#saves")).not_to_contain_text("was not saved")


def test_two_reviewers_get_different_items_until_none_is_left(plants, serve, visit):
    review, url = serve(plants, rows_inbox(6))
    ada = visit(url)
    name_in_view(ada)
    bo = visit(url)
    expect(count(ada, "reviewers")).to_have_text("2")
    for done in (2, 4, 6):
        assert name_in_view(ada) != name_in_view(bo)
        ada.keyboard.press("1")
        bo.keyboard.press("3")
        expect(count(ada, "reviewed")).to_have_text(str(done))
    assert len(saved(review)) == len(dict(saved(review))) == 6


@pytest.mark.lengthy
def test_another_reviewers_label_is_never_undone(plants, serve, visit):
    review, url = serve(plants, rows_inbox())
    ada = visit(url)
    name = name_in_view(ada)
    bo = visit(url)
    ada.keyboard.press("1")
    expect(count(bo, "reviewed")).to_have_text("1")
    bo.keyboard.press("Backspace")  # he has done nothing
    bo.get_by_role("tab", name="Past reviews").click()
    bo.get_by_role("button", name="Change").click()
    assert name_in_view(bo) == name
    bo.keyboard.press("3")
    expect(bo.locator("#saved")).to_contain_text("Saved oak")
    ada.keyboard.press("Backspace")
    expect(ada.locator("#saves")).to_contain_text("was not undone. Another reviewer labelled it “oak”")
    assert saved(review) == [(name, "fern"), (name, "oak")]


@pytest.mark.lengthy
def test_undoing_a_review_that_was_learnt_says_that_the_model_keeps_it(plants, serve, visit):
    _, url = serve(plants, rows_inbox())
    page = visit(url)
    name, guess = name_in_view(page), page.locator("#guess").text_content()
    page.keyboard.press("Enter")
    Person(visit, has_phone=False).press(page.locator("#learn"))
    expect(page.locator("#outcome")).to_contain_text("Promoted")
    page.keyboard.press("Backspace")
    expect(page.locator("#item")).to_contain_text(f"already learnt as “{guess}”, and the model keeps that")
    assert name_in_view(page) == name


def test_a_number_is_typed_whole_and_its_enter_confirms_nothing_else(serve, visit):
    review, url = serve(table_model([str(number) for number in range(1, 13)]), "inbox.csv")
    page = visit(url)
    for keys in ("7", "10", "1"):
        press_key(page, *keys, "Enter")
    press_key(page, "1", "7", "Enter")
    expect(page.locator("#refusal")).to_contain_text("No one label fits “17”")
    expect(count(page, "reviewed")).to_have_text("3")
    assert [label for _, label in saved(review)] == ["7", "10", "1"]

    script = "async labels => [...(await import('./static/keys.js')).assignKeys(labels).values()]"
    assert page.evaluate(script, ["2", "A", "many", "none"]) == ["2", "A", "b", "c"]
    assert page.evaluate(script, ["2nd", "3rd"]) == ["a", "b"]


def test_long_names_are_whole_and_a_skip_leaves_no_label_chosen(serve, person):
    labels = [f"german_shorthaired_pointer_{number:02}" for number in range(40)]
    review, url = serve(table_model(labels, LONG_HEADER), "inbox.csv")
    page = person.open(url)
    name_in_view(page)
    person.type(page.get_by_label("Type a label"), "pointer_07")
    person.press(page.locator("#skip"))
    expect(page.get_by_label("Type a label")).to_have_value("")
    name = name_in_view(page)
    person.type(page.get_by_label("Type a label"), "pointer_31")
    person.press(page.locator("#confirm"))
    expect(page.locator("#saved")).to_contain_text(f"Saved {labels[31]} for {name}")
    assert saved(review) == [(name, labels[31])]
    expect(page.locator("#subject dt")).to_have_text(LONG_HEADER)
    assert cut_off(page.locator("main, #saves")) == []


def test_a_short_label_keeps_to_one_line_on_a_phone(serve, visit):
    page = Person(visit, has_phone=True).open(serve(table_model(["ham", "spam"]), "inbox.csv")[1])
    name_in_view(page)
    lines = "node => { const r = new Range(); r.selectNodeContents(node); return r.getClientRects().length }"
    assert choice(page, "spam").locator(".text").evaluate(lines) == 1


def test_slow_double_clicks_count_once_and_quick_keys_each(plants, serve, visit):
    review, url = serve(plants, rows_inbox())
    page = visit(url)
    name_in_view(page)
    later = """async () => {
        const button = document.querySelector("#confirm"), { x, y } = button.getBoundingClientRect();
        const click = () => new MouseEvent("click", { bubbles: true, detail: 1, clientX: x, clientY: y });
        const first = click();
        await new Promise((resolve) => setTimeout(resolve, 430));
        const second = click();  // an event has the time at which it was made, however busy the machine is after that
        for (const event of [first, second]) {
            document.querySelector("#confirm").dispatchEvent(event);
            await new Promise((resolve) => setTimeout(resolve, 300));
        }
    }"""
    page.evaluate(later)
    expect(page.locator("#refusal")).to_be_visible()
    assert len(saved(review)) == 1
    for _ in range(3):
        press_key(page, "2")  # as soon as the item can have been seen, which is after less than 300 ms
    expect(count(page, "reviewed")).to_have_text("4")


BUTTONS_IN_VIEW = """() => [...document.querySelectorAll("#item button, #views button, .past button")]
    .map((node) => node.getBoundingClientRect()).filter((box) => box.width && box.top > 0 && box.bottom < innerHeight)
    .map((box) => [box.x + box.width / 2, box.y + box.height / 2])"""
# Notes which item is on the screen at each key or click.
WITNESS = """() => {
    document.querySelector("#saves").inert = true;  // Undo names its own item
    window.inView = [];
    const look = () => {
        const name = document.querySelector("#name"), box = document.querySelector("#subject")?.getBoundingClientRect();
        const isShown = name?.checkVisibility() && box.bottom > 0 && box.top < innerHeight;
        inView.push(isShown ? name.textContent : null);
    };
    for (const kind of ["keydown", "click"]) addEventListener(kind, look, true);
}"""


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("seed", "labels"), [(0, ["ham", "spam"]), (1, range(1, 13)), (2, [f"k{n}" for n in range(40)])]
)
def test_after_random_keys_taps_and_scrolls_each_label_is_of_the_item_that_was_visible(seed, labels, serve, person):
    labels, draws = list(map(str, labels)), random.Random(2 * seed + person.has_phone)
    review, url = serve(table_model(labels, waiting=80), "inbox.csv")
    page = person.open(url)
    page.set_viewport_size(page.viewport_size | {"height": 480})  # so that the item can be scrolled away
    page.evaluate(WITNESS)
    name_in_view(page)
    keys = ["Enter"] * 4 + ["ArrowRight", "ArrowDown", "Tab", "Shift+Tab", "Escape", " ", "1", "2", "1", "2", "k"]
    checked = 0
    for _ in range(80):
        kind, before = draws.choices(["key", "tap", "scroll"], [5, 4, 1])[0], len(saved(review))
        page.evaluate("inView.length = 0")
        if kind == "key":
            page.keyboard.press(draws.choice(keys))
        elif kind == "scroll":
            page.evaluate("top => scrollTo(0, top)", draws.choice([0, 0, 150, 2000]))
        else:
            spots = page.evaluate(BUTTONS_IN_VIEW)
            (page.touchscreen.tap if person.has_phone else page.mouse.click)(*draws.choice(spots or [[2, 2]]))
        page.wait_for_timeout(draws.choice([0, 40, 220, 220]))
        expect(page.locator("#saves")).not_to_contain_text("Saving")
        for name, _ in saved(review)[before:]:
            assert [name] == page.evaluate("inView")[:1]
            checked += 1
    assert checked >= 3


def test_a_bad_row_is_never_taken_for_all_reviewed(plants, serve, visit):
    _, url = serve(plants, rows_inbox(1))
    page = visit(url)
    name = name_in_view(page)
    with Path("inbox.csv").open("a") as file:
        file.write("tall,3,clay\n")
    expect(page.locator("#problems")).to_contain_text("inbox.csv:3 has 'tall'")
    assert name_in_view(page) == name
    page.keyboard.press("Enter")
    expect(page.locator("#item h2")).to_have_text("Part of the inbox could not be read")


@pytest.mark.lengthy
def test_thousands_of_reviews_are_browsed_and_corrected_after_the_inbox_is_emptied(deployed, serve, person):
    run, images, labels = deployed
    write_samples("inbox", images[:3], labels[:3])
    with Review(RunFolder(run), Path("inbox"), LearnOptions(epochs=1, tolerance=1)) as review:
        for item in review.state()["queue"]:
            review.record(item["key"], "3")
        assert review.learn()["promoted"]
    shutil.rmtree("inbox")
    Path("inbox").mkdir()
    lines = [{name: value for name, value in line.items() if name != "id"} for line in log_of(review.run_dir)]
    lines += [lines[2] | {"key": f"k{number}", "name": f"later-{number}"} for number in range(2997)]
    (review.run_dir / "reviews/reviews.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    review, url = serve(run, "inbox")
    page, name = person.open(url), lines[0]["name"]
    past_reviews(person, page)
    person.press(page.get_by_role("button", name="Older"))
    expect(page.locator("#range")).to_have_text("13 to 24 of 3,000")
    person.press(page.get_by_role("button", name="Oldest"))
    expect(page.locator("#range")).to_have_text("2,989 to 3,000 of 3,000")
    person.type(page.get_by_label("Find a name"), name)
    expect(page.locator(".past article")).to_have_count(1)
    entry = page.get_by_role("article", name=name)
    until(page, "() => document.querySelector('.past img').naturalWidth === 28")
    person.press(entry.get_by_role("button", name="Change"))
    assert name_in_view(page) == name
    person.press(choice(page, "4"))
    expect(page.locator("#saves")).to_contain_text("already learnt as “3”, and the model keeps that")
    past_reviews(person, page)
    for key in ("5", "Backspace"):  # nothing is saved from this view
        page.keyboard.press(key)
    person.press(entry.get_by_role("button", name="Change"))
    person.press(page.locator("#remove"))
    expect(page.locator("#outcome")).to_contain_text("keeps what it learnt from 1 review")
    for label in ("4", "3"):
        person.press(page.locator("#undo")) if person.has_phone else page.keyboard.press("Backspace")
        expect(page.locator("#item")).to_contain_text(f"labelled “{label}”")
    until(page, "async () => (await (await fetch('api/state')).json()).unlearnt === 2997")
    assert saved(review)[3000:] == [(name, "4"), (name, None), (name, "4"), (name, "3")]


def test_a_lost_connection_moves_no_button(plants, serve, visit):
    page = Person(visit, has_phone=True).open(serve(plants, rows_inbox())[1])
    name_in_view(page)
    before = choice(page, "oak").bounding_box()
    page.route("**/api/state*", lambda route: route.abort())
    expect(page.locator(".banner")).to_be_visible()
    assert choice(page, "oak").bounding_box() == before
