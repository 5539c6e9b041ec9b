"""Recordings of any length, their times and subtitles; languages; and keeping what Whisper knew."""

import itertools
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import trainkit
from tests.encoders import SPEECH, WORDS, tone, write_with_ffmpeg
from tests.serving.conftest import head  # noqa: F401 (a fixture)
from trainkit.data.audio.pauses import pieces
from trainkit.models.hf.alignment import token_starts
from trainkit.tasks.speech.error_rates import error_sums
from trainkit.tasks.speech.subtitles import Word, segments_of, subtitles

RATE = 16_000


def bursts(draws, count, loudness=1.0):
    """Words of 0.2 to 0.6 s, with short gaps and a few long pauses. Also returns each one's first and last sample."""
    parts, spans, position = [], [], 0
    for _ in range(count):
        word = loudness * draws.uniform(0.05, 1) * tone(1, draws.uniform(0.2, 0.6))
        gap = np.zeros(int(RATE * (draws.uniform(3, 50) if draws.random() < 0.03 else draws.uniform(0.12, 0.3))))
        parts += [word, gap]
        spans.append((position, position + len(word)))
        position += len(word) + len(gap)
    return (np.concatenate(parts) + draws.normal(0, loudness / 1000, position)).astype(np.float32), spans


@pytest.mark.parametrize(("seed", "loudness"), [(0, 1), (1, 1), (2, 0.03)])
def test_each_word_is_whole_in_exactly_one_piece_and_long_silences_are_in_none(seed, loudness):
    samples, spans = bursts(np.random.default_rng(seed), 300, loudness)
    found = [piece for some, _ in pieces(np.array_split(samples, 400), RATE, 30) for piece in some]
    ranges = [(round(piece.start * RATE), round(piece.start * RATE) + len(piece.samples)) for piece in found]
    assert all(np.array_equal(piece.samples, samples[slice(*own)]) for piece, own in zip(found, ranges, strict=True))
    assert all(sum(start <= first and last <= end for start, end in ranges) == 1 for first, last in spans)
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(ranges))
    assert max(piece.seconds for piece in found) <= 30 and sum(piece.seconds for piece in found) < 300 * 0.75


def test_the_alignment_finds_each_tokens_frames():
    starts = [0, 9, 20, 31, 55]
    scores = torch.randn(3, 5, 70)
    for token, (start, end) in enumerate(itertools.pairwise([*starts, 70])):
        scores[:, token, start:end] += 6
    assert token_starts(scores) == pytest.approx(starts, abs=1)


def test_a_mark_after_a_space_stays_with_its_word():
    words = [Word(" Vous", 0, 1), Word(" ?", 2, 2.1), Word(" »", 2.1, 2.2), Word(" Oui", 2.9, 3)]
    assert segments_of(words) == [{"start": 0, "end": 1, "text": "Vous ? »"}, {"start": 2.9, "end": 3, "text": "Oui"}]


def test_subtitles_are_short_and_hold_text_as_text():
    said = [" Dr.", " Lee", " said", " <b>", " -->", " hello.", *[" word"] * 30]
    segments = segments_of([Word(text, 3599 + n / 4, 3599.2 + n / 4) for n, text in enumerate(said)])
    assert [len(segment["text"].split()) for segment in segments] == [6, 15, 15]
    assert subtitles(segments, "srt").startswith("1\n00:59:59,000 --> 01:00:00,450\nDr. Lee said <b> -> hello.\n\n2\n")
    assert subtitles(segments, "vtt").startswith(
        "WEBVTT\n\n00:59:59.000 --> 01:00:00.450\nDr. Lee said &lt;b&gt; --&gt;"
    )


def recording(count):
    """A word every second, and three seconds of silence in place of the third."""
    slots = [np.pad(tone(n % 3, 0.3), (800, 10_400)) for n in range(count)]
    return np.concatenate([*slots[:2], np.zeros(3 * RATE), *slots[2:]])


@pytest.mark.lengthy
def test_a_long_recording_is_transcribed_by_predict_and_the_server(finetune, cli, head):  # noqa: F811
    result = finetune("whisper", {"train.steps": 100, "train.eval_every": 0, "train.rehearsal": 0})
    write_with_ffmpeg("long.m4a", recording(12), "aac", RATE)
    [heard] = cli("predict", "long.m4a", "--json").json["predictions"]
    assert heard["duration"] == pytest.approx(15, abs=0.2) and heard["language"] == "en"
    assert set(heard["text"].split()) <= set(WORDS) and len(heard["words"]) == 12
    for word, second in zip(heard["words"], [0, 1, *range(5, 15)], strict=True):
        assert second - 0.6 <= word["start"] <= word["end"] <= second + 1

    client = head(result.run_dir).openai.audio.transcriptions
    for form in ("srt", "vtt"):
        served = client.create(model="", file=Path("long.m4a"), response_format=form)
        assert served == cli("predict", "long.m4a", f"--{form}").out == subtitles(heard["segments"], form)
    both = ["word", "segment"]
    verbose = client.create(
        model="", file=Path("long.m4a"), response_format="verbose_json", timestamp_granularities=both
    )
    assert [word.model_dump() for word in verbose.words] == heard["words"]
    assert [segment.text for segment in verbose.segments] == [segment["text"] for segment in heard["segments"]]
    soundfile.write("silence.wav", np.zeros(5 * RATE), RATE)
    assert client.create(model="", file=Path("silence.wav")).text == ""
    assert "Subtitles are for one recording" in cli("predict", "clips", "--srt", status=2).err


