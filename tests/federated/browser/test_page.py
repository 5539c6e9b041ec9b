import itertools
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from tests.browser import Person, cut_off, until
from tests.federated.conftest import ask
from tests.federated.outsider import ADMIN_KEY, SECRET, Outsider
from tests.helpers import newest_run, table_text, wait_for
from trainkit.config.optim import OptimConfig
from trainkit.federated.client.admin import invite_link
from trainkit.federated.protocol.tickets import invite
from trainkit.federated.protocol.updates import applied, decoded
from trainkit.federated.protocol.weights import WeightSpec
from trainkit.training.optimizers.optim import Optimizer

STEPS = """async ({widths, weights, inputs, targets, optim}) => {
    const {Mlp} = await import("./static/mlp.js"), {optimizer} = await import("./static/optimizer.js");
    const model = new Mlp(widths, targets.length), update = optimizer(model, optim);
    model.weights.set(weights);
    model.inputs.set(inputs);
    const loss = model.backward(targets), gradient = [...model.gradient];
    for (let step = 0; step < 3; step++) model.backward(targets), update(optim.lr);
    return [loss, gradient, [...model.weights]];
}"""
WITH_EXPORT = 120_000  # ms, for a wait that includes exporting the model and downloading onnxruntime-web


@pytest.mark.parametrize(
    "optim",
    [{"kind": "sgd", "clip": 0}, {"kind": "sgd", "momentum": 0.9, "weight_decay": 0.1, "clip": 0.1}, {"lr": 0.01}],
)
def test_the_browsers_gradients_and_steps_are_pytorchs(hub, visit, optim):
    hub.start()
    torch.manual_seed(0)
    widths, config = [37, 21, 13, 5], OptimConfig(**optim)
    model = nn.Sequential(*[part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())][:-1])
    inputs, targets, spec = torch.randn(19, 37).relu(), torch.randint(5, (19,)), WeightSpec.of(model, is_mlp=True)
    given = {"weights": spec.flatten(model.state_dict()), "inputs": inputs.flatten(), "targets": targets}
    given = {name: values.tolist() for name, values in given.items()} | {"widths": widths, "optim": config.to_dict()}
    loss, gradient, weights = visit(hub.url).evaluate(STEPS, given)
    optimizer = Optimizer(model, config)
    for step in range(3):
        (theirs := nn.functional.cross_entropy(model(inputs), targets)).backward()
        if step == 0:
            assert loss == pytest.approx(theirs.item(), rel=1e-6)
            np.testing.assert_allclose(
                gradient, spec.flatten({n: p.grad for n, p in model.named_parameters()}), atol=1e-7
            )
        nn.utils.clip_grad_norm_(model.parameters(), config.clip or 1e9)
        optimizer.update(1)
        optimizer.zero_grad()
    np.testing.assert_allclose(weights, spec.flatten(model.state_dict()), atol=2e-5)


def test_the_browser_and_the_coordinator_read_int8_to_the_same_bits(hub, visit):
    hub.start()
    base, move = np.random.default_rng(0).standard_normal((2, 700)).astype(np.float32)
    script = """async ([base, move]) => {
        const {quantise, weightsFrom} = await import("./static/packed.js"), left = Float32Array.from(move);
        const bytes = await new Blob(quantise(left)).arrayBuffer();
        const weights = weightsFrom({form: "int8"}, bytes, Float32Array.from(base));
        return [new Uint8Array(bytes), weights, left].map((one) => [...one]);
    }"""
    sent, weights, left = visit(hub.url).evaluate(script, [base.tolist(), move.tolist()])
    spec = WeightSpec.of(nn.Linear(699, 1), is_mlp=True)
    assert applied(decoded(spec, "int8", memoryview(bytes(sent)), ("int8",)), base).tolist() == weights
    np.testing.assert_allclose(np.add(weights, left), base + move, atol=1e-6)


