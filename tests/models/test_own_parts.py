import copy
import runpy
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import trainkit
from tests.helpers import copy_examples
from tests.pretrained import oracle
from tests.training.test_step import trainer_for
from trainkit.runs.folder import UNTRUSTED, RunFolder
from trainkit.runs.locate import list_runs

PARTS = """
import torch
import torch.nn.functional as F
from torch import nn
from shared import SHIFT

class Attention(nn.Module):
    def __init__(self, width, heads, rope):
        super().__init__()
        self.heads, self.rope = heads, rope
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in (self.q_proj, self.k_proj, self.v_proj))
        y = F.scaled_dot_product_attention(self.rope(q), self.rope(k), v, is_causal=True)
        return self.o_proj(y.transpose(1, 2).flatten(2))

def norm(width):
    return nn.RMSNorm(width, eps=1e-6)

class Shifting(nn.Linear):
    '''It looks at the token before, so a KV cache would be wrong.'''
    def __init__(self, width):
        super().__init__(width, width)

    def forward(self, x):
        return 9 * super().forward(F.pad(x, (0, 0, SHIFT, 0))[:, :-SHIFT])

class Probed(nn.Linear):
    '''Only its auxiliary loss uses the probe.'''
    def __init__(self, width, layer):
        super().__init__(width, width)
        self.probe, self.layer = nn.Linear(width, 1), layer

    def forward(self, x):
        return super().forward(x), {"aux_loss": (self.probe(x) - 1).square().mean(), "layer": self.layer}

class Model(nn.Embedding):
    def __init__(self, vocab_size, name="size"):
        super().__init__(vocab_size, vocab_size)
        self.name = name

    def forward(self, tokens):
        logits = super().forward(tokens)
        return logits, {"aux_loss": logits.logsumexp(-1).square().mean(), self.name: logits.abs().max()}

class Steered(nn.Module):
    def __init__(self, model, width, trains=True):
        super().__init__()
        self.base = model.requires_grad_(False)
        self.vector = nn.Parameter(torch.zeros(width))
        self.random = nn.Parameter(torch.randn(width), requires_grad=trains)
        model.model.layers[1].register_forward_hook(lambda module, args, y: y + self.vector * self.random)

    def forward(self, tokens):
        return self.base(tokens)

def narrow(width):
    return nn.Linear(width, 3)

class Unreduced(nn.Identity):
    def forward(self, x):
        return x, x.mean(0)
"""
PROBED = ["model.mlp=parts.py:Probed", "model.layers=2", "optim.kind=sgd", "optim.lr=1", "optim.clip=0"]


@pytest.fixture(autouse=True)
def files():
    copy_examples("my_mlp.py")
    Path("parts.py").write_text(PARTS)
    Path("shared.py").write_text("SHIFT = 1")


