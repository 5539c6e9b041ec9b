"""Conversations: JSON Lines of `messages`, as tokens of which only the assistant's are targets."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.base import units
from trainkit.base.console import Progress, say
from trainkit.base.errors import InputError, suggestion
from trainkit.base.hashing import sha256_json
from trainkit.config.schema import DataConfig
from trainkit.data.cache import cached
from trainkit.data.order import Indices, scramble
from trainkit.data.prompting import Prompting
from trainkit.data.sources import SourceFile, Sources, fingerprint
from trainkit.data.template import PLAIN, ChatTemplate, Message
from trainkit.data.text import checked_text, field_of, json_lines, small_text
from trainkit.data.tokenizer import Tokenizer

EXAMPLE = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
ROLES = ("system", "user", "assistant", "tool")
MAX_MESSAGES = 1000  # in one conversation
_IS_TARGET = 1 << 31  # the top bit of a stored token


@dataclass(frozen=True)
class Chats:
    """Examples of any length, concatenated in one array."""

    stored: NDArray[np.uint32]
    rows: Indices  # (examples, 3): where each starts and ends, and a hash of its conversation
    revision: str

    def __len__(self) -> int:
        return len(self.rows)

    def example(self, index: int) -> tuple[Indices, NDArray[np.bool_]]:
        """Its tokens, and which of them are the assistant's."""
        stored = self.stored[self.rows[index, 0] : self.rows[index, 1]]
        return (stored % _IS_TARGET).astype(np.int64), stored >= _IS_TARGET


class ChatPrompter:
    """Turns a conversation into the prompt from which the model generates its reply."""

    def __init__(self, tokenizer: Tokenizer, prompting: Prompting) -> None:
        if prompting.chat_template is None:
            raise InputError("This model has no chat template: it only continues text. Give it a plain prompt.")
        self._tokenizer, self._start = tokenizer, prompting.start_token
        self._template = ChatTemplate(prompting.chat_template, prompting.special_tokens)

    def text(self, messages: Any) -> str:
        return self._template.render(checked_messages(messages, "The conversation"), for_reply=True)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, "The conversation") or [self._start]


def with_template(prompting: Prompting, tokenizer: Tokenizer, file_name: str | None) -> Prompting:
    """A model's prompting once it is trained on chats."""
    if file_name:
        if not Path(file_name).is_file():
            raise InputError(f"data.chat_template: there is no file at {file_name}.")
        if not (template := small_text(Path(file_name))).strip():
            raise InputError(f"data.chat_template: {file_name} is empty. Write a template in it, or leave the key out.")
    elif not (template := prompting.chat_template or ""):
        say('The model has no chat template, so it gets a plain one: "User: ...", then "Assistant: ...".')
    stops = prompting.stop_tokens or ([] if tokenizer.end_of_text is None else [tokenizer.end_of_text])
    if not stops:
        raise InputError("The model has no end-of-text token, so it cannot learn where a reply ends.")
    special = {"eos_token": tokenizer.decode(stops[:1])}
    return replace(
        prompting,
        stop_tokens=stops,
        never=[token for token in prompting.never if token not in stops],
        special_tokens=special | prompting.special_tokens,
        chat_template=template or PLAIN,
    )


def prepare_chats(
    data: DataConfig, sources: Sources, tokenizer: Tokenizer, prompting: Prompting, context: int
) -> tuple[Chats, Chats]:
    """The training and the validation examples. A conversation, and any copy of it, is in only one of the splits."""
    chats = read_chats(sources["path"], data.encoding, tokenizer, prompting, context)
    if "val_path" in sources:
        return chats, read_chats(sources["val_path"], data.encoding, tokenizer, prompting, context)
    distinct = np.unique(chats.rows[:, 2])
    if len(distinct) < 2:
        raise InputError(f"{sources['path'][0].path} has one conversation, so none can be held out. Add more.")
    kept = min(max(1, data.training_part(len(distinct), "conversations")), len(distinct) - 1)
    is_train = np.isin(chats.rows[:, 2], distinct[np.argsort(scramble(distinct.astype(np.uint64), 0))[:kept]])
    train, val = (Chats(chats.stored, chats.rows[side], f"{chats.revision}:{kept}") for side in (is_train, ~is_train))
    return train, val


def holds_chats(file: SourceFile, encoding: str | None) -> bool:
    if not {".jsonl", ".ndjson", ".json"} & set(Path(file.name.lower()).suffixes):
        return False
    return "messages" in next(json_lines(file.path, encoding, EXAMPLE), ("", {}))[1]


