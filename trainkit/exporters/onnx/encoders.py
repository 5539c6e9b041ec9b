"""An entity recogniser or an embedding model, from token ids to its outputs."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from trainkit.exporters.model_card import as_code
from trainkit.exporters.onnx.graph import Graph, value_info
from trainkit.exporters.onnx.model import FILE, TOLERANCE, USAGE, difference_from, refuse_large, write_labels
from trainkit.exporters.onnx.network import export_network
from trainkit.exporters.onnx.texts import INPUTS, SAMPLES, FromTokens, sample_tokens, stand_alone_tokenizer
from trainkit.exporters.source import Written, check_agreement
from trainkit.tasks.embedder import INPUT_TYPES, Embedder
from trainkit.tasks.entities import EntityRecogniser
from trainkit.tasks.loaded import LoadedModel


def write_entities(loaded: EntityRecogniser, folder: Path) -> Written:
    context = loaded.config.model.context
    write_labels(loaded.tagging.tags, folder)
    notes = (
        "`probabilities` has a row for each token, in the order of labels.txt. Take each word's tag from its first "
        f"token, whose characters are in the encoding's `offsets`. A text of over {context:,} tokens goes on in the "
        "encoding's `overflowing` windows."
    )
    return _write(loaded, folder, "probabilities", nn.Softmax(-1), notes, overlap=loaded.tokenizer.size // 4)


def write_embedding(loaded: Embedder, folder: Path) -> Written:
    settings = loaded.tokenizer.settings
    notes = f"`embedding` has a vector for each text, with {settings.pooling} pooling. Compare them by their cosine."
    notes += "".join(
        f" Start a {kind} with {as_code(repr(settings.prefix(kind)))}." for kind in INPUT_TYPES if settings.prefix(kind)
    )
    notes += " Give it texts in lower case." if settings.lowers_case else ""
    return _write(loaded, folder, "embedding", nn.Identity(), notes)


@torch.no_grad()
def _write(
    loaded: LoadedModel, folder: Path, output: str, activation: nn.Module, notes: str, overlap: int = 0
) -> Written:
    refuse_large(loaded.model)
    tokenizer = stand_alone_tokenizer(loaded.pretrained, loaded.config.model.context, overlap)
    (folder / "tokenizer.json").write_bytes(tokenizer.to_str().encode())
    samples = sample_tokens(tokenizer, SAMPLES)
    ids, mask = map(torch.from_numpy, samples.values())
    expected = activation(loaded.model(ids.where(mask > 0, -1)))
    graph = Graph()
    network = export_network(FromTokens(loaded.model, activation).eval(), (ids, mask), free_axes=2)
    (result,) = graph.call(network, "network", [graph.input(name, np.int64, "tokens") for name in samples])
    graph.op("Identity", result, output=output)
    shape = ["tokens"] * (expected.ndim - 2) + [expected.shape[-1]]
    onnx.save(graph.model([value_info(output, np.float32, *shape)]), folder / FILE)
    difference = difference_from(str(folder / FILE), samples, expected)
    check = check_agreement(
        f"onnxruntime {onnxruntime.__version__}", f"the values of `{output}`", difference, TOLERANCE
    )
    return Written(USAGE.format(inputs=INPUTS, file=FILE, outputs=[output]), notes, check, difference)
