"""A torch optimizer of the user's, and its state as tensors with names."""

import inspect
import json
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base.errors import InputError
from trainkit.base.files import check_schema
from trainkit.base.seeding import seed_all
from trainkit.base.user_code import Code
from trainkit.config.optim import OptimConfig
from trainkit.runs.checkpoints.checkpoint import OPTIMIZER

SCHEMA = 1
LAYOUT = "layout"  # the tensor whose bytes are the state dict in JSON, with a name in place of each tensor

Closure = Callable[[], Tensor]  # computes the gradients again, and returns the loss


class OwnOptimizer:
    def __init__(self, model: nn.Module, code: Code, config: OptimConfig) -> None:
        self._spec = code.spec
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        offered = {"lr": config.lr} | ({"model": model} if code.asks_for("model") else {})
        self.optimizer = code.call(config.args, offered, "optim.args", self.parameters.copy())
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise InputError(
                f"{code.spec} should return a torch.optim.Optimizer, and returned a {type(self.optimizer).__name__}."
            )
        self._peaks = [group.get("lr") for group in self.optimizer.param_groups]
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty

    def train(self, is_training: bool) -> None:
        """A schedule-free optimizer has other weights for training than for evaluation."""
        if hasattr(self.optimizer, "train") and hasattr(self.optimizer, "eval"):
            self.optimizer.train() if is_training else self.optimizer.eval()

    def update(self, factor: float, closure: Closure | None) -> None:
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            if peak is not None:
                group["lr"] = peak * factor
        self.optimizer.step(*([closure] if self._needs_closure else []))

    @property
    def state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        layout = json.dumps(
            {"schema": SCHEMA, "state": self._encoded(self.optimizer.state_dict(), "optimizer", tensors)}
        )
        return tensors | {LAYOUT: torch.frombuffer(bytearray(layout.encode()), dtype=torch.uint8)}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        layout = json.loads(tensors[LAYOUT].numpy().tobytes())
        check_schema(layout, SCHEMA, Path(OPTIMIZER))
        state = self._decoded(layout["state"], tensors)
        self.optimizer.load_state_dict(state)
        if type(self.optimizer).state_dict is torch.optim.Optimizer.state_dict:
            # torch has cast each tensor to its parameter's dtype, which spoils a mask, a count or a 16-bit average.
            for number, parameter in enumerate(p for group in self.optimizer.param_groups for p in group["params"]):
                if number in state["state"]:
                    self.optimizer.state[parameter] = state["state"][number]

    def _encoded(self, value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value
            return {"tensor": name, "is_on_cpu": value.device != self.parameters[0].device}
        if isinstance(value, Mapping):
            items = enumerate(value.items())
            return {"dict": [self._encoded(item, f"{name}.{number}", tensors) for number, item in items]}
        if isinstance(value, list | tuple | deque):
            entries = [self._encoded(entry, f"{name}.{number}", tensors) for number, entry in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": entries, "maxlen": value.maxlen}
            return entries if isinstance(value, list) else {"tuple": entries}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, np.generic):
            return value.item()
        raise InputError(
            f"The state_dict() of {self._spec} holds a {type(value).__name__}, which a checkpoint cannot. "
            "Keep tensors, numbers and text in it, and lists or dicts of those."
        )

    def _decoded(self, value: Any, tensors: Mapping[str, Tensor]) -> Any:
        if isinstance(value, list):
            return [self._decoded(entry, tensors) for entry in value]
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            return tensors[value["tensor"]].to("cpu" if value["is_on_cpu"] else self.parameters[0].device, copy=True)
        if "deque" in value:
            return deque(self._decoded(value["deque"], tensors), value["maxlen"])
        if "dict" in value:
            return dict(self._decoded(value["dict"], tensors))
        return tuple(self._decoded(value["tuple"], tensors))


def check_own_optimizer(model: nn.Module, code: Code, config: OptimConfig) -> None:
    """Refuse one that leaves weights out, or that would not resume exactly. It spoils the model's weights."""
    unbroken = OwnOptimizer(model, code, config)
    updated = {parameter for group in unbroken.optimizer.param_groups for parameter in group["params"]}
    if left_out := [name for name, p in model.named_parameters() if p.requires_grad and p not in updated]:
        raise InputError(
            f"{code.spec} does not update {left_out[0]}. Give it that parameter, or freeze it in the model."
        )
    for step in range(2):
        _trial_step(unbroken, step)
    state = {name: tensor.clone() for name, tensor in unbroken.state.items()}
    weights = [parameter.detach().clone() for parameter in unbroken.parameters]
    expected = _trial_step(unbroken, 2), _numbers_in(unbroken.optimizer)
    del unbroken
    resumed = OwnOptimizer(model, code, config)
    for parameter, weight in zip(resumed.parameters, weights, strict=True):
        parameter.detach().copy_(weight)
    resumed.load(state)
    if (_trial_step(resumed, 2), _numbers_in(resumed.optimizer)) != expected:
        raise InputError(
            f"{code.spec} would not resume exactly: something that changes is missing from its state_dict(). "
            "Keep counters and averages in self.state[parameter] or in its param_groups, and not in attributes."
        )


def _trial_step(own: OwnOptimizer, step: int) -> list[int]:
    """One update on a quadratic loss. Returns a checksum of each parameter's bits."""
    seed_all(step)
    targets = [torch.randn_like(parameter) for parameter in own.parameters]

    def closure() -> Tensor:
        grads = [parameter.detach() - target for parameter, target in zip(own.parameters, targets, strict=True)]
        for parameter, grad in zip(own.parameters, grads, strict=True):
            parameter.grad = grad
        return torch.stack([grad.square().sum() / 2 for grad in grads]).sum()

    own.train(True)
    closure()
    with torch.no_grad():
        own.update(1.0, closure)
    own.train(False)
    return [int(parameter.detach().float().view(torch.int32).sum()) for parameter in own.parameters]


def _numbers_in(optimizer: "torch.optim.Optimizer") -> dict[str, int]:
    """A counter may show in the weights only after many steps."""
    return {name: value for name, value in vars(optimizer).items() if isinstance(value, int)}
