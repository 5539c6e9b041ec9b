"""A pretrained text encoder's inputs. ONNX has no tokenizer, so tokenizer.json lies beside the graph."""

from typing import Any

import numpy as np
from tokenizers import Tokenizer
from torch import Tensor, nn

from trainkit.data import single_inputs
from trainkit.data.labelled import Processor
from trainkit.exporters.model_card import as_code
from trainkit.exporters.onnx.graph import Front, Graph

_SAMPLES = ["Win a free prize now, today!", "see you at lunch", "Why?"]
_USAGE = """from tokenizers import Tokenizer

encoded = Tokenizer.from_file(f"{folder}/tokenizer.json").encode_batch(["some text", "a longer text than that"])
inputs = {
    "input_ids": np.array([one.ids for one in encoded], np.int64),
    "attention_mask": np.array([one.attention_mask for one in encoded], np.int64),
}"""


class _WithMask(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.network = model.network

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.network(input_ids=input_ids, attention_mask=attention_mask).logits


def text_front(graph: Graph, processor: Processor) -> Front:
    assert processor.pretrained
    own, names = processor.pretrained.tokenizer, [column["name"] for column in processor.columns]
    tokenizer, separator = Tokenizer.from_str(own.backend_tokenizer.to_str()), f" {own.sep_token or ''} "
    tokenizer.enable_truncation(processor.preprocessing["shape"][0])
    tokenizer.enable_padding(pad_id=own.pad_token_id or 0, pad_token=own.pad_token or "")
    encoded = tokenizer.encode_batch([separator.join([one] * len(names)) for one in _SAMPLES])
    samples = {
        "input_ids": np.array([one.ids for one in encoded], np.int64),
        "attention_mask": np.array([one.attention_mask for one in encoded], np.int64),
    }
    rows = [dict.fromkeys(names, one) for one in _SAMPLES]
    expected = single_inputs.encoded(rows, ["a sample"] * len(rows), processor, warn=lambda _: None)
    notes = "tokenizer.json truncates and pads as in training. A text is " + (
        f"the columns {', '.join(map(as_code, names))}, joined by {as_code(repr(separator))}."
        if len(names) > 1
        else f"the column {as_code(names[0])}."
    )
    features = [graph.input(name, np.int64, "tokens") for name in samples]
    return Front(
        features, samples, expected, _USAGE, notes, {"tokenizer.json": tokenizer.to_str().encode()}, wrap=_WithMask
    )
