"""Speech recognition: a transcript for each clip."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.base import units
from trainkit.base.console import Progress, join_names, say
from trainkit.base.errors import InputError
from trainkit.base.extras import quiet_transformers
from trainkit.base.hashing import sha256_json
from trainkit.base.seeding import preserved_rng_state
from trainkit.base.user_code import Code
from trainkit.config.fixed_keys import config_for_other_data
from trainkit.config.load import Overrides, absolute
from trainkit.config.schema import Config
from trainkit.data.audio import audio_files
from trainkit.data.audio.clips import Clip, SpeechData, clip_hashes, clip_relations, read_clips, refuse_clips
from trainkit.data.audio.preprocessor import AUTO, SpeechProcessor, language_name
from trainkit.data.choose_split import divide
from trainkit.data.examples import Examples, InputArray, padded
from trainkit.data.io.sources import Sources, list_files
from trainkit.data.order import Indices
from trainkit.data.relations import first_of
from trainkit.data.splits import Hashes, Unsplit
from trainkit.data.table import table_files
from trainkit.models.hf.speech import PADDING, SpeechModel, Whisper
from trainkit.runs.locate import PathLike, short_path
from trainkit.runs.metrics import CER, LOSS, WER
from trainkit.tasks.base import BuildModel, LossOnly, PreparedTask, Records, in_turn, one_group_warning
from trainkit.tasks.encoder_outputs import ExamplesTask
from trainkit.tasks.loaded import LoadedModel, Prediction
from trainkit.tasks.speech.error_rates import NORMALISATION, error_sums
from trainkit.tasks.speech.long_form import Listener
from trainkit.tasks.speech.rehearsal import EVERY, Rehearsal, rehearsal_for
from trainkit.tasks.speech.spoken_language import detect_language
from trainkit.tasks.speech.subtitles import subtitles
from trainkit.training.runtime import Runtime
from trainkit.training.task import Batch, Task

ITEMS = 24  # validation clips whose transcripts are stored at each evaluation
FEW_WORDS = 50  # in the validation set
SILENT = 1e-4  # the highest sample of a clip
PIECES_AT_ONCE = 8
FILES_IN_A_PART = 50
_KNOWN_FILES = (*audio_files.SUFFIXES, *table_files.SUFFIXES)


class SpeechTask(ExamplesTask):
    """A batch is the inputs, the target ids, each clip's index in `clips`, and any babble that it brings."""

    declared_metrics = (LOSS, WER, CER)
    prefetch = True
    hashes: Hashes  # of the clips of data.path
    _rehearsal: Rehearsal | None = None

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
        batch = self._batch(self.train, np.array(indices))
        return (*batch, self._rehearsal.chosen(indices, epochs)) if self._rehearsal else batch

    def before_training(self, model: nn.Module, runtime: Runtime, identity: Any, is_start: bool) -> None:
        super().before_training(model, runtime, identity, is_start)
        if self.config.train.rehearsal and isinstance(model, Whisper):
            rows = self.train.rows.tolist()

            def clip(index: int) -> tuple[audio_files.Samples, str | None]:
                return self._samples(rows[index]), self.processor.language_of(self.clips[rows[index]])

            key = [identity, runtime.describe(), self.processor.language]
            model.to(runtime.device)
            self._rehearsal = rehearsal_for(model, self.processor, clip, len(rows), self.is_encoded, key)
            model.cpu()

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return self._batch(self.val, np.array(indices))

    def records(self) -> Records:
        return Records("clip", self.hashes[self.train.rows], lambda indices, _: self._batch(self.train, indices))

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        total, count = model(batch[0], batch[1], is_encoded=self.is_encoded)
        if self._rehearsal and len(batch) > 3 and (is_chosen := batch[3] >= 0).any():
            tokens = (batch[1][is_chosen] != PADDING).sum(1) - self._rehearsal.prompt_length
            divergences = self._rehearsal.divergences(model, batch[3][is_chosen])
            total = total + cast(float, self.config.train.rehearsal) * EVERY * (divergences * tokens).sum()
        return total, count

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        encoded = self._encoded(model, batch[0])
        total, count = model(nn.utils.rnn.pad_sequence(encoded, True, np.nan), batch[1], is_encoded=True)
        clips = [self.clips[row] for row in batch[2].tolist()]
        references = [clip.text for clip in clips]
        heard = transcripts(model, encoded, clips, self.processor)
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
            indices = self._shown[start : start + self.rows_at_once]
            encoded = self._encoded(model, torch.from_numpy(self.val.inputs(indices)).to(device))
            texts += transcripts(model, encoded, [self.clips[row] for row in self.val.rows[indices]], self.processor)
        return texts

    @cached_property
    def _shown(self) -> Indices:
        """Validation clips, taken from the groups in turn, and then sorted by group."""
        groups = [self.clips[row].group for row in self.val.rows.tolist()]
        chosen = in_turn(groups, ITEMS)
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


def transcripts(model: nn.Module, encoded: list[Tensor], clips: list[Clip], processor: SpeechProcessor) -> list[str]:
    with quiet_transformers():
        heard = cast(SpeechModel, model).transcribe(encoded, list(map(processor.language_of, clips)))
        return list(map(processor.text, heard))


