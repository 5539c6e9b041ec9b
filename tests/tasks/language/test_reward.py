import json
import signal
from pathlib import Path

import pytest
import torch

import trainkit
from tests.helpers import newest_run, wait_for_checkpoint
from tests.pretrained import oracle
from tests.tasks.language.test_chat import chatting
from tests.tasks.language.test_replies import slots, write
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.runs.folder import UNTRUSTED
from trainkit.tasks.language.reward import Group, Rollout, batch_of_groups

REWARDS = """
def letters(reply, wanted):
    return sum(map(wanted.__contains__, reply)) / max(4, len(reply))

def ends(reply, finished):
    return 2 * finished

def same(reply):
    return 0.5
"""
# For each prompt, its replies with their rewards. Some are equal or start alike, one is cut, and one group is tied.
SAMPLED = {
    "the cat": [("sat</s>", 1.0), ("sat on a mat</s>", 0.25), ("sat</s>", 1.0), ("ran under", -2.0)],
    "a log": [("and</s>", 0.5), ("slept</s>", 0.5), ("a</s>", 0.5), ("and</s>", 0.5)],
}


def rewarding(base, reward="rewards.py:letters"):
    Path("rewards.py").write_text(REWARDS)
    write({"prompt": f"the cat {n}", "wanted": "abcdefghijklmnopqrstuvwxyz"} for n in range(20))
    train = {"reward": reward, "steps": 4, "batch": 2, "rollouts": 4, "max_reply_tokens": 4, "sample_tokens": 0}
    return chatting(base) | {"objective": "reward", "train": train, "optim": {"lr": 0.02}}


def our_loss(base):
    """On SAMPLED, for a model that has moved from its reference. The gradients stay in the model."""
    task = new_experiment(load_config(rewarding(base), ["train.beta=0.3"])).task
    model = task.build_model()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    tokenizer = oracle(base)[1]
    groups = []
    for prompt, replies in SAMPLED.items():
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        rollouts = [Rollout(tuple(tokenizer(text).input_ids), text, reward) for text, reward in replies]
        groups.append(task.with_reference_logprobs(model, Group(ids["input_ids"], rollouts)))
    total, count = task.loss(model, batch_of_groups(groups))
    (total / count).backward()
    return (total / count).item(), model, groups


def assert_same_gradients(ours, theirs):
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(parameter.grad, theirs.get_parameter(name).grad, atol=2e-5, rtol=1e-3)


