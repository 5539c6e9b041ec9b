"""A Hugging Face folder whose network transformers builds: what the model is for, and its small files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkit.base.errors import InputError
from trainkit.base.extras import quiet_transformers, require_extra
from trainkit.config.load import load_config
from trainkit.config.model import ModelConfig
from trainkit.config.objectives import OBJECTIVES
from trainkit.data import fitted, sentence_files
from trainkit.data.encoder import tagging
from trainkit.data.fitted import Fitted
from trainkit.data.image.preprocessor import BackbonePreprocessor
from trainkit.data.io.text_files import small_text
from trainkit.data.text.preprocessor import TextPreprocessor
from trainkit.data.transformers_files import CONFIG, GENERATION, TEXT_TASKS, TransformersFiles

_TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
_TOKENIZER += ["vocab.json", "vocab.txt", "merges.txt", "normalizer.json"]
_PREPROCESSOR = ["preprocessor_config.json", "processor_config.json"]
_FILES = {
    "causal": [],  # trainkit reads its tokenizer itself
    "image": _PREPROCESSOR,
    "text": [*_TOKENIZER, *sentence_files.FILES],
    "entities": _TOKENIZER,
    "whisper": [*_PREPROCESSOR, *_TOKENIZER],
    "ctc": [*_PREPROCESSOR, *_TOKENIZER],
}
_DATA = {
    "causal": ("next_token", {}),
    "image": ("classification", {"kind": "images"}),
    "text": ("classification", {"kind": "table", "label": "label"}),
    "entities": ("entities", {"kind": "entities"}),
    "embedding": ("embedding", {"kind": "pairs"}),
    "whisper": ("transcription", {"kind": "audio"}),
    "ctc": ("transcription", {"kind": "audio"}),
}
_DEFAULT_POSITIONS = 2048  # for a language model whose config names no limit
# Models that also see images, and whose language model works by itself. Only that part is loaded.
TEXT_PART_ONLY = ("mistral3", "qwen3_5", "qwen3_5_moe")


def task_of(config: Mapping[str, Any], name: str) -> tuple[str, list[str]]:
    """What the model is for, and the patterns of the files that it needs beside its weights."""
    model_type = config["model_type"]
    architecture = str([*(config.get("architectures") or []), ""][0])
    is_speech = model_type == "whisper" or architecture.endswith("ForCTC")
    require_extra("speech" if is_speech else "transformers", f"{name}, a {model_type} model,")
    if config.get("quantization_config"):
        raise InputError(f"{name} has quantised weights. Use the model that it was made from.")
    with quiet_transformers() as transformers:
        names = transformers.models.auto.modeling_auto
    is_known = model_type in names.CONFIG_MAPPING_NAMES  # which leaves out custom code that this process registered
    code = config.get("auto_map") or {}
    if not is_known and {"AutoConfig", "AutoModelForCausalLM"} <= set(code):
        if "--" in str(code):
            raise InputError(f"{name} takes its custom code from another repository. Copy that code into its folder.")
        return "causal", [CONFIG, GENERATION, "*.py"]
    if is_speech and is_known:
        task = "whisper" if model_type == "whisper" else "ctc"
    elif (model_type in TEXT_PART_ONLY and architecture.endswith("ForConditionalGeneration") and is_known) or (
        architecture and names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type) == architecture
    ):
        task = "causal"
    elif model_type in names.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        task = "image"
    elif model_type in names.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_encoder_decoder"):
        task = "entities" if architecture.endswith("ForTokenClassification") else "text"
    else:
        raise InputError(
            f"{name} has the model_type {model_type!r}{f' and is a {architecture}' if architecture else ''}. trainkit "
            "takes causal language models, image and text encoders, Whisper, and speech models that have a CTC head."
            + ("" if is_known else f" transformers {transformers.__version__} does not know this one.")
        )
    return task, [CONFIG, GENERATION, *_FILES[task]]


def read_files(folder: Path, config: Mapping[str, Any], name: str) -> TransformersFiles:
    task, patterns = task_of(config, name)
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    if "*.py" in patterns and not any(path.suffix == ".py" for path in paths):
        raise InputError(f"{name} needs custom code, and has no Python files.")
    if task in TEXT_TASKS.values() and not any(path.name.startswith(("tokenizer.", "vocab.")) for path in paths):
        raise InputError(f"{name} has no tokenizer.json. Load its tokenizer in transformers, and save it there.")
    texts = {path.relative_to(folder).as_posix(): small_text(path) for path in paths}
    if sentence_files.MODULES in texts and "Classification" not in str(config.get("architectures")):
        task = "embedding"
        texts = sentence_files.with_known_prompts(texts, name)
    if config["model_type"] in TEXT_PART_ONLY and "text_config" in config:
        texts[CONFIG] = json.dumps(
            config["text_config"] | {key: config[key] for key in config.keys() & {"tie_word_embeddings"}}
        )
    with quiet_transformers() as transformers:
        return TransformersFiles(task, texts, transformers.__version__).for_task(task)


def model_config(files: TransformersFiles) -> ModelConfig:
    sizes = files.config | (files.config.get("text_config") or {})
    keys: dict[str, Any] = {"kind": "transformers", "width": sizes.get("hidden_size") or sizes.get("d_model")}
    positions = sizes.get("max_position_embeddings") or sizes.get("n_positions") or _DEFAULT_POSITIONS
    if files.task == "causal":
        keys |= {"context": 1, "positions": positions, "vocab_size": sizes.get("vocab_size") or _default_vocab(sizes)}
    elif files.task in TEXT_TASKS.values():
        reserved = 2 if sizes.get("pad_token_id") == 1 else 0  # RoBERTa counts positions from after its padding id
        keys |= {"context": 1, "positions": min(positions - reserved, files.tokenizer.model_max_length)}
    return load_config({"model": keys}).model


def _default_vocab(sizes: Mapping[str, Any]) -> int:
    with quiet_transformers() as transformers:
        return int(transformers.CONFIG_MAPPING[sizes["model_type"]]().vocab_size)


def data_keys(files: TransformersFiles) -> tuple[str, dict[str, Any]]:
    """Its task kind, and the keys under `data` for the files that it reads."""
    return _DATA[files.task]


def own_labels_file(folder: Path, files: TransformersFiles, context: int) -> bytes | None:
    """For a model that is ready to predict. trainkit's own exports hold the one that they were trained with."""
    if (folder / fitted.FILE).is_file() and b'"preprocessing"' in (stored := (folder / fitted.FILE).read_bytes()):
        return stored
    if len(files.labels) < 2 or objective_of(files) in (None, "regression"):
        return None
    if files.task == "image":
        return Fitted(BackbonePreprocessor.of_backbone(files), files.labels).to_bytes()
    return Fitted(TextPreprocessor.of_columns(files, context, ["text"], []), files.labels).to_bytes()


def own_tagging_file(folder: Path, files: TransformersFiles) -> bytes:
    """For an entity recogniser. trainkit's own exports hold the one that they were trained with."""
    stored = folder / tagging.FILE
    return stored.read_bytes() if stored.is_file() else tagging.Tagging(files.labels).to_bytes()


def objective_of(files: TransformersFiles) -> str | None:
    """That of its head."""
    return next((name for name, known in OBJECTIVES.items() if known.problem_type == files.problem_type), None)
