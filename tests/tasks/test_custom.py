import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import trainkit
from tests.helpers import REPOSITORY, losses, table_text
from trainkit.runs.folder import RunFolder

EXAMPLES = REPOSITORY / "experiments/examples"
BIGRAM = """
from torch import nn
from sizes import WIDTH

def build(vocab_size, dropout=0.0):
    return nn.Sequential(nn.Embedding(vocab_size, WIDTH), nn.Dropout(dropout), nn.Linear(WIDTH, vocab_size))
"""


@pytest.fixture
def bigram():
    Path("mine").mkdir()
    Path("mine/model.py").write_text(BIGRAM)
    Path("mine/sizes.py").write_text("WIDTH = 8")
    return ["model.kind=mine/model.py:build", "model.args.dropout=1e-1"]


@pytest.mark.parametrize("name", ["my_attention", "my_task"])
def test_an_example_learns_and_resumes_exactly(name, cli):
    config, short = EXAMPLES / f"{name}.yaml", ["train.steps=40", "device=cpu"]
    uninterrupted = trainkit.train(config, short)
    assert uninterrupted.val_loss < 0.7 * losses(uninterrupted.run_dir)[0]
    assert (uninterrupted.run_dir / f"code/{name}.py").read_bytes() == (EXAMPLES / f"{name}.py").read_bytes()
    trainkit.train(config, short, stop_at=13)
    assert "warning" not in cli("resume").err
    report = cli("eval", "--json").json
    assert (report["weights_sha256"], report["val_loss"]) == (uninterrupted.weights_sha256, uninterrupted.val_loss)


@pytest.mark.lengthy
def test_an_own_task_reports_its_metric_and_two_ranks_follow_one():
    one, two = (trainkit.train(EXAMPLES / "my_task.yaml", ["train.steps=10", "device=cpu"], nproc=n) for n in (1, 2))
    assert losses(two.run_dir) == pytest.approx(losses(one.run_dir), rel=1e-4)
    loaded = trainkit.load(two, device="cpu")
    noisy, clean = loaded.task.val_batch(range(200))
    assert two.figures["val_mae"] == pytest.approx((loaded.model(noisy) - clean).abs().mean().item(), rel=1e-5)


CONTRASTIVE = """
import torch, trainkit

class Task(trainkit.WholeBatchTask):
    train_size = val_size = 64
    points = torch.randn(64, 2, 5, generator=torch.Generator().manual_seed(0))

    def build_model(self):
        return torch.nn.Linear(5, 3)

    def train_batch(self, indices, epochs=None):
        return (self.points[list(indices)],)

    val_batch = train_batch

    def embed(self, model, batch):
        return model(batch[0])

    def whole_batch_loss(self, embeddings, batch):
        scores = embeddings[:, 0] @ embeddings[:, 1].T
        return torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)), reduction="sum"), len(scores)
"""


def test_an_own_loss_over_the_whole_batch_does_not_depend_on_the_micro_batch():
    Path("pairs.py").write_text(CONTRASTIVE)
    config = {"task": "pairs.py:Task", "train": {"steps": 6, "batch": 16}, "device": "cpu"}
    whole, parts = (trainkit.train(config, {"train.micro_batch": size}) for size in (16, 3))
    assert losses(parts.run_dir) == pytest.approx(losses(whole.run_dir), rel=1e-5) and losses(whole.run_dir)[0] > 2


def test_a_run_keeps_its_code_whatever_becomes_of_the_original(tiny, bigram, cli):
    expected = trainkit.train(tiny, bigram).weights_sha256
    paused = trainkit.train(tiny, bigram, stop_at=5)
    assert sorted(path.name for path in (paused.run_dir / "code").iterdir()) == ["model.py", "sizes.py"]
    Path("mine/sizes.py").write_text("WIDTH = 16")
    assert "sizes.py has changed since the run started" in cli("resume", "--stop-at", 9).err
    assert (
        RunFolder(trainkit.train(tiny, bigram).run_dir).manifest["parameters"]
        > RunFolder(paused.run_dir).manifest["parameters"]
    )
    shutil.rmtree("mine")
    assert trainkit.resume(paused).weights_sha256 == expected
    assert len(trainkit.load(paused).sample(tokens=30)) == 30
    assert "model.args.dropout cannot change" in cli("resume", paused.run_dir, "model.args.dropout=0", status=2).err
    (paused.run_dir / "code/model.py").write_text("raise SystemExit")
    assert "is not the code that the run started with" in cli("sample", paused.run_dir, status=1).err
    cli("verify", paused.run_dir, status=1)


