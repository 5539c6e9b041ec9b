"""Speech recognition: a transcript for each clip."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base import units
from trainkit.base.console import Progress, say
from trainkit.base.errors import InputError
from trainkit.base.extras import quiet_transformers
from trainkit.base.hashing import sha256_json
from trainkit.base.user_code import Code
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.config.load import Overrides, absolute
from trainkit.config.schema import Config
from trainkit.data.audio import audio_files
from trainkit.data.audio.clips import Clip, SpeechData, clip_hashes, clip_relations, durations, read_clips
from trainkit.data.audio.preprocessor import SpeechProcessor
from trainkit.data.choose_split import divide
from trainkit.data.examples import Examples, InputArray, padded
from trainkit.data.io.sources import Sources, list_files
from trainkit.data.order import Indices
from trainkit.data.relations import first_of
from trainkit.data.splits import Hashes, Unsplit
from trainkit.data.transformers_files import TransformersFiles
from trainkit.models.hf.speech import PADDING, SpeechModel
from trainkit.runs.locate import PathLike, short_path
from trainkit.runs.metrics import CER, LOSS, WER
from trainkit.tasks.base import BuildModel, LossOnly, PreparedTask, Records, one_group_warning
from trainkit.tasks.encoder_outputs import ExamplesTask
from trainkit.tasks.error_rates import NORMALISATION, error_sums
from trainkit.tasks.loaded import LoadedModel, Prediction
from trainkit.tasks.tensor_spec import TensorSpec
from trainkit.training.task import Batch, Task

ITEMS = 24  # validation clips whose transcripts are stored at each evaluation
FEW_WORDS = 50  # in the validation set


class SpeechTask(ExamplesTask):
    """A batch is the inputs, the target ids, and each clip's index in `clips`."""

    declared_metrics = (LOSS, WER, CER)
    prefetch = True
    hashes: Hashes  # of the clips of data.path

    def __init__(
        self,
        clips: list[Clip],
        rows: tuple[Indices, Indices],
        processor: SpeechProcessor,
        build: Callable[[], nn.Module],
        config: Config,
    ) -> None:
        self.clips = clips
        self.processor = processor
        self._targets = processor.targets(clips)
        examples = Examples(rows[0], self._read, self._show)
        super().__init__(examples, replace(examples, rows=rows[1]), build, config)

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        return self._batch(self.train, np.array(indices))

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return self._batch(self.val, np.array(indices))

    def records(self) -> Records:
        return Records("clip", self.hashes[self.train.rows], lambda indices, _: self._batch(self.train, indices))

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        total, count = model(batch[0], batch[1], is_encoded=self.is_encoded)
        return total, count

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        encoded = self._encoded(model, batch[0])
        total, count = model(nn.utils.rnn.pad_sequence(encoded, True, np.nan), batch[1], is_encoded=True)
        references = [self.clips[row].text for row in batch[2].tolist()]
        heard = transcripts(model, encoded, self.processor)
        return {
            "loss": total,
            "count": count,
            "clips": len(references),
            "heard": heard,
            **error_sums(references, heard),
        }

    def val_groups(self) -> tuple[Indices, str]:
        groups = [self.clips[row].group for row in self.val.rows.tolist()]
        return first_of(groups), f"values of {self.config.data.group or 'speaker'}" if any(groups) else "examples"

    def figures(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "val_loss": sums["loss"] / max(1, sums["count"]),
            "val_wer": sums["word_errors"] / max(1, sums["words"]),
            "val_cer": sums["character_errors"] / max(1, sums["characters"]),
            "val_examples": int(sums["clips"]),
        }

    def validation_warnings(self, sums: Mapping[str, Any]) -> list[str]:
        found = []
        if (words := int(sums["words"])) < FEW_WORDS:
            amount = units.plural(words, "word")
            found.append(f"The validation clips hold only {amount}, so the word error rate is a rough figure.")
        return found + one_group_warning(self)

    def items(self) -> list[dict[str, Any]]:
        return [self._show(row) for row in self.val.rows[self._shown].tolist()]

    def predict(self, model: nn.Module) -> list[Any]:
        device = next(model.parameters()).device
        texts = []
        for start in range(0, len(self._shown), self.rows_at_once):
            inputs = torch.from_numpy(self.val.inputs(self._shown[start : start + self.rows_at_once]))
            texts += transcripts(model, self._encoded(model, inputs.to(device)), self.processor)
        return texts

    @cached_property
    def _shown(self) -> Indices:
        """Validation clips, taken from the groups in turn, and then sorted by group."""
        groups = [self.clips[row].group for row in self.val.rows.tolist()]
        seen = Counter[str]()
        turns = []
        for index in np.random.default_rng(0).permutation(len(groups)).tolist():
            seen[groups[index]] += 1
            turns.append((seen[groups[index]], index))
        chosen = [index for _, index in sorted(turns)[:ITEMS]]
        return np.array(sorted(chosen, key=lambda index: (groups[index], index)))

    def _encoded(self, model: nn.Module, inputs: Tensor) -> list[Tensor]:
        return list(inputs) if self.is_encoded else cast(SpeechModel, model).encode(inputs)

    def _batch(self, examples: Examples, indices: Indices) -> Batch:
        rows = examples.rows[indices]
        targets = padded([np.array(self._targets[row], np.int64) for row in rows.tolist()], PADDING)
        return torch.from_numpy(examples.inputs(indices)), torch.from_numpy(targets), torch.from_numpy(rows)

    def _read(self, rows: Indices) -> InputArray:
        return padded([self.processor.features(self._samples(row)) for row in rows.tolist()])

    def _show(self, row: int) -> dict[str, Any]:
        clip = self.clips[row]
        item = {
            "audio": (self._samples(row), self.processor.rate),
            "reference": clip.text,
            "file": Path(clip.name).name,
        }
        return item | {"duration": round(clip.seconds, 2)} | ({"group": clip.group} if clip.group else {})

    def _samples(self, row: int) -> audio_files.Samples:
        return self.processor.samples(self.clips[row].path, str(self.clips[row].path))