class Transcriber(LoadedModel):
    lists_mistakes = True

    @cached_property
    def processor(self) -> SpeechProcessor:
        return SpeechProcessor(self.pretrained, self.config.data.language)

    def listener(self, language: str | None = None, batch: int = PIECES_AT_ONCE) -> Listener:
        processor = replace(self.processor, given_language=language) if language else self.processor
        return Listener(cast(SpeechModel, self.model), processor, batch)

    def predict(self, source: PathLike, overrides: Overrides = ()) -> list[Prediction]:
        """For a recording, or each in a folder or a glob: its path as `input`, its `text`, and its timed `segments`."""
        return [prediction for part in self.predict_in_parts(source, overrides) for prediction in part]

    def predict_in_parts(self, source: PathLike, overrides: Overrides = ()) -> Iterator[list[Prediction]]:
        config = config_for_other_data(self.config.to_dict(), overrides, free=["data.language"])
        listener = self.listener(config.data.language, config.train.micro_batch or PIECES_AT_ONCE)
        paths = recordings_at(str(source))
        refuse_clips([problem for path in paths if (problem := audio_files.problem_with(path))])
        named = {listener.processor.language, None}
        with Progress("transcribing", None, unit=units.duration) as progress:
            found = listener.transcripts(((path, str(path)) for path in paths), progress.advance)
            while part := list(itertools.islice(found, FILES_IN_A_PART)):
                for transcript in part:
                    if transcript.language not in named:
                        named.add(transcript.language)
                        name = language_name(str(transcript.language))
                        say(f"note   {short_path(transcript.name)} sounds like {name}. data.language changes that.")
                yield [{"input": transcript.name, **transcript.to_dict()} for transcript in part]

    def subtitles(self, source: PathLike, form: str = "srt", overrides: Overrides = ()) -> str:
        """For one recording. `form` is srt or vtt."""
        if form not in ("srt", "vtt"):
            raise InputError(f"Subtitles are srt or vtt, and not {form!r:.40}.")
        if (count := len(recordings_at(str(source)))) > 1:
            raise InputError(f"Subtitles are for one recording, and {source} has {count:,}. Name one, or use --json.")
        return subtitles(self.predict(source, overrides)[0]["segments"], form)

    def details(self, task: Task, sums: Mapping[str, Any]) -> dict[str, Any]:
        return {"normalisation": NORMALISATION}

    def worst_examples(
        self, task: SpeechTask, sums: Mapping[str, Any], order: Indices, count: int, are_wrong: bool
    ) -> list[dict[str, Any]]:
        found = []
        for row, text in zip(task.val.rows[order].tolist(), sums["heard"], strict=True):
            clip = task.clips[row]
            if bool(errors := error_sums([clip.text], [text])["word_errors"]) == are_wrong:
                found.append({"input": str(clip.path), "true": clip.text, "text": text, "word_errors": errors})
        return sorted(found, key=lambda mistake: -int(mistake["word_errors"]))[:count]

    def as_rows(self, prediction: Prediction, for_csv: bool) -> list[dict[str, Any]]:
        return [{"input": short_path(prediction["input"]), "text": prediction["text"]}]


def recordings_at(source: str) -> list[Path]:
    paths, root = list_files(Path(absolute(source, Path.cwd())), "path")
    clips = sorted(path for path in paths if root is None or path.suffix.lower() in audio_files.SUFFIXES)
    if not clips:
        raise InputError(f"{source} holds no audio files, such as wav, mp3 or m4a.")
    if others := [path.name for path in paths if root and not path.name.lower().endswith(_KNOWN_FILES)]:
        say(f"Skipping {units.plural(len(others), 'file')} without an audio extension, such as {others[0]}.")
    return clips


def prepare(config: Config, data: SpeechData, code: Mapping[str, Code], build: BuildModel) -> PreparedTask:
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
    if data.is_new:
        config = _with_language(config, processor, clips, build)
        processor = replace(processor, given_language=config.data.language)
        if silent := [clip.name for clip in clips if clip.peak < SILENT]:
            amount = units.plural(len(silent), "clip")
            say(f"warning: There is no sound in {amount}, such as {silent[0]}. The model would learn to invent words.")
    languages = sorted({language_name(code) for code in map(processor.language_of, clips) if code})
    spoken = f", in {join_names(languages, 5)}" if languages else ""
    task = SpeechTask(clips, (train, val), processor, lambda: build({}), config)
    task.hashes = hashes
    return PreparedTask(
        task,
        split.revision(data.revision),
        {"train_examples": len(train), "val_examples": len(val), "seconds": round(seconds)},
        f"{len(train):,} training and {len(val):,} validation clips, {units.duration(seconds)} in all{spoken}\n"
        f"       WER and CER are on normalised text: {NORMALISATION}",
        sha256_json(processor.files.tokenizer.get_vocab()),
        shapes={},
        config=config,
        split=split,
    )


def _with_language(config: Config, processor: SpeechProcessor, clips: list[Clip], build: BuildModel) -> Config:
    """It stays unset only if the table gives several."""
    if not processor.is_multilingual or config.data.language not in (None, AUTO):
        return config
    if any(clip.language for clip in clips):
        codes = {processor.code_of(language) for language in {clip.language for clip in clips} if language}
        language = codes.pop() if len(codes) == 1 else None
    else:
        with preserved_rng_state():
            language = detect_language(cast(Whisper, build({})), processor, clips)
        say(f"note   The clips seem to be in {language_name(language)}. data.language changes that.")
    return config.model_copy(update={"data": config.data.model_copy(update={"language": language})})


def without_data(config: Config, code: Code | None, build: Callable[[], nn.Module]) -> Task:
    return LossOnly(config, build, _loss)


def on_other_data(loaded: Transcriber, config: Config, sources: Sources) -> Task:
    processor = replace(loaded.processor, given_language=config.data.language)
    clips = read_clips(sources["path"], config.data.model_copy(update={"group": None}), processor.longest)
    if not (processor.language or all(clip.language for clip in clips)):
        config = _with_language(config, processor, clips, lambda _: loaded.model)
        processor = replace(processor, given_language=config.data.language)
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
