"""Group relative policy optimisation (Shao et al., 2024): the model's own replies, weighted by their rewards.

Each batch of rollouts serves one update, so the probability ratio is 1 and needs no clipping. The loss is a mean over
all the batch's reply tokens, as in DAPO (Yu et al., 2025) and in TRL's defaults.
"""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainkit.base.console import say
from trainkit.base.devices import to_device
from trainkit.base.errors import InputError, TrainkitError
from trainkit.base.seeding import derive_seed
from trainkit.base.user_code import Code
from trainkit.config.schema import Config
from trainkit.data.chat.dataset import ChatData, PromptMaker
from trainkit.data.chat.prompts import Prompt
from trainkit.data.io.sources import Sources
from trainkit.inference.reply import Reply
from trainkit.runs.metrics import LOSS, Metric
from trainkit.tasks.base import BuildModel, PreparedTask
from trainkit.tasks.language.chat import ChatModel, other_chats, with_eval_replies
from trainkit.tasks.language.conversations import padded
from trainkit.tasks.language.model import LanguageModel, language_shapes, prepared_language_task
from trainkit.tasks.language.reference_model import Reference
from trainkit.tasks.language.replies import ReplyTask
from trainkit.tasks.language.reply_scores import METRICS, own_metric, reference_scores, score_name
from trainkit.tasks.language.token_loss import token_task_without_data
from trainkit.training.evaluate import evaluating
from trainkit.training.logger import Diverged
from trainkit.training.ranks import Ranks
from trainkit.training.task import NO_TARGET, Batch, Task

BETA = 0.04
ROLLOUTS = 8
SPREAD_EPSILON = 1e-4  # added to a group's standard deviation
FLAT_STEPS = 10  # a run that starts with this many steps in which no group's rewards differ is stopped
SHOWN_ROLLOUTS = 4  # for each prompt on the dashboard


class Rollout(NamedTuple):
    tokens: tuple[int, ...]  # with its stop token, unless it was cut
    text: str
    reward: float
    logprobs: Sequence[float] = ()  # of each token, as it was sampled
    reference_logprobs: Sequence[float] = ()


class Group(NamedTuple):
    prompt: list[int]
    rollouts: list[Rollout]

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts]


