import copy
import runpy
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import trainkit
from tests.helpers import copy_examples, wait_for_checkpoint
from tests.training.test_step import trainer_for
from trainkit.runs.folder import RunFolder
from trainkit.runs.locate import list_runs

OPTIMIZERS = """
from collections import deque
import torch

class Awkward(torch.optim.Optimizer):
    '''Its state has every kind of value, and its update is random.'''
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr, "k": 0, "name": "awkward"})

    def step(self, closure=None):
        for group in self.param_groups:
            group["k"] += 1
            for p in group["params"]:
                state = self.state[p]
                mean = state.setdefault("mean", torch.zeros_like(p, dtype=torch.bfloat16)).lerp_(p.grad.bfloat16(), 0.3)
                mask = state.setdefault("mask", torch.rand_like(p) < 0.9)
                state.setdefault("recent", deque(maxlen=2)).append(p.grad.double())
                state["sign"] = state.get("sign", "+")
                change = (mean + sum(state["recent"]).float()) * (~~mask) + 0.01 * torch.randn_like(p)
                p.sub_(change, alpha=group["lr"] / group["k"] * len(state["sign"]))

class Switching(torch.optim.SGD):
    '''As a schedule-free optimizer, it evaluates other weights than it trains.'''
    def train(self):
        self.param_groups[0]["params"][0].data.mul_(1.25)
    def eval(self):
        self.param_groups[0]["params"][0].data.mul_(0.8)

class Forgetful(torch.optim.SGD):
    t = 0
    def step(self):
        self.t += 1
        super().step()

class Hoarding(torch.optim.SGD):
    def step(self):
        p = self.param_groups[0]["params"][0]
        self.mean = getattr(self, "mean", 0) + p.grad
        p.sub_(self.mean)

class Opaque(torch.optim.SGD):
    def step(self):
        self.state["generator"] = torch.Generator()

def by_layer(params, lr, model, head_factor):
    head = list(model.lm_head.parameters())
    others = [p for p in params if p is not head[0]]
    return torch.optim.SGD([{"params": head, "lr": lr * head_factor}, {"params": others}], lr)

def partly(params, lr):
    return torch.optim.SGD(params[1:], lr)

def nothing(params, lr):
    pass

def negative(step):
    return 1 - step / 10
"""


@pytest.fixture(autouse=True)
def files():
    copy_examples("my_optimizer.py")
    Path("optimizers.py").write_text(OPTIMIZERS)


def plain_loop(model, optimizer, trainer, factor):
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for step in range(5):
        inputs, targets = trainer.batch(step)

        def closure(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
            loss.backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("overrides", "make"),
    [
        (
            ["optim.kind=torch.optim:RMSprop", "optim.args.eps=0.01"],
            lambda m: torch.optim.RMSprop(m.parameters(), 0.01, eps=0.01),
        ),
        (
            ["optim.kind=torch.optim:LBFGS", "optim.args.max_iter=2"],
            lambda m: torch.optim.LBFGS(m.parameters(), 0.01, 2),
        ),
        (
            ["optim.kind=optimizers.py:by_layer", "optim.args.head_factor=5"],
            lambda m: torch.optim.SGD(
                [{"params": m.lm_head.parameters(), "lr": 0.05}, {"params": m.model.parameters()}], 0.01
            ),
        ),
    ],
)
def test_the_updates_are_those_of_a_plain_torch_loop(tiny, overrides, make):
    schedule = ["optim.schedule=my_optimizer.py:wsd", "optim.schedule_args.cooldown=0.6", "optim.warmup=2"]
    trainer = trainer_for(tiny, *overrides, *schedule, "optim.clip=0", "train.steps=5", "train.micro_batch=3")
    oracle = copy.deepcopy(trainer.model)
    wsd = runpy.run_path("my_optimizer.py")["wsd"]
    plain_loop(oracle, make(oracle), trainer, lambda step: wsd(step, 5, 2, 0.6))
    rates = [trainer.step(step).lr for step in range(5)]
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.01 * (1 - 3**-0.5), 0.01 * (1 - (2 / 3) ** 0.5)])
    torch.testing.assert_close(trainer.model.state_dict(), oracle.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "overrides",
    [
        ["optim.kind=optimizers.py:Awkward", "optim.average=0.5"],
        ["optim.kind=optimizers.py:Switching"],
        ["optim.kind=torch.optim:LBFGS", "optim.args.max_iter=2"],
        ["optim.kind=torch.optim:NAdam", "train.precision=float16"],
    ],
)
def test_a_resume_is_exact_whatever_the_state_holds(tiny, overrides):
    overrides = [*overrides, "train.steps=6", "train.predictions=false"]
    paused = trainkit.train(tiny, overrides, stop_at=3)
    assert (
        trainkit.resume(paused).weights_sha256
        == trainkit.train(tiny, overrides).weights_sha256
        != paused.weights_sha256
    )