@pytest.mark.lengthy
def test_two_tabs_and_a_python_volunteer_finish_a_digits_job_together(hub, digits, visit, spawn, cli):
    outsider = hub.start(data=[f"mnist_mlp={digits}"])
    rounds = {"k": 3, "shards": 6, "target_rounds": 6, "deadline": 180}
    outsider.create(template="mnist_mlp", hidden=[64], local_steps=150, batch=32, lr=0.15, **rounds)
    python = spawn("volunteer", hub.link, "--name", "python")
    tabs = [visit(hub.link), visit(hub.link, width=390, height=800)]
    for tab, name in zip(tabs, ("<b>Zoë</b>", "花子"), strict=True):
        expect(tab.get_by_role("button", name="Start")).to_be_enabled()
        fetched = tab.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
        assert not tab.workers and not [name for name in fetched if re.search("weights|shards|turns", name)]
        tab.get_by_label("Your name").press_sequentially(name)
        tab.get_by_role("button", name="Start").click()
    for tab in tabs:
        expect(tab.get_by_role("status")).to_have_text("The job is done. Thank you.", timeout=WITH_EXPORT)
    assert python.wait(60) == 0
    report = outsider.get("/metrics")
    assert report["metrics"][-1]["val_acc"] > 0.9
    assert dict(report["contributors"]) == {"<b>Zoë</b>": 6, "花子": 6, "python": 6}
    assert all(update["val_loss"] < 0.6 for update in cli("aggregate", "--round", 1, "--json").json["updates"])

    tab = tabs[0]
    expect(tab.locator("#contributors")).to_contain_text("<b>Zoë</b>")
    expect(tab.locator("#receipts code")).to_have_count(6)
    expect(tab.locator("#how")).to_contain_text("needs no more help")  # which moves the pad
    pad = tab.locator(".pad").bounding_box()
    tab.mouse.move(pad["x"] + 50, pad["y"] + 40)
    tab.mouse.down()
    for x, y in [(150, 40), (85, 170)]:
        tab.mouse.move(pad["x"] + x, pad["y"] + y, steps=5)
    tab.mouse.up()
    expect(tab.locator(".guesses b").first).to_have_text("7")
    assert cut_off(tabs[1].locator("main")) == []


@pytest.mark.lengthy
def test_a_tab_trains_a_table_job_with_adamw_and_int8(hub, visit):
    Path("plants.csv").write_text(table_text(), encoding="utf-8")
    Path("job.yaml").write_text(
        "data: {kind: table, path: plants.csv, label: species}\nmodel: {dropout: 0.1}\noptim: {lr: 0.01}\n"
        "federated: {k: 1, rounds: 4, compress: int8}\n"
    )
    hub.start("job.yaml")
    page = visit(hub.link)
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("status")).to_have_text("The job is done. Thank you.", timeout=WITH_EXPORT)
    assert newest_run().store.current().result()["val_acc"] == 1


def test_the_page_generates_text_stops_when_told_and_offers_the_command_for_other_jobs(hub, job_config, visit):
    outsider = hub.start(job_config, ["optim.kind=muon"])
    outsider.create(deadline=180)
    outsider.create(job="newer")  # a link for the templates lists only their jobs, and one job needs no menu
    page = visit(f"{hub.link.partition('&job')[0]}&job={hub.job}")
    expect(page.locator("#how")).to_contain_text("A browser cannot train this job")
    expect(page.locator("#how code")).to_have_text(f'trainkit volunteer "{hub.link}"')
    expect(page.get_by_role("button", name="Start")).to_be_hidden()

    page = visit(invite_link(hub.url, None))
    page.get_by_label("Job").select_option("j")
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("status")).to_contain_text("Your update is in")
    page.get_by_label("Start of the text").press_sequentially("the cat")
    page.get_by_role("button", name="Write").click()
    expect(page.locator(".written")).to_have_text(re.compile(r"^the cat.{100,}", re.DOTALL))
    Person(visit, has_phone=False).press(page.get_by_role("button", name="Stop"))
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    expect(page.locator("#figures")).to_contain_text("volunteers here0")
    Person(visit, has_phone=False).press(page.get_by_role("button", name="Start"))
    expect(page.locator("#receipts code").nth(1)).to_be_visible()


def test_the_job_that_was_picked_last_is_shown_and_no_other_can_start(hub, visit):
    hub.start()
    for name in "abc":
        Outsider(hub.http, name).create(name=name)
    page, held = visit(f"{invite_link(hub.url, None)}&job=a"), []
    expect(page.locator("#title h1")).to_have_text("a")
    page.route("**/jobs/b/metrics", lambda route: held.append(route))
    with page.expect_request("**/jobs/b/metrics"):
        page.get_by_label("Job").select_option("b")
    expect(page.get_by_role("button", name="Start")).to_be_disabled()
    page.get_by_label("Job").select_option("c")
    held[0].continue_()
    expect(page.locator("#title h1")).to_have_text("c")
    expect(page.get_by_role("button", name="Start")).to_be_enabled()


