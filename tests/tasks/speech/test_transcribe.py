"""Speech recognition, against jiwer, transformers and the openai client."""

import json
import shutil
import unicodedata
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import torch

import trainkit
from tests.encoders import WORDS, tone, write_clips
from trainkit import InputError
from trainkit.data.audio.audio_files import read_audio, resampled
from trainkit.tasks.speech.error_rates import error_sums, normalised

ARABIC = ["صِفْر", "नमस्ते", "việt"]


def test_normalisation_keeps_diacritics_in_any_script():
    for word in ARABIC:
        assert normalised(unicodedata.normalize("NFD", f" «{word}»، ")) == unicodedata.normalize("NFC", word)
    assert normalised("Don't,  Stop 7!") == "dont stop 7"
    assert normalised("A well-known and/or odd—sum,1,000") == "a well known and or odd sum 1000"
    assert error_sums(["عَلِمَ", "a b c"], ["عُلِمَ", ""]) == {
        "word_errors": 4,
        "words": 4,
        "character_errors": 6,
        "characters": 11,
    }


@pytest.mark.parametrize(
    ("suffix", "rate", "channels"), [("wav", 8000, 1), ("flac", 44100, 2), ("mp3", 48000, 2), ("ogg", 22050, 1)]
)
def test_any_format_rate_and_channels_give_the_same_sound(suffix, rate, channels):
    soundfile.write(path := Path(f"a.{suffix}"), np.stack([tone(1, 1, rate)] * channels, axis=1), rate)
    samples = resampled(*read_audio(path, "a", 30), 16_000)
    assert 16_000 <= len(samples) < 16_400 and np.abs(samples[:16_000] - tone(1, 1))[800:-800].max() < 0.06


@pytest.mark.parametrize(("name", "words", "language"), [("whisper", ARABIC, "Arabic"), ("wav2vec2", WORDS, "en")])
def test_it_learns_its_rates_are_jiwers_and_a_pipeline_hears_the_same(finetune, name, words, language, cli):
    import transformers

    keys = {"data.path": write_clips("own", words=words), "data.language": language, "train.eval_every": 0}
    result = finetune(name, keys | {"train.steps": 100 if name == "whisper" else 30, "train.keep": "all"})
    assert result.after["val_loss"] < result.before["val_loss"] / 2
    heard = {Path(one["input"]).name: one["text"] for one in cli("predict", "own", "--json").json["predictions"]}
    if name == "whisper":
        assert result.before["val_wer"] >= 1 and [heard[f"{n}.wav"] for n in range(3)] == words

    lines = [{"path": f"own/{n}.wav", "sentence": f"{words[n % 3].title()}! " + "on " * (n % 4)} for n in range(11)]
    Path("test.jsonl").write_text("\n".join(map(json.dumps, lines)))
    report = cli("eval", "--data", "test.jsonl", "train.micro_batch=4", "--json").json
    tidy = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveMultipleSpaces(), jiwer.Strip()])
    texts = tidy([line["sentence"] for line in lines]), tidy([heard[f"{n}.wav"] for n in range(11)])
    assert (report["val_wer"], report["val_cer"]) == (jiwer.wer(*texts), jiwer.cer(*texts))
    assert report["val_wer"] > 0 and "punctuation as a space" in report["normalisation"]

    trainkit.export(result, "out")
    theirs = transformers.pipeline("automatic-speech-recognition", "out", device="cpu")
    assert theirs(resampled(*read_audio(Path("own/1.wav"), "", 1), 16_000))["text"].strip() == heard["1.wav"]
    assert trainkit.load("out").predict("own/1.wav")[0]["text"] == heard["1.wav"]


def test_the_losses_are_transformers_own(finetune):
    import transformers

    from trainkit.config.load import load_config
    from trainkit.experiment.build import new_experiment

    for name in ("whisper", "wav2vec2"):
        shutil.rmtree("clips", ignore_errors=True)
        task = new_experiment(load_config(*finetune.setup(name))).task
        batch, processor = task.train_batch([0, 5], [0, 0]), transformers.AutoProcessor.from_pretrained(f"tiny-{name}")
        expected = 0
        for row in batch[2].tolist():
            samples = resampled(*read_audio(Path(f"clips/{row}.wav"), "", 1), 16_000)
            inputs = processor.feature_extractor(samples, sampling_rate=16_000, return_tensors="pt")
            if name == "whisper":
                processor.tokenizer.set_prefix_tokens("en", "transcribe", False)
                ids = torch.tensor([processor.tokenizer(" " + WORDS[row % 3]).input_ids])
                model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("tiny-whisper")
                labels = ids[:, 1:].masked_fill(torch.arange(ids.shape[1] - 1) < 3, -100)
                expected += model(**inputs, decoder_input_ids=ids[:, :-1], labels=labels).loss * (labels >= 0).sum()
            else:
                labels = torch.tensor([processor.tokenizer(WORDS[row % 3].upper()).input_ids])
                expected += transformers.AutoModelForCTC.from_pretrained("tiny-wav2vec2")(**inputs, labels=labels).loss
        assert task.loss(task.build_model().eval(), batch)[0].item() == pytest.approx(expected.item(), rel=1e-5)


def test_every_bad_clip_is_named(finetune):
    finetune.setup("whisper")
    with pytest.raises(InputError, match="Did you mean arabic"):
        finetune("whisper", {"data.language": "arabik"})
    soundfile.write("clips/1.wav", np.zeros(0), 8000)
    Path("clips/2.wav").write_bytes(b"")
    soundfile.write("clips/3.wav", tone(0, 2.5), 16_000)
    with pytest.raises(InputError, match=r"(?s)3 clips.*1.wav is empty.*2.wav cannot be read.*3.wav lasts over 1 s"):
        finetune("whisper")
    Path("clips/4.wav").unlink()
    with pytest.raises(InputError, match=r"metadata.csv:6: there is no file at .*4.wav"):
        finetune("whisper")
    Path("clips/metadata.csv").unlink()
    with pytest.raises(InputError, match="has no metadata.csv"):
        finetune("whisper")


def test_a_character_that_a_ctc_model_lacks_is_refused(finetune):
    with pytest.raises(InputError, match=r"metadata.csv:3: this model's vocabulary lacks '7'"):
        finetune("wav2vec2", {"data.path": write_clips("own", 3, ["Zero.", "7", "one"])})


def test_a_table_may_name_clips_anywhere_and_a_run_keeps_them(finetune):
    finetune.setup("whisper")
    Path("lists").mkdir()
    names = [f"..\\clips\\{n}.wav" if n % 2 else Path(f"clips/{n}.wav").resolve() for n in range(12)]
    Path("lists/a.csv").write_text(
        "Audio;Words\n" + "".join(f"{name};{WORDS[n % 3]}\n" for n, name in enumerate(names))
    )
    keys = {"data.path": "lists/a.csv", "data.label": "words", "train.steps": 3, "train.eval_every": 0}
    unbroken, paused = finetune("whisper", keys), finetune("whisper", keys, stop_at=1)
    shutil.rmtree("clips")
    shutil.rmtree("lists")
    assert trainkit.resume(paused).weights_sha256 == unbroken.weights_sha256