def test_parts_that_copy_the_built_in_ones_give_the_same_logits(tiny):
    built_in = trainer_for(tiny, "model.qk_norm=false").model
    own = trainer_for(tiny, "model.attention=parts.py:Attention", "model.norm=parts.py:norm").model
    assert torch.equal(own.model.layers[0].mlp.up_proj.weight, built_in.model.layers[0].mlp.up_proj.weight)
    for parameter in built_in.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    own.load_state_dict(built_in.state_dict())
    tokens = torch.randint(10, (2, 16))
    assert type(own.model.norm) is torch.nn.RMSNorm
    torch.testing.assert_close(own(tokens), built_in(tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("overrides", [[], ["train.micro_batch=3", "train.checkpoint_activations=true"]])
def test_auxiliary_losses_add_to_the_gradient_and_metrics_are_averaged(tiny, overrides):
    trainer = trainer_for(tiny, *PROBED, "train.norms_every=1", *overrides)
    expected = copy.deepcopy(trainer_for(tiny, *PROBED).model)
    seen = []
    for block in expected.model.layers:
        block.mlp.register_forward_pre_hook(lambda mlp, args: seen.append((mlp.probe(args[0]) - 1).square().mean()))
    inputs, targets = trainer.batch(0)
    loss = F.cross_entropy(expected(inputs).flatten(0, 1), targets.flatten())
    (loss + sum(seen)).backward()
    block = list(expected.model.layers[1].parameters())
    norms = [torch.cat([tensor.flatten() for tensor in tensors]).norm() for tensors in ([p.grad for p in block], block)]
    torch.optim.SGD(expected.parameters(), lr=1).step()

    result = trainer.step(0)
    torch.testing.assert_close(trainer.model.state_dict(), expected.state_dict())
    torch.testing.assert_close(
        (result.loss, result.extras["aux_loss"], result.extras["layer"]), (loss, sum(seen), torch.tensor(0.5))
    )
    torch.testing.assert_close([result.extras[f"{kind}_norm/model.layers.1"] for kind in ("grad", "weight")], norms)
    layers = {name.partition("/")[2] for name in result.extras if "/" in name}
    assert layers == {"model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"}


@pytest.mark.lengthy
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_log_what_one_does(tiny, parallel):
    own = [
        *PROBED,
        "optim.lr=0.1",
        "model.dropout=0",
        "train.steps=3",
        "train.norms_every=1",
        f"train.parallel={parallel}",
    ]
    one, two = (RunFolder(trainkit.train(tiny, own, nproc=ranks).run_dir).metrics()[-1] for ranks in (1, 2))
    for name in ("loss", "aux_loss", "layer", "grad_norm/model.layers.0", "weight_norm/lm_head"):
        assert two[name] == pytest.approx(one[name], rel=1e-4)


def test_a_whole_model_may_return_extras_and_logging_norms_changes_nothing(tiny, cli):
    own = ["model.kind=parts.py:Model", "train.steps=4"]
    result = trainkit.train(tiny, [*own, "train.norms_every=2"])
    rows = RunFolder(result.run_dir).metrics()
    assert all(row["aux_loss"] > 0 and row["size"] > 0 for row in rows)
    assert [row["step"] for row in rows if "grad_norm/weight" in row] == [2, 4]
    assert trainkit.train(tiny, own).weights_sha256 == result.weights_sha256
    assert len(trainkit.load(result).sample(tokens=5)) == 5


def test_a_task_may_return_extras(cli):
    copy_examples("my_task.*")
    source = Path("my_task.py").read_text()
    extras = 'clean.numel(), {"aux_loss": model[0].weight.square().sum(), "mean": clean.mean()}\n'
    Path("my_task.py").write_text(source.replace("clean.numel()\n", extras) + "    evaluates_at_start = True\n")
    result = trainkit.train("my_task.yaml", ["train.steps=30", "train.predictions=false"])
    first, *_, last = (row for row in RunFolder(result.run_dir).metrics() if "loss" in row)
    assert last["aux_loss"] < first["aux_loss"] / 5
    assert abs(last["mean"]) < 0.2
    assert result.before["val_loss"] == RunFolder(result.run_dir).metrics()[0]["val_loss"] > result.val_loss
    assert RunFolder(result.run_dir).metrics()[0]["step"] == 0


def greedy_by_hand(loaded, prompt, count):
    ids = loaded.tokenizer.encode(prompt)
    for _ in range(count):
        ids.append(int(loaded.model(torch.tensor([ids]))[0, -1, : loaded.tokenizer.vocab_size - 1].argmax()))
    return loaded.tokenizer.decode(ids[-count:])


def test_a_run_with_parts_resumes_samples_exports_and_learns_without_the_original_files(tiny, cli):
    own = ["model.mlp=parts.py:Shifting", "model.norm=parts.py:norm"]
    unbroken = trainkit.train(tiny, own)
    paused = trainkit.train(tiny, own, stop_at=7)
    for name in ("parts.py", "shared.py"):
        Path(name).unlink()
    assert trainkit.resume(paused).weights_sha256 == unbroken.weights_sha256
    cli("reproduce", paused.run_dir)
    loaded = trainkit.load(paused)
    text = loaded.sample("the c", 10, temperature=0)
    assert text == greedy_by_hand(loaded, "the c", 10)
    assert trainkit.export(paused, "out")["format"] == "plain"
    assert (
        "transformers has no class"
        in cli("export", paused.run_dir, "--out", "x", "--format", "transformers", status=2).err
    )
    learner = trainkit.Learner(paused)
    learner.train(torch.ones(1, 4, dtype=torch.int64), torch.ones(1, 4, dtype=torch.int64), reviewed=True)
    learner.save()
    cli("verify", "learner")
    (paused.run_dir / UNTRUSTED).touch()
    assert "--trust-code" in cli("sample", paused.run_dir, status=2).err
    shutil.rmtree(paused.run_dir.parent)
    with pytest.raises(trainkit.InputError, match="--trust-code"):
        trainkit.load("out")
    assert trainkit.load("out", trust_code=True).sample("the c", 10, temperature=0) == text


def test_an_edited_pretrained_model_stores_only_what_trains(tiny, pretrained):
    base = pretrained("llama")
    config = {
        "data": {"path": "input.txt"},
        "model": {"pretrained": str(base), "edit": "parts.py:Steered", "context": 16},
    }
    config |= {"train": {"steps": 4, "batch": 2}, "optim": {"lr": 0.1}}
    result = trainkit.resume(trainkit.train(config, stop_at=2))
    assert result.weights_sha256 == trainkit.train(config).weights_sha256
    stored = safetensors.torch.load_file(RunFolder(result.run_dir).store.current().path / "model.safetensors")
    assert stored.keys() == {"vector", "random"}
    expected = runpy.run_path("parts.py")["Steered"](oracle(base)[0], 32)
    expected.load_state_dict(stored, strict=False)
    tokens = torch.arange(12)[None]
    trainkit.export(result, "out")
    torch.testing.assert_close(trainkit.load(result).model(tokens), expected(tokens).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(trainkit.InputError, match="adds the frozen parameter random"):
        trainkit.train(config, ["model.edit_args.trains=false"])
    shutil.rmtree(base)
    torch.testing.assert_close(
        trainkit.load("out", trust_code=True).model(tokens), expected(tokens).logits, atol=1e-4, rtol=1e-4
    )


def test_an_override_can_switch_a_part_off(tiny, cli):
    tiny.write_text(tiny.read_text() + "model.mlp: my_mlp.py:Experts\nmodel.mlp_args: {experts: 2}\n")
    cli("run", tiny, "model.mlp=null", "train.steps=1")
    cli("run", tiny, "train.steps=1")
    without, with_part = sorted(list_runs(), key=lambda run: "mlp" in run.config["model"])
    cli("run", tiny, "model.norm=torch.nn:Identity", "train.steps=1")
    assert "code" not in cli("compare").err
    assert "mlp_args" not in without.config["model"]
    assert len(trainkit.load(with_part.path).model.model.layers[0].mlp.experts) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.mlp=parts.py:narrow", "should return the shape that it is given, (2, 16, 16)"),
        ("model.mlp=parts.py:Unreduced", "its aux_loss has the shape"),
        ("model.mlp=experts", "should be file.py:Name"),
        ("model.mlp=my_mlp.py:Experts model.mlp_args.expert=2", "Did you mean experts"),
        ("model.mlp_args.experts=2", "is for your own model.mlp"),
        ("model.kind=gpt2 model.mlp=my_mlp.py:Experts", "is for the built-in decoder"),
        ("model.kind=parts.py:Model model.args.name=loss", "a name that trainkit uses"),
        ("model.kind=parts.py:Model federated=true", "A job takes no auxiliary loss"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_before_the_run_starts(tiny, cli, overrides, message):
    assert message in cli("run", tiny, *overrides.split(), status=2).err
    assert not list_runs()
