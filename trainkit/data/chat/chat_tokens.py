"""From a conversation to token ids, through a chat template, with the assistant's tokens flagged as targets."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.data.chat.conversations import Conversation, Skipped, read_messages
from trainkit.data.chat.template import PLAIN, ChatTemplate, Message
from trainkit.data.io.text_files import small_text
from trainkit.data.order import Indices
from trainkit.data.text.prompting import Prompting
from trainkit.data.text.tokenizer import Tokenizer

IS_TARGET = 1 << 31  # the top bit of a stored token
_PROBE = "Zq7 probe"
_OTHER_TEMPLATE = "Give data.chat_template a template that does, such as configs/chatml.jinja from `trainkit init`."


class ChatPrompter:
    """Turns a conversation into the prompt from which the model generates its reply."""

    def __init__(self, tokenizer: Tokenizer, prompting: Prompting) -> None:
        if prompting.chat_template is None:
            raise InputError("This model has no chat template: it only continues text. Give it a plain prompt.")
        self._tokenizer = tokenizer
        self._start = prompting.start_token
        self._template = ChatTemplate(prompting.chat_template, prompting.special_tokens, uses_today=True)

    def text(self, messages: Any, tools: Any = None, variables: Any = None, for_reply: bool = True) -> str:
        """`variables` are further ones for the template, such as Qwen3's `enable_thinking`."""
        return self._template.render(read_messages(messages, "The conversation"), for_reply, tools, variables)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, "The conversation") or [self._start]


def with_template(prompting: Prompting, tokenizer: Tokenizer, file_name: str | None) -> Prompting:
    """A model's prompting once it is trained on chats."""
    template = _read_template(file_name) if file_name else prompting.chat_template
    if not template:
        say('The model has no chat template, so it gets a plain one: "User: ...", then "Assistant: ...".')
        template = PLAIN
    stops = prompting.stop_tokens or ([] if tokenizer.end_of_text is None else [tokenizer.end_of_text])
    if not stops:
        raise InputError("The model has no end-of-text token, so it cannot learn where a reply ends.")
    special = {"eos_token": tokenizer.decode(stops[:1])} | prompting.special_tokens
    stops = [*stops, *_turn_end(ChatTemplate(template, special), tokenizer, stops)]
    return Prompting(
        start_token=prompting.start_token,
        stop_tokens=stops,
        never=[token for token in prompting.never if token not in stops],
        prefix=prompting.prefix,
        special_tokens=special,
        chat_template=template,
        sampling=prompting.sampling,
    )


def _read_template(file_name: str) -> str:
    if not Path(file_name).is_file():
        raise InputError(f"data.chat_template: there is no file at {file_name}.")
    template = small_text(Path(file_name))
    if not template.strip():
        raise InputError(f"data.chat_template: {file_name} is empty. Write a template in it, or leave the key out.")
    return template


