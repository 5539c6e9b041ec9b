"""Trying a model and its task on two examples, and measuring its size, before any run folder exists."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.base import units
from trainkit.base.console import say
from trainkit.base.devices import pick_device
from trainkit.base.errors import InputError
from trainkit.base.seeding import preserved_rng_state, seed_all
from trainkit.base.user_code import Code
from trainkit.config.objectives import CUSTOM
from trainkit.config.schema import Config
from trainkit.config.train import TrainConfig
from trainkit.models.extras import checked_extras, recorders_of, recording
from trainkit.models.lm.sizes import ModelSize
from trainkit.runs.metrics import BASELINE, COUNTS, SOURCE_LOSS, metric_named
from trainkit.training.evaluate import eval_subset
from trainkit.training.optimizers.own_optimizer import check_own_optimizer
from trainkit.training.optimizers.schedules import own_factor
from trainkit.training.ranks import Ranks
from trainkit.training.task import Task

MUCH_FROZEN = 100_000_000  # bytes


def check_model(task: Task, output_shape: tuple[int, ...] | None, config: Config) -> tuple[ModelSize, int]:
    """The model's size and trainable parameter count. `output_shape` is its expected output for one example."""
    seed_all(0)
    model = task.build_model()
    if not isinstance(model, nn.Module):
        raise InputError(f"The model should be a torch.nn.Module, and is a {type(model).__name__}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no parameters to train.")
    batch = task.train_batch([0, task.train_size - 1], [0, 0])
    model.eval()
    if output_shape:
        _check_output(model, batch[0], output_shape)
    batch = task.roll_out(model, batch, -1, Ranks())[0]
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    saved: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor),
        recording(recorders_of(model)) as calls,
    ):
        loss: Any = task.loss(model, batch)
    if not (isinstance(loss, tuple) and len(loss) in (2, 3) and isinstance(loss[0], Tensor) and loss[0].ndim == 0):
        raise InputError(
            "The task's `loss` should return (sum, count): the summed loss as a scalar, and the number of targets."
        )
    calls += [checked_extras(extras, "The task's `loss`") for extras in loss[2:]]
    if any(calls) and config.federated:
        raise InputError("A job takes no auxiliary loss or metrics from a model. Return the output alone.")
    with torch.no_grad():
        measured = task.measure(model, task.val_batch([0, task.val_size - 1]))
        if not ({"loss", "count"} <= measured.keys() or task.keeps_outputs):
            raise InputError('The task\'s `measure` should return sums that include "loss" and "count".')
    frozen = sum(parameter.nbytes for parameter in model.parameters() if not parameter.requires_grad)
    if config.task_kind == CUSTOM and frozen > MUCH_FROZEN:
        say(
            f"note   Every checkpoint holds {units.size(frozen)} of frozen weights. If they are a pretrained language "
            "model's, name it in model.pretrained and subclass trainkit.LanguageTask: only what trains is then stored."
        )
    activations = sum(size for address, size in saved.items() if address not in weights) // 2
    return ModelSize(sum(parameter.numel() for parameter in model.parameters()), activations), trainable_count(model)


@torch.no_grad()
def _check_output(model: nn.Module, inputs: Tensor, shape: tuple[int, ...]) -> None:
    output = model(inputs)
    if len(shape) == 2:  # a batch of chats is only as long as its longest
        shape = (inputs.shape[1], shape[1])
    if not isinstance(output, Tensor) or output.shape != (2, *shape):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"For inputs of shape {tuple(inputs.shape)} the model should return logits {(2, *shape)}, "
            f"but returned {found}."
        )
    if len(shape) == 2:  # a language model
        altered = torch.cat([inputs[:, :-1], (inputs[:, -1:] + 1) % shape[1]], dim=1)
        if not torch.allclose(model(altered)[:, :-1], output[:, :-1], atol=1e-5):
            say("warning: The model's logits depend on later tokens, so it can see its targets.")


def check_metric(task: Task, config: TrainConfig) -> None:
    """Refuse a train.metric that the task does not report, or of which nobody says which way is better."""
    if not (name := config.metric):
        return
    with preserved_rng_state(), torch.no_grad():
        seed_all(0)
        model = task.build_model().eval()
        measured = task.measure(model, task.val_batch(eval_subset(task, config)[:2].tolist()))
    sums = {key: value if isinstance(value, list) else float(value) for key, value in measured.items()}
    figures = [
        *task.figures(sums),
        *(SOURCE_LOSS + source for source in (task.source_mixture.names if task.source_mixture else ())),
    ]
    if name.partition(":")[0] in figures and ":" in name:
        raise InputError(
            f"train.metric takes the name alone: {name.partition(':')[0]}. Its task declares the direction."
        )
    if name not in figures:
        raise InputError(f"train.metric is {name}, and this task reports only {', '.join(figures)}.")
    if name in COUNTS or name.startswith(BASELINE):
        raise InputError(f"train.metric is {name}, which is the same for every checkpoint. Choose another.")
    if metric_named(name, task.declared_metrics).higher_is_better is None:
        raise InputError(
            f"train.metric is {name}, and the task does not say whether higher is better. Add to its class: "
            f'declared_metrics = [trainkit.Metric("{name}", higher_is_better=True)], or False.'
        )


def check_own_optim(task: Task, config: Config, code: Mapping[str, Code]) -> None:
    steps = config.train.steps
    if schedule := code.get(config.optim.schedule):
        for step in {*range(0, steps, 1 + steps // 100), steps - 1}:
            own_factor(schedule, config.optim, step, steps)
    if optimizer := code.get(config.optim.kind):
        # Some optimizers have only CUDA kernels. A driver of Ray may lack the GPU that the config names.
        device = pick_device(config.device if config.device != "mps" and torch.cuda.is_available() else "cpu")
        with preserved_rng_state():
            seed_all(0)
            check_own_optimizer(task.build_model().to(device), optimizer, config.optim)


def trainable_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
