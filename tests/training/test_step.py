import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.training.evaluate import evaluate
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.step import Trainer, fresh_model
from trainkit.training.task import NO_TARGET


def trainer_for(tiny, *overrides):
    config = load_config(tiny, ["model.dropout=0", "optim.warmup=0", *overrides])
    experiment = new_experiment(config)
    return Trainer(
        experiment.task,
        fresh_model(experiment.task, 0),
        experiment.config,
        Runtime.choose(config, Ranks()),
        experiment.inputs.functions,
    )


@pytest.mark.parametrize("micro_batch", [1, 2, 3])
@pytest.mark.parametrize("clip", [0, 0.05])
def test_the_update_is_that_of_the_mean_over_targets_however_the_rows_are_split(tiny, micro_batch, clip):
    overrides = [
        "model.context=64",
        "optim.kind=sgd",
        "optim.lr=1",
        f"optim.clip={clip}",
        f"train.micro_batch={micro_batch}",
    ]
    trainer = trainer_for(tiny, *overrides)
    inputs, targets = (part[:3].clone() for part in trainer.batch(0))
    for row, count in enumerate([2, 60, 0]):
        targets[row, count:] = NO_TARGET
    trainer.batch = lambda _: (inputs, targets)

    oracle = copy.deepcopy(trainer.model)
    loss = F.cross_entropy(oracle(inputs).flatten(0, 1), targets.flatten())
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(oracle.parameters(), clip or 1e9)
    torch.optim.SGD(oracle.parameters(), lr=1).step()

    result = trainer.step(0)
    torch.testing.assert_close((result.loss, result.grad_norm), (loss, norm))
    torch.testing.assert_close(trainer.model.state_dict(), oracle.state_dict())


def test_a_batch_with_no_targets_makes_no_nan(tiny):
    trainer = trainer_for(tiny)
    inputs, targets = trainer.batch(0)
    trainer.batch = lambda _: (inputs, torch.full_like(targets, NO_TARGET))
    assert trainer.step(0).loss == 0
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_float16_skips_an_update_that_overflows_and_lowers_its_scale(tiny):
    trainer = trainer_for(tiny, "train.precision=float16")
    before, trainer.loss_scale = copy.deepcopy(trainer.model.state_dict()), torch.tensor(2.0**40)
    assert not trainer.step(0).grad_norm.isfinite()
    assert trainer.loss_scale == 2.0**39
    torch.testing.assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_is_near_float32_and_not_the_same(tiny, precision):
    exact, mixed = (trainer_for(tiny, f"train.precision={name}").step(0) for name in ("float32", precision))
    assert mixed.grad_norm != exact.grad_norm
    torch.testing.assert_close((mixed.loss, mixed.grad_norm), (exact.loss, exact.grad_norm), rtol=0.02, atol=0)


def test_a_step_reads_nothing_back_from_the_device(tiny):
    trainer = trainer_for(tiny, "optim.kind=muon")
    trainer.model.to("meta")  # its tensors have no values, so any read raises
    runtime = Runtime(torch.device("meta"), 1, "float32", Ranks(), deterministic=False)
    assert Trainer(trainer.task, trainer.model, trainer.config, runtime).step(0).loss.is_meta


def test_101_windows_give_one_metric_at_any_batch_size(tiny):
    (tiny.parent / "val.txt").write_text((tiny.parent / "input.txt").read_text("utf-8")[: 100 * 16 + 6], "utf-8")
    trainer = trainer_for(tiny, "data.val_path=val.txt", "model.dropout=0.5")
    for step in range(10):
        trainer.step(step)
    task, model = trainer.task, trainer.model
    tokens = torch.from_numpy(task.corpus.val.tokens.take(np.arange(1606)))
    windows = [tokens[start : start + 17] for start in range(0, 1605, 16)]
    expected = sum(F.cross_entropy(model.eval()(row[None, :-1])[0], row[1:], reduction="sum").item() for row in windows)
    model.train()
    for rows in (1, 7, 100):
        config = trainer.config.train.model_copy(update={"micro_batch": rows})
        sums = evaluate(task, model, np.arange(task.val_size), config, trainer.runtime, lambda _: None)
        assert (task.val_size, sums) == (101, {"loss": pytest.approx(expected, rel=1e-6), "count": 1605})
    assert model.training


@given(count=st.integers(1, 200), size=st.integers(1, 9), most=st.none() | st.integers(1, 50))
def test_ranks_get_every_example_once_in_equal_numbers_of_micro_batches(count, size, most):
    shares = [Ranks(rank, size).micro_batches(count, most) for rank in range(size)]
    assert sorted(index for share in shares for piece in share for index in piece) == list(range(count))
    assert len({len(share) for share in shares}) == 1
    assert all(len(piece) <= (most or count) for share in shares for piece in share)
