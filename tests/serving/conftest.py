import threading
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import wait_for
from tests.pretrained import oracle
from trainkit.data.chat.chat_tokens import ChatPrompter
from trainkit.inference.pipeline_runner import PipelineRunner
from trainkit.inference.sampling import Sampler
from trainkit.serving.app import head_app
from trainkit.serving.cluster.worker import Worker
from trainkit.serving.loading import Options, opened

TOKEN = "a token for the tests"
KEYS = ["key-of-ann", "key-of-bo"]


class Head:
    """A client of a head."""

    def __init__(self, http, token=TOKEN):
        self.http, self.url = http, str(http.base_url).rstrip("/")
        http.headers["authorization"] = f"Bearer {token}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=token, max_retries=0, timeout=120)

    def cluster(self):
        return self.http.get("/api/cluster").json()

    def spans(self):
        cluster = self.cluster()
        nodes = [cluster["head"], *cluster["workers"]] if cluster["state"] == "ready" else []
        return {node["name"]: node["span"] for node in nodes if node["span"]}

    def wait_for(self, *names):
        wait_for(lambda: self.spans().keys() == set(names))

    def complete(self, prompt="the cat", **options):
        return self.openai.completions.create(model="", prompt=prompt, **{"max_tokens": 30, "temperature": 0} | options)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}

    def text(self, *arguments, **options):
        return self.complete(*arguments, **options).choices[0].text


@pytest.fixture
def head(host):
    """Serves a model from this process."""
    with ExitStack() as stack:

        def start(model, public_url=None, **options):
            names = model if isinstance(model, list) else [model]
            options = Options(**{"memory": 10**9, "device": "cpu"} | options)
            served = stack.enter_context(opened(list(map(str, names)), options)) if model else None
            keys = KEYS.copy if model else None
            return Head(host(lambda address: head_app(served, options, address, TOKEN, "the head", keys), public_url))

        yield start


@pytest.fixture
def join():
    """Runs a worker in a thread of this process, over a real socket."""
    workers = []

    def start(head, name, memory=10**8, url=None):
        workers.append(Worker(head.url, TOKEN, name, memory, torch.device("cpu"), Path(f"disk-{name}").absolute(), url))
        threading.Thread(target=workers[-1].run, daemon=True).start()
        return workers[-1]

    yield start
    for worker in workers:
        worker.stop()


@pytest.fixture
def midway(monkeypatch):
    """Takes something to do once, before the tenth step from now. A client that did it might lag behind the head."""
    step, plan = PipelineRunner.step, []

    def interrupted(*arguments):
        if plan:
            plan.pop(0)()
        return step(*arguments)

    monkeypatch.setattr(PipelineRunner, "step", interrupted)
    yield lambda action: plan.extend([lambda: None] * 9 + [action])
    assert not plan


@pytest.fixture
def scripted(monkeypatch):
    """Makes every reply this text and then a stop token, since a random model writes no call."""

    def script(folder, text):
        tokens = oracle(folder)[1](f"{text}</s>", add_special_tokens=False).input_ids
        left = {}
        monkeypatch.setattr(
            Sampler, "sample", lambda sampler, *_: torch.tensor([[next(left.setdefault(sampler, iter(tokens)))]])
        )

    return script


@pytest.fixture
def prompts(monkeypatch):
    """The texts that the server has tokenized as prompts."""
    encode, seen = ChatPrompter.encode, []
    monkeypatch.setattr(ChatPrompter, "encode", lambda prompter, text: seen.append(text) or encode(prompter, text))
    return seen
