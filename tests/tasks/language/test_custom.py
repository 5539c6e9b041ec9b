from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import trainkit
from tests.helpers import copy_examples, prose
from tests.pretrained import greedy, oracle
from trainkit.runs.folder import RunFolder

QUESTION = [{"role": "user", "content": "Double 4."}]


@pytest.fixture
def base(pretrained):
    copy_examples("my_language_task.*")
    return pretrained("llama")


def train(base, *overrides, **options):
    own = [f"model.pretrained={base}", "train.steps=4", "optim.lr=0.05", *overrides]
    return trainkit.train("my_language_task.yaml", own, **options)


def test_it_stores_only_its_adapters_and_every_command_takes_it(base, cli):
    result = trainkit.resume(train(base, stop_at=2))
    assert result.weights_sha256 == train(base).weights_sha256
    stored = safetensors.torch.load_file(RunFolder(result.run_dir).store.current().path / "model.safetensors")
    assert len(stored) == 4 * 2 * 2 and all("lora_" in name for name in stored)
    cli("reproduce", result.run_dir)
    Path("my_language_task.py").unlink()
    assert cli("eval", result.run_dir, "--json").json["val_loss"] == result.val_loss < result.before["val_loss"]
    Path("text.txt").write_text(prose(100), "utf-8")
    assert cli("eval", result.run_dir, "--data", "text.txt", "--json").json["val_perplexity"] > 1
    assert trainkit.export(result, "out")["format"] == "transformers"
    assert trainkit.export(result, "adapter", adapter=True)["format"] == "peft"
    exported = oracle("out")
    assert trainkit.load(result).chat(QUESTION, 6, temperature=0) == greedy(*exported, QUESTION, 6)
    assert (
        greedy(*exported, "the cat", 6)
        in cli("sample", result.run_dir, "--prompt", "the cat", "--tokens", 6, "--temperature", 0).out
    )
    further = {"data": {"path": "text.txt"}, "model": {"pretrained": str(result.run_dir), "context": 8}}
    assert trainkit.train(further, ["train.steps=1"]).state == "completed"


def test_step_0_is_the_pretrained_models_loss(base):
    model, tokenizer = oracle(base)
    torch.manual_seed(0)
    losses = []
    for number in torch.randperm(50)[40:].tolist():
        question = [{"role": "user", "content": f"Double {number}."}]
        start = len(tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(
            tokenizer.apply_chat_template([*question, {"role": "assistant", "content": str(2 * number)}])["input_ids"]
        )
        losses += F.cross_entropy(
            model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="none", label_smoothing=0.1
        ).tolist()
    assert train(base).before["val_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)


def test_the_task_and_the_model_block_must_agree(base, cli):
    copy_examples("my_task.*")
    assert "subclass trainkit.LanguageTask" in cli("run", "my_task.yaml", f"model.pretrained={base}", status=2).err
    assert (
        "needs a model.pretrained"
        in cli("run", "my_task.yaml", "task=my_language_task.py:Doubling", "args=null", status=2).err
    )
    assert "cannot go with `federated`" in cli("run", "my_language_task.yaml", "federated=true", status=2).err
