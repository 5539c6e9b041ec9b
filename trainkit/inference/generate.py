"""Generating from a model in this process, for `sample`, `chat` and the predictions of an evaluation."""

from collections.abc import Iterator, Sequence

from torch import nn

from trainkit.data.text.tokenizer import Tokenizer
from trainkit.inference.module_runner import ModuleRunner, RaggedRunner
from trainkit.inference.reply import NotFinite, Reply, Settings
from trainkit.inference.sampling import Sampler
from trainkit.inference.scheduler import Runner, Scheduler
from trainkit.models.lm.transformer import Transformer


def stream_text(
    model: nn.Module, prompt: list[int], settings: Settings, context: int, tokenizer: Tokenizer
) -> Iterator[str]:
    """The text that follows the prompt. A character that is split over tokens is yielded once it is complete."""
    reply = Reply(prompt, settings, context, tokenizer)
    for _ in _steps(ModuleRunner(model), [reply]):
        if reply.error:
            raise reply.error
        while reply.pieces:
            yield reply.pieces.popleft().text


def generate(model: nn.Module, prompts: Sequence[list[int]], settings: Settings, context: int) -> list[list[int]]:
    """The tokens that follow each prompt, before any stop token. The prompts are batched, and share one seed.

    Which calls the model gets depends only on its logits, so the ranks of FSDP all make the same ones. A reply ends
    where the logits are not finite: it is for the training loop to say that a model has diverged.
    """
    sampler = Sampler(settings.sampling, settings.suppressed)
    replies = [Reply(prompt, settings, context, sampler=sampler) for prompt in prompts]
    is_ragged = len(set(map(len, prompts))) > 1
    runner = RaggedRunner(model) if is_ragged and isinstance(model, Transformer) else ModuleRunner(model)
    for _ in _steps(runner, replies):
        for reply in replies:
            if reply.error and not isinstance(reply.error, NotFinite):
                raise reply.error
    return [[token for token in reply.tokens if token not in settings.stop_tokens] for reply in replies]


def _steps(runner: Runner, replies: list[Reply]) -> Iterator[None]:
    scheduler = Scheduler(runner, cache_tokens=sum(reply.capacity for reply in replies))
    scheduler.submit(replies)
    while scheduler.has_work:
        scheduler.step()
        yield
