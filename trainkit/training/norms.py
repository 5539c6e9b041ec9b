"""The gradient norm and the weight norm of each layer, for `train.norms_every`."""

from collections.abc import Iterator

from torch import Tensor, nn

from trainkit.training.ranks import Ranks


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost `nn.ModuleList`s."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else blocks_of(child)


def layers_of(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """The parameters that train, by block. Any other goes by the module that holds it."""
    names = {module: name for name, module in model.named_modules()}
    block_of = {parameter: names[block] for block in blocks_of(model) for parameter in block.parameters()}
    layers: dict[str, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            layers.setdefault(block_of.get(parameter) or name.rpartition(".")[0] or name, []).append(parameter)
    return layers


def layer_norms(model: nn.Module, ranks: Ranks, gradient_scale: Tensor) -> dict[str, Tensor]:
    norms = {}
    for name, parameters in layers_of(model).items():
        if grads := [parameter.grad for parameter in parameters if parameter.grad is not None]:
            norms[f"grad_norm/{name}"] = ranks.norm(grads) * gradient_scale
        norms[f"weight_norm/{name}"] = ranks.norm([parameter.detach() for parameter in parameters])
    return norms
