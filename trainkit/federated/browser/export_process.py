"""Exports a job's gradient graph into a folder: `python -m trainkit.federated.browser.export_process RUN FOLDER`.

It is a process of its own because tracing changes torch's global state, and the coordinator evaluates meanwhile.
"""

import math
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
from trainkit.federated.protocol.weights import Layout
from trainkit.federated.rounds.setup import set_up
from trainkit.federated.rounds.validator import JobSetup
from trainkit.models.families import family_of
from trainkit.runs.folder import RunFolder
from trainkit.tasks import task_kind
from trainkit.training.step import fresh_model
from trainkit.training.task import NO_TARGET, Batch, Task


def export(setup: JobSetup, folder: Path) -> None:
    # As under torch.compile, the task then keeps the padding, so that all shapes are fixed.
    config = setup.config.model_copy(update={"train": setup.config.train.model_copy(update={"compile": True})})
    task = task_kind(config.task_kind).without_data(config, None, setup.task.build_model)
    model = fresh_model(task, config.seed).float()
    layout, batches = Layout.of(model, bool(family_of(config).mlp_widths)), _two_batches(setup, task)
    graph = gradient_graph(task, model, layout, batches)
    (folder / GRAPH).write_bytes(graph.onnx)
    inputs, targets = ({"type": str(one.dtype).removeprefix("torch."), "shape": one.shape} for one in batches[0])
    parameters = [[math.prod(part.shape), len(part.shape) >= 2] for part in layout.parts if not part.is_buffer]
    facts = {"size": layout.size, "parameters": parameters, "noise": graph.noise, "error": graph.error}
    files.write_json(folder / DESCRIPTION, {"inputs": inputs, "targets": targets, **facts})


def _two_batches(setup: JobSetup, task: Task) -> tuple[Batch, Batch]:
    config, size = setup.config, setup.config.train.batch
    shard = shards.ShardTask(shards.cut(setup.prepared, config, 0), config, task)
    inputs, targets = shard.train_batch([index % shard.train_size for index in range(2 * size)], [0] * 2 * size)
    if targets.shape == inputs.shape and not inputs.is_floating_point():  # tokens, which a tab pads in the same way
        missing = (0, config.model.context - inputs.shape[1])
        inputs, targets = F.pad(inputs, missing), F.pad(targets, missing, value=NO_TARGET)
    return (inputs[:size].clone(), targets[:size].clone()), (inputs[size:].clone(), targets[size:].clone())


if __name__ == "__main__":
    on_stdin_closed(lambda: exit_fast(1))
    torch.set_num_threads(1)
    try:
        export(set_up(RunFolder(Path(sys.argv[1])), ()), Path(sys.argv[2]))
    except (TrainkitError, OSError) as error:
        print(explain(error))
        exit_fast(2)
    exit_fast(0)
