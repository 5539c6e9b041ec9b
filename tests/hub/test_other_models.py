"""Causal language models outside the built-in families, against transformers."""

import json
from pathlib import Path

import pytest
import torch

import trainkit
from tests.helpers import prose
from tests.pretrained import greedy, oracle, write_chats
from trainkit import InputError
from trainkit.runs.folder import UNTRUSTED
from trainkit.serving.app import head_app
from trainkit.serving.loading import Options, opened

CODE = """
from pathlib import Path
from transformers import MistralConfig, MistralForCausalLM

Path("ran").touch()


class Config(MistralConfig):
    model_type = "homemade"


class Model(MistralForCausalLM):
    config_class = Config
"""


def train(folder, model=None, data=None, **options):
    Path("input.txt").write_text(prose())
    config = {
        "data": data or {"path": "input.txt"},
        "model": {"pretrained": str(folder), "context": 48, **(model or {})},
        "train": {"steps": 4, "batch": 2, "eval_every": 0, "predictions": False},
        "optim": {"lr": 0.01},
        "device": "cpu",
    }
    return trainkit.train(config, **options)


@pytest.mark.parametrize(
    ("name", "keys"),
    [("gemma2", {"lora": {"rank": 2}}), ("phi3", {}), ("mistral", {"trainable": "norm"}), ("olmo2", {})],
)
def test_it_samples_trains_resumes_and_exports_as_transformers_computes(tiny_model, name, keys):
    folder = tiny_model(name)
    assert trainkit.load(folder).sample("the cat", 12, temperature=0) == greedy(*oracle(folder), "the cat", 12)
    result = train(folder, keys)
    assert result.after["val_loss"] < result.before["val_loss"]
    assert trainkit.resume(train(folder, keys, stop_at=2)).weights_sha256 == result.weights_sha256
    trainkit.export(result, "out")
    ids, ours, (theirs, tokenizer) = torch.arange(3, 33)[None], trainkit.load(result), oracle("out")
    assert torch.allclose(theirs(ids).logits, ours.model(ids), atol=1e-4)
    assert ours.sample("the cat", 12, temperature=0) == greedy(theirs, tokenizer, "the cat", 12)


def test_it_learns_chats_and_is_scored_on_other_text(tiny_model, cli):
    folder = tiny_model("gemma2")
    result = train(folder, data={"kind": "chat", "path": str(write_chats(Path("chats.jsonl")))})
    assert result.after["val_loss"] < result.before["val_loss"]
    Path("short.txt").write_text("the cat sat on a mat")
    model, tokenizer = oracle(folder)
    ids = tokenizer("the cat sat on a mat", return_tensors="pt").input_ids
    report = cli("eval", folder, "--data", "short.txt", "--json").json
    assert report["val_loss"] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


def test_custom_code_runs_only_when_it_is_trusted(tiny_model, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tiny_model("mistral")
    expected, config = greedy(*oracle(folder), "the", 6), json.loads((folder / "config.json").read_text())
    config |= {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(CODE)
    for use in (lambda: trainkit.load(folder), lambda: train(folder)):
        with pytest.raises(InputError, match="--trust-code"):
            use()
    cli("serve", "model", folder, "--port", 0, status=2)
    assert not Path("ran").exists()
    assert trainkit.load(folder, trust_code=True).sample("the", 6, temperature=0) == expected
    result = train(folder, trust_code=True)
    assert Path("ran").exists() and "own.py" in trainkit.export(result, "out")["files"]
    (result.run_dir / UNTRUSTED).touch()
    with pytest.raises(InputError, match="came from a mirror"):
        trainkit.load(result)


def test_a_config_cannot_name_a_kernel_to_download(tiny_model):
    folder = tiny_model("mistral")
    config = json.loads((folder / "config.json").read_text())
    keys = dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "eager")
    (folder / "config.json").write_text(json.dumps(config | keys))
    assert trainkit.load(folder).model.network.config._attn_implementation == "sdpa"


def test_it_is_served_on_one_machine(tiny_model, host):
    folder, options = tiny_model("phi3"), Options(memory=10**9, device="cpu")
    with opened([str(folder)], options) as served:
        http = host(lambda address: head_app(served, options, address, "a token", "the head"))
        reply = http.post("/v1/completions", json={"prompt": "the cat", "max_tokens": 12, "temperature": 0}).json()
    assert reply["choices"][0]["text"] == greedy(*oracle(folder), "the cat", 12)
