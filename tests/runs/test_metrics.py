"""Whatever chooses or ranks by a metric takes its direction from a declaration, and never from a guess."""

from pathlib import Path

import pytest

import trainkit
from tests.studies.conftest import in_process  # noqa: F401
from tests.tasks.language.test_preference import preferring
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import list_runs
from trainkit.runs.metrics import metric_named

TASK = """import torch
import trainkit

class Line(trainkit.Task):
    train_size = val_size = 8
    {declaration}

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def train_batch(self, indices, epochs):
        return self.val_batch(indices)

    def val_batch(self, indices):
        x = torch.tensor(indices)[:, None] / 8
        return x, 5 * x

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().sum(), len(batch[0])

    def figures(self, sums):
        loss = sums["loss"] / sums["count"]
        return {{"val_loss": loss, "val_mrr": 1 / (1 + loss)}}
"""


def line_config(declaration=""):
    Path("line.py").write_text(TASK.format(declaration=declaration))
    Path("line.yaml").write_text(
        "task: line.py:Line\ndevice: cpu\noptim: {lr: 0.01}\ntrain: {steps: 8, batch: 8, eval_every: 2, keep: 1}\n"
    )
    return "line.yaml"


def declaring(higher_is_better):
    return line_config(f'declared_metrics = [trainkit.Metric("val_mrr", higher_is_better={higher_is_better})]')


def logged(run, name):
    return {row["step"]: row[name] for row in run.metrics() if name in row}


@pytest.mark.parametrize("choose", [max, min])
def test_the_best_checkpoint_follows_the_declared_direction(choose):
    run = RunFolder(trainkit.train(declaring(choose is max), ["train.metric=val_mrr"]).run_dir)
    values = logged(run, "val_mrr")
    assert len(set(values.values())) >= 4
    assert run.store.best().step == choose(values, key=values.get)


def test_dpo_keeps_the_checkpoint_with_the_widest_margin(pretrained):
    keys = ["model.lora.rank=2", "optim.lr=1e-3", "train.metric=val_margin", "train.keep=1", "train.sample_tokens=0"]
    run = RunFolder(trainkit.train(preferring(pretrained("qwen3")), [*keys, "train.eval_every=2"]).run_dir)
    margins = logged(run, "val_margin")
    assert run.store.best().step == max(margins, key=margins.get) > 0


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_criterion_that_is_undeclared_or_not_reported_is_refused_before_a_run_starts(cli, tiny, flags):
    refusal = cli("run", line_config(), "train.metric=val_mrr", *flags, status=2).err
    assert 'declared_metrics = [trainkit.Metric("val_mrr", higher_is_better=True)]' in refusal
    assert "reports only val_loss, val_mrr" in cli("run", "line.yaml", "train.metric=acc", *flags, status=2).err
    assert "same for every checkpoint" in cli("run", tiny, "train.metric=val_tokens", *flags, status=2).err
    assert not list_runs()


@pytest.mark.usefixtures("in_process")
def test_a_search_keeps_the_trials_with_the_higher_declared_metric(cli):
    pytest.importorskip("optuna")
    found = cli(
        "sweep", declaring(True), "optim.lr=0.001,0.01,0.1", "--trials", 3, "--metric", "val_mrr", "--json"
    ).json
    assert found["best"]["settings"]["optim.lr"] == 0.1
    assert {run.config["optim"]["lr"]: run.state for run in list_runs()}[0.001] == "paused"


@pytest.mark.usefixtures("in_process")
def test_a_sweep_by_an_undeclared_metric_starts_only_once_its_direction_is_stated(cli):
    sweep = ["sweep", line_config(), "optim.lr=0.001,0.1", "--json", "--metric"]
    assert "--metric val_mrr:max" in cli(*sweep, "val_mrr", status=2).err
    assert not list_runs()
    assert cli(*sweep, "val_mrr:max").json["best"]["settings"]["optim.lr"] == 0.1
    assert cli("compare", "--metric", "val_mrr:min", "--json").json["best"]["settings"]["optim.lr"] == 0.001


def test_a_loop_of_ones_own_declares_its_metrics(cli):
    def script(size, higher_is_better):
        with trainkit.Run("script", {"size": size}, metrics=[trainkit.Metric("bleu", higher_is_better)]) as run:
            run.log(bleu=size)

    script(1, True)
    script(2, True)
    assert cli("compare", "--metric", "bleu", "--json").json["best"]["settings"] == {"size": 2}
    script(3, False)
    assert "disagree" in cli("compare", "--metric", "bleu", status=2).err


def test_a_declaration_of_the_wrong_type_is_refused(cli):
    assert "should be a list" in cli("run", line_config('declared_metrics = {"val_mrr": "max"}'), status=2).err
    with pytest.raises(trainkit.InputError, match="True or False"):
        trainkit.Metric("val_mrr", "min")


def test_the_names_in_the_manual_need_no_declaration():
    for word in ("acc", "accuracy", "f1", "auc", "precision", "recall", "r2", "score"):
        assert metric_named(f"val_top_{word}").higher_is_better is True
    for word in ("loss", "mae", "rmse", "wer", "cer", "perplexity", "bits_per_byte"):
        assert metric_named(f"val_{word}").higher_is_better is False