def test_a_run_keeps_its_own_copies_and_reproduces(tiny, cli):
    own = ["optim.kind=my_optimizer.py:Lion", "optim.schedule=my_optimizer.py:wsd"]
    unbroken = trainkit.train(tiny, own)
    paused = trainkit.train(tiny, own, stop_at=7)
    Path("my_optimizer.py").write_text("raise SystemExit")
    assert trainkit.resume(paused).weights_sha256 == unbroken.weights_sha256
    cli("reproduce", paused.run_dir)
    cli("verify", paused.run_dir)
    refusal = cli("resume", paused.run_dir, "optim.schedule=optimizers.py:negative", status=2).err
    assert "keeps only the code that it started with" in refusal
    cli("resume", paused.run_dir, "optim.lr=0.5", "optim.schedule=constant", "train.steps=21")
    assert RunFolder(paused.run_dir).metrics()[-1]["lr"] == 0.5


@pytest.mark.lengthy
def test_two_ranks_resume_exactly_after_a_kill(tiny, spawn):
    copy_examples("my_mlp.py")
    own = ["optim.kind=optimizers.py:Awkward", "model.mlp=my_mlp.py:Experts", "train.steps=60", "train.norms_every=1"]
    process = spawn("run", tiny, *own, "--nproc", 2)
    run = wait_for_checkpoint(process)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert trainkit.resume(run.path, nproc=2).weights_sha256 == trainkit.train(tiny, own, nproc=2).weights_sha256


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.kind=optimizers.py:Forgetful", "would not resume exactly"),
        ("optim.kind=optimizers.py:Hoarding", "would not resume exactly"),
        ("optim.kind=optimizers.py:Opaque", "holds a Generator"),
        ("optim.kind=optimizers.py:partly", "does not update model.embed_tokens.weight"),
        ("optim.kind=optimizers.py:nothing", "returned a NoneType"),
        ("optim.kind=my_optimizer.py:Lion optim.args.beta=1", "Did you mean betas"),
        ("optim.kind=my_optimizer.py:Lion optim.weight_decay=0.1", "pass it under `args`"),
        ("optim.kind=my_optimizer.py:Lion train.parallel=fsdp", "cannot be sharded"),
        ("optim.kind=my_optimizer.py:Lion federated=true", "a job sends only"),
        ("optim.kind=lion", "or your own as file.py:name"),
        ("optim.schedule=optimizers.py:negative", "should return a fraction of optim.lr"),
        ("optim.schedule=torch.optim.lr_scheduler:StepLR", "which trainkit passes: step, steps"),
        ("optim.schedule_args.cooldown=1", "is for a schedule of your own"),
    ],
)
def test_what_would_go_wrong_later_is_refused_before_the_run_starts(tiny, cli, overrides, message):
    assert message in cli("run", tiny, *overrides.split(), status=2).err
    assert not list_runs()
