import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import trainkit
from tests.helpers import announced, flip_byte, prose, run_process, table_text
from tests.pretrained import greedy, oracle, write_chats
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.runs.folder import RunFolder

SPACED = "the  cat\n\n   sat . on\na café 's  "


def tuning(base, **model):
    Path("input.txt").write_text(prose(), encoding="utf-8")
    train = {"steps": 6, "batch": 4, "eval_every": 3, "save_every": 3, "sample_tokens": 0}
    return {"data": {"path": "input.txt"}, "model": {"pretrained": str(base), "context": 16, **model}, "train": train}


def stored(result):
    return load_file(RunFolder(result.run_dir).store.current().path / "model.safetensors")


def assert_transformers_agrees(cli, run, folder, model=None):
    ours, (theirs, tokenizer) = trainkit.load(run), oracle(folder) if model is None else model
    text = SPACED.replace("'", "") if ours.tokenizer.vocab_size < 256 else SPACED
    ids = tokenizer(text).input_ids
    assert ids == ours.prompting.ids(ours.tokenizer, text)
    assert tokenizer.decode(ids, skip_special_tokens=True) == text
    window = torch.tensor([ids[:16]])
    with torch.no_grad():
        assert (ours.model(window) - theirs(window).logits).abs().max() < 1e-4
    sampled = cli("sample", run, "--prompt", "the ", "--tokens", 12, "--temperature", 0, "--json").json["text"]
    assert sampled == greedy(theirs, tokenizer, "the ", 12)


@pytest.mark.parametrize("model", [{}, {"trainable": ["layers.3", "norm"]}, {"lora": {"dropout": 0.1}}])
def test_fine_tuning_resumes_and_reproduces_exactly(pretrained, cli, model):
    config = tuning(pretrained("qwen3"), **model)
    whole = trainkit.train(config)
    assert trainkit.resume(trainkit.train(config, stop_at=3)).weights_sha256 == whole.weights_sha256
    assert cli("reproduce", "--json").json["identical"]
    assert cli("eval", "--json").json["val_loss"] == whole.val_loss
    assert trainkit.train(config, ["optim.lr=1e-9"]).val_loss > whole.val_loss
    cli("verify")


def test_only_the_named_parameters_change(pretrained):
    base = pretrained("llama")
    result = trainkit.train(tuning(base, trainable=["layers.[23].mlp", "lm_head"]))
    before, after = load_file(base / "model.safetensors"), trainkit.load(result).model.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    mlps = {f"model.layers.{n}.mlp.{part}_proj.weight" for n in (2, 3) for part in ("gate", "up", "down")}
    assert changed == stored(result).keys() == {*mlps, "lm_head.weight"}


def test_adapters_are_bound_to_their_base_by_its_hash(pretrained, cli):
    base = pretrained("llama")
    adapted, full = trainkit.train(tuning(base, lora={}), stop_at=3), trainkit.train(tuning(base), stop_at=3)
    base.rename("moved")
    assert "model.pretrained=PATH" in cli("sample", adapted.run_dir, status=2).err
    cli("resume", full.run_dir)
    cli("resume", adapted.run_dir, "model.pretrained=moved")
    cli("sample", adapted.run_dir, "--tokens", 2, "--checkpoint", 3)
    flip_byte(Path("moved/model.safetensors"))
    assert "does not hold the weights" in cli("sample", adapted.run_dir, status=2).err


def test_a_run_is_a_base_and_may_then_be_deleted(tiny, cli):
    import peft

    first = trainkit.train(tiny)
    second = trainkit.train(tuning("tiny_", lora={}) | {"name": "second"})
    shutil.rmtree(first.run_dir)
    third = trainkit.train(tuning(second.run_dir), ["optim.lr=1e-9"])
    assert third.val_loss == pytest.approx(second.val_loss, abs=1e-4)
    assert second.val_loss < first.val_loss + 0.1
    cli("verify", "second")
    cli("export", "second", "--out", "adapter", "--adapter")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter").eval()
    assert_transformers_agrees(cli, second.run_dir, "adapter", (adapted, oracle("adapter/base")[1]))


