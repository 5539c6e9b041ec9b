from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import trainkit
from tests.experiment.test_finetune import assert_transformers_agrees, stored, tuning
from tests.pretrained import oracle


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "data.tokenizer=byte model.qk_norm=false model.kv_heads=1 model.tie_embeddings=true",
        "data.tokenizer=bpe data.vocab_size=280 model.kind=gpt2",
        "model.kind=gpt2 model.bias=false model.tie_embeddings=false",
        "model.qk_norm=false model.biases=qkv",
        "federated.rounds=2 federated.local_steps=3",
    ],
)
def test_transformers_loads_an_export_of_a_model_trained_here(tiny, cli, overrides):
    run = trainkit.train(tiny, overrides.split()).run_dir
    report = cli("export", "--out", "out", "--json").json
    assert_transformers_agrees(cli, run, "out")
    card = Path("out/README.md").read_text()
    assert report["weights_sha256"] in card
    assert str(Path.cwd()) not in card
    assert trainkit.load("out").sample("", 9, seed=1) == trainkit.load(run).sample("", 9, seed=1)


def test_an_export_overwrites_nothing_and_can_be_sharded_and_in_16_bits(tiny, cli, monkeypatch):
    run = trainkit.train(tiny).run_dir
    assert "overwrites nothing" in cli("export", "--out", ".", status=2).err
    assert "model.lora" in cli("export", "--out", "out", "--adapter", status=2).err
    monkeypatch.setattr("trainkit.exporters.transformers.SHARD_BYTES", 6000)
    Path("out").mkdir()
    assert "model.safetensors.index.json" in trainkit.export(run, "out")["files"]
    assert_transformers_agrees(cli, run, "out")
    monkeypatch.undo()
    trainkit.export(run, run.parent / "half", dtype="bfloat16")
    assert {one.dtype for one in load_file(run.parent / "half/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize("variant", ["gpt2", "llama3", "qwen2"])
def test_adapters_export_merged_and_as_peft_loads_them(pretrained, cli, variant):
    import peft

    result = trainkit.train(tuning(pretrained(variant), lora={"rank": 2}), ["optim.lr=0.03"])
    assert all("lora_" in name for name in stored(result))
    window = torch.arange(8)[None]
    assert (trainkit.load(result).model(window) - trainkit.load(f"tiny-{variant}").model(window)).abs().max() > 0.1
    cli("export", "--out", "merged")
    assert_transformers_agrees(cli, result.run_dir, "merged")
    cli("export", "--out", "adapter", "--adapter")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter").eval()
    assert_transformers_agrees(cli, result.run_dir, "adapter", (adapted, oracle("merged")[1]))
