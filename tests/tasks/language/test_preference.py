import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import trainkit
from tests.pretrained import oracle
from tests.tasks.language.test_chat import chatting
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment

PAIRS = [{"prompt": f"the cat {n}", "chosen": "sat on a mat", "rejected": f"ran under {n} logs"} for n in range(10)]


def preferring(base, pairs=PAIRS):
    Path("chats.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return chatting(base, val_path="chats.jsonl") | {"objective": "preference"}


def log_probability(model, tokenizer, prompt, reply):
    asked = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)[
        "input_ids"
    ]
    ids = tokenizer(f"{reply}</s>").input_ids
    return -len(ids) * model(torch.tensor([asked + ids]), labels=torch.tensor([[-100] * len(asked) + ids])).loss


@pytest.mark.parametrize("what_trains", ["model.lora.rank=4", "model.trainable=[layers.3]"])
def test_the_loss_is_the_papers_on_transformers_log_probabilities(pretrained, cli, what_trains):
    base = pretrained("qwen3")
    result = trainkit.train(preferring(base), [what_trains, "train.beta=0.3", "optim.lr=1e-3", "train.sample_tokens=0"])
    cli("export", "--out", "out")
    trained, reference = oracle("out"), oracle(base)

    def reward(pair, side):
        return 0.3 * (
            log_probability(*trained, pair["prompt"], pair[side])
            - log_probability(*reference, pair["prompt"], pair[side])
        )

    margins = torch.stack([reward(pair, "chosen") - reward(pair, "rejected") for pair in PAIRS])
    assert result.before["val_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert result.after["val_loss"] == pytest.approx(-F.logsigmoid(margins).mean().item(), abs=1e-4)
    assert result.after["val_margin"] == pytest.approx(margins.mean().item(), abs=1e-4)
    assert (result.before["val_acc"], result.after["val_acc"]) == (0.5, 1)
    for data in ([], ["--data", "chats.jsonl"]):
        assert cli("eval", *data, "--json").json["val_loss"] == pytest.approx(result.after["val_loss"], abs=1e-5)


def test_with_adapters_the_reference_is_no_second_model(pretrained):
    task = new_experiment(load_config(preferring(pretrained("llama")), ["model.lora.rank=2"])).task
    task._reference._build = None
    assert task.loss(task.build_model(), task.train_batch([0, 1], [0, 0]))[0].item() == pytest.approx(2 * math.log(2))


def test_it_resumes_exactly(pretrained):
    config, options = preferring(pretrained("llama")), ["train.sample_tokens=0"]
    paused = trainkit.train(config, options, stop_at=2)
    assert trainkit.resume(paused.run_dir).weights_sha256 == trainkit.train(config, options).weights_sha256


def test_pairs_of_whole_conversations_equal_a_prompt_and_two_replies(pretrained):
    def batch(pairs):
        return new_experiment(load_config(preferring(base, pairs))).task.val_batch(range(10))

    def whole(pair, side):
        return [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair[side]}]

    base = pretrained("llama")
    listed = [{side: whole(pair, side) for side in ("chosen", "rejected")} for pair in PAIRS]
    torch.testing.assert_close(batch(listed), batch(PAIRS))


def test_it_needs_pairs_and_a_pretrained_model(pretrained):
    with pytest.raises(trainkit.InputError, match="prompt, chosen and rejected"):
        trainkit.train(preferring(pretrained("llama"), [{"prompt": "a", "completion": "b"}]))
    with pytest.raises(trainkit.InputError, match=r"model\.pretrained"):
        trainkit.train(preferring(None))


@pytest.mark.slow
def test_the_loss_is_trls(pretrained, cli):
    import datasets
    import trl

    base = pretrained("qwen3")
    (base / "chat_template.jinja").write_text(
        (base / "chat_template.jinja").read_text().replace("eos_token }}\n", "eos_token }}")
    )
    result = trainkit.train(preferring(base), ["model.lora.rank=4", "optim.lr=1e-3", "train.sample_tokens=0"])
    cli("export", "--out", "out")
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = datasets.Dataset.from_list(
        [{key: [{"role": roles[key], "content": pair[key]}] for key in pair} for pair in PAIRS]
    )
    options = trl.DPOConfig("trl", use_cpu=True, bf16=False, per_device_eval_batch_size=10, report_to=[])
    (model, tokenizer), reference = oracle("out"), oracle(base)[0]
    trainer = trl.DPOTrainer(
        model, reference, options, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer
    )
    assert result.after["val_loss"] == pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-4)
    assert result.after["val_loss"] < 0.6
