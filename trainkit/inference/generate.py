"""Generating from a model in this process, for `sample`, `chat` and the predictions of an evaluation."""

from collections.abc import Iterator, Sequence

from torch import nn

from trainkit.base.errors import TrainkitError
from trainkit.data.text.tokenizer import Tokenizer
from trainkit.inference.compiled_model import CompiledModel, can_compile, fingerprint, has_room_for_copy
from trainkit.inference.module_runner import ModuleRunner, RaggedRunner
from trainkit.inference.pipeline_runner import PipelineRunner
from trainkit.inference.reply import NotFinite, Reply, Settings
from trainkit.inference.sampling import Sampler
from trainkit.inference.scheduler import Runner, Scheduler
from trainkit.models.lm.transformer import Transformer

COMPILE_FROM = 2_000_000  # parameters. A smaller model is done before numba would have loaded the kernels.


class Generator:
    """Streams text from a model. Its compiled copy is kept until the model's weights change."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._compiled: CompiledModel | None = None
        self._fingerprint: object = None
        self._has_weights = True

    def take_weights(self) -> None:
        """Move them out of the model, for a caller that only generates, so that they are held once."""
        if can_compile(self._model):
            self._compiled = CompiledModel(self._model, moves=True)
            self._has_weights = False

    def stream(self, prompt: list[int], settings: Settings, context: int, tokenizer: Tokenizer) -> Iterator[str]:
        """The text that follows the prompt. A character that is split over tokens is yielded once it is complete."""
        if self._has_weights and self._fingerprint != (now := fingerprint(self._model)):
            self._compiled = None  # frees its memory first
            self._compiled = CompiledModel(self._model) if _is_worth_compiling(self._model) else None
            self._fingerprint = now
        reply = Reply(prompt, settings, context, tokenizer)
        for _ in _steps(self._compiled or self._model, [reply]):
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
    for _ in _steps(CompiledModel(model) if _is_worth_compiling(model) else model, replies):
        for reply in replies:
            if reply.error and not isinstance(reply.error, NotFinite):
                raise reply.error
    return [[token for token in reply.tokens if token not in settings.stop_tokens] for reply in replies]


def _is_worth_compiling(model: nn.Module) -> bool:
    is_large = sum(parameter.numel() for parameter in model.parameters()) >= COMPILE_FROM
    return is_large and can_compile(model) and has_room_for_copy(model)


def _runner(model: nn.Module | CompiledModel, replies: list[Reply], cache_tokens: int) -> Runner:
    if isinstance(model, CompiledModel):
        return PipelineRunner(model, cache_tokens)
    is_ragged = len({len(reply.prompt) for reply in replies}) > 1
    return RaggedRunner(model) if is_ragged and isinstance(model, Transformer) else ModuleRunner(model)


def _steps(model: nn.Module | CompiledModel, replies: list[Reply]) -> Iterator[None]:
    cache_tokens = sum(reply.capacity for reply in replies)
    runner = _runner(model, replies, cache_tokens)
    scheduler = Scheduler(runner, cache_tokens)
    scheduler.submit(replies)
    try:
        while scheduler.has_work:
            scheduler.step()
            yield
    finally:
        scheduler.fail_all(TrainkitError("The caller has stopped reading."))
        if isinstance(runner, PipelineRunner):
            runner.prefixes.clear()
