"""The memory that a run will need, roughly."""

from trainkit.base import units
from trainkit.base.devices import total_memory_bytes
from trainkit.base.errors import InputError
from trainkit.experiment.build import Experiment
from trainkit.training.runtime import Runtime

# Copies of each trainable parameter beside the weights: its gradient, and the optimizer's state.
_COPIES = {"adamw": 3, "muon": 2, "sgd": 2}


def expected_memory(experiment: Experiment, runtime: Runtime) -> dict[str, int]:
    """Bytes on each rank, not counting imported libraries."""
    train, ranks = experiment.config.train, runtime.ranks.size
    state = 4 * (experiment.size.parameters + experiment.trainable * _COPIES[experiment.config.optim.kind])
    examples = min(-(-train.batch // ranks), train.rows_at_once)
    return {
        "state_bytes": state // ranks if train.parallel == "fsdp" else state,
        "activation_bytes": examples * experiment.size.activations * (4 if runtime.precision == "float32" else 3),
    }


def refuse_what_cannot_fit(experiment: Experiment, runtime: Runtime, copies: int) -> None:
    """Refuse only clear cases: the estimate of activations is rough, so half of it is counted."""
    parameters = units.count(experiment.size.parameters)
    need, have = expected_memory(experiment, runtime), total_memory_bytes(runtime.device)
    if need["state_bytes"] > have:
        raise InputError(
            f"A model of {parameters} parameters needs {units.size(need['state_bytes'])} to "
            f"train, and the {runtime.device.type} has {units.size(have)}. Lower model.width or model.layers, "
            "train adapters with model.lora, or shard it over several GPUs with train.parallel=fsdp."
        )
    if copies * need["state_bytes"] > have:
        raise InputError(
            f"{copies} local volunteers need {units.size(copies * need['state_bytes'])}, and the "
            f"{runtime.device.type} has {units.size(have)}. Lower federated.volunteers."
        )
    if need["state_bytes"] + need["activation_bytes"] / 2 > have:
        raise InputError(
            f"A step needs about {units.size(sum(need.values()))}, and the {runtime.device.type} has "
            f"{units.size(have)}. Set a lower train.micro_batch, or lower model.context."
        )
