import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import trainkit
from tests.federated.conftest import SITES, join, site_link, train_sites
from tests.helpers import Crash, newest_run, wait_for
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.federated.client.connection import Client
from trainkit.federated.sites.dp_sgd import PrivateTrainer
from trainkit.runs.sites import RDP_ORDERS
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.step import fresh_model

PRIVATE = ["federated.local_data=true", "train.batch=4", "federated.privacy={epsilon: 3, delta: 1e-4, clip: 0.5}"]
ALONE = [*PRIVATE, "federated.sites=north"]


def trainer_of(config, *keys):
    experiment = new_experiment(load_config(config, [*PRIVATE, *keys]))
    runtime = Runtime.choose(experiment.config, Ranks())
    return PrivateTrainer(experiment.task, fresh_model(experiment.task, 0), experiment.config, runtime)


def gradient(trainer, records, noise):
    trainer.noise_multiplier = noise
    trainer.loss_gradients((torch.tensor(records),), 0, 1.0)
    return torch.cat([parameter.grad.flatten() for parameter in trainer.optimizer.parameters])


def accounted(history, delta):
    """By Opacus's own accountant."""
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = list(map(tuple, history))
    return accountant.get_epsilon(delta)


def state():
    [path] = Path("user-config").rglob("site.json")
    return json.loads(path.read_text())


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_the_clipped_sum_is_opacuss(plants):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    trainer = trainer_of(plants, "model.kind=mlp", "federated.privacy.clip=1.2")
    batch = trainer.task.train_batch(range(20), [0] * 20)
    model = GradSampleModule(fresh_model(trainer.task, 0), loss_reduction="sum")
    settings = {"noise_multiplier": 0, "max_grad_norm": 1.2, "expected_batch_size": 20, "loss_reduction": "sum"}
    optimizer = DPOptimizer(torch.optim.SGD(model.parameters(), 0.1), **settings)
    torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum").backward()
    norms = torch.cat([parameter.grad_sample.flatten(1) for parameter in model.parameters()], 1).norm(dim=1)
    assert norms.min() < 1.2 < norms.max()
    optimizer.pre_step()
    torch.testing.assert_close(
        gradient(trainer, range(20), 0), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    )
    assert trainer._is_vectorised


@pytest.mark.lengthy
def test_the_noise_and_the_sample_are_those_that_the_accountant_assumes_and_not_from_the_seed(plants):
    from scipy import stats

    trainer = trainer_of(plants, "model.hidden=[3000]")
    first, second = (gradient(trainer, [], 3).numpy() / (0.5 * 3) for _ in range(2))
    assert stats.kstest(first, "norm").pvalue > 1e-9 and abs(np.corrcoef(first, second)[0, 1]) < 0.05
    assert trainer.rate == (rate := 4 / trainer.task.train_size)
    sizes = [len(trainer.batch(0)[0]) for _ in range(2000)]
    assert np.mean(sizes) == pytest.approx(4, abs=0.3) and np.var(sizes) == pytest.approx(4 * (1 - rate), rel=0.25)
    assert len({trainkit.train(plants, [*PRIVATE, "federated.rounds=1"]).weights_sha256 for _ in range(2)}) == 2


@pytest.mark.lengthy
def test_the_budget_is_on_disk_before_the_update_leaves_and_is_not_spent_twice(hub, plants, cli, monkeypatch):
    hub.start(plants, ALONE)
    request, sent = Client.request, []

    def dying(client, method, *path, **options):
        if path[-1:] == ("submit",):
            sent.append((options["content"], state()["history"][0][2]))
            if len(sent) == 1:
                raise Crash
        return request(client, method, *path, **options)

    monkeypatch.setattr(Client, "request", dying)
    with pytest.raises(Crash), join(hub, "north") as (remote, _):
        next(remote.receipts())
    report = cli("volunteer", site_link(hub, "north"), "--data", "north.csv", "--json").json
    assert sent[0] == sent[1] and [steps for _, steps in sent] == [5, 5, 10, 15, 20]
    [[_, rate, _]] = history = state()["history"]
    assert rate == 4 / report["examples"] and 2.98 < report["epsilon"] == accounted(history, 1e-4) <= 3
    assert newest_run().metrics()[-1]["epsilon"] == report["epsilon"]

    assert "cannot change" in cli("resume", hub.job, "federated.privacy.epsilon=9", status=2).err
    cli("resume", hub.job, "federated.rounds=8")
    again = cli("volunteer", site_link(hub, "north"), "--data", "north.csv", "--json", "--no-scores")
    assert "trains this job no further" in again.err and again.json["receipts"] == [] and len(sent) == 5
    assert (
        newest_run().state == "completed" and "no privacy budget is left" in (newest_run().path / "log.txt").read_text()
    )

    [path] = Path("user-config").rglob("site.json")
    path.write_text(path.read_text().replace(" 20\n", " 2\n"))
    assert "is damaged" in cli("volunteer", site_link(hub, "north"), "--data", "north.csv", status=1).err


