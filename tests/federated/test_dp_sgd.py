import json
from pathlib import Path

import numpy as np
import pytest
import torch

import trainkit
from tests.federated.conftest import join, site_link
from tests.helpers import Crash, newest_run, wait_for
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.federated.client import Client
from trainkit.federated.sites.dp_sgd import PrivateTrainer
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.step import fresh_model

PRIVATE = ["federated.local_data=true", "train.batch=4", "federated.privacy={epsilon: 3, delta: 1e-4, clip: 0.5}"]
ALONE = [*PRIVATE, "federated.sites=north"]


def trainer_of(config, *keys):
    experiment = new_experiment(load_config(config, [*PRIVATE, *keys]))
    runtime = Runtime.choose(experiment.config, Ranks())
    return PrivateTrainer(experiment.task, fresh_model(experiment.task, 0), experiment.config, runtime)


def gradient(trainer, batch):
    trainer.loss_gradients(batch, 0, 1.0)
    return torch.cat([parameter.grad.flatten() for parameter in trainer.optimizer.parameters])


def state():
    [path] = Path("user-config").rglob("site.json")
    return json.loads(path.read_text())


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_the_clipped_sum_is_opacuss(plants):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    trainer = trainer_of(plants, "model.kind=mlp", "federated.privacy.clip=1.2")
    trainer.noise_multiplier, batch = 0, trainer.task.train_batch(range(20), [0] * 20)
    model = GradSampleModule(fresh_model(trainer.task, 0), loss_reduction="sum")
    settings = {"noise_multiplier": 0, "max_grad_norm": 1.2, "expected_batch_size": 20, "loss_reduction": "sum"}
    optimizer = DPOptimizer(torch.optim.SGD(model.parameters(), 0.1), **settings)
    torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum").backward()
    norms = torch.cat([one.grad_sample.flatten(1) for one in model.parameters()], 1).norm(dim=1)
    assert norms.min() < 1.2 < norms.max()
    optimizer.pre_step()
    torch.testing.assert_close(gradient(trainer, batch), torch.cat([one.grad.flatten() for one in model.parameters()]))
    assert trainer._is_vectorised


@pytest.mark.parametrize("kind", ["table", "text"])
def test_one_record_moves_the_sum_by_at_most_the_clip(plants, job_config, kind):
    trainer = trainer_of(plants if kind == "table" else job_config, "model.dropout=0")
    trainer.noise_multiplier, batch = 0, trainer.task.train_batch(range(6), [0] * 6)
    without = gradient(trainer, tuple(part[1:] for part in batch))
    assert (gradient(trainer, batch) - without).norm() == pytest.approx(0.5, abs=1e-4)
    if kind == "table":
        batch[0][0, 0] = torch.nan
        torch.testing.assert_close(gradient(trainer, batch), without)


def test_the_noise_and_the_sample_are_those_that_the_accountant_assumes_and_not_from_the_seed(plants):
    from scipy import stats

    trainer = trainer_of(plants, "model.hidden=[3000]")
    first, second = (gradient(trainer, ()).numpy() / (0.5 * trainer.noise_multiplier) for _ in range(2))
    assert stats.kstest(first, "norm").pvalue > 1e-9 and abs(np.corrcoef(first, second)[0, 1]) < 0.05
    assert trainer.rate == 4 / 48
    sizes = [len(batch[0]) if (batch := trainer.batch(0)) else 0 for _ in range(2000)]
    assert np.mean(sizes) == pytest.approx(4, abs=0.3) and np.var(sizes) == pytest.approx(4 * 11 / 12, rel=0.25)
    assert len({trainkit.train(plants, [*PRIVATE, "federated.rounds=1"]).weights_sha256 for _ in range(2)}) == 2


def test_the_budget_is_on_disk_before_the_update_leaves_and_is_not_spent_twice(hub, plants, cli, monkeypatch):
    from opacus.accountants import RDPAccountant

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
    [[noise, rate, steps]], accountant = state()["history"], RDPAccountant()
    for _ in range(steps):
        accountant.step(noise_multiplier=noise, sample_rate=rate)
    assert rate == 4 / report["examples"] and 2.98 < report["epsilon"] == accountant.get_epsilon(1e-4) <= 3
    assert newest_run().metrics()[-1]["epsilon"] == report["epsilon"]

    assert "cannot change" in cli("resume", hub.job, "federated.privacy.epsilon=9", status=2).err
    cli("resume", hub.job, "federated.rounds=8")
    again = cli("volunteer", site_link(hub, "north"), "--data", "north.csv", "--json", "--no-scores")
    assert "trains this job no further" in again.err and again.json["receipts"] == [] and len(sent) == 5
    assert json.loads((newest_run().path / "sites.json").read_text())["sites"]["north"]["scores"]["sums"] == {}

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
