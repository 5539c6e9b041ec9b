"""Models that a tab trains through their gradient graph."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import trainkit
from tests.browser import BROWSER, cut_off, until
from tests.federated.conftest import site_link, train_sites
from tests.helpers import REPOSITORY, newest_run, prose, table_rows, table_text, wait_for
from tests.pretrained import write_chats
from trainkit.dashboard.app import dashboard
from trainkit.dashboard.machine import Machine
from trainkit.federated.browser import decompositions
from trainkit.federated.browser import onnxruntime_web as runtime
from trainkit.federated.browser.gradient_graph import gradient_graph
from trainkit.federated.protocol.shards import Shard, ShardTask
from trainkit.federated.protocol.sparse import sparsified
from trainkit.federated.protocol.updates import applied, decoded
from trainkit.federated.protocol.weights import WeightSpec
from trainkit.runs.rounds import all_rounds
from trainkit.tasks import task_module
from trainkit.tasks.base import LossOnly
from trainkit.training.step import fresh_model
from trainkit.training.task import cross_entropy

OWN = """
from torch import nn

def normed(input_shape, classes):
    return nn.Sequential(nn.Linear(input_shape[0], 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, classes))

class Branching(nn.Linear):
    def __init__(self, input_shape, classes):
        super().__init__(input_shape[0], classes)

    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)