@pytest.mark.lengthy
def test_a_ctc_models_memory_does_not_grow_with_the_recording(tiny_model):
    model = trainkit.load(tiny_model("wav2vec2"))
    peaks = []
    for seconds in (1, 100, 500):
        soundfile.write("a.wav", recording(seconds), RATE)
        tracemalloc.start()
        [heard] = model.predict("a.wav", ["train.micro_batch=1"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1] and heard["words"][-1]["end"] > 490


def test_the_language_comes_from_a_column_or_from_the_clips(finetune, capsys):
    finetune.setup("whisper")
    header, *lines = Path("clips/metadata.csv").read_text().splitlines()
    Path("both.csv").write_text(
        f"{header},locale\n" + "".join(f"clips/{line},{['en', 'ar'][n % 2]}\n" for n, line in enumerate(lines))
    )
    keys = {
        "data.language": None,
        "data.split": "random",
        "train.eval_every": 0,
        "train.rehearsal": 0,
    }
    both = finetune("whisper", keys | {"data.path": "both.csv", "train.steps": 1})
    assert "in Arabic, English" in capsys.readouterr().err and trainkit.load(both).processor.language is None

    detected = finetune("whisper", keys | {"train.steps": 1})
    name = {"en": "English", "ar": "Arabic"}[trainkit.load(detected).config.data.language]
    assert f"The clips seem to be in {name}" in capsys.readouterr().err


@pytest.mark.lengthy
def test_rehearsal_holds_the_model_near_its_start_on_other_sounds_and_resumes_exactly(finetune):
    keys = {"train.steps": 30, "train.eval_every": 0, "optim.lr": 0.003}
    kept, free = (finetune("whisper", keys | {"train.rehearsal": weight}) for weight in (2, 0))
    sweeps = [np.sin(np.arange(RATE) ** 2 / scale).astype(np.float32) for scale in (3e4, 1e5, 3e5)]

    def log_probs(name):
        loaded = trainkit.load(name)
        encoded = torch.stack(
            loaded.model.encode(torch.from_numpy(np.stack(list(map(loaded.processor.features, sweeps)))))
        )
        return loaded.model.log_probs(encoded, loaded.model.targets([[5, 90, 33, 71]] * 3, ["en"] * 3)).detach()

    base = log_probs("tiny-whisper")
    near, far = ((base.exp() * (base - log_probs(run))).sum() for run in (kept, free))
    assert near < 0.7 * far
    paused = finetune("whisper", keys, stop_at=9)
    shutil.rmtree("experiments/data")
    assert trainkit.resume(paused).weights_sha256 == kept.weights_sha256


def test_prepare_shows_each_clips_length_and_level(finetune, cli):
    config, keys = finetune.setup("whisper")
    shown = cli("prepare", config, *(f"{key}={value}" for key, value in keys.items()), "--show", 3, "--json").json[
        "shown"
    ]
    assert len(shown) == 3 and 0.4 <= shown[0]["seconds"] < 0.55
    assert (shown[0]["peak_db"], shown[0]["mean_db"]) == pytest.approx((-6, -9), abs=0.5)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="it needs espeak-ng")
def test_the_real_whisper_finds_german_times_a_long_recording_and_hears_nothing_in_noise():
    german = ["das Wetter ist heute sehr schön", "wir fahren morgen in die Stadt", "der Zug kommt um acht Uhr"]
    Path("clips").mkdir()
    for number, text in enumerate(german):
        subprocess.run(["espeak-ng", "-v", "de", "-w", f"clips/{number}.wav", text], check=True)
        Path(f"clips/{number}.txt").write_text(text, "utf-8")
    assert trainkit.load(trainkit.train(SPEECH, data="clips")).config.data.language == "de"

    sentences = ["Please remember to water the plants in the morning.", "Could you send me the report by Friday?"] * 4
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", "a.wav", " ".join(sentences[:2])], check=True)
    speech, rate = soundfile.read("a.wav")
    soundfile.write("long.wav", np.tile(np.pad(speech, (0, 12 * rate - len(speech))), 4), rate)
    swell = np.random.default_rng(0).normal(0, 0.05, 12 * RATE) * (1.1 + np.sin(np.arange(12 * RATE) / RATE))
    soundfile.write("noise.wav", swell, RATE)
    model = trainkit.load("openai/whisper-tiny")
    [heard] = model.predict("long.wav")
    assert error_sums([" ".join(sentences)], [heard["text"]])["word_errors"] <= 8
    assert [segment["start"] for segment in heard["segments"][::2]] == pytest.approx([0, 12, 24, 36], abs=0.4)
    assert model.predict("noise.wav")[0]["text"] == ""