@pytest.mark.lengthy
def test_the_budget_survives_a_kill(hub, plants, spawn):
    hub.start(plants, [*ALONE, "federated.rounds=30"])
    command = ("volunteer", site_link(hub, "north"), "--data", "north.csv")
    process = spawn(*command)
    wait_for(lambda: newest_run().store.current().step >= 3)
    process.kill()
    process.wait()
    assert 5 * newest_run().store.current().step <= state()["history"][0][2] < 150
    assert spawn(*command).wait(200) == 0 and newest_run().state == "completed" and state()["history"][0][2] == 150


@pytest.mark.parametrize("loss", ["renamed file", "new container", "restored folder"])
def test_the_budget_outlives_the_sites_state(hub, plants, cli, loss):
    hub.start(plants, [*PRIVATE, "federated.k=1", "federated.sites=null"])
    link = hub.link if loss == "renamed file" else site_link(hub, "north")
    cli("volunteer", link, "--data", "north.csv", "--rounds", 1)
    shutil.copytree("user-config", "backup")
    cli("volunteer", link, "--data", "north.csv", "--rounds", 2)
    [[noise, rate, steps]], data = state()["history"], "north.csv"
    if loss == "renamed file":
        data = shutil.move(data, "patients.csv")
    else:
        shutil.rmtree("user-config")
    if loss == "restored folder":
        shutil.copytree("backup", "user-config")
    last = cli("volunteer", link, "--data", data, "--json")
    assert steps == 15 and f"has recorded {accounted([(noise, rate, 15)], 1e-4):.3f}" in last.err
    assert len(last.json["receipts"]) == 1 and last.json["epsilon"] == pytest.approx(
        accounted([(noise, rate, 20)], 1e-4)
    )


def test_nothing_that_the_coordinator_says_lowers_the_budget_spent(hub, plants):
    hub.start(plants, ALONE)
    with join(hub, "north") as (remote, _):
        next(remote.receipts())
        spent = remote.site.epsilon
        for recorded in (0.0, -5.0, math.nan):
            remote.site.budget.raise_to([recorded] * len(RDP_ORDERS))
        assert remote.site.epsilon == spent > 0


@pytest.mark.parametrize(("rounds", "closed"), [(8, 8), (2, 1)])
@pytest.mark.lengthy
def test_after_a_site_is_dropped_the_job_finishes_on_the_budget_left(hub, plants, cli, rounds, closed):
    """The round that starts again is paid for twice. More noise makes up for that, unless it was the last."""
    shutil.copy("sample.csv", "west.csv")
    keys = ["secure_aggregation=true", "sites=north,south,east,west", f"rounds={rounds}"]
    hub.start(plants, [*PRIVATE, *(f"federated.{key}" for key in keys)])
    train_sites(hub, [*SITES, "west"], rounds=1)
    train_sites(hub, SITES, rounds=1, waits=False)
    cli("resume", hub.job, "federated.sites=north,south,east")
    sites = train_sites(hub)
    assert (newest_run().state, newest_run().store.current().step) == ("completed", closed)
    for site in sites:
        history = site.site.state.history
        assert site.status == "done" and 2.9 < accounted(history, 1e-4) <= 3
        assert sum(steps for *_, steps in history) == 5 * (closed + 1)


def test_a_delta_that_would_give_a_record_away_is_lowered(hub, plants, cli):
    hub.start(plants, [*ALONE, "federated.privacy.delta=0.5"])
    report = cli("volunteer", site_link(hub, "north"), "--data", "north.csv", "--json").json
    assert 2.98 < accounted(state()["history"], 0.1 / report["examples"]) <= 3


def test_a_count_of_held_back_records_is_refused(hub, plants, cli):
    assert "data.val_fraction" in cli("run", plants, *PRIVATE, "data.val_size=9", status=2).err
    hub.start(plants, ALONE)
    command = ["volunteer", site_link(hub, "north"), "--data", "north.csv"]
    assert "data.val_fraction" in cli(*command, "data.val_size=9", status=2).err
    report = cli(*command, "data.val_path=south.csv", "--json").json
    assert (report["examples"], report["val_examples"]) == (40, 60)


@pytest.mark.lengthy
def test_a_simulation_keeps_its_budget_over_a_resume(plants):
    run = trainkit.resume(trainkit.train(plants, PRIVATE, stop_at=2))
    assert 2.98 < newest_run().metrics()[-1]["epsilon"] <= 3
    with pytest.raises(trainkit.TrainkitError, match="no further"):
        trainkit.resume(run, ["federated.rounds=8"])


def test_batch_norm_is_refused(plants, cli):
    Path("net.py").write_text(
        "from torch import nn\n"
        "def net(input_shape, classes):\n"
        "    return nn.Sequential(nn.Linear(input_shape[0], classes), nn.BatchNorm1d(classes))"
    )
    for command in (["run"], ["job", "create"]):
        assert "BatchNorm layer 1" in cli(*command, plants, "model.kind=net.py:net", *PRIVATE, status=2).err