def _turn_end(template: ChatTemplate, tokenizer: Tokenizer, stops: list[int]) -> list[int]:
    """The special token that ends a reply, if it is no stop token yet. A Qwen base model stops only at end-of-text."""
    try:
        text = template.render([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}], False)
    except InputError:  # it is reported with the first conversation that it refuses
        return []
    after = tokenizer.encode(text.rpartition(_PROBE)[2]) if _PROBE in text else []
    added = [token for token in after if token in tokenizer.backend.get_added_tokens_decoder()]
    return [] if set(after) & set(stops) else added[:1]


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, prompting: Prompting) -> None:
        self._tokenizer = tokenizer
        self._stops = prompting.stop_tokens
        self._template = ChatTemplate(prompting.chat_template or PLAIN, prompting.special_tokens)
        self._checked: set[tuple[str, str]] = set()
        self.unrendered: list[str] = []  # the messages' fields that the template leaves out

    def examples(self, conversation: Conversation) -> Iterator[Indices]:
        """One example for the conversation, unless its template rewrites earlier turns, as Qwen3's does.

        Then each reply is its own example, after exactly the prompt that the model would see when generating it.
        """
        messages = conversation.messages
        tools = conversation.tools
        turns = [
            turn
            for turn, message in enumerate(messages)
            if turn and message["role"] == "assistant" and turn not in conversation.untrained
        ]
        if not turns:
            raise Skipped("with no reply to train on")
        text = ""
        replies: list[tuple[int, int]] = []  # where each starts and ends in the text
        for turn in turns:
            self.check_reply(messages[: turn + 1], tools)
            before = self._template.render(messages[:turn], for_reply=True, tools=tools)
            after = self._template.render(messages[: turn + 1], for_reply=False, tools=tools)
            start = len(os.path.commonprefix([before, after]))  # noqa: RUF071 (text, not paths)
            reply_end = "".join(messages[turn]["content"].split())[-20:]
            if reply_end not in "".join(after[start:].split()):
                raise InputError(
                    "The chat template does not put the assistant's reply after the prompt that asks for it."
                )
            if not after.startswith(text):
                yield self._with_targets(text, replies)
                replies = []
            text = after
            replies.append((start, len(after)))
        yield self._with_targets(text, replies)

    def prompt(self, conversation: Conversation) -> Indices:
        """The tokens that ask for the next reply."""
        self._check_rendered(conversation.messages, conversation.tools)
        text = self._template.render(conversation.messages, for_reply=True, tools=conversation.tools)
        return np.array(self._tokenizer.encode(text, "The conversation"))

    def check_reply(self, messages: Sequence[Message], tools: Any) -> None:
        """`messages` end with a reply to train on."""
        reply = messages[-1]
        if not (reply["content"].strip() or reply.get("tool_calls")):
            raise Skipped("with an empty reply")
        self._check_rendered(messages, tools)

    def _check_rendered(self, messages: Sequence[Message], tools: Any) -> None:
        """A field is rendered if the text changes without it. Each is tried once for each role."""

        def is_lost(role: str, name: str, changed: Sequence[Message], changed_tools: Any) -> bool:
            if (role, name) in self._checked:
                return False
            self._checked.add((role, name))
            whole = self._template.render(messages, False, tools)
            try:
                return self._template.render(changed, False, changed_tools) == whole
            except InputError:
                return False

        if tools and is_lost("", "tools", messages, None):
            raise InputError(f'The chat template does not render "tools". {_OTHER_TEMPLATE}')
        for turn, message in reversed(list(enumerate(messages))):
            for name in (name for name, value in message.items() if name != "role" and value):
                changed = {key: value for key, value in message.items() if key != name}
                if name == "content":
                    changed["content"] = _PROBE
                if is_lost(message["role"], name, [*messages[:turn], changed, *messages[turn + 1 :]], tools):
                    if name in ("content", "tool_calls"):
                        what = "tool calls" if name == "tool_calls" else f"{message['role']} messages"
                        raise InputError(f"The chat template does not render {what}. {_OTHER_TEMPLATE}")
                    if name not in self.unrendered:
                        self.unrendered.append(name)

    def _with_targets(self, text: str, replies: list[tuple[int, int]]) -> Indices:
        """A reply ends at its last stop token. What follows that is no target."""
        tokenizer = self._tokenizer
        tokenizer.encode(text, "The conversation")  # refuses a character that the next line would drop
        encoded = tokenizer.backend.encode(text, add_special_tokens=False)
        ids = np.array(encoded.ids)
        ends = np.array([end for _, end in encoded.offsets])
        is_stop = np.isin(ids, self._stops)
        last = 0
        for start, end in replies:
            reply = np.flatnonzero((ends > start) & (ends <= end))
            if not is_stop[reply].any():
                names = ", ".join(tokenizer.decode([token]) for token in self._stops)
                raise InputError(
                    f"The chat template does not end a reply with {names} "
                    f"or another special token, so the model would never stop. {_OTHER_TEMPLATE}"
                )
            last = reply[is_stop[reply]][-1]
            ids[reply[0] : last + 1] |= IS_TARGET
        return ids[: last + 1]
