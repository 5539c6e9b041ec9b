"""Generating from a model in this process: for `sample`, `chat`, `predict`, evaluations and rollouts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from trainkit.base.errors import TrainkitError
from trainkit.base.process import release_memory
from trainkit.data.text.tokenizer import Tokenizer
from trainkit.inference.compiled_model import CompiledModel, Fingerprint, can_compile, fingerprint, has_room_for_copy
from trainkit.inference.module_runner import ModuleRunner, RaggedRunner
from trainkit.inference.pipeline_runner import PipelineRunner
from trainkit.inference.prefix_cache import common_start
from trainkit.inference.reply import NotFinite, Reply, Settings
from trainkit.inference.sampling import Sampler, Sampling
from trainkit.inference.scheduler import MAX_BATCH, Runner, Scheduler
from trainkit.models.lm.transformer import is_built_in

COMPILE_FROM = 2_000_000  # parameters. A smaller model is done before numba would have loaded the kernels.
BATCH_TOKENS = 16_384  # of KV cache, for the replies that are generated together


class Generator:
    """Its compiled copy is kept until the model's weights change. If only adapters do, only they are copied again."""

    def __init__(self, model: nn.Module, is_exact: bool = False) -> None:
        """With `is_exact`, the free memory does not decide how the model is run, so it cannot change a reply."""
        self.model = model
        self._is_exact = is_exact
        self._compiled: CompiledModel | None = None
        self._fingerprint: Fingerprint | None = None
        self._has_weights = True

    def take_weights(self) -> None:
        """Move them out of the model, for a caller that only generates, so that they are held once."""
        if can_compile(self.model):
            self._compiled = CompiledModel(self.model, moves=True)
            self._has_weights = False

    def release(self) -> None:
        """Free the compiled copy."""
        self._fingerprint = None
        if self._compiled:
            self._compiled = None
            release_memory()

    def stream(self, prompt: list[int], settings: Settings, context: int, tokenizer: Tokenizer) -> Iterator[str]:
        """The text that follows the prompt. A character that is split over tokens is yielded once it is complete."""
        reply = Reply(prompt, settings, context, tokenizer)
        for _ in _steps(self._current(), [reply]):
            if reply.error:
                raise reply.error
            while reply.pieces:
                yield reply.pieces.popleft().text

    def complete(
        self, prompts: Sequence[list[int]], settings: Settings, context: int, seeds: Sequence[int] | None = None
    ) -> list[Reply]:
        """A finished reply to each prompt, generated in batches. Without a seed for each, they share one sampler.

        A reply ends where the logits are not finite: it is for the training loop to say that a model has diverged.
        """
        samplers = self._samplers(prompts, settings, seeds)
        replies = [Reply(prompt, settings, context, None, own) for prompt, own in zip(prompts, samplers, strict=True)]
        model = self._current()
        for batch in _batches(replies):
            for _ in _steps(model, batch):
                for reply in batch:
                    if reply.error and not isinstance(reply.error, NotFinite):
                        raise reply.error
        return replies

    def _samplers(self, prompts: Sequence[list[int]], settings: Settings, seeds: Sequence[int] | None) -> list[Sampler]:
        if seeds is None:
            return [Sampler(settings.sampling, settings.suppressed)] * len(prompts)
        samplers = [Sampler(replace(settings.sampling, seed=seed), settings.suppressed) for seed in seeds]
        if is_built_in(self.model):
            return samplers
        firsts: dict[tuple[int, ...], Sampler] = {}  # any other model batches only the replies that share a sampler
        return [firsts.setdefault(tuple(prompt), sampler) for prompt, sampler in zip(prompts, samplers, strict=True)]

    def _current(self) -> nn.Module | CompiledModel:
        if self._has_weights and (now := fingerprint(self.model)) != self._fingerprint:
            if self._compiled and now and self._fingerprint and now.base == self._fingerprint.base:
                self._compiled.update_adapters()
            else:
                self._compiled = None  # frees its memory first
                self._compiled = CompiledModel(self.model) if now and self._is_worth_compiling() else None
            self._fingerprint = now
        return self._compiled or self.model

    def _is_worth_compiling(self) -> bool:
        is_large = sum(parameter.numel() for parameter in self.model.parameters()) >= COMPILE_FROM
        return is_large and (self._is_exact or has_room_for_copy(self.model))


def generate(model: nn.Module, prompts: Sequence[list[int]], settings: Settings, context: int) -> list[list[int]]:
    """The tokens that follow each prompt, before any stop token.

    Which calls the model gets depends only on its logits, so the ranks of FSDP all make the same ones.
    """
    replies = Generator(model).complete(prompts, settings, context)
    return [[token for token in reply.tokens if token not in settings.stop_tokens] for reply in replies]


def _batches(replies: list[Reply]) -> Iterator[list[Reply]]:
    batch: list[Reply] = []
    for reply in replies:
        if batch and (len(batch) == MAX_BATCH or sum(other.capacity for other in [*batch, reply]) > BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(reply)
    if batch:
        yield batch


def _runner(model: nn.Module | CompiledModel, replies: list[Reply], cache_tokens: int) -> Runner:
    if isinstance(model, CompiledModel):
        return PipelineRunner(model, cache_tokens, block=1)
    is_ragged = len({(len(reply.prompt), reply.sampler) for reply in replies}) > 1
    return RaggedRunner(model) if is_ragged and is_built_in(model) else ModuleRunner(model)


def _shared_starts(replies: list[Reply]) -> Iterator[list[Reply]]:
    """Replies of one token, which fill the prefix cache: with what all prompts start with, then with repeated ones."""
    counts = Counter(tuple(reply.window) for reply in replies)
    repeated = [list(prompt) for prompt, count in counts.items() if count > 1]
    common = common_start([reply.window for reply in replies]) if len(counts) > 1 else []
    for prompts in ([common] if common else [], repeated):
        yield [Reply(prompt, Settings(1, Sampling(0)), len(prompt) + 1) for prompt in prompts]


def _steps(model: nn.Module | CompiledModel, replies: list[Reply]) -> Iterator[None]:
    cache_tokens = 2 * sum(reply.capacity for reply in replies)  # half is for the prefix cache
    runner = _runner(model, replies, cache_tokens)
    scheduler = Scheduler(runner, cache_tokens)
    try:
        for part in [*(_shared_starts(replies) if isinstance(runner, PipelineRunner) else ()), replies]:
            for reply in part:
                reply.client = runner  # one client's replies share their cached prompts
            scheduler.submit(part)
            while scheduler.has_work:
                scheduler.step()
                yield
    finally:
        scheduler.fail_all(TrainkitError("The caller has stopped reading."))
        if isinstance(runner, PipelineRunner):
            runner.prefixes.clear()
