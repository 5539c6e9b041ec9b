"""The inference engine behind an event loop: it steps in a thread of its own, and reports to Prometheus."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from trainkit.base.errors import TrainkitError, explain
from trainkit.base.process import release_memory
from trainkit.inference.reply import Piece, Reply
from trainkit.inference.scheduler import Progress, Runner, Scheduler

DELIVERY_INTERVAL = 0.025  # seconds. Waking the event loop for each token would take a tenth of a small model's time.
_STEPPING_TIME = 0.2  # seconds, after which the compute thread is free for other work, such as loading layers
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300)


class Metrics:
    """What `/metrics` reports."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "trainkit", registry=self.registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, namespace="trainkit", registry=self.registry)

        self.requests = counter("requests", "Well-formed completion requests, by how they ended.", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts, including those that were cached.")
        self.cached_tokens = counter("cached_prompt_tokens", "Tokens of prompts that came from the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.running = gauge("replies_running", "Replies that are being generated.")
        self.waiting = gauge("replies_waiting", "Replies that are queued.")
        self.cache_size = gauge("kv_cache_size_tokens", "--cache-tokens.")
        self.cache_running = gauge("kv_cache_running_tokens", "KV cache that running replies have reserved.")
        self.cache_kept = gauge("kv_cache_prefix_tokens", "KV cache that holds the prompts of finished replies.")
        self.first_token = Histogram(
            "trainkit_time_to_first_token_seconds",
            "From a request's arrival to a reply's first token.",
            buckets=_SECONDS,
            registry=self.registry,
        )

    def record(self, progress: Progress) -> None:
        for reply in progress.started:
            self.prompt_tokens.inc(len(reply.prompt))
            self.cached_tokens.inc(reply.cached)
        self.generated_tokens.inc(len(progress.extended))
        for reply in progress.extended:
            if len(reply.tokens) == 1:
                self.first_token.observe(time.monotonic() - reply.created_at)


class AsyncEngine:
    def __init__(self, runner: Runner, cache_tokens: int, thread: Executor | None = None) -> None:
        self.scheduler = Scheduler(runner, cache_tokens)
        self._thread = thread or ThreadPoolExecutor(1, "trainkit-compute")
        self._stepping: asyncio.Task[None] | None = None
        self._stepped = asyncio.Event()
        self.metrics = Metrics()
        self.metrics.running.set_function(lambda: len(self.scheduler.running))
        self.metrics.waiting.set_function(lambda: len(self.scheduler.waiting))
        self.metrics.cache_size.set(cache_tokens)
        self.metrics.cache_running.set_function(lambda: self.scheduler.reserved_tokens)

    @property
    def problem(self) -> str:
        """Why no reply can be generated now, or ""."""
        return ""

    def submit(self, replies: Iterable[Reply]) -> None:
        """A reply runs until it is done. To cancel one, fail it."""
        self.scheduler.submit(replies)
        if not self._stepping or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_busy())

    async def pieces(self, reply: Reply) -> AsyncIterator[Piece]:
        while True:
            was_done = reply.is_done
            while reply.pieces:
                yield reply.pieces.popleft()
                await asyncio.sleep(0)  # a backlog must not hold up the other clients
            if error := reply.error:
                raise error if isinstance(error, TrainkitError) else TrainkitError(explain(error))
            if was_done:
                return
            if not reply.is_done:
                await self._stepped.wait()

    async def before_step(self) -> None:
        """A subclass waits here until the model can run."""

    def _step_for_a_while(self) -> None:
        """A reply's first and last token are passed on at once, and so is a step that only read prompts or failed."""
        deadline = time.monotonic() + _STEPPING_TIME
        while True:
            progress = self.scheduler.step()
            self.metrics.record(progress)
            is_midway = [len(reply.tokens) > 1 and not reply.is_done for reply in progress.extended]
            if not (is_midway and all(is_midway)) or time.monotonic() > deadline:
                return

    async def _step_while_busy(self) -> None:
        loop = asyncio.get_running_loop()
        while self.scheduler.has_work:
            try:
                await self.before_step()
                stepping = loop.run_in_executor(self._thread, self._step_for_a_while)
                while not (await asyncio.wait([stepping], timeout=DELIVERY_INTERVAL))[0]:
                    self._wake_readers()
                stepping.result()
            except Exception as error:  # such as layers that fit nowhere: no reply may be left to hang
                await loop.run_in_executor(self._thread, self.scheduler.fail_all, error)
            self._wake_readers()
        self._thread.submit(release_memory)

    def _wake_readers(self) -> None:
        self._stepped.set()
        self._stepped.clear()
