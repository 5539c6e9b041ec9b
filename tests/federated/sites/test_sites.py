"""Jobs whose data stays at the sites, and invites for one site."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import trainkit
from tests.encoders import overrides_for
from tests.federated.conftest import ask, join, site_link, train_sites
from tests.helpers import REPOSITORY, labelled_task, newest_run, prose, table_rows, table_text
from tests.pretrained import write_chats
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.federated.client.connection import Client
from trainkit.federated.local_training import LocalTrainer
from trainkit.federated.protocol.site_reports import capped_examples
from trainkit.federated.protocol.wire import Refusal
from trainkit.federated.sites.data import split_into_sites
from trainkit.runs.folder import RunFolder
from trainkit.runs.rounds import all_rounds
from trainkit.runs.sites import Sites
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.step import fresh_model

FILES = "federated.site_paths=north.csv,south.csv,east.csv"


def test_real_sites_reach_the_weights_of_simulated_ones_and_report_only_sums(hub, plants, cli):
    simulated = trainkit.train(plants, [FILES], runs="elsewhere")
    hub.start(plants)
    sites, run = train_sites(hub), newest_run()
    assert run.store.current().result()["weights_sha256"] == simulated.weights_sha256
    assert run.store.current().result()["val_examples"] == 60 and run.store.current().result()["val_acc"] > 0.9
    counts = {site.user: site.site.task.train_size for site in sites}
    updates = all_rounds(run.path)[0].record()["updates"]
    assert {update["user"]: update["share"] for update in updates} == {
        n: c / sum(counts.values()) for n, c in counts.items()
    }

    table, records = {row["site"]: row for row in Sites(run.path).table()}, Sites(run.path).records
    for site in sites:
        assert table[site.user]["round"] == 4 and table[site.user]["val_loss"] == pytest.approx(
            site.metrics["val_loss"]
        )
        assert records[site.user]["scores"]["sums"].keys() == {"val_loss", "val_acc"}
    held = [site.metrics["val_examples"] for site in sites]
    pooled = np.average([site.metrics["val_loss"] for site in sites], weights=held)
    assert run.metrics()[-1]["sites_loss"] == pytest.approx(pooled)
    assert cli("eval", run.id, "--json").json["val_examples"] == 60 and cli("aggregate", "--json").json["confirmed"]
    assert hub.http.get(f"/jobs/{hub.job}/shards/0", headers=Client(hub.link)._invite_header).status_code == 404


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace("oak", "elm"), "has the label 'elm'"),
        (lambda text: text.replace("leaves", "leafs", 1), "leaves"),
        (lambda text: text.replace(",6,", ",six,", 1), "'six'"),
    ],
)
def test_a_site_whose_file_does_not_fit_is_told_before_it_joins(hub, plants, cli, edit, message):
    hub.start(plants)
    Path("odd.csv").write_text(edit(Path("north.csv").read_text("utf-8")), "utf-8")
    error = cli("volunteer", site_link(hub, "north"), "--data", "odd.csv", status=2).err
    assert message in error and "has to make a new job" in error
    assert hub.coordinator.jobs[hub.job].scheduler.present(0) == 0


def test_a_category_that_the_sample_lacks_is_named_and_its_rows_still_train(hub, plants, capsys):
    hub.start(plants)
    rows = table_rows(50)
    Path("own.csv").write_bytes(table_text(rows, ";").replace("clay", "sand").replace(".", ",").encode("utf-16"))
    with join(hub, "north", "own.csv") as (remote, _):
        assert remote.site.task.train_size + remote.site.task.val_size == 50
    assert "'sand', which training never saw" in capsys.readouterr().err


def test_a_character_that_the_sample_lacks_is_refused(hub, job_config, cli):
    hub.start(job_config, ["federated.local_data=true"])
    Path("own.txt").write_text(prose(seed=1) + "Ж" + prose(seed=2), "utf-8")
    assert "Ж" in cli("volunteer", hub.link, "--data", "own.txt", status=2).err


def test_the_wrong_way_to_join_is_refused_with_the_right_one(hub, plants, job_config, cli):
    hub.start(plants)
    assert "--data PATH" in cli("volunteer", site_link(hub, "north"), status=2).err
    assert "job invite --name" in cli("volunteer", hub.link, "--data", "north.csv", status=2).err
    assert "Did you mean north" in cli("job", "invite", "--name", "nort", "--url", hub.url, status=2).err
    assert "Only the sites" in ask(hub, "anyone", hub.job, examples=5)["detail"]
    hub.stop()
    assert "serve coordinator" in cli("resume", hub.job, status=2).err
    hub.start(job_config)
    assert "Leave it out" in cli("volunteer", hub.link, "--data", "north.csv", status=2).err


def test_a_named_invite_counts_once_a_round_and_can_be_revoked_for_good(hub, outsider, cli):
    def turn(link, volunteer):
        with Client(link) as client:
            return client.json("POST", "jobs", "j", "turns", json={"volunteer": volunteer, "user": "someone else"})

    link = cli("job", "invite", "--name", "Łódź clinic", "--url", hub.url).out.strip()
    first, weights = turn(link, "a"), outsider.weights()
    assert turn(link, "b")["ticket"]["task_id"] == first["ticket"]["task_id"]
    outsider = hub.start(port=hub.port)  # which forgets the turns
    second, third = turn(link, "c"), turn(cli("job", "invite", "--name", "b", "--url", hub.url).out.strip(), "d")
    assert outsider.submit(weights, 0, first).json()["receipt"]["user"] == "Łódź clinic"
    assert "counts once" in outsider.submit(weights, 0, second).json()["detail"]
    with pytest.raises(Refusal, match="wrong"):
        turn(link.replace("Łódź clinic".encode().hex(), b"other".hex()), "e")

    for name in ("Łódź clinic", "b"):
        cli("job", "revoke", "--name", name, "--url", hub.url)
    renewed = cli("job", "invite", "--name", "Łódź clinic", "--url", hub.url).out.strip()
    outsider = hub.start(port=hub.port)
    assert "revoked" in outsider.submit(weights, 0, third).json()["detail"]
    with pytest.raises(Refusal, match="revoked"):
        turn(link, "f")
    assert "Your update is in" in turn(renewed, "g")["wait"]


def test_damage_does_not_restore_a_revoked_invite():
    Sites(Path()).update("north", revoked_before=900)
    assert Sites(Path()).is_revoked("north", 850)
    Path("sites.json").write_text(Path("sites.json").read_text().replace(": 900", ": 800"))
    with pytest.raises(trainkit.TrainkitError, match="is damaged"):
        Sites(Path())


def test_a_claim_is_capped(plants):
    assert capped_examples([100, 10**9, 300], None) == [100, 1200, 300] and capped_examples([10**9, 100], None) == [
        400,
        100,
    ]
    run = trainkit.train(plants, [FILES, "federated.max_examples=40", "federated.rounds=1"]).run_dir
    assert sorted(update["examples"] for update in all_rounds(run)[0].record()["updates"]) == [32, 40, 40]


def test_one_file_is_split_unevenly_with_no_example_lost_or_shared(plants):
    prepared = new_experiment(load_config(plants)).prepared

    def parts(skew):
        return [
            site.train_batch(range(site.train_size), [0] * site.train_size)
            for site in split_into_sites(prepared, 3, skew)
        ]

    assert [set(targets.tolist()) for _, targets in parts(1)] == [{0}, {1}, {2}]
    whole = labelled_task({"kind": "table", "path": "sample.csv", "label": "species", "val_fraction": 0.2})
    rows = torch.cat([inputs for inputs, _ in parts(0.5)])
    everything = prepared.task.train_batch(range(whole.train_size), [0] * whole.train_size)[0]
    assert sorted(rows.tolist()) == sorted(everything.tolist())


@pytest.mark.parametrize("more", [[], [FILES], ["federated.secure_aggregation=true"], ["federated.compress=sparse"]])
def test_a_simulation_resumes_to_the_same_weights(plants, more):
    paused = trainkit.train(plants, more, stop_at=2)
    assert trainkit.resume(paused).weights_sha256 == trainkit.train(plants, more).weights_sha256


def test_a_simulation_refuses_to_resume_on_changed_files(plants):
    paused = trainkit.train(plants, [FILES], stop_at=1)
    shutil.copy("north.csv", "south.csv")
    with pytest.raises(trainkit.TrainkitError, match="have changed"):
        trainkit.resume(paused)


def test_the_proximal_term_is_the_gradient_of_fedproxs_penalty(plants):
    keys = ["federated.proximal=0.7", "optim.kind=sgd", "optim.lr=0.1", "optim.clip=0"]
    experiment = new_experiment(load_config(plants, keys))
    task, config = experiment.task, experiment.config
    ours, theirs, batch = fresh_model(task, 0), fresh_model(task, 0), task.train_batch(range(9), [0] * 9)
    trainer, start = (
        LocalTrainer(task, ours, config, Runtime.choose(config, Ranks())),
        list(fresh_model(task, 0).parameters()),
    )
    trainer.begin_turn()
    for step in range(3):
        trainer.update(batch, step, 1.0)
        penalty = sum((now - then).square().sum() for now, then in zip(theirs.parameters(), start, strict=True))
        grads = torch.autograd.grad(task.loss(theirs, batch)[0] / 9 + 0.35 * penalty, list(theirs.parameters()))
        for parameter, grad in zip(theirs.parameters(), grads, strict=True):
            parameter.data -= 0.1 * grad
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def job_of(kind, tiny, pretrained, tiny_model):
    """A config and its keys."""
    if kind == "text":
        return tiny, {"data.tokenizer": "bpe", "data.vocab_size": 270}
    if kind == "regression":
        return REPOSITORY / "configs/regression.yaml", {}
    if kind == "lora":
        keys = {"model.pretrained": pretrained("llama", torch.bfloat16), "data.path": write_chats(Path("chats.jsonl"))}
        return REPOSITORY / "configs/finetune.yaml", keys | {"model.context": 64}
    if kind == "preference":
        pairs = [{"prompt": f"the cat {n}", "chosen": "sat", "rejected": "ran and ran"} for n in range(10)]
        Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
        keys = {"model.pretrained": pretrained("llama"), "data.path": "pairs.jsonl", "model.lora": None}
        return REPOSITORY / "configs/preference.yaml", keys | {"model.context": 64}
    config, keys = overrides_for(kind, tiny_model(kind))
    return config, {key: value for key, value in keys.items() if key != "train.steps"}


@pytest.mark.parametrize("kind", ["text", "regression", "lora", "preference", "dinov2", "bert", "whisper"])
def test_a_site_trains_every_kind_of_task_as_its_simulation_does(hub, tiny, pretrained, tiny_model, cli, kind):
    config, keys = job_of(kind, tiny, pretrained, tiny_model)
    keys |= {"federated": {"local_data": True, "sites": ["a"], "rounds": 2, "local_steps": 2, "outer_lr": 1}}
    keys |= {"optim.kind": "sgd", "optim.lr": 0.01, "optim.warmup": 0, "device": "cpu"}
    Path("job.yaml").write_text(json.dumps({"extends": config} | keys, default=str))
    checked = load_config("job.yaml")
    hub.start("job.yaml")
    first = load_file(newest_run().store.current().path / "model.safetensors")
    report = cli("volunteer", site_link(hub, "a"), "--data", checked.data.path, "--json").json
    ours = load_file(newest_run().store.current().path / "model.safetensors")
    assert len(report["receipts"]) == 2 and np.isfinite(report["val_loss"])
    assert any(not torch.equal(ours[name], first[name]) for name in ours)
    simulated = trainkit.train("job.yaml", {"federated.site_paths": [checked.data.path]}, runs="elsewhere").run_dir
    theirs = load_file(RunFolder(simulated).store.current().path / "model.safetensors")
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["aggregator=median"], "needs single updates"),
        (["compress=int8"], "needs single updates"),
        (["validation_gate=true"], "needs single updates"),
        (["deadline=5"], "wait for all sites"),
        (["sites=a,b"], "3 sites or more"),
        (["sites=a,b,a"], "different names"),
        (["local_data=false"], "federated.local_data=true"),
    ],
)
def test_what_secure_aggregation_cannot_do_is_refused(plants, cli, keys, message):
    keys = [f"federated.{key}" for key in ["secure_aggregation=true", *keys]]
    assert message in cli("run", plants, *keys, status=2).err and newest_run() is None


def test_the_example_trains_as_it_is(cli):
    assert cli("run", REPOSITORY / "configs/private.yaml", "federated.rounds=10", "--json").json["val_acc"] > 0.8
    assert len(Sites(newest_run().path).table()) == 4
