import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import trainkit
from tests.helpers import prose
from tests.pretrained import FAMILIES, greedy, on_hub, oracle
from trainkit.models.families import family_of

IDS = torch.randint(300, (2, 100), generator=torch.Generator().manual_seed(0))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("variant", FAMILIES)
def test_each_family_computes_what_transformers_does(pretrained, cli, variant):
    folder = pretrained(variant)
    (theirs, tokenizer), ours = oracle(folder), trainkit.load(folder)
    with torch.no_grad():
        assert (ours.model(IDS) - theirs(IDS).logits).abs().max() < 1e-4
    assert family_of(ours.config).size(ours.config.model, {"vocab_size": 320}).parameters == theirs.num_parameters()
    text = cli("sample", folder, "--prompt", "the cat", "--tokens", 20, "--temperature", 0, "--json").json["text"]
    assert text == greedy(theirs, tokenizer, "the cat", 20)


def test_shards_in_bfloat16_load(pretrained):
    folder = pretrained("qwen3", torch.bfloat16, "20KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    with torch.no_grad():
        assert (trainkit.load(folder).model(IDS) - oracle(folder)[0](IDS).logits).abs().max() < 1e-4
    next(folder.glob("*00002-of*")).unlink()
    with pytest.raises(trainkit.InputError, match="has no model-00002"):
        trainkit.load(folder)


def test_the_first_gpt2_files_names_and_masks_load(pretrained):
    folder = pretrained("gpt2")
    expected = trainkit.load(folder).model(IDS)
    old = {
        name.removeprefix("transformer."): one.clone() for name, one in load_file(folder / "model.safetensors").items()
    }
    save_file(old | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}, folder / "model.safetensors")
    assert torch.equal(trainkit.load(folder).model(IDS), expected)


@pytest.mark.parametrize(
    ("variant", "change", "named"),
    [
        ("llama", {"model_type": "mistral"}, "mistral"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2, "short_factor": 0.7}}, "short_factor"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("llama", {"num_hidden_layers": 3}, "unexpected: model.layers.3"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(pretrained, cli, variant, change, named):
    edit(pretrained(variant) / "config.json", **change)
    assert named in cli("sample", f"tiny-{variant}", status=2).err


def test_a_mistake_in_a_settings_file_is_named_with_its_place(pretrained, cli):
    ((folder := pretrained("llama")) / "generation_config.json").write_text('{\n  "top_k": 1\n  "top_p": 1\n}')
    assert "generation_config.json is not a JSON object (line 3, column 3" in cli("sample", folder, status=2).err


def test_pickles_and_pointers_are_refused(pretrained, cli):
    folder = pretrained("llama")
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in cli("sample", folder, status=2).err
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "never a pickle" in cli("sample", folder, status=2).err


def test_eval_of_a_folder_is_transformers_loss(pretrained, cli):
    folder, text = pretrained("qwen3"), prose(60)
    Path("other.txt").write_text(text)
    theirs, tokenizer = oracle(folder)
    ids = tokenizer(text, return_tensors="pt").input_ids
    report = cli("eval", folder, "--data", "other.txt", "--json").json
    assert report["val_loss"] == pytest.approx(theirs(ids, labels=ids).loss.item(), abs=1e-4)
    assert report["val_tokens"] == ids.shape[1] - 1
    assert (
        cli("eval", folder, "model.context=8", "--data", "other.txt", "--json").json["val_loss"] != report["val_loss"]
    )
    assert "--data" in cli("eval", folder, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_from_the_hub(name):
    ours, (theirs, tokenizer) = trainkit.load(on_hub(name)), oracle(name)
    assert len(ours.config.model.revision) == 40
    assert ours.sample("The capital of France", 8, temperature=0) == greedy(
        theirs, tokenizer, "The capital of France", 8
    )
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": "Name a colour."}]
        assert ours.chat(messages, 8, temperature=0) == greedy(theirs, tokenizer, messages, 8)