def test_a_run_that_was_started_on_windows_continues_with_its_own_copies(tiny, bigram):
    expected, run = trainkit.train(tiny, bigram).weights_sha256, trainkit.train(tiny, bigram, stop_at=5).run_dir
    for name, separator in [("manifest.json", "\\\\"), ("config.yaml", "\\")]:
        text = (run / name).read_text()
        for place in ("mine/model.py", "input.txt"):
            assert str(Path(place).absolute()) in text
            text = text.replace(str(Path(place).absolute()), f"C:/work/{place}".replace("/", separator))
        (run / name).write_text(text)
    shutil.rmtree("mine")
    assert trainkit.resume(run).weights_sha256 == expected
    assert len(trainkit.load(run).sample(tokens=30)) == 30


def test_an_installed_module_is_named_by_its_import_path(tiny, bigram, monkeypatch):
    expected = trainkit.train(tiny, bigram).weights_sha256
    Path("site").mkdir()
    Path("site/installed_model.py").write_text(BIGRAM.replace("from sizes import WIDTH", "WIDTH = 8"))
    monkeypatch.syspath_prepend("site")
    trainkit.train(tiny, [*bigram, "model.kind=installed_model:build"], stop_at=3)
    assert trainkit.resume().weights_sha256 == expected


@pytest.mark.lengthy
def test_a_classifier_with_batch_statistics_and_a_mask_scores_as_it_was_saved(cli):
    Path("plants.csv").write_text(table_text(), "utf-8")
    Path("net.py").write_text("""
import torch
from torch import nn

def build(input_shape, classes):
    model = nn.Sequential(nn.BatchNorm1d(*input_shape), nn.Linear(*input_shape, classes))
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    model.unused = nn.Identity()
    model.unused.weight = nn.Parameter(torch.ones(1))
    return model
""")
    config = {
        "device": "cpu",
        "data": {"kind": "table", "path": "plants.csv", "label": "species"},
        "model": {"kind": "net.py:build"},
    }
    result = trainkit.train(config, ["train.steps=8"], nproc=2)
    assert cli("eval", "--json").json["val_loss"] == pytest.approx(result.val_loss, rel=1e-6)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.kind=mine/modle.py:build", "Did you mean model.py"),
        ("model.kind=mine/model.py:bild", "Did you mean build"),
        ("model.kind=no_such_package.model:build", "There is no module"),
        ("model.args.dropuot=0", "takes no such argument. Did you mean dropout"),
        ("model.args.vocab_size=5", "trainkit passes vocab_size itself"),
        ("model.kind=bad.py:needy", "missing a required argument: 'depth'"),
        ("model.kind=bad.py:nothing", "should be a torch.nn.Module"),
        ("model.kind=bad.py:narrow", "but returned shape (2, 16, 3)"),
        ("model.width=8", "belongs to kind decoder or gpt2"),
        ("task=bad.py:needy", "brings its own data and model"),
    ],
)
def test_a_mistake_around_an_own_model_is_refused_before_a_run_folder_is_made(tiny, bigram, cli, override, words):
    Path("bad.py").write_text("""
import torch
def needy(depth, dropout): ...
def nothing(**_): ...
def narrow(vocab_size, **_): return torch.nn.Embedding(vocab_size, 3)
""")
    assert words in cli("run", tiny, *bigram, override, status=2).err
    assert not Path("experiments/runs").exists()


def test_a_model_that_sees_its_targets_gets_a_warning(tiny, cli):
    Path("cheat.py").write_text("""
import torch
class Cheat(torch.nn.Embedding):
    def __init__(self, vocab_size): super().__init__(vocab_size, vocab_size)
    def forward(self, tokens): return super().forward(tokens.roll(-1, 1))
""")
    assert "depend on later tokens" in cli("run", tiny, "model.kind=cheat.py:Cheat", "--dry-run").err


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("def val_batch", "def other", "does not define val_batch"),
        ("2000, 200", "2000, 0", "should set self.val_size"),
        (".square().sum(), clean.numel()", ".square().mean()", "should return (sum, count)"),
        ("class Task(trainkit.Task)", "class Task", "subclass of trainkit.Task"),
        ("randn_like(clean), clean ", "randn_like(clean) ", "a tuple of tensors"),
    ],
)
def test_a_mistake_in_an_own_task_is_named(cli, old, new, words):
    Path("my_task.py").write_text((EXAMPLES / "my_task.py").read_text().replace(old, new))
    assert words in cli("run", EXAMPLES / "my_task.yaml", "task=my_task.py:Task", status=2).err


