"""From clips and transcripts to a speech model's inputs and targets, through its own preprocessor and tokenizer."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from trainkit.base.console import join_names
from trainkit.base.errors import InputError, suggestion
from trainkit.data.audio import audio_files
from trainkit.data.audio.clips import Clip, refuse_clips
from trainkit.data.examples import InputArray
from trainkit.data.transformers_files import TransformersFiles

LONGEST_CTC_CLIP = 60  # seconds; attention's memory grows with the square of the length
CTC_FRAMES_A_SECOND = 50
SHORTEST_CLIP = 0.1  # seconds. A shorter one is padded with silence, since the convolutions need some length.
AUTO = "auto"  # as data.language
_STARTS_WORD = re.compile(r"[\s\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # a space; Thai, Lao, Japanese, Chinese


def language_name(code: str) -> str:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return str(LANGUAGES.get(code, code)).title()


@dataclass(frozen=True)
class SpeechProcessor:
    files: TransformersFiles
    given_language: str | None

    @property
    def is_whisper(self) -> bool:
        return self.files.task == "whisper"

    @property
    def rate(self) -> int:
        return int(self.files.feature_extractor.sampling_rate)

    @property
    def longest(self) -> float:
        """In seconds."""
        return float(self.files.feature_extractor.chunk_length if self.is_whisper else LONGEST_CTC_CLIP)

    @property
    def is_multilingual(self) -> bool:
        return self.is_whisper and bool(self.files.generation.get("is_multilingual"))

    @cached_property
    def language(self) -> str | None:
        """Whisper's code for it. None: the model has no choice of language, or is to detect it."""
        given = self.given_language or self.files.generation.get("language")
        return self.code_of(given) if given and given != AUTO else None

    def language_of(self, clip: Clip) -> str | None:
        if self.is_multilingual and clip.language and self.given_language in (None, AUTO):
            return self.code_of(clip.language)
        if self.is_multilingual and not self.language:
            raise InputError(f"Say which language {clip.place} is in: in a column `language`, or as data.language=en")
        return self.language

    def code_of(self, language: str) -> str | None:
        if not self.is_whisper:
            return None
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        given = language.lower().strip("<|>")
        code = TO_LANGUAGE_CODE.get(given, given.replace("_", "-").partition("-")[0])
        if not self.is_multilingual:
            if code != "en":
                raise InputError(f"The language is {given}, and this model knows only English. Use a multilingual one.")
            return None
        if f"<|{code}|>" not in self.files.generation["lang_to_id"]:
            near = suggestion(given, TO_LANGUAGE_CODE)
            raise InputError(
                f"Whisper does not know the language {given!r:.60}.{near} Give a code or a name as data.language: "
                "ar, arabic."
            )
        return str(code)

    def samples(self, file: Path | IO[bytes], name: str) -> audio_files.Samples:
        return audio_files.resampled(*audio_files.read_audio(file, name, self.longest), self.rate)

    def features(self, samples: audio_files.Samples) -> InputArray:
        extractor = self.files.feature_extractor
        samples = np.pad(samples, (0, max(0, int(SHORTEST_CLIP * self.rate) - len(samples))))
        found = extractor(samples, sampling_rate=self.rate, return_tensors="np")
        return np.asarray(found[extractor.model_input_names[0]][0], np.float32)

    def targets(self, clips: Sequence[Clip]) -> list[list[int]]:
        """Every transcript that the model cannot learn is named."""
        languages = list(map(self.language_of, clips))
        prompts = {language: self._prompt(language) for language in set(languages) if self.is_whisper}
        found = []
        problems = []
        for clip, language in zip(clips, languages, strict=True):
            try:
                found.append(self._whisper_ids(clip, prompts[language]) if self.is_whisper else self._ctc_ids(clip))
            except InputError as problem:
                problems.append(str(problem))
        refuse_clips(problems)
        return found

    def text(self, ids: Sequence[int]) -> str:
        # CTC needs its blanks, to keep a double letter.
        options = {"skip_special_tokens": True} if self.is_whisper else {}
        return " ".join(self.files.tokenizer.decode(ids, **options).split())

    def text_ids(self, text: str) -> list[int]:
        """For Whisper, which starts a transcript with a space."""
        spaced = " " + " ".join(text.split())
        return list(self.files.tokenizer.encode(spaced, add_special_tokens=False, split_special_tokens=True))

    def words(self, ids: list[int], times: list[float]) -> list[tuple[str, float, float]]:
        """Each with the space before it, its start and its end. In a script with no spaces, a token is a word."""
        tokenizer = self.files.tokenizer
        if not self.is_whisper:
            found = tokenizer.decode(ids, output_word_offsets=True).word_offsets
            return [(f" {one['word']}", times[one["start_offset"]], times[one["end_offset"]]) for one in found]
        words: list[tuple[str, float, float]] = []
        first = 0
        for last in range(1, len(ids) + 1):
            text = tokenizer.decode(ids[first:last])
            if text.endswith("\ufffd") and last < len(ids):  # a character's other bytes follow
                continue
            if words and not _STARTS_WORD.match(text):
                words[-1] = (words[-1][0] + text, words[-1][1], times[last])
            else:
                words.append((text if words or _STARTS_WORD.match(text) else f" {text}", times[first], times[last]))
            first = last
        return [word for word in words if word[0].strip()]

    def _prompt(self, language: str | None) -> list[int]:
        generation = self.files.generation
        middle = []
        if "no_timestamps_token_id" not in generation:
            raise InputError("This Whisper model has no generation_config.json. Copy that of its base model into it.")
        if language:
            middle = [generation["lang_to_id"][f"<|{language}|>"], generation["task_to_id"]["transcribe"]]
        return [generation["decoder_start_token_id"], *middle, generation["no_timestamps_token_id"]]

    def _whisper_ids(self, clip: Clip, prompt: list[int]) -> list[int]:
        tokenizer = self.files.tokenizer
        most = self.files.config.get("max_target_positions", 448)
        ids = [*prompt, *self.text_ids(clip.text)]
        if len(ids) >= most:
            raise InputError(
                f"{clip.place}: the transcript has {len(ids):,} tokens, over the {most} that fit. Split it."
            )
        return [*ids, tokenizer.eos_token_id]

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        tokenizer = self.files.tokenizer
        return dict(tokenizer.get_vocab()) | {" ": tokenizer.word_delimiter_token_id}

    def _ctc_ids(self, clip: Clip) -> list[int]:
        """In the vocabulary's case, and without the punctuation that it lacks."""
        known = self._vocabulary

        def in_known_case(character: str) -> str:
            forms = (character, character.upper(), character.lower())
            return next((form for form in forms if set(form) <= known.keys()), character)

        def is_kept(character: str) -> bool:
            return character in known or not unicodedata.category(character).startswith("P")

        text = " ".join(clip.text.replace("\u2019", "'").split())
        spelt = "".join(map(in_known_case, text))
        kept = "".join(filter(is_kept, spelt))
        if unknown := sorted(set(kept) - known.keys()):
            raise InputError(
                f"{clip.place}: this model's vocabulary lacks {join_names(list(map(repr, unknown)), 8)}. "
                "Spell numbers out, or use a model for this alphabet, or Whisper."
            )
        kept = " ".join(kept.split())
        if len(kept) > CTC_FRAMES_A_SECOND * max(clip.seconds, SHORTEST_CLIP):
            raise InputError(f"{clip.place}: {len(kept):,} characters cannot fit into {clip.seconds:.2f} s of speech.")
        return [known[character] for character in kept]
