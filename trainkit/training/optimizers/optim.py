"""Optimizers: which rule updates which parameter, and the rules AdamW and SGD.

They call torch's fused kernels directly. Making a `torch.optim` optimizer imports the compiler, which takes two
seconds, and keys its state by position; here state is keyed by parameter name, as a checkpoint needs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import safetensors.torch
import torch
from torch import Tensor, nn

from trainkit.base.user_code import Code
from trainkit.config.optim import OptimConfig
from trainkit.models.ensemble import StackedLinear
from trainkit.models.lm.linear import Projection
from trainkit.training.fsdp import local
from trainkit.training.optimizers.muon import Muon
from trainkit.training.optimizers.own_optimizer import Closure, OwnOptimizer
from trainkit.training.tensor_files import read_into

Named = dict[str, nn.Parameter]


def decays(parameter: Tensor) -> bool:
    """Weight decay is for matrices. Biases and norm weights do not decay."""
    return parameter.ndim >= 2


def make_adamw(
    params: Iterable[Tensor], lr: float, weight_decay: float, betas: tuple[float, float] = (0.9, 0.95)
) -> "torch.optim.AdamW":
    """A torch optimizer that makes the same updates as `optim.kind: adamw`. Only matrices decay."""
    trained = [parameter for parameter in params if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if decays(parameter)], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if not decays(parameter)], "weight_decay": 0.0},
    ]
    fused = all(parameter.device.type in ("cpu", "cuda", "mps") for parameter in trained)
    return torch.optim.AdamW(groups, lr=lr, betas=(betas[0], betas[1]), fused=fused)


class Rule(Protocol):
    state: dict[str, Tensor]  # by "<parameter>.<state name>"; loading copies into these

    def update(self, factor: float, number: Tensor, overflowed: Tensor | None) -> None:
        """Apply the gradients at `factor` times the peak learning rate. This is update `number`, counted from 1.

        If `overflowed` holds True, nothing changes. It is not read, since that would wait for the device.
        """


class AdamW:
    def __init__(self, named: Named, lr: float, weight_decay: float, betas: tuple[float, float]) -> None:
        self.lr, self.weight_decay, self.betas = lr, weight_decay, betas
        self.state = {
            f"{name}.{moment}": torch.zeros_like(named[name]) for name in named for moment in ("exp_avg", "exp_avg_sq")
        }
        self._slots = [
            (p, local(self.state[f"{name}.exp_avg"]), local(self.state[f"{name}.exp_avg_sq"]))
            for name, p in named.items()
        ]

    def update(self, factor: float, number: Tensor, overflowed: Tensor | None) -> None:
        slots = [(local(p), local(p.grad), mean, square) for p, mean, square in self._slots if p.grad is not None]
        if slots:
            weights, grads, means, squares = map(list, zip(*slots, strict=True))
            steps = [number] * len(weights)
            torch._fused_adamw_(
                *(weights, grads, means, squares, [], steps),
                lr=self.lr * factor,
                beta1=self.betas[0],
                beta2=self.betas[1],
                weight_decay=self.weight_decay,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
                found_inf=None if overflowed is None else overflowed.float(),
            )


class SGD:
    def __init__(self, named: Named, lr: float, weight_decay: float, momentum: float) -> None:
        self.named, self.lr, self.weight_decay, self.momentum = named, lr, weight_decay, momentum
        self.state = {f"{name}.momentum": torch.zeros_like(named[name]) for name in named if momentum}

    def update(self, factor: float, number: Tensor, overflowed: Tensor | None) -> None:
        def unless_overflowed(new: Tensor, old: Tensor | float) -> Tensor:
            return new if overflowed is None else new.where(~overflowed, old)

        for name, parameter in self.named.items():
            if parameter.grad is None:
                continue
            weight = local(parameter)
            change = local(parameter.grad).add(weight, alpha=self.weight_decay if decays(parameter) else 0)
            if self.momentum:
                buffer = local(self.state[f"{name}.momentum"])
                buffer.copy_(unless_overflowed(buffer.mul(self.momentum).add_(change), buffer))
                change.add_(buffer, alpha=self.momentum)
            weight.sub_(unless_overflowed(change, 0.0), alpha=self.lr * factor)


class Optimizer:
    def __init__(self, model: nn.Module, config: OptimConfig, averages: bool = False, own: Code | None = None) -> None:
        """If it `averages`, the model holds a moving average of the weights, and the weights that train are state."""
        named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.parameters = list(named.values())
        device = self.parameters[0].device
        self.count = torch.zeros((), dtype=torch.int64, device=device)  # of the updates that were not skipped
        self._own = OwnOptimizer(model, own, config) if own else None
        self._rules = [] if own else _rules(model, named, config)
        self._window = (config.average or 0) if averages else 0
        self._trained = {f"{name}.trained": named[name].detach().clone() for name in named if self._window}

    @contextmanager
    def training(self, step: int) -> Iterator[None]:
        """Within the block, the model has the weights that train. After it, the average has moved towards them."""
        self._swap()
        if self._own:
            self._own.train(True)
        try:
            yield
        finally:
            if self._own:
                self._own.train(False)
            self._swap()
        if self._trained:
            averages = [parameter.detach() for parameter in self.parameters]
            torch._foreach_lerp_(averages, list(self._trained.values()), 1 / (1 + self._window * step))

    def _swap(self) -> None:
        for parameter, other in zip(self.parameters, self._trained.values(), strict=False):
            parameter.data, other.data = other.data, parameter.data

    @property
    def updates(self) -> int:
        return int(self.count)

    @updates.setter
    def updates(self, count: int) -> None:
        self.count.fill_(count)

    @torch.no_grad()
    def update(self, factor: float, overflowed: Tensor | None = None, closure: Closure | None = None) -> None:
        self.count += 1 if overflowed is None else ~overflowed
        for rule in self._rules:
            rule.update(factor, self.count.float(), overflowed)
        if self._own and not overflowed:
            self._own.update(factor, closure)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @property
    def state(self) -> dict[str, Tensor]:
        state = {name: tensor for rule in self._rules for name, tensor in rule.state.items()} | self._trained
        return state | self._own.state if self._own else state

    def load(self, path: Path) -> None:
        if self._own:
            self._own.load(safetensors.torch.load_file(path))
            read_into(self._trained, path, strict=False)
        else:
            read_into(self.state, path)


def _head(model: nn.Module) -> list[nn.Linear]:
    """The last linear layer, if there is one."""
    return [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]


def hidden_matrices(model: nn.Module) -> Named:
    """The trained weights that Muon is for. In an embedding or the output layer, each row belongs to one token."""
    if stacks := [module for module in model.modules() if isinstance(module, StackedLinear)]:
        hidden = {module.weight for module in stacks if module.is_hidden}
        return {name: p for name, p in model.named_parameters() if p.requires_grad and p in hidden}
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    excluded = {module.weight for module in (*embeddings, *_head(model))}
    return {name: p for name, p in model.named_parameters() if p.requires_grad and decays(p) and p not in excluded}


def _rules(model: nn.Module, named: Named, config: OptimConfig) -> list[Rule]:
    lr, weight_decay = config.lr, config.weight_decay
    if config.kind == "sgd":
        return [SGD(named, lr, weight_decay, config.momentum)]
    betas = config.betas
    if config.kind == "adamw":
        rates = {p: config.head_lr for head in _head(model) for p in head.parameters()}
        groups: dict[tuple[float, float], Named] = defaultdict(dict)
        for name, p in named.items():
            groups[rates.get(p) or lr, weight_decay if decays(p) else 0.0][name] = p
        return [AdamW(group, *settings, betas) for settings, group in groups.items()]
    modules = list(model.modules())
    embedding_weights = {module.weight for module in modules if isinstance(module, nn.Embedding)}
    stacked = {module.weight for module in modules if isinstance(module, StackedLinear)}
    transposed = {module.weight for module in modules if isinstance(module, Projection)} | stacked
    embeddings = {name: p for name, p in named.items() if p in embedding_weights}
    hidden = hidden_matrices(model)
    others = {name: p for name, p in named.items() if name not in embeddings and name not in hidden}
    return [
        Muon(hidden, transposed, stacked, lr, weight_decay, config.momentum, config.newton_schulz_steps),
        AdamW(embeddings, config.embedding_lr, 0.0, betas),
        AdamW(others, config.adamw_lr, 0.0, betas),
    ]