def transcripts(model: nn.Module, encoded: list[Tensor], processor: SpeechProcessor) -> list[str]:
    with quiet_transformers():
        return list(map(processor.text, cast(SpeechModel, model).transcribe(encoded, processor.language)))


class Transcriber(LoadedModel):
    lists_mistakes = True

    @cached_property
    def processor(self) -> SpeechProcessor:
        files = TransformersFiles.from_assets(self.assets)
        assert files
        return SpeechProcessor(files, self.config.data.language)

    def predict(self, source: PathLike, overrides: Overrides = ()) -> list[Prediction]:
        """For an audio file, or each one in a folder or a glob: its path as `input`, and its `text`."""
        config = config_for_other_data(self.config.to_dict(), overrides, free=["data.language"])
        processor = replace(self.processor, given_language=config.data.language)
        paths = _audio_files(str(source))
        size = config.train.rows_at_once
        texts = []
        durations(paths, processor.longest)
        with Progress("transcribing", len(paths)) as progress:
            for start in range(0, len(paths), size):
                clips = [processor.samples(path, str(path)) for path in paths[start : start + size]]
                texts += self.transcribe(clips, processor)
                progress.advance(len(clips))
        return [{"input": str(path), "text": text} for path, text in zip(paths, texts, strict=True)]

    @torch.no_grad()
    def transcribe(self, clips: list[audio_files.Samples], processor: SpeechProcessor) -> list[str]:
        inputs = torch.from_numpy(padded(list(map(processor.features, clips)))).to(self.device)
        return transcripts(self.model, cast(SpeechModel, self.model).encode(inputs), processor)

    def details(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        return {"normalisation": NORMALISATION}

    def mistakes(self, task: SpeechTask, sums: Mapping[str, Any], order: Indices, count: int) -> list[dict[str, Any]]:
        found = []
        for row, text in zip(task.val.rows[order].tolist(), sums["heard"], strict=True):
            clip = task.clips[row]
            if errors := error_sums([clip.text], [text])["word_errors"]:
                found.append({"input": str(clip.path), "true": clip.text, "text": text, "word_errors": errors})
        return sorted(found, key=lambda mistake: -int(mistake["word_errors"]))[:count]

    def as_row(self, prediction: Prediction, for_csv: bool) -> dict[str, Any]:
        return prediction | {"input": short_path(prediction["input"])}

    def batch_spec(self) -> list[TensorSpec]:
        raise InputError(f"{self.name} is a speech recogniser, which a Learner does not take.")


def _audio_files(source: str) -> list[Path]:
    paths, root = list_files(Path(absolute(source, Path.cwd())), "path")
    clips = sorted(path for path in paths if root is None or path.suffix.lower() in audio_files.SUFFIXES)
    if others := [path.name for path in paths if root and path.suffix.lower() in audio_files.OTHER_SUFFIXES]:
        say(f"Skipping {units.plural(len(others), 'file')} such as {others[0]}. Convert them to wav, flac, mp3 or ogg.")
    if not clips:
        raise InputError(f"{source} holds no wav, flac, mp3 or ogg files.")
    return clips


def prepare(config: Config, data: SpeechData, code: Code | None, build: BuildModel) -> PreparedTask:
    processor = SpeechProcessor(data.pretrained, config.data.language)
    clips = read_clips(data.sources["path"], config.data, processor.longest)
    hashes = clip_hashes(clips, data.sources["path"])
    relations = clip_relations(clips, data.sources["path"], config.data)
    strata = _strata(clips)
    if config.data.split in ("auto", "group", "time") and relations.groups is not None:
        strata = [""] * len(clips)
    (train, val), split = divide(config, data.sources, Unsplit(strata, lambda: hashes), lambda: relations, data.split)
    if val_files := data.sources.get("val_path"):
        clips += read_clips(val_files, config.data, processor.longest)
        val = np.arange(len(train), len(clips))
        train = np.arange(len(clips)) if config.is_refit else train
    seconds = sum(clip.seconds for clip in clips)
    task = SpeechTask(clips, (train, val), processor, lambda: build({}), config)
    task.hashes = hashes
    return PreparedTask(
        task,
        split.revision(data.revision),
        {"train_examples": len(train), "val_examples": len(val), "seconds": round(seconds)},
        f"{len(train):,} training and {len(val):,} validation clips, {units.duration(seconds)} in all\n"
        f"       WER and CER are on normalised text: {NORMALISATION}",
        sha256_json(processor.files.tokenizer.get_vocab()),
        shapes={},
        split=split,
    )


def without_data(config: Config, code: Code | None, build: Callable[[], nn.Module]) -> Task:
    return LossOnly(config, build, _loss)


def on_other_data(loaded: Transcriber, config: Config, sources: Sources) -> Task:
    processor = replace(loaded.processor, given_language=config.data.language)
    clips = read_clips(sources["path"], config.data.model_copy(update={"group": None}), processor.longest)
    return SpeechTask(clips, (np.arange(len(clips)),) * 2, processor, lambda: loaded.model, config)


def _loss(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
    total, count = model(batch[0], batch[1])
    return total, count


def _strata(clips: list[Clip]) -> list[str]:
    """In a random split, each group gives its share of the validation clips. Groups too small for that are pooled."""
    if len(clips) < 2:
        raise InputError(f"{clips[0].place} is the only clip. Training and validation need one each, at least.")
    counts = Counter(clip.group for clip in clips)
    return [clip.group if counts[clip.group] >= 10 else "" for clip in clips]


MODEL = Transcriber
