"""A Hugging Face config.json to and from `ModelConfig`, through the family that knows its `model_type`."""

from trainkit.base.errors import InputError
from trainkit.config.load import load_config
from trainkit.config.model import ModelConfig
from trainkit.models.families import FAMILIES, family_of
from trainkit.models.lm.hf_config import HuggingFaceFormat, Json, refuse_others


def from_hugging_face(given: Json, name: str) -> ModelConfig | None:
    """None if no built-in family knows its `model_type`."""
    formats = {kind: family.hugging_face for kind, family in FAMILIES.items() if family.hugging_face}
    kinds = {model_type: kind for kind, known in formats.items() for model_type in known.classes}
    if not isinstance(model_type := given.get("model_type"), str):
        raise InputError(f"The config.json of {name} names no model_type, so it is not a Hugging Face model.")
    if model_type not in kinds:
        return None
    known = formats[kinds[model_type]]
    refuse_others(given, "architectures", known.classes[model_type], name)
    if "AutoModelForCausalLM" in str(given.get("auto_map")):
        raise InputError(f"{name} has an auto_map, so it needs custom code, which trainkit does not run.")
    keys = known.read_config(given, name) | {"kind": kinds[model_type], "context": 1}
    try:
        return load_config({"model": keys}).model
    except InputError as error:
        raise InputError(f"The config.json of {name} is not supported. In trainkit's own keys:\n{error}") from None


def to_hugging_face(config: ModelConfig, vocab_size: int) -> Json:
    theirs = format_of(config).write_config(config, vocab_size)
    return {"architectures": [format_of(config).classes[theirs["model_type"]]], **theirs}


def format_of(config: ModelConfig) -> HuggingFaceFormat:
    known = family_of(config).hugging_face
    assert known, "transformers has no class for this model"
    return known
