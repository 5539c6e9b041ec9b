"""LoRA adapters by themselves, as peft loads them."""

from dataclasses import replace
from pathlib import Path

from trainkit.base.files import json_bytes
from trainkit.config.schema import Config
from trainkit.exporters.source import ExportFormat, Source, check_written
from trainkit.exporters.transformers import write_model
from trainkit.hub.model_config import format_of
from trainkit.hub.save import write_tokenizer
from trainkit.hub.weights import Weights
from trainkit.models.families import family_of
from trainkit.models.lora import DOWN
from trainkit.runs.checkpoints.checkpoint import WEIGHTS
from trainkit.runs.folder import BASE
from trainkit.training.tensor_files import write_tensors


def _refusal(config: Config) -> str | None:
    if config.model.lora and family_of(config).hugging_face and not config.model.trainable:
        return None
    return "--adapter is for a GPT-2, Llama or Qwen model that trained only model.lora. Leave it out."


def _write(source: Source, folder: Path) -> None:
    model, trained = source.model, Weights.in_files(source.checkpoint.path / WEIGHTS)
    lora, base, revision = source.config.model.lora, source.config.model.pretrained, source.config.model.revision
    assert lora
    if (source.run.path / BASE).exists():  # peft cannot open a run, so the base is exported too
        (folder / "base").mkdir()
        write_model(folder / "base", replace(model, weights=Weights.in_files(source.run.path / BASE)), source.dtype)
        base, revision = str(source.out / "base"), None
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": [name.removesuffix(f".{DOWN}") for name in trained if name.endswith(DOWN)],
        "fan_in_fan_out": format_of(model.config).is_transposed,
        "bias": "none",
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_bytes(json_bytes(config))
    tensors = {f"base_model.model.{name}": trained[name] for name in trained}
    write_tensors(path := folder / "adapter_model.safetensors", tensors)
    write_tokenizer(folder, model.assets, model.config.longest)
    check_written(Weights.in_files(path), tensors, tensors)


FORMAT = ExportFormat(
    _write,
    _refusal,
    usage=lambda _: (
        """from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)"""
    ),
    card_header=lambda _: {"library_name": "peft", "pipeline_tag": "text-generation"},
)