def test_the_loss_and_gradients_are_the_papers_on_transformers_log_probabilities(pretrained):
    loss, model, groups = our_loss(base := pretrained("qwen3"))
    policy, reference = oracle(base)[0], oracle(base)[0].requires_grad_(False)
    policy.load_state_dict(model.state_dict())
    terms = []
    for group in groups:
        rewards = torch.tensor(group.rewards)
        for rollout, advantage in zip(group.rollouts, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            ids = torch.tensor([[*group.prompt, *rollout.tokens]])
            logits = (own(ids).logits[0, len(group.prompt) - 1 : -1] for own in (policy, reference))
            now, before = (part.softmax(-1)[range(len(part)), rollout.tokens] for part in logits)
            terms.append(now / now.detach() * (0.3 * (before / now - (before / now).log() - 1) - advantage))
    expected = torch.cat(terms).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_same_gradients(model, policy)


@pytest.mark.slow
def test_the_loss_and_gradients_are_trls(pretrained):
    import datasets
    import trl

    loss, model, groups = our_loss(base := pretrained("qwen3"))
    policy, tokenizer = oracle(base)
    policy.load_state_dict(model.state_dict())
    by_prompt = dict(zip(SAMPLED, groups, strict=True))

    def rollouts(prompts):
        return [(by_prompt[prompt], by_prompt[prompt].rollouts[place % 4]) for place, prompt in enumerate(prompts)]

    def roll_out(prompts, _):
        ids = [(group.prompt, list(rollout.tokens)) for group, rollout in rollouts(prompts)]
        return {"prompt_ids": [own for own, _ in ids], "completion_ids": [own for _, own in ids], "logprobs": None}

    def reward(prompts, **_):
        return [rollout.reward for _, rollout in rollouts(prompts)]

    sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_steps": 1}
    options = trl.GRPOConfig("trl", use_cpu=True, bf16=False, beta=0.3, max_grad_norm=0, report_to=[], **sizes)
    rows = datasets.Dataset.from_list([{"prompt": prompt} for prompt in SAMPLED])
    trainer = trl.GRPOTrainer(policy, reward, options, rows, processing_class=tokenizer, rollout_func=roll_out)
    policy.zero_grad = lambda *_, **__: None
    assert trainer.train().training_loss == pytest.approx(loss, abs=1e-5)
    assert_same_gradients(model, policy)


def test_it_learns_a_reward_and_reports_the_replies_that_predict_gives(pretrained, cli):
    result = trainkit.train(rewarding(pretrained("llama")), ["train.steps=30", "train.rollouts=8"])
    assert result.before["val_reward"] + 0.2 < result.figures["val_reward"] == -result.val_loss
    steps = [row for row in newest_run().metrics() if "reward" in row]
    assert steps[0]["kl"] < 1e-6 < 0.1 < steps[-1]["kl"]
    assert steps[0]["reward_std"] > 0 and 1 <= steps[0]["reply_tokens"] <= 4
    shown = json.loads((result.run_dir / "predictions/step_0.json").read_text())["outputs"][0]["rollouts"]
    rewards = {}
    exec(REWARDS, rewards)
    letters = lambda text: rewards["letters"](text, "abcdefghijklmnopqrstuvwxyz")  # noqa: E731
    assert [rollout["reward"] for rollout in shown] == [letters(rollout["text"].strip()) for rollout in shown]
    assert cli("eval", "--json").json["val_reward"] == result.figures["val_reward"]
    assert "validation reward 0." in (printed := cli("eval").out) and "loss" not in printed
    (result.run_dir / UNTRUSTED).touch()
    assert "--trust-code" in cli("eval", status=2).err
    cli("export", "--out", "out")


def test_rewards_are_added_and_each_is_reported(pretrained):
    figures = trainkit.train(
        rewarding(pretrained("llama"), "rewards.py:letters,rewards.py:ends,rewards.py:same")
    ).figures
    assert figures["val_reward"] == pytest.approx(figures["val_letters"] + figures["val_ends"] + 0.5)


def test_it_resumes_and_reproduces_from_its_own_copy_of_the_reward(pretrained, cli):
    config = rewarding(pretrained("llama"))
    whole = trainkit.train(config, ["model.lora.rank=2"])
    paused = trainkit.train(config, ["model.lora.rank=2"], stop_at=2)
    Path("rewards.py").write_text("def letters(reply): return len(reply)")
    assert trainkit.resume(paused).weights_sha256 == whole.weights_sha256
    assert whole.weights_sha256[:12] in cli("reproduce", whole.run_dir, "--json").out


@pytest.mark.lengthy
def test_a_killed_run_on_the_compiled_kernels_resumes_to_the_same_hash(tiny, spawn):
    write(slots(range(20)))
    base = trainkit.train(chatting() | {"model": {"layers": 3, "width": 256, "context": 96}}).run_dir
    Path("grpo.yaml").write_text(json.dumps(rewarding(base)))
    keys = ["model.lora.rank=2", "train.steps=40", "train.save_every=3", "train.threads=1", "optim.lr=1e-3"]
    process = spawn("run", "grpo.yaml", *keys)
    while newest_run().path == base:
        assert process.poll() is None
    run = wait_for_checkpoint(process, after_step=3)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert run.store.current().step < 40
    assert trainkit.resume(run.path).weights_sha256 == trainkit.train("grpo.yaml", keys).weights_sha256


@pytest.mark.lengthy
def test_two_ranks_and_micro_batches_sample_and_train_as_one_does(pretrained):
    config = rewarding(pretrained("llama")) | {"optim": {"kind": "sgd", "lr": 0.1}}
    logs = []
    for keys, nproc in (([], 1), (["train.micro_batch=3"], 2)):
        trainkit.train(config, keys, nproc=nproc)
        logs.append([row[name] for row in newest_run().metrics() if "kl" in row for name in ("reward", "grad_norm")])
    assert logs[1] == pytest.approx(logs[0], rel=1e-3)


def test_on_a_fine_tuned_run_it_holds_out_the_same_records(pretrained):
    base = pretrained("llama")
    config = rewarding(base, "chrf")
    write(slots(range(40)))
    parent = trainkit.train(chatting(base), ["model.lora.rank=2", "train.sample_tokens=0"])
    held_out = [
        [prompt.place for prompt in new_experiment(load_config(own, keys)).task.prompts.values()]
        for own, keys in ((chatting(base), []), (config, [f"model.pretrained={parent.run_dir}"]))
    ]
    assert held_out[0] == held_out[1] and len(held_out[0]) == 4


def test_a_reward_that_never_differs_is_explained_at_once_and_then_stops_the_run(pretrained, capsys):
    config = rewarding(pretrained("llama"), "rewards.py:same")
    paused = trainkit.train(config, ["train.steps=50"], stop_at=1)
    assert "warning: Every rollout got the reward 0.5" in capsys.readouterr().err
    with pytest.raises(trainkit.TrainkitError, match="Nothing was learnt in 10 steps"):
        trainkit.train(config, ["train.steps=50"])
    assert paused.state == "paused"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (["train.reward=null"], "needs a train.reward"),
        (["train.reward=exact"], "one of exact_match"),
        (["train.reward=exact_match"], r"chats.jsonl:\d+ has no reference reply"),
        (["train.rollouts=1"], "train.rollouts"),
        (["train.parallel=fsdp"], "fsdp"),
        (["objective=chat"], "is for objective: reward"),
    ],
)
def test_a_config_that_cannot_work_is_refused(pretrained, keys, said):
    with pytest.raises(trainkit.InputError, match=said):
        trainkit.train(rewarding(pretrained("llama")), keys)