def read_chats(
    files: list[SourceFile], encoding: str | None, tokenizer: Tokenizer, prompting: Prompting, context: int
) -> Chats:
    def build(folder: Path) -> dict[str, Any]:
        template = ChatTemplate(prompting.chat_template or PLAIN, prompting.special_tokens)
        rows, lengths, end = [], list[int](), 0
        with (folder / "tokens.bin").open("wb") as out, Progress("conversations", None) as progress:
            for place, record in (line for file in files for line in json_lines(file.path, encoding, EXAMPLE)):
                messages = checked_messages(field_of(record, "messages", place, EXAMPLE), place)
                conversation_hash = int(sha256_json([[one["role"], one.get("content")] for one in messages])[:15], 16)
                try:
                    examples = list(_examples(messages, record.get("tools"), template, tokenizer, prompting))
                    truncated = [_truncated(example, context) for example in examples]
                except InputError as error:
                    raise InputError(f"{place}: {error}") from None
                for example in truncated:
                    out.write(example.astype("<u4").tobytes())
                    rows.append([end, end := end + len(example), conversation_hash])
                lengths += map(len, examples)
                progress.advance(1)
        if not rows:
            raise InputError(f"{files[0].path} holds no conversation. Each line should be one, like {EXAMPLE}.")
        np.array(rows, "<i8").tofile(folder / "rows.bin")
        return {"cut": sum(length > context + 1 for length in lengths), "longest": max(lengths) - 1}

    folder, facts = cached("chats", [fingerprint(files), encoding, tokenizer.sha256, asdict(prompting), context], build)
    if facts["cut"]:
        say(
            f"Cutting {units.plural(facts['cut'], 'conversation')} short at model.context, {context:,} tokens. "
            f"The longest has {facts['longest']:,}."
        )
    rows = np.fromfile(folder / "rows.bin", "<i8").reshape(-1, 3)
    return Chats(np.memmap(folder / "tokens.bin", "<u4", "r"), rows, sha256_json(facts["files"]))


def checked_messages(messages: Any, place: str) -> list[Message]:
    """Each with its `role`, and its `content` as one string. Other fields pass to the template as they are."""
    if not isinstance(messages, list) or not messages or not all(isinstance(one, dict) for one in messages):
        raise InputError(f'{place}: "messages" should be a list of objects, each with a "role" and a "content".')
    if len(messages) > MAX_MESSAGES:
        raise InputError(f"{place} has {len(messages):,} messages, and may have {MAX_MESSAGES:,}. Split it.")
    checked: list[Message] = []
    for message in messages:
        role, content = message.get("role"), message.get("content")
        role = role.strip().lower() if isinstance(role, str) else role
        if (role := "system" if role == "developer" else role) not in ROLES:  # OpenAI's newer name for it
            near = suggestion(str(role)[:40], ROLES)
            raise InputError(f"{place}: a message's role is {role!r:.40}, and not one of {', '.join(ROLES)}.{near}")
        if isinstance(content, list):
            if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
                raise InputError(f"{place}: a message's content has a part that is not text.")
            content = "".join(checked_text(part.get("text"), "text", place) for part in content)
        content = "" if content is None and message.get("tool_calls") else checked_text(content, "content", place)
        checked.append(message | {"role": role, "content": content})
    return checked


def _examples(
    messages: list[Message], tools: Any, template: ChatTemplate, tokenizer: Tokenizer, prompting: Prompting
) -> Iterator[Indices]:
    """One example for the conversation, unless its template rewrites earlier turns, as Qwen3's does.

    Then each reply is its own example, after exactly the prompt that the model would see when generating it.
    """
    text, replies = "", list[tuple[int, int]]()
    for turn in (turn for turn, one in enumerate(messages) if turn and one["role"] == "assistant"):
        before, after = (
            template.render(messages[:turn], True, tools),
            template.render(messages[: turn + 1], False, tools),
        )
        start = len(os.path.commonprefix([before, after]))  # noqa: RUF071 (text, not paths)
        if "".join(messages[turn]["content"].split())[-20:] not in "".join(after[start:].split()):
            raise InputError("The chat template does not put the assistant's reply after the prompt that asks for it.")
        if not after.startswith(text):
            yield _ids_with_targets(text, replies, tokenizer, prompting)
            replies = []
        text = after
        replies.append((start, len(after)))
    if not replies:
        raise InputError("No assistant's message follows another message, so there is nothing to learn from it.")
    yield _ids_with_targets(text, replies, tokenizer, prompting)


def _ids_with_targets(text: str, replies: list[tuple[int, int]], tokenizer: Tokenizer, prompting: Prompting) -> Indices:
    """Token ids with the replies flagged as targets. A reply ends at its last stop token; what follows is no target."""
    tokenizer.encode(text, "The conversation")  # refuses a character that the next line would drop
    encoded = tokenizer.backend.encode(text, add_special_tokens=False)
    ids, ends = np.array(encoded.ids), np.array([end for _, end in encoded.offsets])
    is_stop, last = np.isin(ids, prompting.stop_tokens), 0
    for start, end in replies:
        reply = np.flatnonzero((ends > start) & (ends <= end))
        if not is_stop[reply].any():
            names = ", ".join(tokenizer.decode([token]) for token in prompting.stop_tokens)
            raise InputError(f"The chat template does not end a reply with {names}, so the model would never stop.")
        last = reply[is_stop[reply]][-1]
        ids[reply[0] : last + 1] |= _IS_TARGET
    return ids[: last + 1]


def _truncated(example: Indices, context: int) -> Indices:
    if (first := int(np.argmax(example >= _IS_TARGET))) > context:
        raise InputError(
            f"The assistant starts at token {first:,}, and model.context is {context:,}. "
            "Raise model.context; if the pretrained model allows no more, use one with a longer context."
        )
    return example[: context + 1]
