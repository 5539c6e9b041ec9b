"""Exports a job's gradient graph: `python -m trainkit.federated.browser.export_process RUN FOLDER`.

It is a process of its own because tracing changes torch's global state, and the coordinator evaluates meanwhile.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from trainkit.base import files
from trainkit.base.errors import TrainkitError, explain
from trainkit.base.process import exit_fast, on_stdin_closed
from trainkit.federated.browser.gradient_graph import gradient_graph
from trainkit.federated.browser.graph_cache import DESCRIPTION, GRAPH
from trainkit.federated.protocol import shards
from trainkit.federated.protocol.weights import WeightSpec
from trainkit.federated.rounds.setup import JobSetup, reopened_setup
from trainkit.models.families import family_of
from trainkit.runs.folder import RunFolder
from trainkit.tasks import task_module
from trainkit.training.step import fresh_model
from trainkit.training.task import NO_TARGET, Batch, Task


def export(setup: JobSetup, folder: Path) -> None:
    # As under torch.compile, the task then keeps the padding, so that all shapes are fixed.
    config = setup.config.model_copy(update={"train": setup.config.train.model_copy(update={"compile": True})})
    task = task_module(config.task_kind).without_data(config, None, setup.task.build_model)
    model = fresh_model(task, config.seed).float()
    spec = WeightSpec.of(model, bool(family_of(config).mlp_widths))
    batches = _two_batches(setup, task)
    graph = gradient_graph(task, model, spec, batches)
    (folder / GRAPH).write_bytes(graph.onnx)
    inputs, targets = batches[0]
    parameters = [tensor for tensor in spec.tensors if not tensor.is_buffer]
    description = {
        "inputs": _type_and_shape(inputs),
        "targets": _type_and_shape(targets),
        "size": spec.size,
        "parameters": [[tensor.size, len(tensor.shape) >= 2] for tensor in parameters],  # and whether it decays
        "noise": graph.noise,
        "error": graph.error,
    }
    files.write_json(folder / DESCRIPTION, description)


def _type_and_shape(tensor: torch.Tensor) -> dict[str, object]:
    return {"type": str(tensor.dtype).removeprefix("torch."), "shape": tensor.shape}


def _two_batches(setup: JobSetup, task: Task) -> tuple[Batch, Batch]:
    config = setup.config
    size = setup.config.train.batch
    shard = shards.ShardTask(shards.cut(setup.prepared, config, 0), config, task)
    inputs, targets = shard.train_batch([index % shard.train_size for index in range(2 * size)], [0] * 2 * size)
    if targets.shape == inputs.shape and not inputs.is_floating_point():  # tokens, which a tab pads in the same way
        missing = (0, config.model.context - inputs.shape[1])
        inputs = F.pad(inputs, missing)
        targets = F.pad(targets, missing, value=NO_TARGET)
    return (inputs[:size].clone(), targets[:size].clone()), (inputs[size:].clone(), targets[size:].clone())


if __name__ == "__main__":
    on_stdin_closed(lambda: exit_fast(1))
    torch.set_num_threads(1)
    try:
        export(reopened_setup(RunFolder(Path(sys.argv[1])), ()), Path(sys.argv[2]))
    except (TrainkitError, OSError) as error:
        print(explain(error))
        exit_fast(2)
    exit_fast(0)
