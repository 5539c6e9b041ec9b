"""A pretrained text encoder's inputs. ONNX has no tokenizer, so tokenizer.json lies beside the graph."""

from typing import Any

import numpy as np
from tokenizers import Tokenizer
from torch import Tensor, nn

from trainkit.data.text.preprocessor import TextPreprocessor
from trainkit.data.transformers_files import TransformersFiles
from trainkit.exporters.model_card import as_code
from trainkit.exporters.onnx.graph import Arrays, Front, Graph

SAMPLES = ["Win a free prize now, today!", "see you at lunch", "Why?"]
INPUTS = """from tokenizers import Tokenizer

encoded = Tokenizer.from_file(f"{folder}/tokenizer.json").encode_batch(["some text", "a longer text than that"])
inputs = {
    "input_ids": np.array([text.ids for text in encoded], np.int64),
    "attention_mask": np.array([text.attention_mask for text in encoded], np.int64),
}"""


class FromTokens(nn.Module):
    def __init__(self, model: Any, activation: nn.Module | None = None) -> None:
        super().__init__()
        self.model = model
        self.activation = activation or nn.Identity()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.activation(self.model.from_tokens(input_ids, attention_mask))


def stand_alone_tokenizer(pretrained: TransformersFiles, context: int, overlap: int = 0) -> Tokenizer:
    """It truncates and pads by itself."""
    own = pretrained.tokenizer
    tokenizer: Tokenizer = Tokenizer.from_str(own.backend_tokenizer.to_str())
    tokenizer.enable_truncation(context, stride=overlap)
    tokenizer.enable_padding(pad_id=own.pad_token_id or 0, pad_token=own.pad_token or "")
    return tokenizer


def sample_tokens(tokenizer: Tokenizer, texts: list[str]) -> Arrays:
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
    }


def text_front(graph: Graph, preprocessor: TextPreprocessor) -> Front:
    assert preprocessor.pretrained
    names = preprocessor.keys
    separator = preprocessor.separator
    tokenizer = stand_alone_tokenizer(preprocessor.pretrained, preprocessor.shape[0])
    samples = sample_tokens(tokenizer, [separator.join([sample] * len(names)) for sample in SAMPLES])
    rows = [dict.fromkeys(names, sample) for sample in SAMPLES]
    notes = "tokenizer.json truncates and pads as in training. A text is " + (
        f"the columns {', '.join(map(as_code, names))}, joined by {as_code(repr(separator))}."
        if len(names) > 1
        else f"the column {as_code(names[0])}."
    )
    features = [graph.input(name, np.int64, "tokens") for name in samples]
    return Front(
        features, rows, samples, INPUTS, notes, {"tokenizer.json": tokenizer.to_str().encode()}, wrap=FromTokens
    )
