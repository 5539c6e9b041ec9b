"""A speech recogniser behind the OpenAI API, on its page, and on the dashboard."""

import openai
import pytest
from playwright.sync_api import expect

import trainkit
from tests.browser import cut_off, until
from tests.encoders import WORDS
from tests.helpers import announced
from tests.serving.test_page import button, link


@pytest.fixture
def recogniser(finetune):
    return finetune(
        "whisper", {"train.steps": 60, "train.eval_every": 0, "data.val_fraction": 0.25, "data.split": "random"}
    ).run_dir


def test_the_openai_client_gets_a_transcript(recogniser, head):
    http = head(recogniser).http
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="any", max_retries=0)
    assert trainkit.load(recogniser).predict("clips/1.wav")[0]["text"] == WORDS[1]

    def transcribe(path="clips/1.wav", **options):
        with open(path, "rb") as file:  # noqa: PTH123
            return client.audio.transcriptions.create(model="whisper-1", file=file, **options)

    assert transcribe().text == transcribe(response_format="text").strip() == WORDS[1]
    assert transcribe(response_format="verbose_json", language="ar").language == "ar"
    assert [model.id for model in client.models.list()] == [recogniser.name]
    cases = {"cannot be read": {"path": "clips/metadata.csv"}, "one of json": {"response_format": "xml"}}
    for words, options in (cases | {"support prompt": {"prompt": "a"}, "not know": {"language": "xx"}}).items():
        with pytest.raises(openai.BadRequestError, match=words):
            transcribe(**options)
    assert http.post("/v1/audio/transcriptions", json={}).status_code == 400


def test_a_chosen_clip_can_be_played_beside_its_transcript(recogniser, head, person):
    page = person.open(link(head(recogniser)))
    with page.expect_file_chooser() as chooser:
        person.press(button(page, "Choose an audio file"))
    chooser.value.set_files("clips/2.wav")
    expect(page.locator(".prediction")).to_have_text(WORDS[2])
    until(page, "Math.abs(document.querySelector('.drop audio').duration - 0.41) < 0.01")
    assert cut_off(page.locator("main")) == []


def test_the_dashboard_plays_clips_by_speaker_with_what_was_heard(recogniser, spawn, visit):
    page = visit(announced(spawn("serve", "--port", 0, "--no-browser")))
    page.get_by_role("tab", name="Predictions").click()
    expect(page.locator("#items .group")).to_have_text(["ann", "bo"])
    expect(page.locator("#items audio")).to_have_count(6)
    expect(page.locator("#items ins")).to_have_count(0)
    page.locator("#step").press("Home")
    expect(page.locator("#step-name")).to_have_text("step 0")
    expect(page.locator("#items del")).to_have_count(6)
    assert page.locator("#items audio").first.evaluate("audio => audio.play().then(() => audio.duration)") > 0.39
