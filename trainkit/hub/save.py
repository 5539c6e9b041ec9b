"""Writing Hugging Face folders: a language model's tokenizer, and any network that transformers built."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
import torch

from trainkit.base.extras import quiet_transformers
from trainkit.base.files import json_bytes, read_json
from trainkit.config.objectives import OBJECTIVES
from trainkit.config.schema import Config
from trainkit.data import fitted
from trainkit.data.audio.preprocessor import SpeechProcessor
from trainkit.data.encoder import tagging
from trainkit.data.fitted import Fitted
from trainkit.data.text import prompting as promptings
from trainkit.data.text import tokenizer
from trainkit.data.text.prompting import Prompting
from trainkit.data.text.tokenizer import Tokenizer
from trainkit.data.transformers_files import TEXT_TASKS, TransformersFiles
from trainkit.hub import stored
from trainkit.models.hf.base import TransformersModel
from trainkit.models.lora import merge_adapters


def write_tokenizer(folder: Path, assets: Mapping[str, bytes], longest: int) -> None:
    """The generic class takes tokenizer.json as it is. A model-specific class would rebuild it in its own way."""
    own = Tokenizer(assets[tokenizer.FILE].decode())
    prompting = Prompting.from_bytes(assets[promptings.FILE])
    if prompting.prefix:
        first = [(own.backend.id_to_token(token), token) for token in prompting.prefix]
        own.backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*(text for text, _ in first), "$A"], special_tokens=list(dict.fromkeys(first))
        )
    (folder / tokenizer.FILE).write_bytes(own.backend.to_str().encode())
    end: dict[str, Any] = {} if own.end_of_text is None else {"eos_token": own.decode([own.end_of_text])}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_max_length": longest,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    (folder / stored.TOKENIZER_CONFIG).write_bytes(json_bytes(settings | end | prompting.special_tokens))
    if prompting.chat_template:
        (folder / stored.TEMPLATE).write_bytes(prompting.chat_template.encode())


def save_pretrained(
    model: TransformersModel, config: Config, assets: Mapping[str, bytes], folder: Path, dtype: str, one_file: bool
) -> None:
    """It changes `model`: its adapters are merged, and it is cast to `dtype`."""
    files = TransformersFiles.from_assets(assets)
    network = model.network
    assert files
    if files.task == "embedding":
        files = files.with_sentence_settings(replace(files.sentence_settings, context=config.model.context))
    files.write(folder)
    merge_adapters(model)
    for norm in model.batch_norms():
        norm.register_buffer("num_batches_tracked", norm.num_batches_tracked)
    if fitted.FILE in assets:
        own = Fitted.from_assets(assets)
        _name_outputs(model, [own.target.name] if own.target else own.labels, OBJECTIVES[config.task_kind].problem_type)
        (folder / fitted.FILE).write_bytes(assets[fitted.FILE])
    elif tagging.FILE in assets:
        _name_outputs(model, tagging.Tagging.from_assets(assets).tags, None)
        (folder / tagging.FILE).write_bytes(assets[tagging.FILE])
    elif tokenizer.FILE in assets:
        write_tokenizer(folder, assets, config.model.longest)
        network.generation_config.eos_token_id = Prompting.from_bytes(assets[promptings.FILE]).stop_tokens or None
    elif config.data.kind == "audio" and (language := SpeechProcessor(files, config.data.language).language):
        network.generation_config.update(forced_decoder_ids=None)
        network.generation_config.language = language
        network.generation_config.task = "transcribe"
    if files.task in TEXT_TASKS.values():  # so that `truncation=True` cuts a text where training did
        settings = read_json(folder / stored.TOKENIZER_CONFIG) | {"model_max_length": config.model.context}
        (folder / stored.TOKENIZER_CONFIG).write_bytes(json_bytes(settings))
    with quiet_transformers():
        network.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="1000GB" if one_file else "5GB")
    usual_mode = (folder / stored.CONFIG).stat().st_mode  # safetensors creates owner-only files
    for path in folder.glob("*.safetensors"):
        path.chmod(usual_mode)


def _name_outputs(model: TransformersModel, names: list[str], problem_type: str | None) -> None:
    """transformers applies the activation that `problem_type` names."""
    settings = model.network.config
    settings.problem_type = problem_type
    settings.id2label = dict(enumerate(names))
    settings.label2id = {name: index for index, name in enumerate(names)}
