"""Training on packed sequences, against transformers and peft on the same padded batch."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import trainkit
from tests.pretrained import FAMILIES, oracle, write_chats
from tests.tasks.language.test_chat import chatting
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.models.lm import head_loss
from trainkit.models.lm.packed import Packed
from trainkit.training.step import checkpoint_blocks


@pytest.fixture(autouse=True)
def chats(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(head_loss, "CPU_CHUNK", 1)  # two chunks of the vocabulary
    write_chats(tmp_path / "chats.jsonl")


def our_side(base, *overrides):
    task = new_experiment(load_config(chatting(base), overrides)).task
    return task, task.build_model(), task.train_batch([0, 1, 2, 3], [0] * 4)


def their_loss(model, batch):
    logits = model(batch[0]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[1].flatten(), reduction="sum")


def gradients(model, loss):
    loss.backward()
    trained = {name: one.grad for name, one in model.named_parameters() if one.requires_grad}
    return {name.removeprefix("base_model.model.").replace(".default", ""): grad for name, grad in trained.items()}


@pytest.mark.parametrize("variant", FAMILIES)
def test_the_loss_and_every_gradient_are_transformers(pretrained, variant):
    task, model, batch = our_side(base := pretrained(variant, torch.bfloat16))
    theirs = oracle(base)[0]
    ours, expected = task.loss(model, batch)[0], their_loss(theirs, batch)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradients(model, ours), gradients(theirs, expected), atol=2e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("variant", ["gpt2", "llama-biases", "qwen3"])
def test_adapters_on_16_bit_weights_get_pefts_gradients(pretrained, variant, checkpointed):
    task, model, batch = our_side(base := pretrained(variant, torch.bfloat16), "model.lora={rank: 4, alpha: 8}")
    assert {one.dtype for one in model.parameters() if one.ndim == 2 and not one.requires_grad} == {torch.bfloat16}
    theirs = get_peft_model(oracle(base)[0], LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    for name, parameter in theirs.named_parameters():
        if parameter.requires_grad:
            own = model.get_parameter(name.removeprefix("base_model.model.").replace(".default", ""))
            own.data.copy_(parameter.data.normal_(std=0.1))
    if checkpointed:
        checkpoint_blocks(model)
    ours, expected = task.loss(model, batch)[0], their_loss(theirs, batch)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradients(model, ours), gradients(theirs, expected), atol=2e-4, rtol=1e-3)


def test_no_layer_sees_padding_or_a_common_start_twice_and_the_head_sees_only_targets(pretrained):
    task, model, (inputs, targets) = our_side(pretrained("llama"))
    rows = {}
    for name in ("model.layers.0.mlp", "model.norm"):
        model.get_submodule(name).register_forward_pre_hook(lambda _, x, name=name: rows.update({name: x[0].shape[-2]}))
    task.loss(model, (inputs, targets))
    examples = [task.train.example(index)[0][:-1].tolist() for index in range(4)]
    tokens = len({tuple(ids[: end + 1]) for ids in examples for end in range(len(ids))})
    assert rows == {"model.layers.0.mlp": tokens, "model.norm": (targets >= 0).sum()}
    assert tokens < sum(map(len, examples)) < inputs.numel()


def test_the_attention_that_a_gpu_takes_equals_the_cpus():
    torch.manual_seed(0)
    q, k, v = torch.randn(1, 9, 4, 8), torch.randn(1, 9, 2, 8), torch.randn(1, 9, 2, 8)
    packed = Packed([2, 6, 5], torch.device("cpu"), [0, 1, 3])
    expected = packed.attend(0, q, k, v, 0.0)
    packed.pad_attention()
    torch.testing.assert_close(packed.attend(0, q, k, v, 0.0), expected)


def test_checkpointed_activations_and_a_resume_change_no_bit(pretrained):
    config = chatting(pretrained("qwen3", torch.bfloat16))
    options = ["model.lora={rank: 2, dropout: 0.1}", "train.sample_tokens=0"]
    unbroken = trainkit.train(config, options)
    paused = trainkit.train(config, [*options, "train.checkpoint_activations=true"], stop_at=2)
    assert trainkit.resume(paused.run_dir).weights_sha256 == unbroken.weights_sha256
