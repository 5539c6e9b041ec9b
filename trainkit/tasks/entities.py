"""Named entities: a tag for each token, and scores on whole entities."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base.console import Progress, join_names, say, unrecorded
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_json
from trainkit.base.user_code import Code
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.config.load import Overrides
from trainkit.config.schema import Config
from trainkit.data.choose_split import divide
from trainkit.data.encoder import tagging as tagging_files
from trainkit.data.encoder.dataset import EncoderData, spelling_of
from trainkit.data.encoder.entities import AnnotatedText, Entity, without_overlaps
from trainkit.data.encoder.entity_files import TEXT_FIELDS, WORD_FIELDS, read_entities
from trainkit.data.encoder.tagging import Tagging, Tokenized, Window, WindowTokenizer
from trainkit.data.encoder.text_files import texts_in_parts
from trainkit.data.examples import padded
from trainkit.data.io.sources import Sources
from trainkit.data.order import Indices
from trainkit.data.relations import Relations, repeating
from trainkit.data.splits import Hashes, Unsplit, content_hashes
from trainkit.models.hf.token_batches import PADDING, outputs_of_each
from trainkit.runs.locate import short_path
from trainkit.runs.metrics import LOSS, UP_TO_ONE, Metric
from trainkit.tasks.base import (
    BuildModel,
    BuiltInTask,
    LossOnly,
    PreparedTask,
    Records,
    in_turn,
    one_group_warning,
    with_defaults,
)
from trainkit.tasks.heads.base import label_figures
from trainkit.tasks.loaded import LoadedModel, Prediction, worst_first
from trainkit.training.task import NO_TARGET, Batch, Task, cross_entropy

ITEMS = 40  # validation texts whose predictions are stored at each evaluation
FEW_ENTITIES = 30  # in the validation set
SHOWN_CHARACTERS = 600  # of a text on the dashboard

F1 = Metric(
    "val_f1",
    True,
    "F1 {}",
    denominator="entities",
    bounds=UP_TO_ONE,
    meaning="Precision and recall together. An entity is right only if its start, its end and its label are.",
    headline="The model's F1 is {}, where 1 means every entity found and none wrong.",
)
PRECISION = Metric(
    "val_precision", True, denominator="said", bounds=UP_TO_ONE, meaning="The share of its entities that are right."
)
RECALL = Metric(
    "val_recall", True, denominator="true", bounds=UP_TO_ONE, meaning="The share of the true entities that it finds."
)


class EntityTask(BuiltInTask):
    """It trains on windows, and validates on whole texts, whose numbers a validation batch holds."""

    declared_metrics = (LOSS, F1, PRECISION, RECALL)
    keeps_outputs = True

    def __init__(
        self,
        texts: list[Tokenized],
        rows: tuple[Indices, Indices],
        tagging: Tagging,
        tokenizer: WindowTokenizer,
        build: Callable[[], nn.Module],
        config: Config,
    ) -> None:
        super().__init__(config, build)
        self.texts = texts
        self.train_rows, self.val_rows = rows
        self.tagging = tagging
        self.tokenizer = tokenizer
        self.labels = list(dict.fromkeys([*tagging.labels, *(e.label for text in texts for e in text.source.entities)]))
        self._targets = list(map(tagging.targets, texts))
        self._windows = [(row, window) for row in self.train_rows.tolist() for window in texts[row].windows]
        self.train_size = len(self._windows)
        self.val_size = len(self.val_rows)

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        return self._batch([self._windows[index] for index in indices])

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return (torch.from_numpy(self.val_rows[list(indices)]),)

    def records(self) -> Records:
        def batch(indices: Indices, step: int | None) -> Batch:
            rows = self.train_rows[indices]
            if step is None:
                return (torch.from_numpy(rows),)
            return self._batch([(row, window) for row in rows.tolist() for window in self.texts[row].windows])

        return Records("text", _hashes([self.texts[row].source for row in self.train_rows.tolist()]), batch)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        return _loss(model, batch)

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        """Its `outputs` are each text's counts (3, labels): of the right, the true and the predicted entities."""
        rows = batch[0].tolist()
        texts = [self.texts[row] for row in rows]
        scores = token_scores(model, self.tokenizer, texts, self.config.train.micro_batch)
        found = list(map(self.tagging.entities, texts, scores))
        counts = [self._counts(set(text.source.entities), set(own)) for text, own in zip(texts, found, strict=True)]
        losses = [
            (-float(own[np.arange(len(own)), self._targets[row]].sum(dtype=np.float64)), len(own))
            for row, own in zip(rows, scores, strict=True)
        ]
        loss, tokens = np.sum(losses, axis=0)
        _, true, said = np.sum(counts, axis=(0, 2))
        lists = {"outputs": counts, "losses": losses, "found": found}
        return {"loss": loss, "count": tokens, "true": true, "said": said, "entities": true + said, **lists}

    def figures(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        return self.figures_of_part(sums)(np.arange(len(sums["outputs"]))) | {"val_examples": len(sums["outputs"])}

    def figures_of_part(self, sums: Mapping[str, Any]) -> Callable[[Indices], dict[str, Any]]:
        by_text = np.column_stack([sums["losses"], np.sum(sums["outputs"], axis=2)])

        def figures(positions: Indices) -> dict[str, Any]:
            loss, tokens, right, true, said = by_text[positions].sum(0).tolist()
            return {
                LOSS.name: loss / max(1, tokens),
                F1.name: 2 * right / max(1, true + said),
                PRECISION.name: right / max(1, said),
                RECALL.name: right / max(1, true),
            }

        return figures

    def val_groups(self) -> tuple[Indices, str]:
        texts = [self.texts[row].source for row in self.val_rows.tolist()]
        return _relations(texts, self.config).clusters(np.arange(len(texts)), len(texts))

    def validation_warnings(self, sums: Mapping[str, Any]) -> list[str]:
        right, true, _ = np.sum(sums["outputs"], axis=0)
        found = []
        if true.sum() < FEW_ENTITIES:
            found.append(f"The entities to find number only {true.sum():,}, so these figures say little.")
        if never := [repr(self.labels[index]) for index in np.flatnonzero((true > 0) & (right == 0))]:
            found.append(f"The model finds no entity of {join_names(never, 8)}.")
        return found + one_group_warning(self)

    def items(self) -> list[dict[str, Any]]:
        return [_shown(text.source.text, text.source.entities) for text in self._shown_texts]

    def predict(self, model: nn.Module) -> list[Any]:
        texts = self._shown_texts
        found = map(
            self.tagging.entities, texts, token_scores(model, self.tokenizer, texts, self.config.train.micro_batch)
        )
        return [
            {"entities": _shown(text.source.text, list(own))["entities"]}
            for text, own in zip(texts, found, strict=True)
        ]

    @cached_property
    def _shown_texts(self) -> list[Tokenized]:
        """Validation texts, taken from the labels in turn."""
        texts = [self.texts[row] for row in self.val_rows.tolist()]
        return [texts[index] for index in in_turn(_rarest_labels([text.source for text in texts]), ITEMS)]

    def _counts(self, true: set[Entity], said: set[Entity]) -> Indices:
        counters = [Counter(entity.label for entity in entities) for entities in (true & said, true, said)]
        return np.array([[counter[label] for label in self.labels] for counter in counters], np.int32)

    def _batch(self, windows: list[tuple[int, Window]]) -> Batch:
        inputs = padded([self.tokenizer.ids(self.texts[row], window) for row, window in windows], PADDING)
        targets = np.full_like(inputs, NO_TARGET)
        for line, (row, window) in zip(targets, windows, strict=True):
            line[self.tokenizer.tagged(window)] = self._targets[row][window.tagged]
        return torch.from_numpy(inputs), torch.from_numpy(targets)


def token_scores(
    model: nn.Module, tokenizer: WindowTokenizer, texts: Sequence[Tokenized], most_rows: int | None
) -> list[Any]:
    """For each text, its tokens' log-probabilities (tokens, tags), joined from its windows."""
    outputs = iter(outputs_of_each(model, [tokenizer.ids(text, w) for text in texts for w in text.windows], most_rows))
    joined = (torch.cat([next(outputs)[tokenizer.tagged(window)] for window in text.windows]) for text in texts)
    return [logits.log_softmax(1).numpy() for logits in joined]


class EntityRecogniser(LoadedModel):
    lists_mistakes = True
    next_command = ("eval", "--report", "report.html")

    @cached_property
    def tagging(self) -> Tagging:
        return Tagging.from_assets(self.assets)

    @property
    def labels(self) -> list[str]:
        return self.tagging.labels

    @cached_property
    def tokenizer(self) -> WindowTokenizer:
        return WindowTokenizer(self.pretrained, self.config.model.context)

    def predict(self, source: Any, overrides: Overrides = ()) -> list[Prediction]:
        """For each text of a file, a folder, a glob or a list: its place as `input`, its `text` and its `entities`."""
        return [prediction for part in self.predict_in_parts(source, overrides) for prediction in part]

    def predict_in_parts(self, source: Any, overrides: Overrides = ()) -> Iterator[list[Prediction]]:
        config = config_for_other_data(self.config.to_dict(), overrides)
        with Progress("predicting", None) if isinstance(source, str | os.PathLike) else nullcontext() as progress:
            for part in texts_in_parts(source, config.data, [*(config.data.text or []), *TEXT_FIELDS, *WORD_FIELDS]):
                texts = self.tokenizer([text.source for text in part])
                scores = token_scores(self.model, self.tokenizer, texts, config.train.micro_batch)
                if progress:
                    progress.advance(len(part))
                yield [
                    given.origin() | _with_entities(given.source.text, found)
                    for given, found in zip(part, map(self.tagging.entities, texts, scores), strict=True)
                ]

    def as_rows(self, prediction: Prediction, for_csv: bool) -> list[dict[str, Any]]:
        """One for each entity, and one for a text that has none."""
        origin = {"input": short_path(prediction["input"]), **prediction.get("ids", {})}
        empty = dict.fromkeys(["start", "end", "label", "text", "score"], "" if for_csv else "-")
        return [origin | entity for entity in prediction["entities"] or [empty]]

    def details(self, task: EntityTask, sums: Mapping[str, Any]) -> dict[str, Any]:
        return {"labels": task.labels, "per_class": label_figures(task.labels, *np.sum(sums["outputs"], axis=0))}

    def worst_examples(
        self, task: EntityTask, sums: Mapping[str, Any], order: Indices, count: int, are_wrong: bool
    ) -> list[dict[str, Any]]:
        texts = [task.texts[row].source for row in task.val_rows[order].tolist()]
        is_wrong = np.array([set(text.entities) != own.keys() for text, own in zip(texts, sums["found"], strict=True)])
        return [
            {"input": texts[n].place, "true": _records(texts[n].text, texts[n].entities), "loss": sums["losses"][n][0]}
            | _with_entities(texts[n].text, sums["found"][n])
            for n in worst_first([loss for loss, _ in sums["losses"]], is_wrong == are_wrong, count).tolist()
        ]


def _records(text: str, entities: Sequence[Entity]) -> list[dict[str, Any]]:
    return [entity._asdict() | {"text": text[entity.start : entity.end]} for entity in entities]


def _with_entities(text: str, scores: Mapping[Entity, float]) -> dict[str, Any]:
    records = zip(_records(text, list(scores)), scores.values(), strict=True)
    return {"text": text, "entities": [record | {"score": round(score, 6)} for record, score in records]}


def _shown(text: str, entities: Sequence[Entity]) -> dict[str, Any]:
    shown = [entity for entity in entities if entity.end <= SHOWN_CHARACTERS]
    return {"text": text[:SHOWN_CHARACTERS] + "…" * (len(text) > SHOWN_CHARACTERS), "entities": _records(text, shown)}


def prepare(config: Config, data: EncoderData, code: Mapping[str, Code], build: BuildModel) -> PreparedTask:
    with unrecorded() if config.splits_off_sample else nullcontext():  # a note may quote a protected text
        texts = read_entities(data.sources["path"], config.data)
        if len(texts) < 2 and not data.sources.get("val_path"):
            raise InputError(f"{texts[0].place} is the only text. Training and validation need one each, at least.")
        unsplit = Unsplit(_strata(texts), lambda: _hashes(texts))
        (train, val), split = divide(config, data.sources, unsplit, lambda: _relations(texts, config), data.split)
        if val_files := data.sources.get("val_path"):
            texts = texts + read_entities(val_files, config.data)
            val = np.arange(len(train), len(texts))
            train = np.arange(len(texts)) if config.is_refit else train
        if data.is_new:
            public = [texts[row] for row in val.tolist()] if config.splits_off_sample else texts
            tagging = Tagging.fit(public, data.pretrained)
        else:
            tagging = Tagging.from_assets(data.assets)
        tagging.refuse_other_labels(texts)
        tokenizer = WindowTokenizer(data.pretrained, config.model.context)
        tokenized = tokenizer(texts)
        _name_unlearnable(tokenized, tagging)

    shapes = {"classes": len(tagging.tags), "keeps_head": tagging.tags == data.pretrained.labels}
    task = EntityTask(tokenized, (train, val), tagging, tokenizer, lambda: build(shapes), config)
    windows = (
        f"\n       Long texts are read in overlapping windows: {task.train_size:,} train."
        if task.train_size > len(train)
        else ""
    )
    return PreparedTask(
        task,
        split.revision(data.revision),
        {"train_examples": len(train), "val_examples": len(val)},
        f"{len(train):,} training and {len(val):,} validation texts, "
        f"with the labels {join_names(tagging.labels, 12)}{windows}",
        sha256_json(tagging.tags),
        {tagging_files.FILE: tagging.to_bytes()},
        shapes,
        config=with_defaults(config, F1, min(30, max(2, 6 * (2000 / task.train_size) ** 0.6))),
        summary={"labels": tagging.labels},
        split=split,
    )


def without_data(config: Config, code: Code | None, build: Callable[[], nn.Module]) -> Task:
    return LossOnly(config, build, _loss)


def on_other_data(loaded: EntityRecogniser, config: Config, sources: Sources) -> Task:
    texts = loaded.tokenizer(read_entities(sources["path"], config.data.model_copy(update={"group": None})))
    _name_unlearnable(texts, loaded.tagging)
    rows = np.arange(len(texts))
    return EntityTask(texts, (rows, rows), loaded.tagging, loaded.tokenizer, lambda: loaded.model, config)


def _loss(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
    return cross_entropy(model(batch[0]), batch[1])


def _name_unlearnable(texts: list[Tokenized], tagging: Tagging) -> None:
    """They stay in the scores, where they count as missed."""
    misfits = [(text.source, entity) for text in texts for entity in tagging.misfits(text)]
    _refuse_inclusive_ends([text.source for text in texts])
    overlapping = [
        (text.source, entity)
        for text in texts
        for entity in sorted(set(text.source.entities) - set(without_overlaps(text.source.entities)))
    ]
    for found, problem in (
        (overlapping, "Spans that overlap a longer one, which is learnt in their place"),
        (misfits, "Spans that start or end inside a token, which is learnt whole"),
    ):
        if found:
            named = [f"{text.quote(entity)} at {short_path(text.place)}" for text, entity in found[:6]]
            say(f"warning: {problem}: {len(found):,}. They count as missed: {join_names(named, 5)}.")


def _refuse_inclusive_ends(texts: list[AnnotatedText]) -> None:
    """Then most spans stop one letter short of a word's end."""
    spans = [(text, entity) for text in texts for entity in text.entities]
    ends = [text.text[entity.end - 1 : entity.end + 2].ljust(3) for text, entity in spans]
    short = [
        span
        for span, end in zip(spans, ends, strict=True)
        if end[:2].isalnum() and end.isascii() and not end[2].isalnum()
    ]
    if len(short) > max(2, len(spans) / 2):
        text, entity = short[0]
        raise InputError(
            f"Most spans stop one character before their word ends, as {text.quote(entity)} at {text.place} does. "
            "`end` should be exclusive, as in Python's text[start:end]. Add 1 to each."
        )


def _rarest_labels(texts: Sequence[AnnotatedText]) -> list[str]:
    counts = Counter(entity.label for text in texts for entity in text.entities)
    return [
        min((e.label for e in text.entities), key=lambda label: (counts[label], label), default="") for text in texts
    ]


def _strata(texts: Sequence[AnnotatedText]) -> list[str]:
    """By each text's rarest label, so that rare labels are on both sides. Those with too few texts are pooled."""
    rarest = _rarest_labels(texts)
    sizes = Counter(rarest)
    return [label if sizes[label] >= 5 else "" for label in rarest]


def _hashes(texts: Sequence[AnnotatedText]) -> Hashes:
    return content_hashes(repr((text.text, [tuple(entity) for entity in text.entities])) for text in texts)


def _relations(texts: Sequence[AnnotatedText], config: Config) -> Relations:
    groups = repeating(text.group for text in texts)
    return Relations(config.data.group or "document", groups, repeating(spelling_of(text.text) for text in texts))


MODEL = EntityRecogniser
