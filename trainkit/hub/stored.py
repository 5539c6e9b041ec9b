"""`StoredModel`, a model on disk in a run or a Hugging Face folder, and the reader for Hugging Face folders."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from trainkit.base.errors import InputError
from trainkit.base.files import json_object
from trainkit.config.model import ModelConfig
from trainkit.data import fitted, transformers_files
from trainkit.data.encoder import tagging
from trainkit.data.fitted import Fitted
from trainkit.data.io.json_files import checked_text
from trainkit.data.io.text_files import small_text
from trainkit.data.text import prompting, tokenizer
from trainkit.data.text.prompting import Prompting
from trainkit.data.text.tokenizer import Tokenizer
from trainkit.hub import transformers_folder
from trainkit.hub.model_config import format_of, from_hugging_face
from trainkit.hub.weights import Weights
from trainkit.models.families import meta_model
from trainkit.training import calibration

CONFIG = "config.json"
GENERATION = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEMPLATE = "chat_template.jinja"
SMALL_FILES = [CONFIG, GENERATION, tokenizer.FILE, TOKENIZER_CONFIG, "special_tokens_map.json", TEMPLATE, INDEX]

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
_DERIVED = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")  # buffers that old files include


@dataclass(frozen=True)
class StoredModel:
    name: str  # a Hub name, or a folder's absolute path
    revision: str | None  # the Hub's commit, or the name of the run's checkpoint
    config: ModelConfig
    shapes: dict[str, Any]
    weights: Weights  # with any adapters merged in
    assets: dict[str, bytes]  # the tokenizer and the prompting, or the labels, as a checkpoint holds them
    task_kind: str = "next_token"
    data: dict[str, Any] = field(default_factory=dict)  # the keys under `data` for its inputs, unless they are text
    context: int | None = None  # the tokens at which its makers cut a text, if they say

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.assets[tokenizer.FILE].decode())

    @property
    def prompting(self) -> Prompting:
        return Prompting.from_bytes(self.assets[prompting.FILE])


def small_files(folder: Path, name: str) -> list[str]:
    """The patterns of all that the model needs beside its weights. A model that is not supported is refused here."""
    if read_config(folder, name):
        return SMALL_FILES
    own = [fitted.FILE, calibration.FILE, tagging.FILE]  # of trainkit's exports
    return [*SMALL_FILES, *own, *transformers_folder.task_of(_json(folder / CONFIG), name)[1]]


def read_config(folder: Path, name: str) -> ModelConfig | None:
    """None for a model that transformers builds."""
    if not (folder / CONFIG).is_file():
        if (folder / "adapter_config.json").is_file():
            raise InputError(f"{name} holds only a peft adapter. Merge it into its base model, and give that folder.")
        raise InputError(f"{name} is neither a run nor a Hugging Face model: it has no manifest.json and no {CONFIG}.")
    return from_hugging_face(_json(folder / CONFIG), name)


def weight_files(folder: Path, name: str) -> list[str]:
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    listed = _json(folder / INDEX).get("weight_map")
    names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not names or not all(re.fullmatch(r"[\w.-]+\.safetensors", file) for file in names):
        raise InputError(f"The {INDEX} of {name} should list the safetensors files in the same folder.")
    return names


def read_folder(folder: Path, name: str, revision: str | None) -> StoredModel:
    config = read_config(folder, name)
    paths = [folder / file for file in weight_files(folder, name)]
    if config is None:
        return _read_with_transformers(folder, name, revision, paths)
    _require_files([*paths, folder / tokenizer.FILE], name)
    shapes = {"vocab_size": config.vocab_size or 0}
    weights = _with_our_names(Weights.in_files(*paths), config)
    if unsupported := next(
        (tensor for tensor in weights.locations.values() if tensor.dtype not in ("F32", "F16", "BF16")), None
    ):
        raise InputError(
            f"{name} has {unsupported.name} as {unsupported.dtype}. trainkit reads float32, float16 and bfloat16."
        )
    embedding = format_of(config).embedding
    head = weights.locations.pop("lm_head.weight", None) if config.tie_embeddings else None
    if (
        head
        and weights.locations.setdefault(embedding, head) != head
        and not torch.equal(head.read(), weights[embedding])
    ):
        weights.locations["lm_head.weight"], config.tie_embeddings = head, False  # as transformers does
    if mismatch := weights.mismatch(meta_model(config, shapes)):
        raise InputError(f"The weights of {name} do not fit its {CONFIG}. Tensors {mismatch}.")
    return StoredModel(name, revision, config, shapes, weights, _language_assets(folder, name, shapes["vocab_size"]))


def _read_with_transformers(folder: Path, name: str, revision: str | None, paths: list[Path]) -> StoredModel:
    files = transformers_folder.read_files(folder, _json(folder / CONFIG), name)
    _require_files([*paths, folder / tokenizer.FILE] if files.task == "causal" else paths, name)
    config = transformers_folder.model_config(files)
    task_kind, data = transformers_folder.data_keys(files)
    shapes = files.shapes()
    assets = {transformers_files.FILE: files.to_bytes()}
    if config.vocab_size:
        shapes["vocab_size"] = config.vocab_size
        assets |= _language_assets(folder, name, config.vocab_size)
    elif files.task == "entities":
        assets[tagging.FILE] = transformers_folder.own_tagging_file(folder, files)
        shapes |= {"classes": len(files.labels), "keeps_head": True}
    elif labels_file := transformers_folder.own_labels_file(folder, files, config.longest):
        assets[fitted.FILE] = labels_file
        if (folder / calibration.FILE).is_file():
            assets[calibration.FILE] = (folder / calibration.FILE).read_bytes()
        stored = Fitted.from_assets(assets)
        task_kind = transformers_folder.objective_of(files) or task_kind
        shapes |= {"input_shape": stored.preprocessor.to_json()["shape"], "keeps_head": True}
        if stored.target:
            shapes |= {"outputs": 1, "target": stored.target.to_json()}
            data = data | {"label": stored.target.name}
        else:
            shapes["classes"] = len(stored.labels)
    weights = Weights.in_files(*paths)
    if _json(folder / CONFIG)["model_type"] in transformers_folder.TEXT_PART_ONLY:
        weights = Weights({key.replace("language_model.", ""): place for key, place in weights.locations.items()})
    return StoredModel(
        name, revision, config, shapes, weights, assets, task_kind, data, files.sentence_settings.context
    )


def _require_files(paths: list[Path], name: str) -> None:
    if missing := next((path for path in paths if not path.is_file()), None):
        raise InputError(
            f"{name} has no {missing.name}. trainkit reads safetensors and tokenizer.json, and never a pickle. "
            "Load it in transformers, and save it again with save_pretrained."
        )


def _language_assets(folder: Path, name: str, vocab_size: int) -> dict[str, bytes]:
    definition, prefix = tokenizer.pretrained_definition(folder / tokenizer.FILE)
    own = Tokenizer(definition)
    prompts = _prompting(folder, own, prefix)
    if own.vocab_size > vocab_size:
        definition = _without_unused_tokens(definition, prompts, vocab_size)
        if Tokenizer(definition).vocab_size > vocab_size:
            raise InputError(
                f"The tokenizer of {name} has {own.vocab_size:,} tokens, and its model only {vocab_size:,}."
            )
    return {tokenizer.FILE: definition.encode(), prompting.FILE: prompts.to_bytes()}


def _without_unused_tokens(definition: str, prompts: Prompting, vocab_size: int) -> str:
    """Gemma 3's text models have no row for their tokenizer's image token. Its spelling becomes ordinary text."""
    spec = json.loads(definition)
    used = [prompts.start_token, *prompts.prefix, *prompts.stop_tokens]

    def is_kept(token: dict[str, Any]) -> bool:
        is_used = token["id"] in used or token["content"] in (prompts.chat_template or "")
        return token["id"] < vocab_size or is_used or not token["special"]

    return json.dumps(spec | {"added_tokens": list(filter(is_kept, spec["added_tokens"]))}, ensure_ascii=False)


def _with_our_names(weights: Weights, config: ModelConfig) -> Weights:
    """Add the prefix, such as `model.`, that is missing from the names of a model saved without its head."""
    trunk = format_of(config).trunk
    kept = {name: location for name, location in weights.locations.items() if not _DERIVED.fullmatch(name)}
    return replace(weights, locations={n if n.startswith((trunk, "lm_head.")) else trunk + n: kept[n] for n in kept})


def _prompting(folder: Path, own: Tokenizer, prefix: list[int]) -> Prompting:
    settings = _json(folder / "special_tokens_map.json") | _json(folder / TOKENIZER_CONFIG)
    generation = _json(folder / CONFIG) | _json(folder / GENERATION)

    def ids(key: str) -> list[int]:
        listed = value if isinstance(value := generation.get(key), list) else [value]
        return [token for token in listed if type(token) is int and 0 <= token < own.vocab_size]

    contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    special = {key: value for key, value in contents.items() if key.endswith("_token") and isinstance(value, str)}
    end = own.backend.token_to_id(special.get("eos_token", ""))
    never = ids("suppress_tokens")
    stops = [token for token in dict.fromkeys([*ids("eos_token_id"), end]) if token is not None and token not in never]
    template = settings.get("chat_template")
    if (folder / TEMPLATE).is_file():
        template = small_text(folder / TEMPLATE)
    elif isinstance(template, list):  # several, by name
        template = next(
            (entry.get("template") for entry in template if isinstance(entry, dict) and entry.get("name") == "default"),
            None,
        )
    start = [*prefix, *ids("bos_token_id"), *stops, 0][0]
    has_template = isinstance(template, str) and template.strip()
    sampling = {key: generation[key] for key in _SAMPLING if type(generation.get(key)) in (bool, int, float)}
    return Prompting(start, stops, never, prefix, special, template if has_template else None, sampling)


def _json(path: Path) -> dict[str, Any]:
    settings = json_object(small_text(path), str(path)) if path.is_file() else {}
    checked_text(json.dumps(settings, ensure_ascii=False), path.name, str(path))  # JSON can escape a lone surrogate
    return settings
