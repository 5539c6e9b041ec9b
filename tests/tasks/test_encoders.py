"""Pretrained image and text encoders, against transformers' own pipelines."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import trainkit
from tests.encoders import PHOTOS, SPEECH, TEXTS, write_photos
from tests.helpers import wait_for_checkpoint
from trainkit import InputError
from trainkit.data.image import label_table
from trainkit.models.hf.classifiers import ImageClassifier
from trainkit.runs.folder import RunFolder
from trainkit.tasks import encoder_outputs


def pipeline(task, folder):
    import transformers

    return transformers.pipeline(task, str(folder), device="cpu")


def stored(result):
    return load_file(RunFolder(result.run_dir).store.current().path / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "keys", "tensors"),
    [
        ("dinov2", {}, 2),
        ("resnet", {}, 2),
        ("vit", {"model.lora.targets": "q_proj"}, 6),
        ("dinov2", {"model.trainable": "layernorm", "data.augment": True}, 4),
        ("resnet", {"model.freeze_encoder": False}, None),
    ],
)
def test_photos_train_and_export_to_a_pipeline_with_the_same_probabilities(finetune, name, keys, tensors):
    result = finetune(name, keys | {"train.steps": 30})
    assert result.before["val_loss"] == pytest.approx(0.693147) and result.after["val_loss"] < 0.6
    assert tensors in (None, len(stored(result)))
    trainkit.export(result, "out")
    [ours], theirs = trainkit.load(result).predict("photos/red/3.png"), pipeline("image-classification", "out")
    assert {one["label"]: one["score"] for one in theirs(Image.open("photos/red/3.png"))} == pytest.approx(
        ours["probabilities"], abs=1e-5
    )
    assert trainkit.load("out").predict("photos/red/3.png")[0]["probabilities"] == pytest.approx(
        ours["probabilities"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("name", "keys"), [("bert", {}), ("distilbert", {"model.freeze_encoder": True}), ("bert", {"model.lora.rank": 2})]
)
def test_text_trains_and_exports_to_a_pipeline_with_the_same_probabilities(finetune, name, keys, cli):
    result = finetune(name, keys | {"train.steps": 50})
    assert result.figures["val_acc"] == 1
    assert cli("eval", "--json").json["val_loss"] == pytest.approx(result.val_loss, abs=1e-5)
    trainkit.export(result, "out")
    ours, theirs = trainkit.load(result).predict("messages.csv")[1], pipeline("text-classification", "out")
    assert (ours["ids"], ours["label"]) == ({"id": "m1"}, "spam")
    scores = {one["label"]: one["score"] for one in theirs("win a free prize now today", top_k=None)}
    assert scores == pytest.approx(ours["probabilities"], abs=1e-5)


def test_a_text_regressor_exports_in_its_own_unit(finetune, cli):
    result = finetune("bert", {"data.label": "score", "train.steps": 30, "optim.head_lr": 0.05})
    value = trainkit.load(result).predict("messages.csv")[1]["value"]
    assert value == pytest.approx(540, abs=8)
    trainkit.export(result, "out")
    assert pipeline("text-classification", "out")("win a free prize now today")[0]["score"] == pytest.approx(
        value, abs=0.01
    )
    own, exported = (cli("eval", model, "--data", "messages.csv", "--json").json for model in (result.run_dir, "out"))
    assert [exported[key] for key in ("val_mae", "val_baseline_mae")] == pytest.approx(
        [own["val_mae"], own["val_baseline_mae"]], abs=1e-3
    )


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("resnet", {}),
        ("bert", {"model.freeze_encoder": True}),
        ("whisper", {}),
        ("wav2vec2", {"model.trainable": "lm_head"}),
    ],
)
@pytest.mark.lengthy
def test_stored_encoder_outputs_train_as_the_encoder_itself_does(finetune, name, keys, monkeypatch, capsys):
    keys |= {"train.steps": 4, "train.eval_every": 0}
    once = finetune(name, keys)
    assert len(list(Path("experiments/data/encoder-outputs").glob("*/outputs.bin"))) == 2
    monkeypatch.setattr(encoder_outputs, "MAX_BYTES", 1)
    assert finetune(name, keys).val_loss == pytest.approx(once.val_loss, rel=1e-3)
    assert "so they are not stored" in capsys.readouterr().err


def test_a_frozen_backbone_sees_each_image_once_however_many_runs_there_are(finetune, monkeypatch):
    finetune("dinov2")
    seen, logits = [], ImageClassifier.logits
    monkeypatch.setattr(ImageClassifier, "logits", lambda self, x: seen.append(len(x)) or logits(self, x))
    finetune("dinov2", {"seed": 1, "optim.lr": 0.1})
    assert max(seen) == 2 and len(seen) <= 4  # the checks before a run


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("resnet", {"data.augment": True, "model.freeze_encoder": False}),
        ("bert", {}),
        ("whisper", {}),
        ("whisper", {"model.freeze_encoder": False}),
        ("wav2vec2", {}),
    ],
)
@pytest.mark.lengthy
def test_a_paused_run_resumes_to_the_unbroken_hash(finetune, name, keys):
    keys |= {"train.steps": 6, "train.eval_every": 3}
    unbroken, resumed = finetune(name, keys), trainkit.resume(finetune(name, keys, stop_at=2))
    assert (resumed.weights_sha256, resumed.before) == (unbroken.weights_sha256, unbroken.before)


@pytest.mark.lengthy
def test_a_killed_run_resumes_to_the_unbroken_hash(finetune, spawn):
    keys = {"train.steps": 60, "train.save_every": 5, "train.eval_every": 0, "data.augment": True}
    config, usual = finetune.setup("dinov2")
    process = spawn("run", config, *(f"{key}={value}" for key, value in (usual | keys).items()))
    run = wait_for_checkpoint(process)
    process.kill()
    process.wait()
    assert run.store.current().step < 60
    assert trainkit.resume(run.path).weights_sha256 == finetune("dinov2", keys).weights_sha256


@pytest.mark.lengthy
def test_two_ranks_and_micro_batches_train_as_one_does(finetune):
    keys = {"model.freeze_encoder": False, "train.steps": 4, "optim.lr": 1e-3}
    one, two = finetune("resnet", keys), finetune("resnet", keys | {"train.micro_batch": 3}, nproc=2)
    assert two.val_loss == pytest.approx(one.val_loss, rel=1e-3)


def test_a_run_is_a_base_for_the_same_or_for_other_labels(finetune):
    first = finetune("vit")
    again = finetune("vit", {"model.pretrained": first.run_dir, "train.steps": 1})
    assert again.before["val_loss"] == pytest.approx(first.val_loss, abs=1e-5)
    Path("photos/red").rename("photos/pink")
    assert finetune("vit", {"model.pretrained": first.run_dir}).before["val_loss"] == pytest.approx(0.693147)


def test_a_federated_job_and_a_learner_take_a_pretrained_classifier(finetune, cli):
    job = finetune("bert", {"federated.rounds": 2, "federated.local_steps": 4, "model.freeze_encoder": True})
    assert job.after["val_loss"] < job.before["val_loss"]
    Path("new.jsonl").write_text(json.dumps({"input": {"body": "free lunch"}, "label": "spam", "reviewed": True}))
    assert cli("learn", job.run_dir, "new.jsonl", "--json").json["samples"]["new"] == 1


def test_a_hub_classifier_predicts_as_it_is_and_a_bare_encoder_does_not(tiny_model):
    folder = tiny_model("vit")
    [ours] = trainkit.load(folder).predict(f"{write_photos()}/red/3.png")
    theirs = pipeline("image-classification", folder)(Image.open("photos/red/3.png"))
    assert ours["probabilities"] == pytest.approx({one["label"]: one["score"] for one in theirs}, abs=1e-6)
    with pytest.raises(InputError, match="has no head"):
        trainkit.load(tiny_model("dinov2"))


def test_what_cannot_work_is_refused_before_a_run_is_made(finetune, tiny_model):
    cases = {
        "takes data.kind table": {"model.pretrained": tiny_model("bert")},
        "its own preprocessing": {"data.image_size": 32},
        "cannot go with `federated`": {"data.augment": True, "federated.rounds": 1},
        "should be true, false, or a list of crop": {"data.augment": "blur"},
    }
    for words, keys in cases.items():
        with pytest.raises(InputError, match=words):
            finetune("dinov2", keys)
    Path("photos/red/1.png").write_bytes((good := Path("photos/red/1.png").read_bytes())[:200])
    with pytest.raises(InputError, match="1.png cannot be read"):
        finetune("dinov2")
    Path("photos/red/1.png").write_bytes(good)
    weights = load_file(path := Path("tiny-dinov2/model.safetensors"))
    save_file(
        {name: tensor for name, tensor in weights.items() if name != "layernorm.weight"}, path.with_suffix(".new")
    )
    path.with_suffix(".new").replace(path)
    with pytest.raises(InputError, match="Missing, or of another shape: dinov2.layernorm.weight"):
        finetune("dinov2")
    torch.save(weights, "tiny-dinov2/pytorch_model.bin")
    path.unlink()
    with pytest.raises(InputError, match="never a pickle"):
        finetune("dinov2")
    assert not Path("experiments/runs").exists()


@pytest.mark.parametrize(("config", "extra"), [(PHOTOS, "transformers"), (TEXTS, "transformers"), (SPEECH, "speech")])
def test_without_the_extra_a_config_gives_one_line_with_the_install_command(config, extra, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    [line] = cli("run", config, status=2).err.splitlines()
    assert line.endswith(f'pip install ".[{extra}]"')


@pytest.mark.lengthy
def test_a_sweep_trains_each_trial_from_the_pretrained_model(finetune, cli):
    config, usual = finetune.setup("bert")
    keys = usual | {"train.steps": 2, "optim.lr": "0.01,0.001"}
    cli("sweep", config, *(f"{key}={value}" for key, value in keys.items()))
    assert [run["state"] for run in cli("ls", "--json").json["runs"]] == ["completed"] * 2


def test_the_head_is_fitted_before_the_first_step_and_the_length_follows_from_the_data(finetune):
    fitted, plain = (finetune("bert", {"train.steps": 1, "train.fit_head_first": one}) for one in (True, False))
    assert fitted.before["val_loss"] < 0.3 and plain.before["val_loss"] == pytest.approx(np.log(2), abs=1e-4)
    config = trainkit.load(fitted).config.model_copy(deep=True)
    config.train.steps = None
    epochs = [config.resolved(rows).train.steps * config.train.batch / rows for rows in (200, 2000, 20_000)]
    assert epochs == pytest.approx([12, 3, 1], rel=0.01)


@pytest.mark.parametrize("name", ["bert", "distilbert"])
def test_the_first_token_of_the_pooling_layer_is_the_normalised_mean_of_the_encoders_tokens(finetune, tiny_model, name):
    import transformers

    network = trainkit.load(finetune(name, {"model.freeze_encoder": True, "train.steps": 1})).model.network
    ids = torch.tensor([[2, 5, 6, 7, 8, 3], [2, 9, 3, 0, 0, 0]])
    mask = (ids > 0).long()
    tokens = transformers.AutoModel.from_pretrained(tiny_model(name))(ids, attention_mask=mask).last_hidden_state
    mean = (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    first = network.base_model(ids, attention_mask=mask).last_hidden_state[:, 0]
    assert torch.cosine_similarity(first, mean - mean.mean(1, keepdim=True)).min() > 0.9999


def test_a_table_names_its_images_in_any_case_unless_two_differ_only_so():
    by_name = label_table._images_by_name(["IMG_1.HEIC", "a.png", "A.png"])
    found = [label_table._image_named(cell, by_name) for cell in ("IMG_1.heic", "img_1", "a.png", "A.png", "b")]
    assert found == [0, 0, 1, 2, None]
