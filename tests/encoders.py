"""Tiny random image, text and speech models that transformers makes, and data for them."""

import functools
import json
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import REPOSITORY, table_text
from tests.pretrained import TEMPLATE, _tokenizer

PHOTOS, TEXTS, SPEECH = (REPOSITORY / "configs" / f"{name}.yaml" for name in ("photos", "text_classifier", "speech"))
ENTITIES, EMBEDDING = (REPOSITORY / "configs" / f"{name}.yaml" for name in ("entities", "embedding"))
NAMES = ["Ada", "Bob Cy", "Dee"]
PLACES = ["Oslo", "Rome"]
WORDS = ["zero", "three", "don't"]
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def _vision(transformers, folder, name):
    settings = {
        "dinov2": _SIZES | {"image_size": 16, "patch_size": 8},
        "vit": _SIZES | {"image_size": 16, "patch_size": 8, "id2label": {0: "cat", 1: "dog", 2: "owl"}},
        "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 5},
    }[name]
    auto = transformers.AutoModel if name == "dinov2" else transformers.AutoModelForImageClassification
    model = auto.from_config(transformers.AutoConfig.for_model(name, **settings))
    for buffer_name, buffer in model.named_buffers():
        if "running" in buffer_name:
            buffer.uniform_(*((0.5, 1.5) if buffer_name.endswith("var") else (-0.2, 0.2)))
    model.save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
    processor = {"image_processor_type": "BitImageProcessor", "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | sizes))


def _text(transformers, folder, name):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens += ["win", "a", "free", "prize", "see", "you", "at", "lunch", "now", "today"]
    transformers.BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    settings = (
        _SIZES | {"classifier_dropout": 0}
        if name == "bert"
        else {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32}
    )
    config = transformers.AutoConfig.for_model(name, vocab_size=16, initializer_range=0.3, **settings)
    auto = transformers.AutoModel if name == "bert" else transformers.AutoModelForMaskedLM
    auto.from_config(config).save_pretrained(folder)


def _speller(transformers, folder, name):
    """A text encoder that knows a few words, and spells any other."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "met", "in", "we", "ada", "bob", "cy", "os", "rome"]
    characters = string.ascii_lowercase + string.digits
    tokens += [*characters, *(f"##{character}" for character in characters), *".,:?"]
    transformers.BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    config = transformers.BertConfig(vocab_size=len(tokens), initializer_range=0.1, **_SIZES | {"hidden_size": 32})
    transformers.AutoModel.from_config(config).save_pretrained(folder)


def _whisper(transformers, folder, _):
    from tokenizers.pre_tokenizers import ByteLevel

    tokenizer = transformers.WhisperTokenizer({one: n for n, one in enumerate(sorted(ByteLevel.alphabet()))}, [])
    special = ["startoftranscript", "en", "ar", "translate", "transcribe", "notimestamps"]
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in special]})
    tokenizer.save_pretrained(folder)
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in ["endoftext", *special]}
    ends = {f"{key}_token_id": ids["endoftext"] for key in ("bos", "eos", "pad")}
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=32,
        max_source_positions=50,
        max_target_positions=40,
        init_std=0.1,
        begin_suppress_tokens=None,
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
        **ends,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "ar")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        max_length=24,
        **ends,
    )
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)


def _ctc(transformers, folder, _):
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    convolutions = {"conv_dim": [16] * 3, "conv_stride": [8, 8, 5], "conv_kernel": [16, 8, 5]}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=len(tokens), **_SIZES, **convolutions, **positions)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)


def _causal(transformers, folder, name):
    options = {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 6, "max_position_embeddings": 64}
    ends = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(name, vocab_size=320, initializer_range=0.3, **_SIZES, **options, **ends)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=_tokenizer(puts_first=True), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


_MAKERS = {
    "whisper": _whisper,
    "wav2vec2": _ctc,
    "bert": _text,
    "distilbert": _text,
    "entities": _speller,
    "embedding": _speller,
}
_MAKERS |= dict.fromkeys(["dinov2", "vit", "resnet"], _vision)


@pytest.fixture(scope="session")
def _made_encoder(tmp_path_factory):
    @functools.cache
    def make(name):
        import transformers

        torch.manual_seed(0)
        _MAKERS.get(name, _causal)(transformers, folder := tmp_path_factory.mktemp(name), name)
        return folder

    return make


@pytest.fixture
def tiny_model(_made_encoder, tmp_path):
    """Gives a Hugging Face folder of the test's own, by its model_type."""
    return lambda name: shutil.copytree(_made_encoder(name), tmp_path / f"tiny-{name}", dirs_exist_ok=True)


def write_photos(folder="photos", count=10):
    """Noise of differing sizes, tinted by its class."""
    draws = np.random.default_rng(0)
    for channel, label in enumerate(["red", "green"]):
        Path(folder, label).mkdir(parents=True)
        for number in range(count):
            pixels = draws.integers(0, 100, (24 + number % 50, 30, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(Path(folder, label, f"{number}.png"))
    return folder


def write_messages(path="messages.csv", count=60):
    starts = ["see you at lunch", "win a free prize"]
    rows = [
        [
            f"m{n}",
            starts[n % 2] + " now" * (n % 7) + " today" * (n % 5),
            ["ham", "spam"][n % 2],
            500 + 40 * (n % 2) + n / 50,
        ]
        for n in range(count)
    ]
    Path(path).write_text(table_text([["id", "body", "label", "score"], *[list(map(str, row)) for row in rows]]))
    return path


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def meeting(number):
    """A text with a name and a place."""
    name, place, start = NAMES[number % 3], PLACES[number % 2], f"{number} we met "
    text = f"{start}{name} in {place}."
    spans = [(len(start), name, "name"), (len(text) - len(place) - 1, place, "place")]
    return {
        "text": text,
        "entities": [{"start": at, "end": at + len(words), "label": label} for at, words, label in spans],
    }


def write_entities(path="entities.jsonl", count=60):
    return write_lines(path, map(meeting, range(count)))


def write_pairs(path="pairs.jsonl", count=120):
    """A query and its document spell the same word, in other letters."""
    draws = np.random.default_rng(0)
    codes = [draws.permutation(10)[:4] for _ in range(count)]
    spelt = ([" ".join(letters[n] for n in code) for letters in ("abcdefghij", "0123456789")] for code in codes)
    return write_lines(path, ({"anchor": f"{anchor} ?", "positive": positive} for anchor, positive in spelt))


def tone(word, seconds=0.4, rate=16_000):
    return 0.5 * np.sin(2 * np.pi * (300 + 700 * word) * np.arange(int(seconds * rate)) / rate).astype(np.float32)


def write_with_ffmpeg(path, samples, codec, rate=48_000):
    import av

    with av.open(str(path), "w") as media:
        stream = media.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.asarray(samples, np.float32)[None], "fltp", "mono")
        frame.rate = rate
        media.mux(stream.encode(frame))
        media.mux(stream.encode(None))
    return Path(path)


def write_clips(folder="clips", count=24, words=WORDS):
    """Each word is a tone of its own pitch."""
    import soundfile

    Path(folder).mkdir(parents=True)
    rows = [["file_name", "text", "speaker"]]
    for number in range(count):
        soundfile.write(Path(folder, f"{number}.wav"), tone(number % 3, 0.4 + number % 100 / 200, 8000), 8000)
        rows.append([f"{number}.wav", words[number % 3], ["ann", "bo"][number % 2]])
    Path(folder, "metadata.csv").write_text(table_text(rows), "utf-8")
    return folder


def overrides_for(name, folder):
    """A shipped config, and the keys with which a tiny model learns its data in a few steps."""
    if name in ("whisper", "wav2vec2"):
        config, keys = SPEECH, {"data.path": write_clips(), "data.language": "en"}
    elif name == "entities":
        config, keys = ENTITIES, {"data.path": write_entities()}
    elif name == "embedding":
        config, keys = EMBEDDING, {"data.path": write_pairs()}
    elif name in ("bert", "distilbert"):
        config, keys = TEXTS, {"data.path": write_messages()}
    else:
        config, keys = PHOTOS, {"data.path": write_photos()}
    return config, keys | {
        "model.pretrained": folder,
        "optim.lr": 0.01,
        "train.batch": 8,
        "train.steps": 12,
        "device": "cpu",
    }


@pytest.fixture
def finetune(tiny_model):
    """Trains a tiny model with its shipped config. The data is written on the first call."""
    import trainkit

    setups = functools.cache(lambda name: overrides_for(name, tiny_model(name)))

    def train(name, keys=None, **options):
        config, usual = setups(name)
        return trainkit.train(config, usual | (keys or {}), **options)

    train.setup = setups
    return train