def test_an_own_task_whose_data_has_changed_is_not_resumed(cli):
    source = (EXAMPLES / "my_task.py").read_text().replace("6.28", 'float(open(__file__ + ".turn").read())')
    Path("my_task.py").write_text(source)
    Path("my_task.py.turn").write_text("6.28")
    trainkit.train(EXAMPLES / "my_task.yaml", ["task=my_task.py:Task"], stop_at=2)
    trainkit.resume(stop_at=3)
    Path("my_task.py.turn").write_text("1")
    assert "no longer produces the examples" in cli("resume", status=2).err


PREDICT_FILE = """
    def predict_file(self, model, path):
        waves = torch.tensor([[[float(cell) for cell in line.split()]] for line in path.read_text().splitlines()])
        return [{"peak": wave.max()} for wave in model(waves)]
"""


def test_predict_uses_the_tasks_own_method_which_can_be_added_after_training(cli):
    for suffix in (".py", ".yaml"):
        shutil.copy(EXAMPLES / f"my_task{suffix}", ".")
    source = Path("my_task.py").read_text().partition("\n    def predict_file")[0]
    Path("my_task.py").write_text(source)
    run = trainkit.train("my_task.yaml", ["train.steps=3"])
    Path("waves.txt").write_text("0 1 0\n1 1 2\n")
    assert "task=my_task.py:Task" in cli("predict", "waves.txt", status=2).err
    Path("my_task.py").write_text(source + PREDICT_FILE)
    peaks = trainkit.load(run).model(torch.tensor([[[0.0, 1, 0]], [[1, 1, 2]]])).amax((1, 2)).tolist()
    expected = [{"input": number, "peak": pytest.approx(peak)} for number, peak in enumerate(peaks, start=1)]
    assert cli("predict", "waves.txt", "task=my_task.py:Task", "--json").json["predictions"] == expected
    trainkit.train("my_task.yaml", ["train.steps=3"])
    assert cli("predict", "waves.txt", "--csv").out.splitlines()[0] == "input,peak"


def test_loading_an_own_task_leaves_the_callers_generators_alone():
    run = trainkit.train(EXAMPLES / "my_task.yaml", ["train.steps=1"])
    draws = []
    for work in (lambda: None, lambda: trainkit.load(run), lambda: trainkit.Learner(run).close()):
        trainkit.seed_all(123)
        work()
        draws.append((random.random(), np.random.rand(), torch.rand(1).item()))
    assert draws[0] == draws[1] == draws[2]


WORDS_TASK = """
from pathlib import Path

import torch
import trainkit


class Task(trainkit.Task):
    train_size, val_size, prefetch = 8, 5, True

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def train_batch(self, indices, epochs):
        return self.val_batch(indices)

    def val_batch(self, indices):
        return (torch.tensor(indices, dtype=torch.float32)[:, None],)

    def loss(self, model, batch):
        return model(batch[0]).square().sum(), len(batch[0])

    def measure(self, model, batch):
        total, count = self.loss(model, batch)
        return {"loss": total, "count": count, "errors": len(batch[0]), "words": (batch[0] + 1).sum()}

    def figures(self, sums):
        return {"val_loss": sums["loss"] / sums["count"], "val_wer": sums["errors"] / sums["words"]}

    def items(self):
        return ["an item"]

    def predict(self, model):
        return [str([path.name[-1] for path in Path().glob("experiments/runs/*/checkpoints/*step*")])]
"""


def test_an_own_ratio_has_its_own_denominator_and_predictions_follow_the_checkpoint():
    Path("words.py").write_text(WORDS_TASK)
    config = {"task": "words.py:Task", "train": {"steps": 4, "batch": 2, "micro_batch": 2, "eval_every": 0}}
    result = trainkit.train(config)
    assert result.figures["val_wer"] == 5 / 15
    assert "['4']" in (result.run_dir / "predictions/step_4.json").read_text()
    silent = trainkit.train(config, {"train.predictions": False})
    assert silent.weights_sha256 == result.weights_sha256 and not (silent.run_dir / "predictions").exists()
    Path("words.py").write_text(WORDS_TASK.replace("8, 5, True", "8, 5, False"))
    assert trainkit.train(config).weights_sha256 == result.weights_sha256
