"""The keys of a new run on conversations that follow from its data: its context, its length and its replies."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from trainkit.base import console
from trainkit.config.objectives import NEEDED_REPLIES, is_reference_score
from trainkit.config.schema import Config
from trainkit.data.chat.chat_tokens import IS_TARGET
from trainkit.data.chat.dataset import ChatData, Chats, TooLong
from trainkit.data.chat.mixed import read_mixed_chats
from trainkit.data.chat.prompts import REPLY_TOKENS, reply_limit
from trainkit.data.io.sources import Sources

if TYPE_CHECKING:
    from trainkit.hub.weights import Weights

CONTEXT_STEP = 256  # tokens. A context is a multiple of it.
MEMORY_SHARE = 0.5  # of the device's, for the model and one pass
UNSIZED_CONTEXT = 2048  # for a model whose memory cannot be computed
SAMPLE = 256  # examples, from which lengths are estimated
MOST_REPLIES = 256
NEARLY_ALL = 0.75  # of the validation set. The rest then get replies too, so that the run has one figure.
FEWEST_REPLIES = 4  # fewer would say nothing
STEPS_AN_EVALUATION = 25  # at most, in a short run
REWARD_STEPS = 100  # at least
ROLLOUT_TOKENS = 512  # of replies, in one training pass

# Costs are in the time that training takes for one token. They were measured with SmolLM2-135M on a CPU.
GENERATING_SHARE = 0.2
START_COST = 4e11  # over the parameters: imports and loading
COPY_COST = 300  # for the compiled kernels, at each evaluation
STEP_COST = 4  # of one decoding step, which reads all the weights
TOKEN_COST = 0.7  # of a token that is generated, or is in a prompt


def with_fitting_context(config: Config, sources: Sources, assets: Mapping[str, bytes]) -> Config:
    """Long enough for the longest conversation, if the model and the memory allow. It may split the batch for that."""
    try:
        with console.silenced():
            data = read_mixed_chats(config, sources, assets, is_new=True)
        longest = max(data.train.longest, data.val.longest)
    except TooLong as error:
        longest = error.longest
    if config.objective == "reward":
        longest += config.train.max_reply_tokens or REPLY_TOKENS
    wanted = min(CONTEXT_STEP * math.ceil((longest - 1) / CONTEXT_STEP), config.model.longest)
    if wanted <= config.model.context:
        return config
    config = config.model_copy(deep=True)
    train = config.train
    tokens = _tokens_in_memory(config) // (2 if config.objective == "preference" else 1)
    if wanted > tokens and train.checkpoint_activations is None and _can_be_sized(config):
        train.checkpoint_activations = True
        tokens = _tokens_in_memory(config) // (2 if config.objective == "preference" else 1)
    config.model.context = max(config.model.context, min(wanted, tokens // CONTEXT_STEP * CONTEXT_STEP))
    if not train.micro_batch and train.batch * config.model.context > tokens:
        train.micro_batch = max(1, tokens // config.model.context)
    return config


def with_chat_defaults(config: Config, data: ChatData, base: "Weights | None") -> Config:
    config = config.model_copy(deep=True)
    train = config.train
    examples, held_out, _ = data.sizes().values()
    if base and not (train.steps or train.epochs):
        passes = 1 if data.are_prompts or data.are_pairs else min(3.0, max(1.0, 3 * (200 / examples) ** 0.5))
        train.steps = max(math.ceil(passes * examples / train.batch), REWARD_STEPS if data.are_prompts else 1)
    steps = config.resolved(examples).train.steps
    if base and "eval_every" not in train.model_fields_set:
        train.eval_every = min(train.eval_every, math.ceil(steps / min(4, math.ceil(steps / STEPS_AN_EVALUATION))))
    if data.are_pairs or not config.can_generate:
        return config
    prompt_tokens, reply_tokens = _lengths(data)
    train.max_reply_tokens = train.max_reply_tokens or reply_limit(int(reply_tokens.max()))
    if train.eval_replies is None:
        is_needed = train.reward or train.score or is_reference_score(train.metric)
        count = min(held_out, MOST_REPLIES, _affordable_replies(config, steps, prompt_tokens, reply_tokens, base))
        count = held_out if count >= NEARLY_ALL * held_out else count
        fewest = min(held_out, NEEDED_REPLIES if is_needed else FEWEST_REPLIES)
        train.eval_replies = max(count, fewest) if is_needed or count >= fewest else 0
        if not train.eval_replies:
            console.say(
                "note   This run is too short to generate and score replies as well. `trainkit eval` does that."
            )
    train.eval_examples = train.eval_examples or max(train.eval_replies, config.resolved(examples).train.eval_examples)
    if data.are_prompts and not train.micro_batch:
        train.micro_batch = max(1, min(16, ROLLOUT_TOKENS // train.max_reply_tokens))
    return config


def _affordable_replies(
    config: Config, steps: int, prompt_tokens: float, reply_tokens: "np.ndarray", base: "Weights | None"
) -> int:
    """At each evaluation. It is computed and not timed, since the scores may choose the checkpoint."""
    train, model = config.train, config.model
    assert train.max_reply_tokens
    sizes = (math.prod(location.shape) for location in base.locations.values()) if base else ()
    parameters = sum(sizes) or 12 * model.layers * model.width**2
    is_reward = config.objective == "reward"
    usual, longest = (reply_tokens.mean(), reply_tokens.max()) if reply_tokens.any() else [train.max_reply_tokens] * 2
    trained = steps * train.batch * (prompt_tokens + usual * (train.rollouts or 8 if is_reward else 1))
    budget = (START_COST / parameters + trained) * GENERATING_SHARE / (1 - GENERATING_SHARE)
    # The model that a run starts from often goes on until it is cut.
    passes = [(usual, longest)] * (math.ceil(steps / train.eval_every) if train.eval_every else 1)
    passes += [(train.max_reply_tokens, train.max_reply_tokens)] if base else []
    fixed = sum(COPY_COST + STEP_COST * slowest for _, slowest in passes)
    each = sum(TOKEN_COST * (prompt_tokens + tokens) for tokens, _ in passes)
    return max(0, int((budget - fixed) / each))


def _lengths(data: ChatData) -> tuple[float, "np.ndarray"]:
    """Of a sample: the mean tokens before the last reply, beyond what all start with; and the tokens of each reply."""
    chats = data.train
    indices = np.unique(np.linspace(0, len(chats) - 1, SAMPLE).astype(int)).tolist()
    examples = [chats.stored[start:end] for start, end in chats.rows[indices, :2]]
    replies = np.array([np.argmin(example[::-1] >= IS_TARGET) for example in examples])
    shortest = min(map(len, examples))
    shared = int(np.all([example[:shortest] == examples[0][:shortest] for example in examples], 0).cumprod().sum())
    prompt_tokens = max(1.0, np.mean([len(example) for example in examples]) - replies.mean() - shared)
    return float(prompt_tokens), _reference_lengths(data, chats, indices) if data.are_prompts else replies


def _reference_lengths(data: ChatData, chats: Chats, indices: list[int]) -> "np.ndarray":
    references = [prompt.reference or "" for prompt in chats.prompts(indices).values()]
    return np.array([len(data.tokenizer.backend.encode(text, add_special_tokens=False)) for text in references])


def _can_be_sized(config: Config) -> bool:
    from trainkit.models.families import family_of

    return bool(family_of(config).size)


def _tokens_in_memory(config: Config) -> int:
    """How many one training pass can take."""
    from trainkit.base.devices import pick_device, total_memory_bytes
    from trainkit.models.families import family_of

    model = config.model
    if not (size_of := family_of(config).size):
        return UNSIZED_CONTEXT
    size = size_of(model, {"vocab_size": model.vocab_size})
    state = size.parameters * (4 if model.is_partial else 16)
    values = (size.activations - size.logits) / model.context
    if config.train.checkpoint_activations:
        values = model.width * model.layers + 6 * values / model.layers
    return max(0, int((MEMORY_SHARE * total_memory_bytes(pick_device(config.device)) - state) / (4 * values)))