"""
GRADIENT = """async ({base, invite, weights, rows}) => {
    const {Graph} = await import("./static/graph.js"), {shardFrom, unpack} = await import("./static/packed.js");
    const get = (route) => fetch(`${base}/${route}`, {headers: {"x-invite": invite}});
    let found;
    while ((found = await (await get("browser")).json()).state === "preparing")
        await new Promise((go) => setTimeout(go, 200));
    if (!found.graph) throw new Error(found.reason);
    const model = await Graph.open(await Graph.fetchRuntime(0), found.graph, await (await get("graph")).arrayBuffer());
    model.weights.set(weights);
    const shard = shardFrom(...unpack(await (await get("shards/1")).arrayBuffer()));
    const loss = await model.lossOn(shard, rows, 0, () => 0);
    return [loss, [...model.gradient]];
}"""


@pytest.fixture(scope="session")
def onnxruntime_web(tmp_path_factory):
    if folder := os.environ.get("TRAINKIT_ONNXRUNTIME_WEB"):
        return runtime.in_folder(Path(folder))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINKIT_DATA", str(tmp_path_factory.mktemp("runtime")))
        try:
            return runtime.downloaded()
        except trainkit.InputError as error:
            (pytest.fail if os.environ.get("TRAINKIT_REQUIRE_RUNTIMES") else pytest.skip)(str(error))


def write_job(**config):
    Path("own.py").write_text(OWN)
    Path("plants.csv").write_text(table_text(table_rows(90)), "utf-8")
    plants = {"kind": "table", "path": "plants.csv", "label": "species"}
    job = {"device": "cpu", "data": plants, "train": {"batch": 6}, "federated": {"k": 1, "shards": 2, "rounds": 6}}
    Path("job.yaml").write_text(json.dumps(job | config, default=str))
    return "job.yaml"


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", ["decoder", "cnn", "chat with LoRA"])
def test_a_tabs_gradient_is_pytorchs(hub, visit, onnxruntime_web, digits, pretrained, kind):
    if kind == "decoder":
        data, model = {"path": "text.txt"}, {"layers": 1, "heads": 2, "kv_heads": 1, "width": 16, "context": 16}
    elif kind == "cnn":
        data = {
            "kind": "images",
            "path": next(digits.glob("t10k-images*")),
            "labels": next(digits.glob("t10k-labels*")),
        }
        model = {"kind": "cnn", "channels": [3, 4, 4], "hidden": [8]}
    else:
        data = {"kind": "chat", "path": write_chats(Path("chats.jsonl"), 20)}
        model = {"pretrained": pretrained("llama", torch.bfloat16), "lora": {"rank": 2}, "context": 64}
    hub.start(write_job(data=data, model=model), runtime=onnxruntime_web)
    job, rows, invite = (
        hub.coordinator.jobs[hub.job].job,
        [3, 0, 5, 1, 2, 7],
        hub.link.split("invite=")[1].split("&")[0],
    )
    weights = job.state.weights + np.random.default_rng(0).normal(0, 0.02, job.spec.size).astype(np.float32)
    given = {"base": f"{hub.url}/jobs/{hub.job}", "invite": invite, "weights": weights.tolist(), "rows": rows}
    loss, gradient = visit(hub.url).evaluate(GRADIENT, given)

    config, shard = (
        job.setup.config,
        Shard.unpacked(hub.http.get(f"{given['base']}/shards/1", headers={"x-invite": invite}).content),
    )
    task, model = task_module(config.task_kind).without_data(config, None, None), fresh_model(job.setup.task, 0)
    job.spec.load(model, weights)
    if kind == "decoder":  # with its random numbers at zero, the tab's windows have no offset
        windows = torch.tensor(shard.arrays[0].tolist()).unfold(0, 17, 16)[rows]
        batch = windows[:, :-1], windows[:, 1:]
    else:
        batch = ShardTask(shard, config, task).train_batch(rows, [0] * 6)
    total, count = task.loss(model, batch)
    (total / count).backward()
    theirs = job.spec.flatten({name: parameter.grad for name, parameter in model.named_parameters()})
    assert loss == pytest.approx(total.item() / int(count), rel=1e-5)
    assert np.linalg.norm(gradient - theirs) < 1e-4 * np.linalg.norm(theirs)


@pytest.mark.lengthy
def test_two_tabs_train_the_example(hub, visit, onnxruntime_web, cli):
    Path("long.txt").write_text(prose(8000), "utf-8")
    keys = ["data.path=long.txt", "federated.k=2", "federated.rounds=4", "federated.deadline=180", "model.dropout=0.1"]
    hub.start(REPOSITORY / "configs/federated.yaml", keys, runtime=onnxruntime_web)
    tabs = {"ada": visit(hub.link), "bo": visit(site_link(hub, "bo"), width=390, height=800)}
    tabs["ada"].get_by_label("Your name").press_sequentially("ada")
    expect(tabs["bo"].locator("form")).to_contain_text("You train as bo")
    for page in tabs.values():
        page.get_by_role("button", name="Start").click()
    for page in tabs.values():
        expect(page.get_by_role("status")).to_have_text("The job is done. Thank you.", timeout=240_000)
    run = newest_run()
    assert [{update["user"] for update in folder.record()["updates"]} for folder in all_rounds(run.path)] == [
        set(tabs)
    ] * 4
    native = trainkit.train(REPOSITORY / "configs/federated.yaml", keys, runs="elsewhere")
    assert run.store.current().result()["val_loss"] == pytest.approx(native.val_loss, abs=0.1) and native.val_loss < 1.2
    assert cli("aggregate", "--json").json["confirmed"]


@pytest.mark.lengthy
def test_a_tab_trains_a_module_of_ones_own_with_batch_norm_and_sparse_updates(hub, visit, onnxruntime_web):
    rules = {"k": 1, "rounds": 6, "compress": "sparse", "density": 0.3, "proximal": 0.01}
    hub.start(write_job(model={"kind": "own.py:normed"}, optim={"lr": 0.02}, federated=rules), runtime=onnxruntime_web)
    page = visit(hub.link)
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("status")).to_have_text("The job is done. Thank you.", timeout=120_000)
    assert newest_run().store.current().result()["val_acc"] == 1
    assert trainkit.load(newest_run().path).model[1].running_mean.abs().sum() > 0.1


@pytest.mark.lengthy
def test_a_tab_trains_the_ensemble_which_draws_its_own_dropout(hub, visit, onnxruntime_web):
    job = write_job(model={"kind": "ensemble"}, optim={"kind": "adamw", "lr": 0.01}, federated={"k": 1, "rounds": 4})
    hub.start(job, runtime=onnxruntime_web)
    page = visit(hub.link)
    page.get_by_role("button", name="Start").click(timeout=120_000)
    expect(page.get_by_role("status")).to_have_text("The job is done. Thank you.", timeout=120_000)
    assert newest_run().store.current().result()["val_acc"] == 1


@pytest.mark.lengthy
def test_a_failed_download_of_the_runtime_is_tried_again_by_the_coordinator_and_by_a_tab(
    hub, visit, onnxruntime_web, monkeypatch
):
    downloads, fetches = [], []

    def download():
        downloads.append(None)
        if len(downloads) == 1:
            raise trainkit.InputError("The registry does not answer.")
        return onnxruntime_web

    def drop_twice(route):
        fetches.append(route.request.url)
        route.abort() if len(fetches) <= 2 else route.continue_()

    monkeypatch.setattr(runtime, "downloaded", download)
    monkeypatch.setattr("trainkit.federated.browser.graph_cache.RETRY_AFTER", 0.5)
    hub.start(write_job(model={"kind": "own.py:normed"}, federated={"k": 1, "rounds": 2}))
    page = visit(hub.link)
    page.context.route("**/runtime/*.wasm*", drop_twice)
    wait_for(lambda: page.wait_for_timeout(50) or len(downloads) == 2)
    page.get_by_role("button", name="Start").click(timeout=120_000)
    expect(page.get_by_role("status")).to_have_text("The job is done. Thank you.", timeout=120_000)
    assert len(fetches) > 2 or BROWSER == "firefox"  # which does not let a test see a worker's requests
    assert until(page, "document.querySelector('.chart').lines[0].x.join() === '0,1,2'")


@pytest.mark.lengthy
def test_the_page_says_why_a_module_does_not_export(hub, visit, onnxruntime_web):
    hub.start(write_job(model={"kind": "own.py:Branching"}), runtime=onnxruntime_web)
    page = visit(hub.link)
    expect(page.locator("#how")).to_contain_text("A browser cannot train this job. Its backward pass", timeout=120_000)
    expect(page.locator("#how code")).to_have_text(f'trainkit volunteer "{hub.link}"')
    expect(page.get_by_role("button", name="Start")).to_be_hidden()


@pytest.mark.lengthy
def test_a_graph_with_wrong_gradients_is_refused(monkeypatch):
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Flatten(), nn.Linear(12, 3))
    batches = tuple((torch.randn(4, 1, 8, 11), torch.randint(3, (4,))) for _ in range(2))
    task = LossOnly(None, None, lambda model, batch: cross_entropy(model(batch[0]), batch[1]))
    spec = WeightSpec.of(model, False)
    right = decompositions._max_pool_backward
    assert gradient_graph(task, model, spec, batches).error < 1e-5
    model.zero_grad()
    monkeypatch.setattr(decompositions, "_max_pool_backward", lambda *given: 1.01 * right(*given))
    with pytest.raises(trainkit.InputError, match=r"differs from PyTorch by .* at 0.weight"):
        gradient_graph(task, model, spec, batches)


def test_the_runtime_is_refused_unless_it_has_the_pinned_hash(host, monkeypatch, cli):
    from fastapi import FastAPI

    app = FastAPI()
    app.get("/other.tgz")(lambda: "something else")
    monkeypatch.setattr(runtime, "URL", f"{host(lambda _: app).base_url}/other.tgz")
    with pytest.raises(trainkit.InputError, match=f"not {runtime.SHA256}.*--onnxruntime-web"):
        runtime.downloaded()
    assert "npm package" in cli("serve", "coordinator", "--port", 0, "--onnxruntime-web", ".", status=2).err


def test_the_browser_and_the_coordinator_read_a_sparse_update_to_the_same_bits(hub, visit):
    hub.start()
    spec = WeightSpec.of(nn.Sequential(nn.Linear(99, 10), nn.BatchNorm1d(10)), is_mlp=False)
    base, move = np.random.default_rng(0).standard_normal((2, spec.size)).astype(np.float32)
    script = """async ([base, move, trained, densities]) => {
        const {deflate, gatherLevels, inflate, sparsify, weightsFrom} = await import("./static/packed.js");
        const [scales, levels] = sparsify(Float32Array.from(move.slice(0, trained)), densities);
        const bytes = await deflate([scales, Float32Array.from(move.slice(trained)), ...gatherLevels(levels)]);
        const weights = weightsFrom({form: "sparse"}, await inflate(bytes), Float32Array.from(base), trained);
        return [[...new Uint8Array(bytes)], [...weights]];
    }"""
    densities = [[0, 768, 0.1], [768, spec.parameter_count, 0.6]]
    sent, weights = visit(hub.url).evaluate(script, [base.tolist(), move.tolist(), spec.parameter_count, densities])
    ours = sparsified(move[: spec.parameter_count], move[spec.parameter_count :], densities)
    assert applied(decoded(spec, "sparse", memoryview(bytes(sent)), ("sparse",)), base).tolist() == weights
    assert applied(ours, base).tolist() == pytest.approx(weights, abs=1e-5)  # a scale is rounded differently


def test_the_pages_show_a_sites_command_and_the_sites_scores(hub, plants, host, person):
    hub.start(plants)
    page = person.open(site_link(hub, "north"))
    expect(page.locator("#how")).to_contain_text("Each site trains on its own files")
    expect(page.locator("#how code")).to_contain_text('" --data PATH')
    expect(person.open(hub.link).locator("#how")).to_contain_text("Only its named sites")
    sites = train_sites(hub)
    with Machine() as machine:
        page = person.open(host(lambda address: dashboard(newest_run().path.parent, machine, address, None)).base_url)
        person.press(page.get_by_role("tab", name="Curves"))
        expect(page.locator("#charts")).to_contain_text("sites_acc")
        person.press(page.get_by_role("tab", name="Details"))
        expect(page.locator(".sites tr", has_text="north")).to_contain_text(str(sites[0].site.task.train_size))
        assert not cut_off(page.locator(".sites h2"))
