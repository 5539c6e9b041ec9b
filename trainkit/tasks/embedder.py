"""A trained embedding model: it gives vectors, and searches a corpus."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from trainkit.base.console import Progress, say
from trainkit.base.errors import InputError
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.config.load import Overrides
from trainkit.data.encoder.pair_files import DOCUMENT_FIELDS, QUERY_FIELDS
from trainkit.data.encoder.sentence_tokens import SentenceTokenizer
from trainkit.data.encoder.text_files import InputText, texts_in_parts
from trainkit.data.order import Indices
from trainkit.models.hf.token_batches import outputs_of_each
from trainkit.runs.locate import short_path
from trainkit.tasks.loaded import LoadedModel, Prediction, worst_first

SCORES_AT_ONCE = 1 << 22
SHOWN_VALUES = 6  # of a vector, in a terminal
INPUT_TYPES = ("query", "document")


class Embedder(LoadedModel):
    lists_mistakes = True
    next_command = ("eval", "--report", "report.html")

    @cached_property
    def tokenizer(self) -> SentenceTokenizer:
        return SentenceTokenizer(self.pretrained, self.config.model.context)

    def encode(self, texts: Sequence[str], input_type: str | None = None) -> NDArray[np.float32]:
        """(texts, width). `input_type` is query or document, and chooses the model's prefix for that, if it has one."""
        if not isinstance(texts, list | tuple):
            raise InputError(f"encode takes a list of texts, and not a {type(texts).__name__}.")
        parts = self.vectors_in_parts(texts, (), input_type)
        vectors = [prediction["embedding"] for part in parts for prediction in part]
        return np.array(vectors, np.float32).reshape(len(texts), self.config.model.width)

    def vectors_of(self, ids: Sequence[Indices], most_rows: int | None = None) -> Tensor:
        return torch.stack(outputs_of_each(self.model, ids, most_rows))

    def predict(self, source: Any, overrides: Overrides = ()) -> list[Prediction]:
        """For each text of a file, a folder, a glob or a list: its place as `input`, and its `embedding`."""
        return [prediction for part in self.predict_in_parts(source, overrides) for prediction in part]

    def predict_in_parts(self, source: Any, overrides: Overrides = ()) -> Iterator[list[Prediction]]:
        return self.vectors_in_parts(source, overrides, None)

    def vectors_in_parts(self, source: Any, overrides: Overrides, input_type: str | None) -> Iterator[list[Prediction]]:
        if input_type not in (None, *INPUT_TYPES):
            raise InputError(f"The input type should be query or document, and not {input_type!r:.40}.")
        if not input_type and any(map(self.tokenizer.settings.prefix, INPUT_TYPES)):
            say("note   This model has prefixes. To add them, give the input type: query or document.")
        for texts, vectors in self._embedded(source, overrides, input_type):
            yield [text.origin() | {"embedding": row} for text, row in zip(texts, vectors.tolist(), strict=True)]

    def search(self, queries: Any, corpus: Any, top: int = 3, overrides: Overrides = ()) -> list[Prediction]:
        """For each query, its `hits`: the nearest documents by cosine. Both are a file, a folder, a glob or a list."""
        return [prediction for part in self.search_in_parts(queries, corpus, top, overrides) for prediction in part]

    def search_in_parts(self, source: Any, corpus: Any, top: int, overrides: Overrides) -> Iterator[list[Prediction]]:
        by_text: dict[str, tuple[InputText, Tensor]] = {}
        for texts, vectors in self._embedded(corpus, overrides, "document"):
            for text, vector in zip(texts, F.normalize(vectors, dim=1), strict=True):
                by_text.setdefault(f"{text.id} {text.source.text}", (text, vector))
        kept = [entry for entry in by_text.values() if entry[0].source.text.strip()]
        if not kept or top < 1:
            raise InputError("A search needs a corpus with some text, and a `top` of 1 or more.")
        documents = [text.origin() | {"text": text.source.text} for text, _ in kept]
        matrix = torch.stack([vector for _, vector in kept])
        for texts, vectors in self._embedded(source, overrides, "query"):
            parts = F.normalize(vectors, dim=1).split(max(1, SCORES_AT_ONCE // len(matrix)))
            nearest = ((part @ matrix.T).topk(min(top, len(matrix))) for part in parts)
            hits = (
                [documents[index] | {"score": round(score, 6)} for score, index in zip(*own, strict=True)]
                for found in nearest
                for own in zip(found.values.tolist(), found.indices.tolist(), strict=True)
            )
            yield [
                text.origin() | {"text": text.source.text, "hits": own} for text, own in zip(texts, hits, strict=True)
            ]

    def _embedded(
        self, source: Any, overrides: Overrides, input_type: str | None
    ) -> Iterator[tuple[list[InputText], Tensor]]:
        config = config_for_other_data(self.config.to_dict(), overrides)
        named = (config.data.text or [])[:2]
        if input_type == "document":
            fields = [*reversed(named), "text", *DOCUMENT_FIELDS, *QUERY_FIELDS]
        else:
            fields = [*named, "text", *QUERY_FIELDS, *DOCUMENT_FIELDS]
        with Progress("embedding", None) if isinstance(source, str | os.PathLike) else nullcontext() as progress:
            for texts in texts_in_parts(source, config.data, fields):
                ids = self.tokenizer([text.source.text for text in texts], input_type)
                yield texts, self.vectors_of(ids, config.train.micro_batch)
                if progress:
                    progress.advance(len(texts))
        self.tokenizer.say_cut()

    def as_rows(self, prediction: Prediction, for_csv: bool) -> list[dict[str, Any]]:
        origin = {"input": short_path(prediction["input"]), **prediction.get("ids", {})}
        if "hits" in prediction:
            return [
                origin
                | {
                    "query": prediction["text"],
                    "rank": rank,
                    "score": hit["score"],
                    "found at": short_path(hit["input"]),
                }
                | {f"found {name}": value for name, value in hit.get("ids", {}).items()}
                | {"document": hit["text"]}
                for rank, hit in enumerate(prediction["hits"], start=1)
            ]
        vector = prediction["embedding"]
        if for_csv:
            return [origin | {f"x{index}": float(f"{value:.9g}") for index, value in enumerate(vector)}]
        start = " ".join(f"{value:+.3f}" for value in vector[:SHOWN_VALUES])
        return [origin | {"embedding": f"{start} ... (--npy, --csv or --json gives all {len(vector):,})"}]

    def worst_examples(
        self, task: Any, sums: Mapping[str, Any], order: Indices, count: int, are_wrong: bool
    ) -> list[dict[str, Any]]:
        retrieval = task.retrieval(sums)
        worst = worst_first(
            retrieval.ranks if are_wrong else retrieval.losses, (retrieval.ranks > 1) == are_wrong, count
        ).tolist()
        pairs = [task.table.pairs[row] for row in task.val_rows[order[worst]].tolist()]
        return [
            {
                "input": pair.place,
                "true": pair.document,
                "text": retrieval.corpus[retrieval.nearest[n]],
                "row": {"query": pair.query, "rank of the truth": int(retrieval.ranks[n])},
            }
            for n, pair in zip(worst, pairs, strict=True)
        ]
