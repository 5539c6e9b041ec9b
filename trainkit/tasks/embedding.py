"""Embeddings: a vector for each text, trained so that a query is nearest to its own document."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from trainkit.base import units
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.base.user_code import Code
from trainkit.config.schema import Config
from trainkit.data.choose_split import divide
from trainkit.data.encoder.dataset import EncoderData
from trainkit.data.encoder.pair_files import read_pairs
from trainkit.data.encoder.pairs import Matches, PairTable
from trainkit.data.encoder.sentence_tokens import SentenceTokenizer
from trainkit.data.examples import padded
from trainkit.data.io.sources import Sources
from trainkit.data.order import Indices
from trainkit.data.splits import Unsplit, content_hashes
from trainkit.models.hf.token_batches import PADDING, outputs_of_each
from trainkit.runs.metrics import LOSS, UP_TO_ONE, Metric
from trainkit.tasks.base import BuildModel, BuiltInTask, PreparedTask, one_group_warning, with_defaults
from trainkit.tasks.embedder import SCORES_AT_ONCE, Embedder
from trainkit.training.task import Batch, Task, WholeBatchTask

SCALE = 20.0  # of the cosines in the loss, as in sentence-transformers
NEGATIVES_AT_ONCE = 5  # of one pair. With more, each epoch takes the next ones.
NO_TEXT = -1  # as a text's number
FEW_DOCUMENTS = 30  # in the validation set
ITEMS = 24  # validation queries whose nearest document is stored at each evaluation
ITEM_CORPUS = 1000  # the most documents among which it is looked for


def _recall(rank: int, meaning: str, headline: str = "") -> Metric:
    return Metric(
        f"val_recall_at_{rank}",
        True,
        f"recall@{rank} {{}}",
        is_share=True,
        denominator="count",
        bounds=UP_TO_ONE,
        meaning=meaning,
        headline=headline,
    )


RECALLS = {
    1: _recall(
        1,
        "The share of queries whose own document comes first.",
        "The right document comes first for {} of these queries.",
    ),
    10: _recall(10, "The share of queries whose own document is among the first ten."),
}
MRR = Metric(
    "val_mrr",
    True,
    "MRR {}",
    denominator="count",
    bounds=UP_TO_ONE,
    meaning="The mean of 1 over the right document's rank.",
)


@dataclass(frozen=True)
class Retrieval:
    """How each query fares among the documents. Those that are right for it too, and the query itself, do not count."""

    corpus: list[str]
    ranks: Indices  # of its own document, from 1. A tie counts against it.
    losses: NDArray[np.float64]
    nearest: Indices  # in the corpus


class EmbeddingTask(WholeBatchTask, BuiltInTask):
    """A training batch is token ids (pairs, texts, length), and each text's number (pairs, texts).

    A pair's texts are its query, its document, and its negatives. A validation batch holds the pairs' indices.
    """

    declared_metrics = (LOSS, *RECALLS.values(), MRR)
    keeps_outputs = True

    def __init__(
        self,
        table: PairTable,
        rows: tuple[Indices, Indices],
        tokenizer: SentenceTokenizer,
        build: Callable[[], nn.Module],
        config: Config,
    ) -> None:
        super().__init__(config, build)
        self.table = table
        self.train_rows, self.val_rows = rows
        self.train_size, self.val_size = map(len, rows)
        self.data_warnings: list[str] = []
        self._matches = Matches(table, np.arange(len(table.pairs)))
        queries = list(dict.fromkeys(pair.query for pair in table.pairs))
        documents = list(dict.fromkeys(text for pair in table.pairs for text in (pair.document, *pair.negatives)))
        self._query_ids = dict(zip(queries, tokenizer(queries, "query"), strict=True))
        self._document_ids = dict(zip(documents, tokenizer(documents, "document"), strict=True))
        tokenizer.say_cut()
        self._retrieved: tuple[object, Retrieval] | None = None

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        table = self.table
        rows = self.train_rows[list(indices)].tolist()
        chosen = [
            _in_rotation(list(table.negatives[row].items()), epoch) for row, epoch in zip(rows, epochs, strict=True)
        ]
        columns = 2 + max(map(len, chosen))
        numbers = np.full((len(rows), columns), NO_TEXT)
        ids = []
        for line, row, negatives in zip(numbers, rows, chosen, strict=True):
            line[: 2 + len(negatives)] = [
                table.queries[row],
                table.documents[row],
                *(number for number, _ in negatives),
            ]
            pair = table.pairs[row]
            own = [self._query_ids[pair.query], self._document_ids[pair.document]]
            own += [self._document_ids[text] for _, text in negatives]
            ids += own + [np.zeros(0, np.int64)] * (columns - len(own))
        return torch.from_numpy(padded(ids, PADDING)).unflatten(0, numbers.shape), torch.from_numpy(numbers)

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return (torch.tensor(indices),)

    def embed(self, model: nn.Module, batch: Batch) -> Tensor:
        ids, numbers = batch
        vectors = F.normalize(model(ids[numbers != NO_TEXT]).float(), dim=1)
        return vectors.new_zeros(*numbers.shape, vectors.shape[1]).index_put((numbers != NO_TEXT,), vectors)

    def whole_batch_loss(self, embeddings: Tensor, batch: Batch) -> tuple[Tensor, int]:
        """The cross-entropy of each query's own document, among all the batch's documents and negatives."""
        numbers = batch[1].cpu().numpy()
        candidates = numbers[:, 1:].T.ravel()  # the documents come first, so that pair i's is candidate i
        is_hidden = self._no_negatives(numbers[:, 0], numbers[:, 1], candidates) | (candidates == NO_TEXT)
        np.fill_diagonal(is_hidden, False)
        with torch.autocast(embeddings.device.type, enabled=False):
            scores = SCALE * embeddings[:, 0] @ embeddings[:, 1:].transpose(0, 1).flatten(0, 1).T
            scores = scores.masked_fill(torch.from_numpy(is_hidden).to(scores.device), -math.inf)
            return -scores.log_softmax(1).diagonal().sum(), len(scores)

    def _no_negatives(self, queries: Indices, documents: Indices, candidates: Indices) -> NDArray[np.bool_]:
        return np.asarray(self._matches.between(queries, candidates) | (documents[:, None] == candidates))

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        """Only vectors. The ranks need all of them."""
        indices = batch[0].tolist()
        rows = self.val_rows[indices].tolist()
        queries = self._vectors(model, [self._query_ids[self.table.pairs[row].query] for row in rows])
        corpus = self._corpus_of(rows)
        vectors = self._vectors(model, [self._document_ids[text] for text in corpus.values()])
        documents = list(zip(corpus.items(), vectors, strict=True))
        return {"count": len(rows), "examples": indices, "outputs": list(queries), "documents": documents}

    def _corpus_of(self, rows: Sequence[int]) -> dict[int, str]:
        """By number, their documents and negatives, each in the spelling that it first has in the validation set."""
        table = self.table
        numbers = [number for row in rows for number in (int(table.documents[row]), *table.negatives[row])]
        return {number: self._spellings[number] for number in numbers}

    @cached_property
    def _spellings(self) -> dict[int, str]:
        table = self.table
        found: dict[int, str] = {}
        for row in reversed(self.val_rows.tolist()):
            found |= table.negatives[row] | {int(table.documents[row]): table.pairs[row].document}
        return found

    def _vectors(self, model: nn.Module, ids: list[Indices]) -> NDArray[np.float32]:
        return F.normalize(torch.stack(outputs_of_each(model, ids, self.config.train.micro_batch)), dim=1).numpy()

    def retrieval(self, sums: Mapping[str, Any]) -> Retrieval:
        if not self._retrieved or self._retrieved[0] is not sums["outputs"]:
            self._retrieved = sums["outputs"], self._retrieve(sums)
        return self._retrieved[1]

    def _retrieve(self, sums: Mapping[str, Any]) -> Retrieval:
        by_text = dict(sums["documents"])
        numbers = np.array([number for number, _ in by_text])
        positions = {number: position for position, number in enumerate(numbers.tolist())}
        corpus = torch.from_numpy(np.array(list(by_text.values())))
        queries = torch.from_numpy(np.array(sums["outputs"]))
        all_rows = self.val_rows[sums["examples"]]
        parts = []
        for part in np.array_split(
            np.arange(len(queries)), min(len(queries), math.ceil(len(queries) * len(corpus) / SCORES_AT_ONCE))
        ):
            rows = all_rows[part]
            documents = self.table.documents[rows]
            own = np.arange(len(rows)), np.array([positions[number] for number in documents.tolist()])
            is_hidden = self._no_negatives(self.table.queries[rows], documents, numbers)
            is_hidden[own] = False
            scores = (SCALE * queries[part] @ corpus.T).masked_fill(torch.from_numpy(is_hidden), -math.inf)
            ranks = (~(scores < scores[own][:, None])).sum(1)
            parts.append((ranks, -scores.log_softmax(1)[own].double(), scores.argmax(1)))
        return Retrieval([text for _, text in by_text], *(torch.cat(own).numpy() for own in zip(*parts, strict=True)))

    def figures(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        counts = {"val_examples": len(sums["outputs"]), "val_documents": len(self.retrieval(sums).corpus)}
        return self.figures_of_part(sums)(np.arange(len(sums["outputs"]))) | counts

    def figures_of_part(self, sums: Mapping[str, Any]) -> Callable[[Indices], dict[str, Any]]:
        retrieval = self.retrieval(sums)
        by_query: dict[str, NDArray[Any]] = {LOSS.name: retrieval.losses}
        by_query |= {metric.name: retrieval.ranks <= rank for rank, metric in RECALLS.items()}
        by_query |= {MRR.name: 1 / retrieval.ranks}
        return lambda positions: {name: float(values[positions].mean()) for name, values in by_query.items()}

    def val_groups(self) -> tuple[Indices, str]:
        relations = self.table.relations(self.val_rows, self.config.data.group)
        return relations.clusters(np.arange(self.val_size), self.val_size)

    def validation_warnings(self, sums: Mapping[str, Any]) -> list[str]:
        count = len(self.retrieval(sums).corpus)
        few = f"With only {units.plural(count, 'document')} to choose from, the right one is easy to find."
        return [*([few] if count < FEW_DOCUMENTS else []), *self.data_warnings, *one_group_warning(self)]

    def items(self) -> list[dict[str, Any]]:
        pairs = (self.table.pairs[row] for row in self.val_rows[self._shown].tolist())
        return [{"prompt": pair.query, "reference": pair.document} for pair in pairs]

    def predict(self, model: nn.Module) -> list[Any]:
        others = np.setdiff1d(np.arange(min(self.val_size, ITEM_CORPUS)), self._shown)
        retrieval = self._retrieve(self.measure(model, (torch.from_numpy(np.append(self._shown, others)),)))
        return [
            {
                "text": retrieval.corpus[retrieval.nearest[n]],
                "rank": f"{retrieval.ranks[n]:,} of {len(retrieval.corpus):,}",
            }
            for n in range(len(self._shown))
        ]

    @cached_property
    def _shown(self) -> Indices:
        return np.unique(np.linspace(0, self.val_size - 1, ITEMS).astype(np.int64))


def _in_rotation(negatives: list[tuple[int, str]], epoch: int) -> list[tuple[int, str]]:
    start = epoch * NEGATIVES_AT_ONCE % max(1, len(negatives))
    return (negatives[start:] + negatives[:start])[:NEGATIVES_AT_ONCE]


def prepare(config: Config, data: EncoderData, code: Mapping[str, Code], build: BuildModel) -> PreparedTask:
    pairs = read_pairs(data.sources["path"], config.data)
    own = np.arange(len(pairs))
    if len(pairs) < 3 or (config.train.batch < 2 and not any(pair.negatives for pair in pairs)):
        raise InputError(
            f"A pair learns from the others in its batch. The data has {units.plural(len(pairs), 'pair')}, and "
            f"train.batch is {config.train.batch}. Give at least 3 pairs, and a batch of 2 or more."
        )
    val_files = data.sources.get("val_path")
    table = PairTable(pairs + (read_pairs(val_files, config.data) if val_files else []))
    unsplit = Unsplit(table.strata(own, config.data), lambda: content_hashes(repr(pair[1:3]) for pair in pairs))
    (train, val), split = divide(
        config, data.sources, unsplit, lambda: table.relations(own, config.data.group), data.split
    )
    if val_files:
        val = np.arange(len(pairs), len(table.pairs))
        train = np.arange(len(table.pairs)) if config.is_refit else train
    elif not config.is_refit:
        table.separate_negatives(train, val)
    tokenizer = SentenceTokenizer(data.pretrained, config.model.context)
    task = EmbeddingTask(table, (train, val), tokenizer, lambda: build({}), config)
    is_sample = bool(config.federated and config.federated.validates_on_whole_sample)
    seen = np.isin(table.queries[val], list(table.texts_of(train))).sum()
    if seen and not (config.is_refit or is_sample):
        task.data_warnings = [
            f"{seen:,} of the {len(val):,} validation queries also train, so these figures flatter the model."
        ]
    config = with_defaults(config, MRR, min(10, max(1, 3 * (2000 / len(train)) ** 0.5)))
    config.train.eval_examples = config.train.eval_examples or len(val)  # every evaluation has the whole corpus
    negatives = sum(len(table.negatives[row]) for row in train.tolist())
    return PreparedTask(
        task,
        split.revision(data.revision),
        {"train_examples": len(train), "val_examples": len(val)},
        f"{len(train):,} training and {len(val):,} validation pairs"
        f"{f', with {negatives:,} hard negatives' if negatives else ''}\n       {tokenizer.describe()}",
        sha256_json(tokenizer.settings.prompts),
        shapes={},
        config=config,
        split=split,
    )


def without_data(config: Config, code: Code | None, build: Callable[[], nn.Module]) -> Task:
    return BuiltInTask(config, build)


def on_other_data(loaded: Embedder, config: Config, sources: Sources) -> Task:
    config = config.model_copy(update={"data": config.data.model_copy(update={"group": None})})
    table = PairTable(read_pairs(sources["path"], config.data))
    rows = np.arange(len(table.pairs))
    return EmbeddingTask(table, (rows, rows), loaded.tokenizer, lambda: loaded.model, config)


MODEL = Embedder
