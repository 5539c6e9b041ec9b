import pytest
import torch

import trainkit
from tests.pretrained import oracle, write_chats
from tests.tasks.language.test_chat import chatting
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.models.lora import merge_adapters
from trainkit.serving.loading import Options, opened

KEYS = ["model.lora.rank=2", "optim.lr=0.01", "train.sample_tokens=0", "train.eval_replies=0"]


@pytest.fixture(autouse=True)
def chats(tmp_path):
    write_chats(tmp_path / "chats.jsonl")


@pytest.mark.parametrize(("family", "kind"), [("qwen3", "int4"), ("gpt2", "int4"), ("llama-biases", "int8")])
def test_the_export_is_the_model_that_was_trained(pretrained, cli, family, kind):
    config = chatting(pretrained(family))
    result = trainkit.train(config, [*KEYS, f"model.quantize={kind}"])
    assert result.after["val_loss"] < result.before["val_loss"]
    assert cli("eval", "--json").json["val_loss"] == pytest.approx(result.val_loss, abs=1e-5)
    model = trainkit.load(result).model
    assert {tensor.dtype for tensor in model.parameters()} >= {torch.uint8 if kind == "int4" else torch.int8}
    cli("export", "--out", "out")
    tokens = torch.arange(5, 25)[None]
    with torch.no_grad():
        expected = oracle("out")[0](tokens).logits
        torch.testing.assert_close(model(tokens), expected, atol=2e-4, rtol=1e-4)
        merge_adapters(model)
        torch.testing.assert_close(model(tokens), expected, atol=2e-4, rtol=1e-4)


def test_the_gradients_are_those_on_the_rounded_weights_in_float32(pretrained):
    base = pretrained("qwen3")
    task = new_experiment(load_config(chatting(base), [*KEYS, "model.quantize=int4"])).task
    plain = new_experiment(load_config(chatting(base), KEYS)).task.build_model()
    model, merged = task.build_model(), task.build_model()
    merge_adapters(merged)
    adapters = {name: torch.randn_like(tensor) / 9 for name, tensor in model.named_parameters() if "lora" in name}
    model.load_state_dict(adapters, strict=False)
    plain.load_state_dict(merged.state_dict() | adapters)
    for own in (model, plain):
        task.loss(own, task.train_batch([0, 1, 2], [0] * 3))[0].backward()
    for name in adapters:
        torch.testing.assert_close(model.get_parameter(name).grad, plain.get_parameter(name).grad, atol=1e-3, rtol=1e-3)


def test_it_resumes_exactly_and_is_served_on_its_own_base(pretrained, monkeypatch):
    config, keys = chatting(pretrained("llama")), [*KEYS, "model.quantize=int4"]
    result = trainkit.resume(trainkit.train(config, keys, stop_at=2))
    assert result.weights_sha256 == trainkit.train(config, keys).weights_sha256
    with opened([str(result.run_dir)], Options(memory=1 << 30)) as served:
        assert served.balancer.model.weights.quantized == "int4"


def test_it_needs_a_frozen_base(pretrained):
    with pytest.raises(trainkit.InputError, match=r"Set model\.lora"):
        trainkit.train(chatting(pretrained("llama")), ["model.quantize=int8"])