@pytest.mark.lengthy
def test_start_pressed_twice_starts_and_refreshes_keep_the_visitors_place(hub, person):
    outsider = hub.start()
    outsider.create(k=1, target_rounds=500)
    for number in range(14):
        outsider.submit(outsider.weights(), number, outsider.task(user=f"{number}_{'long_name_' * 5}"))
    outsider.set_status("paused")
    page = person.open(hub.link)
    toggle, written = page.locator("#toggle"), page.locator(".written")
    person.type(page.get_by_label("Your name"), "ada")
    person.press_twice(toggle)
    expect(page.get_by_role("status")).to_have_text("The job is paused.")
    expect(toggle).to_have_text("Stop")
    expect(toggle).to_be_focused()

    outsider.set_status("running")
    person.type(page.get_by_label("Start of the text"), "the")
    person.press(page.get_by_role("button", name="Write"))
    expect(written).to_have_text(re.compile("^the"))
    text = written.text_content()
    page.locator("#contributors").hover()
    page.mouse.wheel(0, 60)
    until(page, "document.querySelector('#contributors').scrollTop >= 60")
    later = outsider.state[0] + 3
    until(page, "later => parseInt(document.querySelector('#figures dd').textContent) >= later", later)
    assert page.evaluate("document.querySelector('#contributors').scrollTop") >= 60
    assert written.text_content() == text
    expect(page.get_by_label("Start of the text")).to_have_value("the")
    expect(page.locator("#contributors")).to_contain_text("ada")
    assert cut_off(page.locator("main")) == []
    person.press(toggle)
    expect(page.get_by_role("status")).to_have_text("Stopped.")


def test_a_bad_link_says_what_is_wrong_and_starts_or_opens_nothing_else(hub, job_config, visit):
    hub.start(job_config).create(name="public")
    page, good = visit(hub.url), invite(SECRET, hub.job)
    for query, said, opened in [
        (f"invite={invite(SECRET, hub.job, 86400)}&job={hub.job}", "expired on 1970-01-02", []),
        (f"invite={invite(SECRET, 'j', 86400)}&job=j", "expired on 1970-01-02", ["public"]),
        (f"invite={good[:-5]}", "incomplete", []),
        (f"invite={invite('another secret', 'j')}&job=j", "invite is wrong", ["public"]),
        (f"invite={good}&job={hub.job[:-3]}", "no such job", []),
        (f"invite={invite(SECRET, 'gone')}&job=gone", "has been deleted", []),
        (f"invite={good}&job=j", "invite is for another job", ["public"]),
        (f"job={hub.job}", "no invite", []),
    ]:
        page.goto(f"{hub.url}/?{query}")
        expect(page.locator("main")).to_contain_text(said)
        assert page.locator("h1").all_text_contents() == opened
        assert page.locator("#toggle, .command").count() == 0
    page.goto(f"{hub.url}/?invite={good}")
    expect(page.locator("#how code")).to_contain_text(f"job={hub.job}")


def test_a_revoked_invite_offers_no_start(hub, visit, cli):
    hub.start().create()
    link = cli("job", "invite", "--name", "north", "--url", hub.url).out.strip()
    cli("job", "revoke", "--name", "north", "--url", hub.url)
    page = visit(link)
    expect(page.locator("main")).to_contain_text("revoked")
    expect(page.get_by_role("button", name="Start")).to_have_count(0)


def test_a_job_that_is_deleted_during_training_says_so_and_offers_the_others(hub, person):
    hub.start().create(deadline=180)
    Outsider(hub.http, "other").create(name="the other")
    page = person.open(f"{invite_link(hub.url, None)}&job=j")
    person.press(page.get_by_role("button", name="Start"))
    expect(page.get_by_role("status")).to_contain_text("Your update is in")
    hub.http.delete("/jobs/j", headers={"X-Admin-Key": ADMIN_KEY})
    expect(page.locator("#nothing")).to_contain_text("This job has been deleted")
    person.press(page.get_by_role("button", name="the other"))
    expect(page.locator("h1")).to_have_text("the other")
    expect(page.get_by_role("button", name="Start")).to_be_enabled()
    assert page.url.endswith("job=other")


@pytest.mark.lengthy
def test_a_tab_sends_heartbeats_in_the_middle_of_a_long_turn(hub, visit, monkeypatch):
    monkeypatch.setattr("trainkit.federated.coordinator.turn_scheduler.HEARTBEAT_EVERY", 0.1)
    Path("plants.csv").write_text(table_text(), encoding="utf-8")
    Path("job.yaml").write_text(
        "data: {kind: table, path: plants.csv, label: species}\nmodel: {hidden: [512, 512]}\n"
        "federated: {k: 1, rounds: 1, local_steps: 20000}\n"
    )
    hub.start("job.yaml")
    page, scheduler = visit(hub.link), hub.coordinator.find(hub.job).scheduler
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("status")).to_contain_text("Training in round 0", timeout=WITH_EXPORT)
    training_since = time.time()
    wait_for(lambda: any(turn.heard_at > training_since + 0.5 for turn in scheduler._turns.values()), 30)
    assert "has all the volunteers" in ask(hub, "next", hub.job)["wait"]
