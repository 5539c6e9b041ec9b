"""A LiteRT export in the interpreter, against `Learner`, and its way back into the run."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import trainkit
from tests.exporters.readme import example
from tests.helpers import flip_byte, table_text
from tests.ondevice.conftest import read_idx, rotated, write_samples

DATA = "weights.data-00000-of-00001"
RATE = np.float32([1e-3])


class Device:
    """What the app does, with `get_state` in place of `save`, which needs Flex ops."""

    def __init__(self, run, out="out", **options):
        trainkit.export(run, out, format="litert", **options)
        self.config = json.loads(Path(out, "android_model_config.json").read_text())
        self.model = Path(out, "model.tflite")
        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self.interpreter = Interpreter(str(self.model), experimental_op_resolver_type=plain)
        self.train, self.infer, self.get_state = map(
            self.interpreter.get_signature_runner, ("train", "infer", "get_state")
        )

    def normalised(self, images):
        return ((images[:, None] / 255 - self.config["mean"][0]) / self.config["std"][0]).astype(np.float32)

    def learn(self, images, labels, epochs):
        x, y, draws = self.normalised(images), np.eye(10, dtype=np.float32)[labels], np.random.default_rng(0)
        batches = np.array_split(
            np.concatenate([draws.permutation(len(x)) for _ in range(epochs)]), epochs * len(x) // 32
        )
        for step, rows in enumerate(batches):
            self.train(x=x[rows], y=y[rows], learning_rate=RATE * (1 - step / len(batches)))

    def save(self, **changes):
        (folder := Path("saved/1f2e-3d")).mkdir(parents=True, exist_ok=True)
        (folder / DATA).write_bytes(self.get_state()["state"].tobytes())
        self.seal(folder, **changes)
        return folder

    def seal(self, folder, **changes):
        receipt = {
            "schema": 1,
            "modelSha256": trainkit.sha256_file(self.model),
            "labelSchemaSha256": self.config["labelSchemaSha256"],
        }
        receipt |= {"datasetRevision": "phone-7", "reviewedSamplesSeen": 500, "checkpointPrefix": "weights"}
        receipt["files"] = {path.name: trainkit.sha256_file(path) for path in folder.glob("weights*")}
        (folder / "receipt.json").write_text(json.dumps(receipt | changes))
        (folder.parent / "CURRENT").write_text(folder.name + "\n")


def noise_run(*overrides):
    pixels = np.random.default_rng(0).integers(256, size=(40, 9, 7, 3), dtype=np.uint8)
    np.savez("noise.npz", x=pixels, y=np.arange(40) % 3)
    return trainkit.train(
        {"data": {"kind": "images", "path": "noise.npz"}}, ["train.steps=3", "model.hidden=[16]", *overrides]
    )


@pytest.mark.parametrize(
    ("overrides", "trainable"),
    [
        ("model.kind=cnn model.channels=[4,6]", None),
        ("model.kind=mlp train.class_weights=balanced", None),
        ("model.kind=cnn", ["3", "7.bias"]),
    ],
)
def test_ten_steps_equal_the_learners(overrides, trainable):
    run = noise_run(*overrides.split())
    device, draws = Device(run, trainable=trainable), torch.Generator().manual_seed(0)
    with trainkit.Learner(run, trainable=trainable) as learner:
        for step in range(10):
            x, y = (
                torch.randn(1 + step % 4, 3, 9, 7, generator=draws),
                torch.randint(3, (1 + step % 4,), generator=draws),
            )
            x[:, :, :5] = 0  # so that the pooling has ties
            loss = device.train(x=x.numpy(), y=np.eye(3, dtype=np.float32)[y.numpy()], learning_rate=RATE)["loss"]
            assert float(loss) == pytest.approx(learner.train(x, y, reviewed=True, lr=1e-3), abs=1e-4)
        np.testing.assert_allclose(device.infer(x=x.numpy())["logits"], learner.infer(x), atol=1e-4)
        trained = [parameter for parameter in learner._candidate.model.parameters() if parameter.requires_grad]
        weights = torch.cat([parameter.detach().flatten() for parameter in trained])
    state = device.get_state()["state"]
    assert (len(state), state[-1]) == (3 * len(weights) + 1, 10)
    np.testing.assert_allclose(state[: len(weights)], weights, atol=1e-4)
    exec(example("out"), {})


def test_a_regressor_trains_in_its_columns_unit_and_other_models_are_refused(finetune):
    Path("plants.csv").write_text(table_text())
    config = {"data": {"kind": "table", "path": "plants.csv", "label": "leaves"}, "objective": "regression"}
    device = Device(run := trainkit.train(config, ["train.steps=3", "model.kind=mlp"]))
    with trainkit.Learner(run) as learner:
        x = learner.encode([{"height": 1010, "soil": "clay", "species": "fern"}])
        device.train(x=x.numpy(), y=np.float32([[6]]), learning_rate=RATE)
        learner.train(x, [6], reviewed=True, lr=1e-3)
        np.testing.assert_allclose(device.infer(x=x.numpy())["value"], learner.infer(x), atol=1e-4)
    for other, named in [
        (trainkit.train(config, ["train.steps=1", "model.kind=tabular"]), "TabularModel"),
        (finetune("vit"), "ImageClassifier"),
    ]:
        with pytest.raises(trainkit.InputError, match=rf"\({named}\) cannot be exported to LiteRT"):
            trainkit.export(other, "refused", format="litert")


@pytest.mark.lengthy
def test_rotated_digits_learnt_in_the_interpreter_come_back_promoted(deployed, digits, cli):
    run, images, labels = deployed
    upright, known = read_idx(digits, "images")[:4000], read_idx(digits, "labels")[:4000]
    device = Device(run)
    device.learn(np.concatenate([rotated(images[:500]), upright]), np.concatenate([labels[:500], known]), 6)
    device.save()
    samples = write_samples("tilted", rotated(images[1500:]), labels[1500:])
    report = cli("learn", run, samples, "--from-device", "saved", "--json").json
    assert report["promoted"], report["reasons"]
    assert report["after"]["new"]["acc"] > report["before"]["new"]["acc"] + 0.1
    with trainkit.Learner(run) as learner:
        x = device.normalised(images[:9])
        np.testing.assert_allclose(learner.infer(x), device.infer(x=x)["logits"], atol=1e-4)
        assert (learner.step, learner.reviewed_samples_seen) == (6 * 4500 // 32, 500)
    assert "nothing new" in cli("learn", run, "--from-device", "saved").out

    device.learn(images[:500], (labels[:500] + 1) % 10, 3)
    assert "Not promoted" in cli("learn", report["run_id"], "--from-device", device.save()).out
    assert trainkit.load(report["run_dir"]).info["weights_sha256"] == report["weights_sha256"]


def test_a_changed_file_another_model_and_a_path_that_leaves_are_refused(cli):
    other, device = Device(noise_run("seed=1"), "other"), Device(run := noise_run())

    def refusal():
        return cli("learn", run.run_dir, "--from-device", "saved", status=2).err

    flip_byte(device.save() / DATA)
    assert "does not match its hash" in refusal()
    other.save()
    assert "saved from another model" in refusal()
    outside = {"../../out/model.tflite": trainkit.sha256_file(device.model)}
    for changes, said in [
        ({"labelSchemaSha256": "0" * 64}, "other labels"),
        ({"files": outside}, "outside the checkpoint"),
        ({"checkpointPrefix": "../w"}, "does not list"),
        ({"files": []}, "no valid files"),
    ]:
        device.save(**changes)
        assert said in refusal()
    for state, said in [(device.get_state()["state"] * np.nan, "not finite"), (np.float32([1]), "the size")]:
        ((folder := device.save()) / DATA).write_bytes(state.tobytes())
        device.seal(folder)
        assert said in refusal()
    Path("saved/CURRENT").write_text("../out")
    assert "not a folder inside it" in refusal()
    assert not list(run.run_dir.parent.glob("learner-*"))


FLEX = """
import numpy as np, tensorflow as tf

