"""The page of a head and of a worker, used by keyboard and by touch."""

import base64
import json
import math
import os
import re
import signal
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

import trainkit
from tests.browser import Person, cut_off, until
from tests.experiment.test_finetune import tuning
from tests.helpers import announced, table_rows, table_text, wait_for
from tests.pretrained import greedy, on_hub, oracle
from tests.serving.conftest import KEYS, TOKEN
from trainkit.inference.pipeline_runner import PipelineRunner
from trainkit.serving import app
from trainkit.serving.cluster.worker import Worker
from trainkit.serving.loading import Options, opened
from trainkit.serving.predict import ServedPredictor
from trainkit.tasks.heads.classes import Classes
from trainkit.web.address import Address
from trainkit.web.server import running

LONG_NAME = "what_was_the_total_household_income_before_taxes_in_24"
LONG_LABEL = "german_shorthaired_pointer"
PATTERNS = np.random.default_rng(0).integers(256, size=(12, 8, 8), dtype=np.uint8)  # an image for each label


@pytest.fixture
def typist(visit):
    """For what does not depend on the screen."""
    return Person(visit, has_phone=False)


@pytest.fixture
def chat_model(pretrained):
    """A tiny one, with room for a conversation."""
    config = pretrained("llama") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 512}))
    return config.parent


