"""`predict` for a language model: the greedy reply to each prompt of a file."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trainkit.base import units
from trainkit.base.console import Progress, join_names, say
from trainkit.base.errors import InputError
from trainkit.config.model import ModelConfig
from trainkit.data.chat.chat_tokens import ChatPrompter
from trainkit.data.chat.conversations import Skipped
from trainkit.data.chat.prompts import Prompt, has_plain_lines, prompt_records
from trainkit.data.io.sources import SourceFile
from trainkit.data.text.prompting import Prompting
from trainkit.data.text.tokenizer import Tokenizer
from trainkit.inference.generate import Generator
from trainkit.inference.reply import Reply, Settings
from trainkit.inference.sampling import Sampling
from trainkit.tasks.loaded import Prediction

PROMPTS_IN_A_PART = 256


class _Request(NamedTuple):
    place: str
    prompt: str
    ids: list[int]  # none for a record that gets no reply
    is_chat: bool = False
    problem: str = ""  # why it gets none


@dataclass(frozen=True)
class Replier:
    generator: Generator
    tokenizer: Tokenizer
    prompting: Prompting
    model: ModelConfig
    continues_lines: bool  # it was trained on plain text, so a plain line is no message, even if it has a chat template
    encoding: str | None
    max_tokens: int

    def predictions(self, files: list[SourceFile]) -> Iterator[list[Prediction]]:
        count = self._checked_count(files)
        stops, never = self.prompting.stop_tokens, self.prompting.never
        settings = Settings(self.max_tokens, Sampling(0), stops, never, slides=not self.model.positions)
        requests = self._requests(files)
        cut = 0
        with Progress("replying", count) as progress:
            while part := list(itertools.islice(requests, PROMPTS_IN_A_PART)):
                asked = [request for request in part if request.ids]
                replies = self.generator.complete([request.ids for request in asked], settings, self.model.longest)
                cut += sum(reply.finish_reason == "length" for reply in replies) if part[-1].is_chat else 0
                progress.advance(len(part))
                remaining = iter(replies)
                yield [self._prediction(request, next(remaining) if request.ids else None) for request in part]
        if cut:
            say(f"note   {cut:,} of the replies were cut at {self.max_tokens:,} tokens: see train.max_reply_tokens.")

    def _checked_count(self, files: list[SourceFile]) -> int:
        """It reads all the prompts, so that a bad one is refused before any reply is generated."""
        count = 0
        unanswered: dict[str, list[str]] = {}
        for request in self._requests(files):
            count += 1
            if request.problem:
                unanswered.setdefault(request.problem, []).append(Path(request.place).name)
        if not count:
            raise InputError(f"{files[0].path} holds no prompt. Write one on each line, or records with a prompt.")
        for problem, places in unanswered.items():
            say(f"warning: No reply to {units.plural(len(places), 'record')} {problem} ({join_names(places, 3)}).")
        return count

    def _requests(self, files: list[SourceFile]) -> Iterator[_Request]:
        for file in files:
            is_plain = self.continues_lines and has_plain_lines(file.path, file.name, self.encoding)
            is_chat = self.prompting.chat_template and not is_plain
            prompter = ChatPrompter(self.tokenizer, self.prompting) if is_chat else None
            for place, record in prompt_records(file.path, file.name, self.encoding):
                try:
                    yield self._request(Prompt.of(place, record), prompter)
                except Skipped as reason:
                    yield _Request(place, "", [], bool(prompter), str(reason))

    def _request(self, prompt: Prompt, prompter: ChatPrompter | None) -> _Request:
        conversation = prompt.conversation
        if not prompter and len(conversation.messages) > 1:
            raise InputError(f"{prompt.place} has several messages, and this model has no chat template.")
        try:
            if prompter:
                ids = prompter.encode(prompter.text(conversation.messages, conversation.tools))
            else:
                ids = self.prompting.ids(self.tokenizer, prompt.text)
        except InputError as error:
            raise InputError(f"{prompt.place}: {error}") from None
        if (longest := self.model.positions) and len(ids) > longest:
            problem = f"with a prompt longer than the model's {longest:,} tokens"
            return _Request(prompt.place, prompt.text, [], bool(prompter), problem)
        return _Request(prompt.place, prompt.text, ids, bool(prompter))

    def _prediction(self, request: _Request, reply: Reply | None) -> Prediction:
        row = {"input": request.place, "prompt": request.prompt}
        if reply is None:
            return row | {"text": "", "finish_reason": None}
        if reply.error:
            raise reply.error
        tokens = [token for token in reply.tokens if token not in self.prompting.stop_tokens]
        text = "".join(self.tokenizer.decode_stream(request.ids, tokens))
        return row | {"text": text.strip() if request.is_chat else text, "finish_reason": reply.finish_reason}
