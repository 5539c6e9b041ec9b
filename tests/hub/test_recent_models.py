"""Recent models on tiny weights, against transformers. The slow tests use their real templates, from TRL."""

import json
import re
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import trainkit
from tests.hub.test_other_models import train
from tests.pretrained import TEMPLATE, _tokenizer, greedy, oracle, write_chats
from trainkit import InputError
from trainkit.data.chat.template import ChatTemplate

ASKED = [{"role": "user", "content": "the cat"}]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 300, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.3}
TEXT |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "max_position_embeddings": 2048}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [6.0] * 8, "rope_theta": 1e4}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MODELS = {
    "gemma3_text": TEXT | {"sliding_window": 6},
    "smollm3": TEXT | {"no_rope_layer_interval": 2},
    "gpt_oss": TEXT | {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 6},
    "phi3": TEXT | {"original_max_position_embeddings": 16, "rope_parameters": LONG_ROPE},
    "qwen3_5": {
        "text_config": TEXT | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
        "tie_word_embeddings": True,
    },
    "mistral3": {
        "text_config": TEXT | {"model_type": "ministral3"},
        "vision_config": SIZES | {"model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14},
        "tie_word_embeddings": False,
    },
}


def made(name, template=TEMPLATE, extra_tokens=()):
    """The folder, and transformers' model and tokenizer."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **json.loads(json.dumps(MODELS[name])))
    auto = (
        transformers.AutoModelForImageTextToText if "text_config" in MODELS[name] else transformers.AutoModelForCausalLM
    )
    auto.from_config(config).save_pretrained(name)
    backend = _tokenizer(puts_first=True)
    backend.add_special_tokens(list(extra_tokens))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(name)
    return Path(name).absolute(), auto.from_pretrained(name, dtype=torch.float32).eval(), tokenizer


def test_an_image_token_past_the_vocabulary_is_text_and_one_that_the_template_needs_is_refused():
    folder, model, tokenizer = made("gemma3_text", extra_tokens=["<image_soft_token>"])
    assert len(tokenizer) == model.config.vocab_size + 1
    ours = trainkit.load(folder)
    assert ours.chat(ASKED, 12, temperature=0) == greedy(model, tokenizer, ASKED, 12)
    assert ours.tokenizer.decode(ids := ours.tokenizer.encode("<image_soft_token>")) == "<image_soft_token>"
    assert max(ids) < model.config.vocab_size
    (folder / "chat_template.jinja").write_text(f"<image_soft_token>{TEMPLATE}")
    with pytest.raises(InputError, match="has 301 tokens, and its model only 300"):
        trainkit.load(folder)


@pytest.mark.parametrize(("name", "keys"), [("qwen3_5", {"lora": {"rank": 2}}), ("mistral3", {})])
def test_the_text_part_of_a_model_that_sees_images_chats_trains_and_exports(name, keys):
    folder, model, tokenizer = made(name)
    assert "ForConditionalGeneration" in (folder / "config.json").read_text()
    assert trainkit.load(folder).chat(ASKED, 12, temperature=0) == greedy(model, tokenizer, ASKED, 12)
    result = train(folder, keys)
    assert result.after["val_loss"] < result.before["val_loss"]
    trainkit.export(result, "out")
    ids = torch.arange(3, 33)[None]
    torch.testing.assert_close(oracle("out")[0](ids).logits, trainkit.load(result).model(ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("prompt", ["the cat", "the cat sat on a mat " * 6])
def test_a_reply_that_crosses_longropes_original_context_is_that_of_full_passes(prompt):
    folder, model, tokenizer = made("phi3")
    ids = tokenizer(prompt).input_ids
    for _ in range(30):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    assert tokenizer.eos_token_id not in ids
    assert f"<s>{prompt}" + trainkit.load(folder).sample(prompt, 30, temperature=0) == tokenizer.decode(ids)


def test_a_template_gets_todays_date_in_a_prompt_and_a_fixed_one_in_training():
    template = "{{ strftime_now('%Y-%m') }}"
    assert ChatTemplate("{{ 'now' if strftime_now is defined else 'its own' }}", {}).render(ASKED, True) == "its own"
    assert ChatTemplate(template, {}).render(ASKED, True) == "2025-01"
    ours = trainkit.load(made("smollm3", template)[0])
    assert ours.tokenizer.decode(ours.chat_ids(ASKED)) == f"{date.today():%Y-%m}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("gemma3_text", "gemma3"),
        ("smollm3", "smollm3"),
        ("gpt_oss", "gptoss"),
        ("phi3", "phi3_5"),
        ("qwen3_5", "qwen3_5_think"),
        ("mistral3", "mistral_medium_3_5"),
    ],
)
def test_with_its_real_template_it_replies_as_in_transformers_and_learns_chats(name, template):
    source = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{template}.jinja").read_text()
    source = re.sub(r"<end_of_turn>|<\|im_end\|>|<\|end\|>|<\|return\|>", "</s>", source)  # the tiny tokenizer's own
    folder, model, tokenizer = made(name, source)
    assert trainkit.load(folder).chat(ASKED, 12, temperature=0) == greedy(model, tokenizer, ASKED, 12)
    result = train(folder, {"context": 2048}, {"kind": "chat", "path": str(write_chats(Path("chats.jsonl")))})
    assert result.after["val_loss"] < result.before["val_loss"]