@pytest.fixture(scope="module")
def table_model(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("table"), table_rows()
    rows[0][0] = LONG_NAME
    (folder / "dogs.csv").write_text(table_text(rows).replace("oak", LONG_LABEL), encoding="utf-8")
    return trained(folder, {"kind": "table", "path": str(folder / "dogs.csv"), "label": "species"})


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    labels = np.arange(120) % len(PATTERNS)
    noise = np.random.default_rng(1).integers(8, size=(120, 8, 8), dtype=np.uint8)
    np.savez(folder / "patterns.npz", x=PATTERNS[labels] ^ noise, y=labels)
    return trained(folder, {"kind": "images", "path": str(folder / "patterns.npz")})


def trained(folder, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return trainkit.train({"data": data, "train": {"steps": 30}}).run_dir.absolute()


@pytest.fixture
def pace(monkeypatch):
    """The server generates only as many more tokens as `pace.tokens` allows."""
    step = PipelineRunner.step

    def paced(runner, replies):
        while paced.tokens <= 0:
            if any(reply.is_done for reply in replies):  # its client has left
                return None
            time.sleep(0.01)
        paced.tokens -= 1
        return step(runner, replies)

    paced.tokens = 0
    monkeypatch.setattr(PipelineRunner, "step", paced)
    yield paced
    paced.tokens = math.inf


def link(served, secret=KEYS[0]):
    return httpx.URL(served.url, params={"token": secret})


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def unfold(person, page, name):
    person.press(page.locator("summary", has_text=name))


def make_greedy(person, page, tokens, system=""):
    unfold(person, page, "settings")
    if page.get_by_label("System prompt").is_visible():
        person.type(page.get_by_label("System prompt"), system)
        person.press(page.get_by_label("Show Markdown"))  # off, so that a reply's text is exactly the model's
    person.type(page.get_by_label("Max tokens"), str(tokens))
    person.type(page.get_by_label("Temperature"), "0")


def send(person, page, text):
    person.type(page.locator("#message"), text)
    person.press(button(page, "Send")) if person.has_phone else page.keyboard.press("Enter")


def finished_reply(page, number=0):
    turn = page.locator(".turn").nth(number)
    expect(turn).to_have_attribute("aria-busy", "false")
    return turn.locator(".reply").text_content()


def next_refresh(page):
    """The page asks for the summary again only once it has drawn the last answer."""
    for _ in range(2):
        with page.expect_request("**/summary"):
            pass


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.lengthy
def test_a_conversation_is_what_transformers_generates_for_the_whole_transcript(chat_model, head, person):
    page, reference = person.open(link(head(chat_model))), oracle(chat_model)
    make_greedy(person, page, 8, system="a dog")
    messages = [system := {"role": "system", "content": "a dog"}]
    for number, text in enumerate(["the cat", "<b>sat</b>", "and then"]):
        send(person, page, text)
        messages.append(user(text))
        messages.append({"role": "assistant", "content": greedy(*reference, messages, 8)})
        assert finished_reply(page, number) == messages[-1]["content"]
    expect(page.locator(".user")).to_have_text(["the cat", "<b>sat</b>", "and then"])

    person.press(button(page, "Retry"))
    expect(page.locator("#transcript .note")).to_contain_text("At temperature 0 the reply is always the same.")
    person.type(page.get_by_label("Max tokens"), "12")
    person.press(button(page, "Retry"))
    expect(page.locator(".turn").nth(2)).to_contain_text("12 tokens")
    assert finished_reply(page, 2) == greedy(*reference, messages[:-1], 12)
    assert cut_off(page.locator("#chat")) == []

    person.press(button(page, "New chat"))
    person.type(page.locator("#message"), "a")
    page.keyboard.press("Enter" if person.has_phone else "Shift+Enter")
    page.keyboard.type("log")
    person.press(button(page, "Send"))
    assert finished_reply(page) == greedy(*reference, [system, user("a\nlog")], 12)

    person.press(page.get_by_role("tab", name="Completion"))
    person.type(page.get_by_label("Temperature"), "0")
    send(person, page, "the cat")
    assert finished_reply(page) == "the cat" + greedy(*reference, "the cat", 12)


@pytest.mark.slow
def test_smollm2s_first_reply_is_the_apis_to_the_bare_message(head, typist):
    served = head(on_hub("HuggingFaceTB/SmolLM2-135M-Instruct"), memory=4 * 10**9)
    page = typist.open(link(served))
    unfold(typist, page, "settings")
    typist.press(page.get_by_label("Show Markdown"))
    send(typist, page, "Hello")
    body = {"messages": [user("Hello")], "temperature": 0}
    [choice] = served.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert finished_reply(page) == choice["message"]["content"]


def test_only_what_was_typed_is_sent_and_a_reload_keeps_it(chat_model, head, person, scripted):
    scripted(chat_model, "the mat")
    page = person.open(link(head(chat_model)))
    with page.expect_request("**/chat/completions") as sent:
        send(person, page, "the cat")
    assert finished_reply(page) == "the mat"
    if body := sent.value.post_data_json:  # Firefox does not give it
        assert body["messages"] == [user("the cat")] and "max_tokens" not in body
    person.type(page.locator("#message"), "a draft")
    button(page, "Stop").dispatch_event("click")  # just too late
    page.reload()
    expect(page.locator(".user")).to_have_text(["the cat"])
    assert finished_reply(page) == "the mat"
    expect(page.locator("#message")).to_have_value("a draft")


def test_a_stopped_retry_leaves_the_complete_reply(chat_model, head, typist, pace):
    page = typist.open(link(head(chat_model)))
    make_greedy(typist, page, 20)
    pace.tokens = math.inf
    send(typist, page, "the cat")
    whole, pace.tokens = finished_reply(page), 5
    typist.press(button(page, "Retry"))
    expect(page.locator(".turn")).to_have_attribute("aria-busy", "true")
    wait_for(lambda: pace.tokens == 0)
    typist.press(button(page, "Stop"))
    assert finished_reply(page) == whole


def test_markdown_is_rendered_and_its_html_scripts_and_images_stay_text(chat_model, head, typist):
    page = typist.open(link(head(chat_model)))
    text = (
        "# A\n\n**b** `<i>` <script>c</script> [d](javascript:e) ![f](https://g.example/h.png)\n\n"
        "1. i\n   - j\n\n```\n**k**\n```\n\n| l | m |\n|-|-|\n| n | o |\n\n2 * 3 * 4 and snake_case_name"
    )
    script = """async (text) => {
        const { markdown } = await import("./static/markdown.js"), { el, create } = await import("./static/dom.js");
        const node = create(el("div", markdown(text)));
        return [[...node.querySelectorAll("*")].map((own) => own.localName), node.textContent];
    }"""
    tags, shown = page.evaluate(script, text)
    assert {"h3", "strong", "code", "ol", "ul", "pre", "table"} <= set(tags) and tags.count("a") == 1
    assert not {"script", "img", "i", "em"} & set(tags)
    assert all(
        part in shown for part in ("<script>c</script> [d](javascript:e)", "**k**", "2 * 3 * 4 and snake_case_name")
    )


def test_a_wrong_token_is_called_wrong(chat_model, head):
    answer = httpx.get(link(head(chat_model), "not it"), headers={"accept": "text/html"})
    assert answer.status_code == 401 and "is wrong" in answer.text


def test_a_double_press_on_send_does_not_stop_and_stop_keeps_the_reply_so_far(chat_model, head, person, pace):
    page = person.open(link(served := head(chat_model)))
    make_greedy(person, page, 50)
    person.type(page.locator("#message"), "the cat")
    person.press_twice(button(page, "Send"))
    pace.tokens, expected = 9, greedy(*oracle(chat_model), [user("the cat")], 9).rstrip("\ufffd")
    until(page, "text => document.querySelector('.reply')?.textContent.startsWith(text)", expected)
    person.press(button(page, "Stop"))
    assert finished_reply(page).rstrip("\ufffd") == expected != ""
    expect(page.locator(".turn")).to_contain_text("Stopped")
    expect(button(page, "Send")).to_be_enabled()
    wait_for(lambda: served.cluster()["open"] == 0)


def test_escape_stops_a_reply(chat_model, head, typist, pace):
    page = typist.open(link(served := head(chat_model)))
    make_greedy(typist, page, 50)
    typist.type(page.locator("#message"), "the cat")
    page.keyboard.press("Enter")
    pace.tokens, expected = 9, greedy(*oracle(chat_model), [user("the cat")], 9).rstrip("\ufffd")
    until(page, "text => document.querySelector('.reply')?.textContent.startsWith(text)", expected)
    page.keyboard.press("Escape")
    expect(page.locator(".turn")).to_contain_text("Stopped")
    wait_for(lambda: served.cluster()["open"] == 0)


def test_streaming_follows_a_reader_at_the_end_and_leaves_one_who_scrolled(chat_model, head, person, pace):
    page = person.open(link(head(chat_model)))
    make_greedy(person, page, 250)
    person.type(page.locator("#message"), "")
    page.keyboard.insert_text("the\n" * 30)
    person.press(button(page, "Send"))
    box = page.locator("#transcript")
    height = box.evaluate("box => box.scrollHeight")
    pace.tokens = 150
    until(page, "height => transcript.scrollHeight > height", height)
    assert box.evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight") < 4

    box.hover()
    page.mouse.wheel(0, -5000)
    while box.evaluate("box => box.scrollTop"):  # Firefox scrolls a screen at most for one turn of the wheel
        page.mouse.wheel(0, -5000)
    page.locator(".user").select_text()
    place = "[scrollY, transcript.scrollTop, getSelection().toString()]"
    page.evaluate("scrollTo(0, 0)")  # where the wheel, which may still be turning, takes the page too
    before, pace.tokens = page.evaluate(place), math.inf
    expect(page.locator(".turn")).to_contain_text("250 tokens")
    assert page.evaluate(place) == before


def test_composing_an_overlong_chat_and_a_bad_setting_lose_nothing_that_was_typed(chat_model, head, typist):
    page = typist.open(link(head(chat_model, context=48)))
    box = page.locator("#message")
    make_greedy(typist, page, 5)
    typist.type(box, "the cat")
    box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(box).to_have_value("the cat")
    page.keyboard.press("Enter")
    first = finished_reply(page)

    send(typist, page, "a dog")
    expect(page.locator("#chat .note.bad")).to_contain_text("context is 48. Shorten it, or start a new chat.")
    expect(box).to_have_value("a dog")
    assert page.locator(".reply").all_text_contents() == [first]

    typist.press(button(page, "New chat"))
    typist.type(page.get_by_label("Max tokens"), "0")
    unfold(typist, page, "settings")
    typist.press(button(page, "Send"))
    expect(page.get_by_label("Max tokens")).to_be_focused()
    page.keyboard.type("99")
    typist.press(button(page, "Send"))
    expect(page.locator(".user")).to_have_text(["a dog"])
    expect(page.locator(".turn")).to_contain_text("The context is full.")


def test_a_form_of_the_columns_predicts_and_no_result_outlasts_its_inputs(table_model, head, person):
    page = person.open(link(head(table_model)))
    Path("new.csv").write_text(f"{LONG_NAME},soil,leaves\n1650.5,clay,\n")
    [expected] = trainkit.load(table_model).predict("new.csv")
    person.type(page.get_by_label(LONG_NAME), "1650,5")  # a number input would drop the comma
    person.type(page.get_by_label("soil"), "clay")
    person.press(button(page, "Predict"))
    expect(page.locator(".prediction")).to_have_text(expected["label"])
    ranked = sorted(expected["probabilities"].items(), key=lambda pair: -pair[1])
    expect(page.locator(".probability")).to_have_text([f"{label}{share:.1%}" for label, share in ranked])
    expect(page.locator(".prediction")).to_be_in_viewport()
    assert cut_off(page.locator("main")) == []
    assert page.get_by_label("soil").evaluate("input => [...input.list.options].map(o => o.value)") == ["clay", "löss"]
    expect(page.locator("#result .note, #chat:visible, #cluster:visible, #test-model:visible")).to_have_count(0)

    person.type(page.get_by_label("soil"), "klay")
    expect(page.locator(".prediction")).to_have_count(0)
    person.press(button(page, "Predict"))
    expect(page.locator("#result .note")).to_have_text(re.compile("^soil is 'klay'.*Did you mean clay"))

    person.type(page.get_by_label("leaves"), "many")
    person.press(button(page, "Predict"))
    expect(page.get_by_label("leaves")).to_have_attribute("aria-invalid", "true")
    expect(page.get_by_label("leaves")).to_be_focused()
    problem = page.locator("#problem").text_content()
    assert "'many'" in problem and not re.search(r"input 0|data\.", problem)


def test_a_late_result_is_dropped_and_a_value_is_shown_without_labels(table_model, head, typist, monkeypatch):
    describe = ServedPredictor.describe
    gate = threading.Event()
    monkeypatch.setattr(
        ServedPredictor, "describe", lambda model: describe(model) | {"labels": None, "target": "weight"}
    )
    monkeypatch.setattr(Classes, "predictions", lambda *_: gate.wait(60) and [{"value": 1234.5}])
    page = typist.open(link(head(table_model)))
    typist.press(button(page, "Fill in an example"))
    with page.expect_response("**/predict"):
        typist.press(button(page, "Predict"))
        typist.type(page.get_by_label("leaves"), "3")
        gate.set()
    next_refresh(page)
    expect(page.locator("#result")).to_contain_text("Press Predict")
    page.keyboard.press("Enter")
    expect(page.locator("#result")).to_have_text("Predicted weight1,234.50")


def test_an_image_that_is_chosen_dropped_or_pasted_is_shown_with_its_labels(image_model, head, person):
    page, files = person.open(link(head(image_model))), [Path("0.png"), Path("1.png")]
    for pattern, file in zip(PATTERNS, files, strict=False):
        Image.fromarray(pattern).save(file)
    expected = [trainkit.load(image_model).predict(file)[0]["label"] for file in files]
    assert expected[0] != expected[1]
    with page.expect_file_chooser() as chooser:
        person.press(button(page, "Choose an image"))
    chooser.value.set_files(files[0])
    expect(page.locator(".prediction")).to_have_text(expected[0])
    until(page, "document.querySelector('.drop img').naturalWidth === 8")
    expect(page.locator(".probability")).to_have_count(10)
    person.press(button(page, "Show all 12 labels"))
    expect(page.locator(".probability")).to_have_count(12)

    def hand_over(kind, content):
        script = """([kind, content]) => {
            const data = new DataTransfer(), event = new Event(kind, { bubbles: true, cancelable: true });
            data.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt())], `${kind}.png`));
            event[kind === "drop" ? "dataTransfer" : "clipboardData"] = data;
            return document.body.dispatchEvent(event);
        }"""
        assert not page.evaluate(script, [kind, base64.b64encode(content).decode()])  # or the browser would open it

    for kind, number in [("drop", 1), ("paste", 0)]:
        hand_over(kind, files[number].read_bytes())
        expect(page.locator(".prediction")).to_have_text(expected[number])
        expect(page.locator(".drop")).to_contain_text(f"{kind}.png")
    hand_over("drop", b"no image")
    expect(page.locator("#result .note.bad")).to_contain_text("cannot be read")
    expect(page.locator(".prediction, .drop img")).to_have_count(0)


def test_nodes_keep_their_colours_and_the_readers_place_as_workers_come_and_go(chat_model, head, join, person):
    served, name = head(chat_model), LONG_NAME * 2
    first = join(served, "a")
    served.wait_for("a")
    join(served, name)
    page = person.open(link(served, TOKEN))
    colours = """nodes => Object.fromEntries(nodes.map((node) =>
        [node.textContent, (node.querySelector(".swatch") ?? node).style.background]))"""

    def check_colours(*names):
        expect(page.locator(".layers > div")).to_have_text(list(names))
        in_table = page.locator("#nodes td:first-child").evaluate_all(colours)
        assert page.locator(".layers > div").evaluate_all(colours).items() < in_table.items()
        assert len(set(in_table.values())) == len(in_table)
        return in_table[name]

    colour, table = check_colours("a", name), page.locator("#nodes .scroll")
    page.locator("#nodes td", has_text=name).select_text()
    if person.has_phone:
        assert cut_off(table) == []
    else:
        table.hover()
        page.mouse.wheel(40, 0)
        until(page, "document.querySelector('#nodes .scroll').scrollLeft === 40")
    first.stop()
    assert check_colours(name) == colour
    join(served, "b")
    assert check_colours("b", name) == colour
    assert page.evaluate("getSelection().toString().trim()") == name
    assert table.evaluate("table => table.scrollLeft") == (0 if person.has_phone else 40)


@pytest.mark.lengthy
def test_a_worker_is_registered_once_and_its_death_and_the_replay_are_mentioned(chat_model, head, spawn, typist, pace):
    served, name = head(chat_model), "<b>attic</b>"
    space = {"NODE_ROLE": "worker", "NODE_ID": name, "HEAD_URL": served.url, "SECRET_TOKEN": TOKEN, "PORT": "0"}
    own_page = announced(worker := spawn("serve", "--host", "127.0.0.1", env=os.environ | space))
    with typist.open(f"{own_page}?token={TOKEN}") as page:
        expect(page.locator("#summary")).to_contain_text(re.compile(f"{name}connected.*0 to 3"))

    page = typist.open(link(served, TOKEN))
    unfold(typist, page, "Test model")
    typist.type(page.get_by_label("A worker's address"), own_page)
    page.keyboard.press("Enter")
    expect(page.locator("#test-result")).to_have_text(f"Worker {name} is registered.")
    typist.press(button(page, "Load"))
    typist.press(button(page, "Run"))
    expect(page.locator("#test-result tr", has_text=name)).to_contain_text("0 to 3")
    expect(page.locator("#registered .state")).to_have_text(["online"])
    expect(button(page, "Run")).to_be_focused()

    make_greedy(typist, page, 20)
    pace.tokens = 9
    send(typist, page, "the cat")
    expect(page.locator(".reply")).not_to_be_empty()
    worker.kill()
    worker.wait()
    pace.tokens = math.inf
    assert finished_reply(page) == greedy(*oracle(chat_model), [user("the cat")], 20)
    for place in ("#transcript", "#events"):
        expect(page.locator(place)).to_contain_text(f"The worker {name} is gone")
        expect(page.locator(place)).to_contain_text("replayed")


def shown_parts(page):
    return page.locator("main > :not([hidden], #summary)").evaluate_all("parts => parts.map((part) => part.id)")


def test_a_key_holder_chats_and_sees_nothing_of_the_cluster(chat_model, head, join, person):
    served = head(chat_model, public_url="http://models.example")
    join(served, "attic")
    served.wait_for("attic")
    page = person.open(link(served, TOKEN))
    expect(page.locator("#nodes")).to_contain_text("attic")
    expect(page.locator("#curl")).to_contain_text("Bearer $SECRET_TOKEN")
    assert shown_parts(page) == ["chat", "cluster", "api", "test-model"]

    page.goto(str(link(served)))  # the key replaces the token in the cookie
    refused = []
    page.on("response", lambda response: response.ok or response.status == 304 or refused.append(response.url))
    page.reload()
    make_greedy(person, page, 8)
    send(person, page, "the cat")
    assert finished_reply(page) == greedy(*oracle(chat_model), [user("the cat")], 8)
    unfold(person, page, "Try the API")
    routes = ["POST /v1/chat/completions", "POST /v1/responses", "POST /v1/completions", "GET /v1/models"]
    expect(page.locator("#route option")).to_have_text(routes)
    expect(page.locator("#curl")).to_contain_text("Bearer $TRAINKIT_API_KEY")
    person.press(button(page, "Call"))
    expect(page.locator("#answer")).to_contain_text('"chat.completion"')
    assert shown_parts(page) == ["chat", "api"]
    assert "attic" not in page.content()
    assert refused == []


def test_on_loopback_the_servers_own_user_needs_no_key_for_the_page(chat_model, head, typist):
    served = head(chat_model)
    page = typist.open(served.url)
    expect(page.locator("#curl")).to_contain_text(f"curl {served.url}/v1/chat/completions --json")
    assert shown_parts(page) == ["chat", "api"]

    page = typist.open(head(None).url)
    expect(page.locator("#summary")).to_contain_text("add ?token= and the cluster's token")
    assert shown_parts(page) == []


def test_copy_calls_nothing_and_an_answer_goes_with_its_request(head, typist):
    page = typist.open(link(served := head(None), TOKEN))
    unfold(typist, page, "Try the API")
    typist.reach(page.get_by_label("Route"))
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowDown")
    typist.press(page.locator("#curl button"))
    expect(page.locator("#curl")).to_contain_text(f"curl {served.url}/api/store_shard")
    next_refresh(page)
    assert served.http.get("/api/status").json()["shards"] == []
    typist.press(button(page, "Call"))
    expect(page.locator("#answer")).to_contain_text('"shard": "layer_0_weight"')
    expect(button(page, "Call")).to_be_focused()
    typist.type(page.get_by_label("Request body"), "{}")
    expect(page.locator("#answer")).to_be_hidden()


@pytest.mark.lengthy
def test_a_frozen_server_is_not_ready_and_a_killed_one_leaves_the_reply_so_far(tiny, spawn, typist):
    server = spawn("serve", "model", trainkit.train(tiny).run_dir, "--port", 0, "--no-browser")
    page = typist.open(announced(server))
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.get_by_role("tab")).to_have_count(0)  # it has no chat template
    make_greedy(typist, page, 32768)
    send(typist, page, "the ")
    expect(page.locator(".reply")).to_have_text(re.compile(r"the\s+\S+"))
    server.send_signal(signal.SIGSTOP)
    expect(page.locator("#state")).to_have_text("no connection")
    expect(page.locator("#silence")).to_have_text(re.compile(r"No token for \d+s. The server does not answer"))
    so_far = page.locator(".reply").text_content()
    server.kill()
    expect(page.locator("#chat .note.bad")).to_contain_text("The connection was lost before the reply ended.")
    assert finished_reply(page) == so_far


def test_the_page_follows_a_restart_with_another_model_or_role(chat_model, table_model, typist):
    with ExitStack() as server:

        def restart(model, port):
            server.close()
            address = Address.bind("127.0.0.1", port, None)
            if model:
                served = server.enter_context(opened([str(model)], Options(10**9, device="cpu")))
                node = app.head_app(served, Options(10**9), address, TOKEN, "the head")
            else:
                worker = Worker(address.local_url, TOKEN, "attic", 1, torch.device("cpu"), Path("disk"), None)
                node = app.worker_app(worker, address, TOKEN)
            server.enter_context(running(node, address))
            return address.port

        port = restart(chat_model, 0)
        page = typist.open(f"http://127.0.0.1:{port}/?token={TOKEN}")
        typist.type(page.locator("#message"), "a draft")
        unfold(typist, page, "Try the API")
        for model, parts, answer in [
            (table_model, ["predict", "api"], '"probabilities"'),
            (None, ["api"], '"role": "worker"'),
            (chat_model, ["chat", "cluster", "api", "test-model"], '"chat.completion"'),
        ]:
            restart(model, port)
            shown = "[...document.querySelectorAll('main > :not([hidden], #summary)')].map((part) => part.id)"
            until(page, f"parts => String({shown}) === String(parts)", parts)
            expect(page.locator("#answer")).to_be_hidden()
            typist.press(button(page, "Call"))
            expect(page.locator("#answer")).to_contain_text(answer)
        expect(page.locator("#message")).to_have_value("a draft")


@pytest.mark.lengthy
def test_the_chosen_one_of_several_models_replies(chat_model, head, person):
    run = trainkit.train(tuning(chat_model, lora={}), ["optim.lr=0.05"])
    page = person.open(link(head([run.run_dir, chat_model])))
    make_greedy(person, page, 8)
    expected = {path.name: trainkit.load(path).chat("the cat", 8, temperature=0) for path in (chat_model, run.run_dir)}
    assert len(set(expected.values())) == 2
    for name, text in expected.items():
        page.get_by_role("combobox", name="Model").select_option(name)
        send(person, page, "the cat")
        assert finished_reply(page) == text
        expect(page.locator(".turn")).to_contain_text(f"by {name}")
        assert not cut_off(page.locator("#model, .turn"))
        expect(page.locator("#body")).to_have_value(re.compile(name))
        person.press(button(page, "New chat"))
    page.get_by_label("Beside it").select_option(chat_model.name)
    send(person, page, "the cat")
    expect(page.locator(".turn")).to_have_attribute("aria-busy", "false")
    assert page.locator(".reply").all_text_contents() == list(expected.values())[::-1]


@pytest.mark.lengthy
def test_thinking_is_folded_away_from_the_reply(chat_model, head, typist, scripted):
    scripted(chat_model, "<think>a <b>plan</b></think>the mat")
    page = typist.open(link(head(chat_model)))
    send(typist, page, "the cat")
    assert finished_reply(page) == "the mat"
    expect(page.get_by_text("a <b>plan</b>")).to_be_hidden()
    unfold(typist, page, "Thinking")
    next_refresh(page)
    expect(page.get_by_text("a <b>plan</b>")).to_be_visible()
