"""The memory that a run will need, for `--dry-run` and for refusing what cannot fit."""

import psutil

from trainkit.base import units
from trainkit.base.devices import total_memory_bytes
from trainkit.base.errors import InputError
from trainkit.config.objectives import OBJECTIVES
from trainkit.experiment.build import Experiment
from trainkit.models.families import family_of
from trainkit.models.lm.head_loss import CPU_CHUNK, GPU_CHUNK
from trainkit.tasks.language.token_loss import TokenTask
from trainkit.training.runtime import Runtime
from trainkit.training.step import batch_of_step

# Copies of each trainable parameter beside the weights: its gradient, and the optimizer's state.
# An optimizer of the user's is taken to be like AdamW.
_COPIES = {"adamw": 3, "muon": 2, "sgd": 2}
_QUANTIZED_BYTES = {"int8": 1.0, "int4": 0.7}  # for each weight. In int4, the embedding and v_proj keep 8 bits.
_STEPS_SAMPLED = 200  # for the largest batch of conversations
_CHECKPOINTING_IMPORTS = 100_000_000  # bytes: torch's checkpointing imports its compiler


def expected_memory(experiment: Experiment, runtime: Runtime) -> dict[str, int]:
    """Bytes on each rank at the peak: of the process on a CPU, and of the tensors on a GPU."""
    parts = {"state_bytes": _state(experiment, runtime), "activation_bytes": _activations(experiment, runtime)}
    libraries = psutil.Process().memory_info().rss
    libraries += _CHECKPOINTING_IMPORTS if experiment.config.train.checkpoint_activations else 0
    parts["library_bytes"] = libraries if runtime.device.type == "cpu" else 0
    return parts | {"total_bytes": sum(parts.values())}


def _state(experiment: Experiment, runtime: Runtime) -> int:
    config = experiment.config
    base = experiment.inputs.base
    frozen = experiment.size.parameters - experiment.trainable
    is_16_bits = (
        base
        and family_of(config).keeps_frozen_in_16_bits
        and any("16" in tensor.dtype for tensor in base.locations.values())
    )
    frozen_bytes = _QUANTIZED_BYTES.get(config.model.quantize or "", 2 if is_16_bits else 4)
    state = int(frozen * frozen_bytes) + 4 * experiment.trainable * (1 + _COPIES.get(config.optim.kind, 3))
    if config.train.reward and runtime.device.type == "cpu":  # the compiled kernels' copy, for rollouts
        state += int(frozen * frozen_bytes) + 4 * experiment.trainable
    if OBJECTIVES[config.task_kind].has_reference_model and (config.model.trainable or not config.model.lora):
        state += 4 * experiment.size.parameters
    return state // runtime.ranks.size if config.train.parallel == "fsdp" else state


def _activations(experiment: Experiment, runtime: Runtime) -> int:
    config = experiment.config
    task = experiment.task
    size = experiment.size
    rows = min(-(-config.train.batch // runtime.ranks.size), config.train.rows_at_once)
    value_bytes = 4 if runtime.precision == "float32" else 3
    if not (isinstance(task, TokenTask) and family_of(config).size):
        return rows * size.activations * value_bytes
    windows: float = rows
    if config.data.kind == "chat":
        steps = range(min(config.train.steps, _STEPS_SAMPLED))
        orders = (batch_of_step(task, config, step) for step in steps)
        batches = (task.train_batch(indices[:rows].tolist(), epochs[:rows].tolist()) for indices, epochs in orders)
        windows = max(map(task.tokens_computed, batches), default=0) / config.model.context
    blocks = size.activations - size.logits
    if config.train.checkpoint_activations:  # each block's input; and for one block, gradients and freed memory too
        blocks = config.model.context * config.model.width * config.model.layers + 6 * blocks // config.model.layers
    logits = 6 * (CPU_CHUNK if runtime.device.type == "cpu" else GPU_CHUNK) if task.is_packed else windows * size.logits
    return int((windows * blocks + min(logits, windows * size.logits)) * value_bytes)


def refuse_what_cannot_fit(experiment: Experiment, runtime: Runtime, copies: int) -> None:
    """Refuse only clear cases: the estimate of activations is rough, so half of it is counted."""
    parameters = units.count(experiment.size.parameters)
    need = expected_memory(experiment, runtime)
    have = total_memory_bytes(runtime.device)
    if need["state_bytes"] > have:
        raise InputError(
            f"A model of {parameters} parameters needs {units.size(need['state_bytes'])} to "
            f"train, and the {runtime.device.type} has {units.size(have)}. Lower model.width or model.layers, "
            "train adapters with model.lora and model.quantize, or shard it over several GPUs with train.parallel=fsdp."
        )
    if copies * need["state_bytes"] > have:
        raise InputError(
            f"{copies} local volunteers need {units.size(copies * need['state_bytes'])}, and the "
            f"{runtime.device.type} has {units.size(have)}. Lower federated.volunteers."
        )
    if need["state_bytes"] + need["activation_bytes"] / 2 > have:
        raise InputError(
            f"A step needs about {units.size(need['total_bytes'])}, and the {runtime.device.type} has "
            f"{units.size(have)}. Set a lower train.micro_batch or model.context, or train.checkpoint_activations=true."
        )