def test_a_classifier_is_a_base_and_exports_its_plain_weights(cli):
    Path("plants.csv").write_text(table_text())
    config = {"data": {"kind": "table", "path": "plants.csv", "label": "species"}, "train": {"steps": 30}}
    first = trainkit.train(config, ["model.kind=tabular"])
    second = trainkit.train(
        config | {"model": {"pretrained": str(first.run_dir), "trainable": ["4"]}}, ["train.steps=1"]
    )
    assert stored(second).keys() == {"mlp.4.weight", "mlp.4.bias"}
    assert "trainkit.load(folder)" in cli("export", second.run_dir, "--out", "out").out
    assert torch.equal(load_file("out/model.safetensors")["mlp.1.weight"], stored(first)["mlp.1.weight"])
    with pytest.raises(trainkit.InputError, match="is a classifier"):
        trainkit.train(tuning(first.run_dir))


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("model.width=64", "model.width is 64"),
        ("model.context=500", "128 tokens at most"),
        ("model.trainable=self_atn", "Did you mean self_attn"),
        ("model.lora.targets=query", "matches nothing"),
        ("model.lora.rnk=4", "Did you mean rank"),
        ("model.lora.rank=0", "model.lora.rank should be"),
        ("data.tokenizer=byte", "brings its own"),
        (f"model.sha256={'0' * 64}", "not model.sha256"),
        ("model.pretrained=nowhere", "There is no run 'nowhere'"),
    ],
)
def test_a_bad_key_is_refused_before_a_run_is_made(pretrained, override, said):
    with pytest.raises(trainkit.InputError, match=said):
        trainkit.train(tuning(pretrained("llama")), [override])
    assert not Path("experiments/runs").exists()


@pytest.mark.lengthy
def test_adapters_train_on_two_ranks_as_on_one(pretrained):
    Path("tune.yaml").write_text(str(tuning(pretrained("llama3"), lora={})))
    assert (done := run_process("run", "tune.yaml", "--nproc", 2, "train.parallel=fsdp")).returncode == 0, done.stderr
    sharded = trainkit.load().info["figures"]["val_loss"]
    assert trainkit.train("tune.yaml").val_loss == pytest.approx(sharded, abs=1e-4)


@pytest.mark.lengthy
def test_a_volunteer_tunes_adapters_on_chats_with_the_coordinators_base(pretrained, spawn, cli):
    config = tuning(pretrained("llama"), lora={}, context=64) | {"data": {"kind": "chat", "path": "chats.jsonl"}}
    write_chats(Path("chats.jsonl"))
    Path("job.yaml").write_text(str(config | {"federated": {"volunteers": 1, "rounds": 2, "local_steps": 2}}))
    local = trainkit.train("job.yaml", runs="local")
    link = announced(spawn("serve", "coordinator", "job.yaml", "--port", 0, "--no-browser"))
    Path("tiny-llama").rename("elsewhere")
    receipts = cli("volunteer", link, "--json").json["receipts"]
    assert receipts[-1]["receipt"]["status"] == "done"
    assert cli("aggregate", "--json").json["weights_sha256"] == local.weights_sha256


@pytest.mark.parametrize(("variant", "has_bos"), [("llama", True), ("qwen3", False)])
def test_text_is_trained_with_the_bos_that_sampling_uses(pretrained, variant, has_bos):
    config = tuning(base := pretrained(variant))
    pq.write_table(pa.table({"text": ["the cat sat on a mat. " * 5] * 20, "id": range(20)}), "texts.parquet")
    task = new_experiment(load_config(config, ["data.path=texts.parquet"])).task
    first = oracle(base)[1]("the cat sat").input_ids
    assert (first[0] == 0) == has_bos
    assert task.corpus.train.tokens.take(np.arange(len(first))).tolist() == first
    for inputs, _ in (task.train_batch([0, 5, 9], [0, 0, 0]), task.val_batch([0, 1])):
        assert (inputs[:, 0] == 0).tolist() == [has_bos] * len(inputs)


def test_an_export_keeps_the_bases_sampling_defaults(pretrained, cli):
    file = (base := pretrained("llama")) / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_sample": True, "temperature": 0.6, "top_k": 20}))
    trainkit.train(tuning(base))
    cli("export", "--out", "out")
    defaults = oracle("out")[0].generation_config
    assert (defaults.do_sample, defaults.temperature, defaults.top_k) == (True, 0.6, 20)


@pytest.mark.parametrize("keys", [{"attn_factor": 0.8}, {"mscale": 1.0, "mscale_all_dim": 0.5}])
def test_yarns_other_keys_give_transformers_logits(pretrained, keys):
    config = json.loads((file := (base := pretrained("qwen2")) / "config.json").read_text())
    config["rope_parameters"] |= keys
    file.write_text(json.dumps(config))
    tokens = torch.arange(40)[None]
    torch.testing.assert_close(trainkit.load(base).model(tokens), oracle(base)[0](tokens).logits, atol=1e-4, rtol=0)
