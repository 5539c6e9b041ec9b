"""An entity recogniser and an embedding model: behind their routes, on their page, and on the dashboard."""

import numpy as np
import openai
import pytest
from playwright.sync_api import expect

import trainkit
from tests.browser import cut_off
from tests.helpers import announced
from tests.serving.test_page import button, link
from tests.tasks.test_entities import LEARNT, SENTENCE


def test_the_openai_client_gets_vectors(finetune, head):
    run = finetune("embedding", {"model.context": 16, "data.query_prefix": "q: "}).run_dir
    http = head(run).http
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="any", max_retries=0)
    model = trainkit.load(run)

    def vectors(given, **options):
        return [item.embedding for item in client.embeddings.create(model="any", input=given, **options).data]

    texts = ["a b", "c", "a " * 30]
    np.testing.assert_allclose(vectors(texts[:2]), model.encode(texts[:2]), atol=1e-6)
    np.testing.assert_allclose(vectors("c", encoding_format="float", dimensions=32), model.encode(["c"]), atol=1e-6)
    options = {"input_type": "query", "truncate": True}
    np.testing.assert_allclose(vectors(texts, extra_body=options), model.encode(texts, "query"), atol=1e-6)
    assert client.embeddings.create(model="any", input=texts[:2]).usage.prompt_tokens == 7
    assert [entry.id for entry in client.models.list()] == [run.name]
    cases = {"Text 3 of `input` is longer": texts, "token ids": [[1, 2]], "1 to 2,048": [], "not a string": ["a", None]}
    for words, given in cases.items():
        with pytest.raises(openai.BadRequestError, match=words):
            vectors(given)
    with pytest.raises(openai.BadRequestError, match="32 dimensions"):
        vectors("a", dimensions=8)


def test_the_page_ranks_passages_as_a_search_does(finetune, head, person):
    run = finetune("embedding").run_dir
    passages = ["0 1 2 3", "<b>9</b> 8", "4 5 6 7"]
    page = person.open(link(head(run)))
    page.get_by_label("Query").fill("a b c d ?")
    page.get_by_label("Passages, one").fill("\n\n".join(passages))
    person.press(button(page, "Rank"))
    [found] = trainkit.load(run).search(["a b c d ?"], passages)
    expect(page.locator("#result .probability .text")).to_have_text([hit["text"] for hit in found["hits"]])
    assert cut_off(page.locator("main")) == []
    page.get_by_label("Query").fill("another")
    expect(page.locator("#result .probability")).to_have_count(0)


def test_entities_are_served_and_marked_in_the_text(finetune, head, person):
    run = finetune("entities", LEARNT).run_dir
    node = head(run)
    [own] = trainkit.load(run).predict([SENTENCE])
    for given in (SENTENCE, {"text": SENTENCE}):
        assert node.http.post("/predict", json={"inputs": [given]}).json()["predictions"] == [
            {"entities": own["entities"]}
        ]
    for given in (7, "a " * 500_001):
        assert node.http.post("/predict", json={"inputs": [given]}).status_code == 400
    page = person.open(link(node))
    page.get_by_label("Text", exact=True).fill(SENTENCE.replace("7", "😀"))
    person.press(button(page, "Find entities"))
    expect(page.locator("#result mark").last).to_have_text("Osloplace")
    expect(page.locator("#result mark", has_text="Bob")).to_have_text("Bob Cyname")
    assert cut_off(page.locator("main")) == []


@pytest.mark.lengthy
def test_the_dashboard_marks_the_entities_that_were_missed(finetune, spawn, visit):
    finetune("entities", LEARNT)
    page = visit(announced(spawn("serve", "--port", 0, "--no-browser")))
    page.get_by_role("tab", name="Predictions").click()
    expect(page.locator("#items .output mark")).to_have_count(12)
    expect(page.locator("#items mark.wrong")).to_have_count(0)
    page.locator("#step").press("Home")
    expect(page.locator("#items mark.wrong")).to_have_count(12)