def fresh():
    plain = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = tf.lite.Interpreter("out/model.tflite", experimental_op_resolver_type=plain)
    return {name: interpreter.get_signature_runner(name) for name in interpreter.get_signature_list()}

def train(model, seed):
    for x in np.random.default_rng(seed).standard_normal((3, 1, 3, 9, 7), np.float32):
        model["train"](x=x, y=np.float32([[0, 1, 0]]), learning_rate=np.float32([1e-5]))
    return model["get_state"]()["state"]

first, second, path = fresh(), fresh(), np.array(b"saved/a1/weights")
train(first, 0).tofile("state.bin")
first["save"](checkpoint_path=path)
second["restore"](checkpoint_path=path)
assert train(first, 1).tobytes() == train(second, 1).tobytes() != train(fresh(), 1).tobytes()
"""


@pytest.mark.lengthy
def test_with_flex_ops_it_saves_restores_and_goes_on_bit_for_bit(cli):
    if not (python := os.environ.get("TRAINKIT_FLEX_PYTHON")):
        reason = "TRAINKIT_FLEX_PYTHON names no Python with tensorflow-cpu 2.16.1"
        (pytest.fail if os.environ.get("TRAINKIT_REQUIRE_RUNTIMES") else pytest.skip)(reason)
    device = Device(noise_run("model.kind=cnn"))
    (folder := Path("saved/a1")).mkdir(parents=True)
    subprocess.run([python, "-c", FLEX], check=True)
    assert (folder / DATA).read_bytes() == Path("state.bin").read_bytes()
    device.seal(folder)
    assert cli("learn", trainkit.load().name, "--from-device", "saved", "--tolerance", 1, "--json").json["step"] == 3


def test_each_export_goes_back_to_the_learner_with_its_own_trainable_parameters(cli):
    whole, part = Device(run := noise_run("model.kind=mlp")), Device(run, "part", trainable=["4"])
    learners = []
    for device in (whole, part, whole):
        device.train(x=np.ones((1, 3, 9, 7), np.float32), y=np.float32([[1, 0, 0]]), learning_rate=RATE)
        report = cli("learn", run.run_dir, "--from-device", device.save(), "--tolerance", 1, "--json").json
        learners.append(report["promoted"] and report["run_id"])
    assert learners[0] == learners[2] != learners[1]
