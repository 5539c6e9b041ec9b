"""One reply as a client gets it: its text, its thinking, its tool calls and its log-probabilities."""

import itertools
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from trainkit.inference.reply import Reply, Score
from trainkit.serving.engine import AsyncEngine
from trainkit.serving.openai.model_info import ModelInfo
from trainkit.serving.openai.reasoning import ReasoningParser
from trainkit.serving.openai.tool_calls import CallParser, Json


class Delta(NamedTuple):
    text: str
    scores: list[Score]
    reasoning: str = ""


class Choice:
    """Calls are looked for only in the answer, so one that the model drafts while it thinks is none."""

    def __init__(
        self,
        model: ModelInfo,
        reply: Reply,
        echoes: bool = False,
        reasoning_parser: ReasoningParser | None = None,
        call_parser: CallParser | None = None,
    ) -> None:
        self.reply = reply
        self.calls: list[Json] = []
        self.reasoning_tokens = 0
        self._model = model
        self._echoes = echoes
        self._reasoning_parser = reasoning_parser
        self._call_parser = call_parser
        self._offset = 0  # of the next token in the text, in characters

    @property
    def finish_reason(self) -> str | None:
        return "tool_calls" if self.calls else self.reply.finish_reason

    async def deltas(self, engine: AsyncEngine) -> AsyncIterator[Delta]:
        needs_echo = self._echoes
        async for text, scores, tokens in engine.pieces(self.reply):
            if needs_echo:  # not earlier, since the prompt is scored by now
                yield self._echo()
                needs_echo = False
            reasoning = ""
            if self._reasoning_parser:
                reasoning, text = self._reasoning_parser.add(text)
            if reasoning:
                self.reasoning_tokens = tokens
            if self._call_parser:
                text = self._call_parser.add(text)
            if text or scores or reasoning:
                yield Delta(text, scores, reasoning)
        if needs_echo:
            yield self._echo()
        reasoning, text = self._reasoning_parser.finish() if self._reasoning_parser else ("", "")
        if self._call_parser:
            text = self._call_parser.add(text)
            rest, self.calls = self._call_parser.finish()
            text += rest
        if text or reasoning:
            yield Delta(text, [], reasoning)

    def chat_logprobs(self, scores: list[Score]) -> list[Json]:
        return [
            self._entry(score.token, score.logprob) | {"top_logprobs": list(itertools.starmap(self._entry, score.top))}
            for score in scores
            if score.token not in self.reply.settings.stop_tokens
        ]

    def completion_logprobs(self, scores: list[Score]) -> Json:
        tokens = [self._text(score.token) for score in scores]
        *offsets, self._offset = itertools.accumulate(map(len, tokens), initial=self._offset)
        return {
            "tokens": tokens,
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [None if score.logprob is None else self._by_text(score) for score in scores],
            "text_offset": offsets,
        }

    def _echo(self) -> Delta:
        prompt = self.reply.prompt
        prefix = self._model.prompting.prefix
        hidden = len(prefix) if prompt[:1] == prefix[:1] else 0
        self._offset -= sum(len(self._text(token)) for token in prompt[:hidden])
        return Delta(self._model.tokenizer.decode(prompt[hidden:]), self.reply.prompt_scores)

    def _text(self, token: int) -> str:
        return self._model.tokenizer.token_bytes(token).decode(errors="replace")

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {"token": self._text(token), "logprob": logprob, "bytes": [*self._model.tokenizer.token_bytes(token)]}

    def _by_text(self, score: Score) -> dict[str, Any]:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier is kept."""
        found: dict[str, Any] = {}
        for token, logprob in [*score.top, (score.token, score.logprob)]:
            found.setdefault(self._text(token), logprob)
        return found