class RewardTask(ReplyTask):
    """`train_batch` only names prompts, and `roll_out` makes the batch from them."""

    def __init__(
        self,
        config: Config,
        data: ChatData,
        build: Callable[[], nn.Module],
        functions: Sequence[Code],
        build_reference: Callable[[], nn.Module],
    ) -> None:
        self._rewards = list(dict.fromkeys(map(score_name, config.train.reward or [])))
        super().__init__(config, data, build, functions)
        self.loss_ceiling = Task.loss_ceiling
        self._beta = BETA if config.train.beta is None else config.train.beta
        self._group_size = config.train.rollouts or ROLLOUTS
        self._reference = Reference(config, build_reference)
        self._flat_steps = 0  # in a row, from the run's first
        self._is_unbounded = False
        for prompt in self.prompts.values():
            self._check(prompt)

    @cached_property
    def train_prompts(self) -> dict[int, Prompt]:
        prompts = self.train.prompts(range(len(self.train)))
        for prompt in prompts.values():
            self._check(prompt)
        return prompts

    @property
    def declared_metrics(self) -> Sequence[Metric]:  # type: ignore[override]
        reward = replace(
            own_metric("reward", not self._is_unbounded),
            meaning="The mean reward of its replies. Higher is better.",
            headline="The model's replies get a mean reward of {}.",
        )
        loss = replace(LOSS, denominator="replies", bounds=None, is_printed_each_time=False)
        return [loss, reward, *(metric for metric in self.scorer.metrics() if metric.short_name != self._sole_function)]

    def train_batch(self, indices: Sequence[int], epochs: Sequence[int]) -> Batch:
        return (torch.tensor(indices),)

    def tokens_computed(self, batch: Batch) -> int:
        """At most, in one pass."""
        rows = self.config.train.rows_at_once
        prompt = max(len(self.train.example(index)[0]) for index in batch[0].tolist())
        return prompt * (-(-rows // self._group_size) + 1) + rows * self.max_tokens

    def roll_out(self, model: nn.Module, batch: Batch, step: int, ranks: Ranks) -> tuple[Batch, dict[str, float]]:
        """Each rank samples for its share of the prompts, and all get the whole batch."""
        [share] = ranks.micro_batches(len(batch[0]), None)
        indices = batch[0][share.start : share.stop].tolist()
        prompts = [(self.train.example(index)[0].tolist(), self.train_prompts[index]) for index in indices]
        seeds = [derive_seed(self.config.seed, "rollout", step, place) for place in share]
        with evaluating(model):
            groups = self._groups(model, prompts, seeds, self._group_size, step)
        groups = [self.with_reference_logprobs(model, group) for group in groups]
        groups = list(itertools.chain.from_iterable(ranks.all_gather(groups)))
        self._explain_equal_rewards(groups, step)
        return batch_of_groups(groups), _step_figures(groups)

    def with_reference_logprobs(self, model: nn.Module, group: Group) -> Group:
        replies = sorted({rollout.tokens for rollout in group.rollouts})
        with self._reference.of(model) as reference:
            losses = self.target_losses(reference, *padded([_example(group.prompt, reply) for reply in replies]))
        logprobs = dict(zip(replies, (-losses).cpu().split(list(map(len, replies))), strict=True))
        rollouts = [
            rollout._replace(reference_logprobs=logprobs[rollout.tokens].tolist()) for rollout in group.rollouts
        ]
        return Group(group.prompt, rollouts)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        inputs, targets, *others = batch
        is_target = targets != NO_TARGET
        logprobs = -self.target_losses(model, inputs, targets)
        reference, advantages, copies = (part.expand_as(targets)[is_target] for part in others)
        count = int(copies.sum())
        reference, advantages, copies = (to_device(part, logprobs.device) for part in (reference, advantages, copies))
        ratio = (logprobs - logprobs.detach()).exp()  # 1, with the gradient of the log-probability
        per_token = self._beta * _kl(logprobs, reference) - advantages
        return (copies * ratio * per_token).sum(), count

    def losses(self, model: nn.Module, indices: list[int]) -> list[tuple[float, float]]:
        return [(0.0, 0.0)] * len(indices)

    def val_batch(self, indices: Sequence[int]) -> Batch:
        return (torch.tensor(indices),)

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Any]:
        measured = super().measure(model, batch)
        rewards = self._rewards_in(np.array(measured["outputs"]))
        return {**measured, "loss": 0.0 - rewards.sum(), "count": len(rewards)}

    def _rewards_in(self, outputs: NDArray[np.float64]) -> NDArray[np.float64]:
        """Of the examples that got a reply."""
        rewards = outputs[:, [2 + self.scorer.names.index(name) for name in self._rewards]].sum(1)
        return np.asarray(rewards[~np.isnan(rewards)])

    def figures_of(self, outputs: NDArray[np.float64]) -> dict[str, Any]:
        rewards = self._rewards_in(outputs)
        self._is_unbounded |= bool(((rewards < 0) | (rewards > 1)).any())
        reward = float(rewards.mean()) if len(rewards) else 0.0
        scores = self.mean_scores(outputs)
        scores.pop(f"val_{self._sole_function}", None)
        return {"val_loss": 0.0 - reward, "val_reward": reward, **scores}

    def scores_in(self, outputs: NDArray[np.float64]) -> dict[str, float]:
        scores = super().scores_in(outputs)
        reward = sum(scores[name] for name in self._rewards)
        return {"reward": reward} | {name: value for name, value in scores.items() if name != self._sole_function}

    def predict(self, model: nn.Module) -> list[Any]:
        prompts = [(self.prompt_ids(index), self.prompts[index]) for index in self.shown]
        groups = self._groups(model, prompts, [derive_seed("shown", index) for index in self.shown], SHOWN_ROLLOUTS, 0)
        return [
            {
                "text": example.reply and example.reply.text,
                "reward": self.scores_in(example.outputs)["reward"],
                "rollouts": [{"text": rollout.text, "reward": rollout.reward} for rollout in group.rollouts],
            }
            for example, group in zip(self.measured(model, self.shown), groups, strict=True)
        ]

    def built_in_scores(self) -> list[str]:
        suitable = super().built_in_scores()
        return [name for name in METRICS if name in (*suitable, *self._rewards)]

    def is_whole(self, index: int) -> bool:
        return True

    def read_prompts(self, indices: list[int]) -> dict[int, Prompt]:
        return self.val.prompts(indices)

    @property
    def _sole_function(self) -> str | None:
        """The user's function that is the whole reward, and so needs no figure of its own."""
        return self._rewards[0] if len(self._rewards) == 1 and self._rewards[0] not in METRICS else None

    def _check(self, prompt: Prompt) -> None:
        self.scorer.check(prompt)
        built_in = [name for name in self._rewards if name in METRICS]
        if built_in and (missing := set(built_in) - reference_scores("", prompt.reference).keys()):
            lack = "no reference reply" if prompt.reference is None else "a reference that is no JSON object or array"
            raise InputError(
                f"train.reward is {min(missing)}, and {prompt.place} has {lack}. Give each record its reply, "
                "in a field such as answer, or score replies with a function of your own."
            )

    def _groups(
        self, model: nn.Module, prompts: list[tuple[list[int], Prompt]], seeds: list[int], size: int, step: int
    ) -> list[Group]:
        each = [derive_seed(seed, member) for seed in seeds for member in range(size)]
        replies = iter(self.complete(model, [ids for ids, _ in prompts for _ in range(size)], each))
        return [
            Group(ids, [self._rollout(prompt, next(replies), step) for _ in range(size)]) for ids, prompt in prompts
        ]

    def _rollout(self, prompt: Prompt, reply: Reply, step: int) -> Rollout:
        if reply.error:
            raise Diverged.at(step, "the model's output is not finite", self.config.optim.lr)
        generated = self.generated(reply)
        scores = self.scorer.scores(prompt, generated)
        logprobs = [score.logprob or 0.0 for piece in reply.pieces for score in piece.scores]
        return Rollout(tuple(reply.tokens), generated.text, sum(scores[name] for name in self._rewards), logprobs)

    def _explain_equal_rewards(self, groups: list[Group], step: int) -> None:
        if step != self._flat_steps or any(len(set(group.rewards)) > 1 for group in groups):
            return
        self._flat_steps += 1
        rewards = {reward for group in groups for reward in group.rewards}
        example = groups[0].rollouts[0]
        same = f"the reward {example.reward:g}" if len(rewards) == 1 else "the same reward as the others of its prompt"
        explanation = (
            f"Every rollout got {same}, as {example.text[:200]!r} did. GRPO learns only where a prompt's rollouts "
            "differ in reward. Give credit for a reply that is partly right, fine-tune on examples first, or check "
            f"that train.max_reply_tokens ({self.max_tokens}) does not cut the replies short."
        )
        if self._flat_steps == FLAT_STEPS:
            raise TrainkitError(f"Nothing was learnt in {FLAT_STEPS} steps. {explanation}")
        if not step:
            say(f"warning: {explanation}")


def batch_of_groups(groups: Sequence[Group]) -> Batch:
    """Inputs, targets, the reference's log-probabilities, and for each row its advantage and how many copies it has.

    Equal replies are one row. Rows are sorted, so that a packed batch computes the starts that they share once.
    """
    examples, logprobs, advantages, copies = [], list[float](), [], []
    for group in groups:
        mean, spread = statistics.mean(group.rewards), statistics.stdev(group.rewards)
        for reply in sorted({rollout.tokens for rollout in group.rollouts}):
            equal = [rollout for rollout in group.rollouts if rollout.tokens == reply]
            reward = statistics.mean(rollout.reward for rollout in equal)
            examples.append(_example(group.prompt, reply))
            logprobs += equal[0].reference_logprobs
            advantages.append([(reward - mean) / (spread + SPREAD_EPSILON)])
            copies.append([float(len(equal))])
    inputs, targets = padded(examples)
    placed = torch.zeros(targets.shape).masked_scatter_(targets != NO_TARGET, torch.tensor(logprobs))
    return inputs, targets, placed, torch.tensor(advantages), torch.tensor(copies)


def _example(prompt: list[int], reply: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    ids = np.array([*prompt, *reply])
    return ids, np.arange(len(ids)) >= len(prompt)


def _kl(logprobs: Tensor, reference: Tensor) -> Tensor:
    """For each sampled token, an estimate of the KL divergence from the reference that is never negative."""
    return torch.expm1(reference - logprobs) - (reference - logprobs)


def _step_figures(groups: list[Group]) -> dict[str, float]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    own = [logprob for rollout in rollouts for logprob in rollout.logprobs]
    before = [logprob for rollout in rollouts for logprob in rollout.reference_logprobs]
    return {
        "reward": statistics.fmean(rollout.reward for rollout in rollouts),
        "reward_std": statistics.fmean(statistics.stdev(group.rewards) for group in groups),
        "reply_tokens": len(own) / len(rollouts),
        "kl": _kl(torch.tensor(own), torch.tensor(before)).mean().item(),
    }


class RewardModel(ChatModel):
    def task_on_own_data(self, config: Config, data: ChatData) -> Task:
        assert self.build_base
        functions = self.scores(config)
        return RewardTask(
            with_eval_replies(config, len(data.val)), data, lambda: self.model, functions, self.build_base
        )


def prepare(config: Config, data: ChatData, code: Mapping[str, Code], build: BuildModel) -> PreparedTask:
    shapes = language_shapes(config, data.tokenizer, data.prompting)
    functions = [code[spec] for spec in config.scores]
    task = RewardTask(config, data, lambda: build(shapes), functions, lambda: build(shapes))
    task.train_prompts  # noqa: B018 (they are checked before the run has a folder)
    return prepared_language_task(config, data, task, shapes)


def on_other_data(loaded: LanguageModel, config: Config, sources: Sources) -> Task | None:
    """Only a model of this objective has a reward."""
    if not isinstance(loaded, RewardModel):
        return None
    return loaded.task_on_own_data(config, other_chats(loaded, config, sources, False, PromptMaker))


MODEL = RewardModel
without_data = token_task_without_data
